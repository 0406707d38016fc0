"""Writing a file whole or not at all."""

import os
import stat
from pathlib import Path

__all__: list[str] = []


def writeAtomically(path: Path, content: bytes | memoryview) -> None:
    """At every moment, even after a crash, the path holds all of its old content or all of the new."""
    path = path.resolve()  # Through a link, it is the target that is replaced.
    temporary = path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                temporary.chmod(stat.S_IMODE(path.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
