"""Compiles and links a platform's libraries. zig's own cache keeps the objects, and the C runtime of each platform."""

import functools
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from puzzle.backends.cpu.cache import digestOfSources
from puzzle.backends.cpu.compiler import FLAGS, POSIX_FLAGS, SOURCE_FOLDER, X86_FLAGS, ZIG
from puzzle.backends.cpu.library import _sources
from puzzle.backends.cpu.prebuilt import libraryPath
from tools.wheels.formulas import builtInLoops
from tools.wheels.platforms import PROCESSORS, Platform

ROOT = Path(__file__).parents[2]
WORK_FOLDER = ROOT / "build" / "wheels"


def buildLibraries(platform: Platform, folder: Path) -> None:
    """They replace those that `folder` has for this platform."""
    stamp = digestOfSources(_sources())
    sources = [*(SOURCE_FOLDER / name for name in _sources()), _loopsFile()]
    built = {}
    for instructions in platform.instructionSets:
        path = folder / libraryPath(platform.system, platform.machine, stamp, instructions)
        built[path] = _library(platform, instructions, sources, path.name)

    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(parents=True)
    for path, content in built.items():
        path.write_bytes(content)


@functools.cache
def _loopsFile() -> Path:
    """Its path stays the same, since that is part of the key in zig's cache."""
    WORK_FOLDER.mkdir(parents=True, exist_ok=True)
    (path := WORK_FOLDER / "loops.c").write_text("\n".join(builtInLoops().values()), encoding="utf-8")
    return path


def _library(platform: Platform, instructions: str, sources: list[Path], name: str) -> bytes:
    zig = [*ZIG, "-target", platform.target, *FLAGS, "-g0", *(() if platform.system == "win32" else POSIX_FLAGS)]
    processor = [f"-mcpu={PROCESSORS[instructions]}", *(X86_FLAGS if platform.machine == "x86_64" else ())]
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(source: Path) -> Path:
            result = Path(work, f"{source.stem}.o")
            subprocess.run([*zig, *processor, f"-I{SOURCE_FOLDER}", "-c", source, "-o", result], check=True)
            return result

        # zig builds a C runtime for each processor that it links for, and takes minutes over that of Windows.
        link = [*zig, "-mcpu=baseline", "-shared", "-s", "-o", Path(work, name)]
        if platform.system == "darwin":  # Or the library would call itself by its temporary path.
            link.append(f"-Wl,-install_name,@rpath/{name}")
        subprocess.run([*link, *pool.map(compiled, sources)], check=True)
        return Path(work, name).read_bytes()
