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
    paths = [folder / libraryPath(platform.system, platform.machine, stamp, name) for name in platform.instructionSets]
    shutil.rmtree(paths[0].parent, ignore_errors=True)
    paths[0].parent.mkdir(parents=True)
    for instructions, path in zip(platform.instructionSets, paths, strict=True):
        _buildLibrary(platform, instructions, [*sorted(SOURCE_FOLDER.glob("*.c")), _loopsFile()], path)


@functools.cache
def _loopsFile() -> Path:
    """Its path stays the same, since that is part of the key in zig's cache."""
    WORK_FOLDER.mkdir(parents=True, exist_ok=True)
    (path := WORK_FOLDER / "loops.c").write_text("\n".join(builtInLoops().values()), encoding="utf-8")
    return path


def _buildLibrary(platform: Platform, instructions: str, sources: list[Path], output: Path) -> None:
    zig = [*ZIG, "-target", platform.target, *FLAGS, "-g0", *(() if platform.system == "win32" else POSIX_FLAGS)]
    processor = [f"-mcpu={PROCESSORS[instructions]}", *(X86_FLAGS if platform.machine == "x86_64" else ())]
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(source: Path) -> Path:
            result = Path(work, f"{source.stem}.o")
            subprocess.run([*zig, *processor, f"-I{SOURCE_FOLDER}", "-c", source, "-o", result], check=True)
            return result

        # zig builds a C runtime for each processor that it links for, and takes minutes over that of Windows.
        linked = Path(work, output.name)
        subprocess.run(
            [*zig, "-mcpu=baseline", "-shared", "-s", *pool.map(compiled, sources), "-o", linked], check=True
        )
        shutil.copyfile(linked, output)
