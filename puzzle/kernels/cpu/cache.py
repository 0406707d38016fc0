"""The cache of compiled libraries.

An entry is `<key>/<digest of its bytes>.so`. Entries appear by an atomic rename, so processes need no
lock; and one is checked against its digest before it is loaded, since loading a truncated library crashes.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from puzzle.kernels.cpu.compiler import LIBRARY_FLAGS, SOURCE_FOLDER, Compiler, CompilerError


def cacheFolder() -> Path | None:
    """`$PUZZLE_CACHE_DIR`, else the user's cache; None if it cannot be made or others could plant code in it."""
    try:
        folder = Path(os.environ.get("PUZZLE_CACHE_DIR") or platformdirs.user_cache_dir("puzzle")).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "kernels").mkdir(mode=0o700, exist_ok=True)
        folder = (folder / "kernels").resolve()  # A link could be pointed elsewhere after the check.
        return folder if _isPrivate(folder) and not _canBeSwapped(folder) else None
    except (OSError, RuntimeError):  # RuntimeError: the user has no home.
        return None


def _isPrivate(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _canBeSwapped(folder: Path) -> bool:
    """Whether someone else could rename it away. Owners and groups further up are taken for administrators."""
    own, *above = (parent.stat() for parent in folder.parents)
    isOpenToGroup = own.st_mode & stat.S_IWGRP and own.st_gid != os.getgid() and not own.st_mode & stat.S_ISVTX
    isOpenToAll = any(status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX for status in (own, *above))
    return own.st_uid not in (0, os.getuid()) or bool(isOpenToGroup) or isOpenToAll


def loadLibrary(compiler: Compiler, sources: dict[str, str]) -> ctypes.CDLL:
    """Load the library made from `sources` (file name -> text), compiling it unless it is cached."""
    key = _digest(repr((compiler, LIBRARY_FLAGS, _headers(), sorted(sources.items()))).encode())

    if folder := cacheFolder():
        with contextlib.suppress(OSError):  # Read-only, full, not executable or not private: do without it.
            return _loadOrBuild(folder / key, compiler, sources)
    try:
        with tempfile.TemporaryDirectory(prefix="puzzle-") as temporary:
            return _loadOrBuild(Path(temporary), compiler, sources)
    except OSError as error:
        raise CompilerError(f"the compiled library could not be stored or loaded: {error}") from None


def _loadOrBuild(entry: Path, compiler: Compiler, sources: dict[str, str]) -> ctypes.CDLL:
    entry.mkdir(mode=0o700, exist_ok=True)
    if not _isPrivate(entry):
        raise PermissionError(f"others can write to {entry}")
    for library in entry.glob("*.so"):
        if _isPrivate(library) and _digest(library.read_bytes()) == library.stem:
            return ctypes.CDLL(str(library))

    with tempfile.TemporaryDirectory(dir=entry) as temporary:
        work = Path(temporary)
        for name, text in sources.items():
            (work / name).write_text(text, encoding="utf-8")
        built = work / "library"
        compiler.buildLibrary([work / name for name in sources], built)
        built.chmod(0o700)  # Whatever the umask.
        library = built.replace(entry / f"{_digest(built.read_bytes())}.so")
    return ctypes.CDLL(str(library))


@functools.cache
def _headers() -> list[bytes]:
    return [path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.h"))]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
