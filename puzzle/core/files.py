"""Writing a file whole or not at all."""

import contextlib
import glob
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

IS_WINDOWS = sys.platform == "win32"
NOT_IN_WINDOWS_NAMES = re.compile(r'[<>:"|?*\x00-\x1f]')
PATIENCE_SECONDS = 2.0


def writeAtomically(path: Path, content: bytes | memoryview) -> None:
    """At every moment, even after a crash, the path holds all of its old content or all of the new.

    Its folder is made if need be.
    """
    path = path.expanduser().resolve()  # Through a link, it is the target that is replaced.
    if path.exists() and not path.is_file():
        raise OSError("it exists, and is not a regular file")
    _checkNames(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        # On Windows the only mode is read-only, and such a file cannot be replaced.
        # A memory stick or a Windows share gives all files one mode, and may refuse to set even that.
        if path.exists() and not IS_WINDOWS and (mode := path.stat().st_mode) != os.stat(file.name).st_mode:
            os.chmod(file.name, stat.S_IMODE(mode))
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, opener: Callable[[Path, str], Any] = open) -> Iterator[Any]:
    """A new file, which takes the path only if the block ends well. A link there is replaced, not written through."""
    _checkNames(path)
    temporary = path.with_name(f"{_temporaryPrefix(path)}{os.urandom(4).hex()}.tmp")
    try:
        with opener(temporary, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: temporary.replace(path))
    finally:
        _discard(temporary)


def patiently(change: Callable[[], object]) -> None:
    """Windows will not replace or delete a file that is open, and virus scanners open each new one for a moment."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if not IS_WINDOWS:
                raise
            if time.monotonic() > deadline:
                raise PermissionError("it is open in this program or another, or is read-only") from error
        time.sleep(0.05)


def isLocked(path: Path) -> bool:
    """Whether it cannot be replaced because it is open, which happens only on Windows."""
    if IS_WINDOWS:
        try:
            path.rename(path)
        except OSError as error:
            return isinstance(error, PermissionError)
    return False


def removeLeftovers(path: Path) -> None:
    """Delete what processes that were killed while they wrote to `path` have left beside it."""
    path = path.resolve()
    for leftover in path.parent.glob(f"{glob.escape(_temporaryPrefix(path))}*.tmp"):
        _discard(leftover)


def _checkNames(path: Path) -> None:
    """Windows would say only "Invalid argument", or take a colon to name a hidden stream."""
    if IS_WINDOWS and (barred := NOT_IN_WINDOWS_NAMES.search(str(path).removeprefix(path.anchor))):
        kind = "file" if barred[0] in path.name else "folder"
        cure = "; in a Python string, write / or \\\\ between folders" * (barred[0] < " ")
        raise OSError(f"Windows allows no {barred[0]!r} in a {kind}'s name{cure}")


def _discard(temporary: Path) -> None:
    """One that cannot be deleted does no harm, and must not hide why the write failed."""
    with contextlib.suppress(OSError):
        temporary.unlink()


def _temporaryPrefix(path: Path) -> str:
    """Short enough for any name, and yet different for two that begin alike."""
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}."
