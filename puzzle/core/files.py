"""Writing a file whole or not at all."""

import contextlib
import glob
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def writeAtomically(path: Path, content: bytes | memoryview) -> None:
    """At every moment, even after a crash, the path holds all of its old content or all of the new.

    Its folder is made if need be.
    """
    path = path.expanduser().resolve()  # Through a link, it is the target that is replaced.
    if path.exists() and not path.is_file():
        raise OSError("it exists, and is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        if path.exists():
            os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, opener: Callable[[Path, str], Any] = open) -> Iterator[Any]:
    """A new file, which takes the path only if the block ends well. A link there is replaced, not written through."""
    temporary = path.with_name(f"{_temporaryPrefix(path)}{os.urandom(4).hex()}.tmp")
    try:
        with opener(temporary, "x+b") as file:
            yield file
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
