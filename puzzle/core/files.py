"""Writing a file whole or not at all."""

import glob
import os
import stat
import zlib
from pathlib import Path


def writeAtomically(path: Path, content: bytes | memoryview) -> None:
    """At every moment, even after a crash, the path holds all of its old content or all of the new.

    Its folder is made if need be.
    """
    path = path.expanduser().resolve()  # Through a link, it is the target that is replaced.
    if path.exists() and not path.is_file():
        raise OSError("it exists, and is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_temporaryPrefix(path)}{os.urandom(4).hex()}.tmp")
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


def removeLeftovers(path: Path) -> None:
    """Delete what processes that were killed while they wrote to `path` have left beside it."""
    path = path.resolve()
    for leftover in path.parent.glob(f"{glob.escape(_temporaryPrefix(path))}*.tmp"):
        leftover.unlink(missing_ok=True)


def _temporaryPrefix(path: Path) -> str:
    """Short enough for any name, and yet different for two that begin alike."""
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}."
