"""The libraries that a platform wheel brings, one for each instruction set.

Each is named after the digest of the sources that it was built from, so edited sources find none.
"""

import ctypes
import sys
from pathlib import Path

from puzzle.backends.cpu.cache import digestOfSources
from puzzle.backends.cpu.compiler import architecture
from puzzle.core.console import warnOfSlowness

FOLDER = Path(__file__).parent / "lib"

# By what `vectorLevel` in src/processor.c returns. Every processor of an architecture has the first.
INSTRUCTION_SETS = {"x86_64": ("SSE2", "AVX2", "AVX-512"), "aarch64": ("NEON",)}


class Prebuilt(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.vectorInstructions = path.stem.partition("-")[2]


def libraryPath(system: str, machine: str, stamp: str, instructions: str) -> Path:
    """Relative to `FOLDER`. A checkout may hold those of several platforms."""
    return Path(f"{system}-{machine}", f"{stamp}-{instructions}.{'dll' if system == 'win32' else 'so'}")


def loadPrebuilt(sources: dict[str, str]) -> Prebuilt | None:
    """The widest that this processor can run; None if there is none for these sources, or it does not load."""
    if not FOLDER.is_dir() or (machine := architecture()) not in INSTRUCTION_SETS:
        return None
    stamp = digestOfSources(sources)
    paths = [FOLDER / libraryPath(sys.platform, machine, stamp, name) for name in INSTRUCTION_SETS[machine]]
    if not paths[0].exists():
        return None
    try:
        usable = paths[: Prebuilt(paths[0]).vectorLevel() + 1]
        return Prebuilt([path for path in usable if path.exists()][-1])
    except OSError as error:
        warnOfSlowness(f"puzzle is doing without its prebuilt kernels, because they do not load: {error}")
        return None
