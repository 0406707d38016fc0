"""Finding a C compiler and running it."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent / "src"

# Never -ffast-math: it loses NaN, and loading its output turns on flush-to-zero for the whole process.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
LIBRARY_FLAGS = ("-fPIC", "-fvisibility=hidden", "-shared", "-pthread")

VECTOR_MACROS = {
    "__AVX512F__": "AVX-512",
    "__AVX2__": "AVX2",
    "__AVX__": "AVX",
    "__SSE2__": "SSE2",
    "__ARM_NEON": "NEON",
}


class CompilerError(Exception):
    """The tuned kernels cannot be built here."""


@dataclass(frozen=True)
class Compiler:
    """A compiler with its flags. Its predefined `macros` spell out its version and the CPU's features."""

    program: tuple[str, ...]
    flags: tuple[str, ...]
    macros: str

    def macro(self, name: str) -> str | None:
        prefix = f"#define {name} "
        return next((line.removeprefix(prefix) for line in self.macros.splitlines() if line.startswith(prefix)), None)

    @property
    def vectorInstructions(self) -> str:
        return next((name for macro, name in VECTOR_MACROS.items() if self.macro(macro)), "none")

    @property
    def description(self) -> str:
        version = (self.macro("__VERSION__") or "unknown version").strip('"')
        return f"{shlex.join(self.program)} ({version})"

    def buildLibrary(self, sources: list[Path], output: Path) -> None:
        files = [*map(str, sources), "-o", str(output)]
        _run([*self.program, *self.flags, *LIBRARY_FLAGS, f"-I{SOURCE_FOLDER}", *files, "-lm"])


def findCompiler() -> Compiler:
    """`$CC`, else `cc`, else the ziglang package; with `$PUZZLE_CFLAGS` after our own flags."""
    if sys.platform == "win32":
        raise CompilerError("they are not built on Windows")

    if named := _words("CC"):
        program = named
    elif shutil.which("cc"):
        program = ["cc"]
    elif importlib.util.find_spec("ziglang"):
        program = [sys.executable, "-m", "ziglang", "cc"]
    else:
        raise CompilerError("no C compiler was found; install gcc or clang, or run `pip install ziglang`")

    extra = _words("PUZZLE_CFLAGS")
    targetGiven = any(word.startswith(("-march=", "-mcpu=")) for word in program + extra)
    if platform.machine() == "x86_64":
        target = ["-mprefer-vector-width=512"] + ([] if targetGiven else ["-march=native"])
    else:
        target = [] if targetGiven else ["-mcpu=native"]

    flags = [*FLAGS, *target, *extra]
    macros = _run([*program, *flags, "-dM", "-E", str(SOURCE_FOLDER / "common.h")])
    return Compiler(tuple(program), tuple(flags), "\n".join(sorted(macros.splitlines())))


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompilerError(f"${variable} cannot be read as a command line: {error}") from None


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompilerError(f"the C compiler {command[0]!r} could not be run: {error.strerror}") from None
    if result.returncode:
        detail = result.stderr.strip()[-1000:] or f"exit status {result.returncode}"
        raise CompilerError(f"the C compiler {command[0]!r} failed: {detail}")
    return result.stdout
