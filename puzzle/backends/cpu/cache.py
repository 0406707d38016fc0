"""The cache of compiled libraries.

An entry is `<key>/<digest of its bytes>.so`. Entries appear by an atomic rename, so processes need no
lock; and one is checked against its digest before it is loaded, since loading a truncated library crashes.
Beside it, `<digest of a CPU>.json` may describe the compiler that the key stands for on that CPU.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from puzzle.backends.cpu.compiler import SOURCE_FOLDER, Compiler, CompilerError, describeCpu
from puzzle.core.files import patiently, writeAtomically

ROOM_FOR_A_BUILD = 8 << 20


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
    if sys.platform == "win32":  # Modes mean nothing there. The user's profile, which holds the cache, is private.
        return True
    status = path.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _canBeSwapped(folder: Path) -> bool:
    """Whether someone else could rename it away. Owners and groups further up are taken for administrators."""
    if sys.platform == "win32":
        return False
    own, *above = (parent.stat() for parent in folder.parents)
    isOpenToGroup = own.st_mode & stat.S_IWGRP and own.st_gid != os.getgid() and not own.st_mode & stat.S_ISVTX
    isOpenToAll = any(status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX for status in (own, *above))
    return own.st_uid not in (0, os.getuid()) or bool(isOpenToGroup) or isOpenToAll


def loadLibrary(compiler: Compiler, sources: dict[str, str], onBuild: Callable[[], None] = lambda: None) -> ctypes.CDLL:
    """Load the library made from `sources` (file name -> text), compiling it unless it is cached."""
    onBuild = functools.cache(onBuild)  # Once, though a build may be tried in two places.
    if folder := cacheFolder():
        with contextlib.suppress(OSError):  # Read-only, full, not executable or not private: do without it.
            return _loadOrBuild(folder / _keyOf(compiler, sources), compiler, sources, onBuild)
    try:
        with tempfile.TemporaryDirectory(prefix="puzzle-", ignore_cleanup_errors=True) as temporary:
            return _loadOrBuild(Path(temporary), compiler, sources, onBuild)
    except OSError as error:
        raise CompilerError(f"the compiled library could not be stored or loaded: {error}") from None


def rememberCompiler(compiler: Compiler, sources: dict[str, str]) -> None:
    """Note beside the cached library what its key was made of, for a later process that has no compiler to ask."""
    if (folder := cacheFolder()) and (name := _noteName()):
        note = folder / _keyOf(compiler, sources) / name
        content = json.dumps([compiler.program, compiler.flags, compiler.macros]).encode()
        with contextlib.suppress(OSError):
            if _isPrivate(note.parent) and not (note.exists() and note.read_bytes() == content):
                writeAtomically(note, content)


def recallCompiler(sources: dict[str, str], absence: str) -> Compiler | None:
    """The latest that built these sources for this kind of CPU, with the flags that are asked for now."""
    found = []
    for note in folder.glob(f"*/{name}") if (folder := cacheFolder()) and (name := _noteName()) else ():
        with contextlib.suppress(OSError, ValueError, TypeError):
            program, flags, macros = json.loads(note.read_bytes())
            compiler = Compiler(tuple(program), tuple(flags), macros, absence)
            if _isPrivate(note.parent) and _keyOf(compiler, sources) == note.parent.name and compiler.fitsSettings:
                found.append((note.stat().st_mtime, compiler))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def readSources(suffix: str) -> dict[str, str]:
    """By their names. Hidden files are left out, as on some disks macOS puts a binary `._name` beside each file."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCE_FOLDER.glob(f"[!.]*{suffix}"))}


def digestOfSources(sources: dict[str, str]) -> str:
    """With the headers. It is the same on every platform, whatever ends their lines there."""
    return _digest(json.dumps(_headers() | sources, sort_keys=True).encode())


def _noteName() -> str | None:
    return f"{_digest(cpu.encode())}.json" if (cpu := describeCpu()) else None


def _keyOf(compiler: Compiler, sources: dict[str, str]) -> str:
    return _digest(repr((compiler, compiler.libraryFlags, digestOfSources(sources))).encode())


def _loadOrBuild(entry: Path, compiler: Compiler, sources: dict[str, str], onBuild: Callable[[], None]) -> ctypes.CDLL:
    entry.mkdir(mode=0o700, exist_ok=True)
    if not _isPrivate(entry):
        raise PermissionError(f"others can write to {entry}")
    for library in entry.glob("*.so"):
        if _isPrivate(library) and _digest(library.read_bytes()) == library.stem:
            return ctypes.CDLL(str(library))

    if compiler.absence:
        raise CompilerError(compiler.absence)
    onBuild()
    # Not by `tempfile`, which on Windows tries two billion names in a folder that it may not write to.
    (work := entry / os.urandom(8).hex()).mkdir(mode=0o700)
    try:
        for name, text in sources.items():
            (work / name).write_text(text, encoding="utf-8")
        built = work / "library.dll"  # Windows' linkers go by the ending, which the others ignore.
        try:
            compiler.buildLibrary([work / name for name in sources], built)
        except CompilerError:
            built.write_bytes(bytes(ROOM_FOR_A_BUILD))  # If a full disk was the cause, this raises OSError.
            raise
        built.chmod(0o700)  # Whatever the umask.
        library = entry / f"{_digest(built.read_bytes())}.so"
        try:
            patiently(lambda: built.replace(library))
        except PermissionError:  # Windows keeps one that another process has just built and loaded.
            if sys.platform != "win32" or not library.exists():
                raise
    finally:
        shutil.rmtree(work, ignore_errors=True)  # An error would take the place of a KeyboardInterrupt.
    return ctypes.CDLL(str(library))


@functools.cache
def _headers() -> dict[str, str]:
    return readSources(".h")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
