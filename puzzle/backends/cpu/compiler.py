"""Finding a C compiler and running it."""

import errno
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from puzzle.core.console import sayAside

SOURCE_FOLDER = Path(__file__).parent / "src"

# Never -ffast-math: it loses NaN, and loading its output turns on flush-to-zero for the whole process.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
POSIX_FLAGS = ("-fPIC", "-fvisibility=hidden", "-pthread")
X86_FLAGS = ("-mprefer-vector-width=512", "-fomit-frame-pointer")  # The micro-kernel needs that register.
ZIG = (sys.executable, "-m", "ziglang", "cc")

VECTOR_MACROS = {
    "__AVX512F__": "AVX-512",
    "__AVX2__": "AVX2",
    "__AVX__": "AVX",
    "__SSE2__": "SSE2",
    "__ARM_NEON": "NEON",
}

# The lines of /proc/cpuinfo that tell one kind of x86 or ARM processor from another.
CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
MOST_ATTEMPTS = 3
PATIENT_SECONDS = 30
WINDOWS_CTRL_C = 0xC000013A  # The exit status of a program that Ctrl-C has ended.
NONE_INSTALLED = "no C compiler was found; install gcc or clang, or run `pip install ziglang`"


class CompilerError(Exception):
    """The tuned kernels cannot be built here."""


@dataclass(frozen=True)
class Compiler:
    """A compiler with its flags. Its predefined `macros` spell out its version and the CPU's features.

    One that is known only from the cache finds what it once built, and builds nothing; `absence` says why.
    """

    program: tuple[str, ...]
    flags: tuple[str, ...]
    macros: str
    absence: str | None = field(default=None, repr=False)

    def macro(self, name: str) -> str | None:
        prefix = f"#define {name} "
        return next((line.removeprefix(prefix) for line in self.macros.splitlines() if line.startswith(prefix)), None)

    @property
    def vectorInstructions(self) -> str:
        return next((name for macro, name in VECTOR_MACROS.items() if self.macro(macro)), "none")

    @property
    def description(self) -> str:
        version = (self.macro("__VERSION__") or "unknown version").strip('"')
        return f"{shlex.join(self.program)} ({version})" + ", known only from the cache" * bool(self.absence)

    @property
    def fitsSettings(self) -> bool:
        """Whether `$CC` and `$PUZZLE_CFLAGS` ask for what it builds. Without `$CC`, any plain compiler will do."""
        isPlain = len(self.program) == 1 or self.program[1:] == ZIG[1:]
        named = tuple(_words("CC"))
        return (self.program == named if named else isPlain) and self.flags == _flagsFor(self.program)

    @property
    def libraryFlags(self) -> tuple[str, ...]:
        """What its platform needs besides `flags`, and the cures for what gcc gets wrong there."""
        isGcc = not self.macro("__clang__")
        if self.macro("_WIN32"):
            # gcc takes the stack there to be aligned for AVX, which it is not; and Python would not find its DLLs.
            return ("-shared", "-static", "-Wa,-muse-unaligned-vector-move") if isGcc else ("-shared",)
        # Its scheduling for Arm pushes the micro-kernel's sums out to the stack.
        cures = ("-fno-schedule-insns",) if isGcc and self.macro("__aarch64__") else ()
        return "-shared", *POSIX_FLAGS, *cures, "-lm"

    def buildLibrary(self, sources: list[Path], output: Path) -> None:
        files = [*map(str, sources), "-o", str(output)]
        notice = threading.Timer(PATIENT_SECONDS, sayAside, ["puzzle: zig's first build on Windows takes minutes"])
        if self.program == ZIG and self.macro("_WIN32"):  # It has a C runtime to build.
            notice.start()
        try:
            _run([*self.program, *self.flags, f"-I{SOURCE_FOLDER}", *files, *self.libraryFlags])
        finally:
            notice.cancel()


def findCompiler(tryOut: Callable[[Compiler], object] = lambda _: None) -> Compiler:
    """`$CC`, else the first that works of the system's and zig; with `$PUZZLE_CFLAGS` after our own flags.

    One that would hide another is first given to `tryOut`, which may reject it with a `CompilerError`.
    """
    failures = []
    programs = [named] if (named := tuple(_words("CC"))) else _installedCompilers()
    for program in programs:
        flags = _flagsFor(program)
        try:
            macros = _run([*program, *flags, "-dM", "-E", str(SOURCE_FOLDER / "common.h")])
            found = Compiler(program, flags, "\n".join(sorted(macros.splitlines())))
            if program != programs[-1]:
                tryOut(found)
            return found
        except CompilerError as error:
            failures.append(str(error))
    raise CompilerError("; ".join(failures) or NONE_INSTALLED)


def isBuildAskedFor() -> bool:
    """Whether the user has chosen a compiler or its flags."""
    return any(os.environ.get(variable, "").strip() for variable in ("CC", "PUZZLE_CFLAGS"))


def architecture() -> str:
    """This process's, by Linux's name for it. Windows tells the processor's, even to a program that it emulates."""
    name = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _installedCompilers() -> list[tuple[str, ...]]:
    """On Windows zig goes first, as other programs bring compilers that are old, or for 32 bits."""
    names = [name for name in ("cc", "gcc", "clang") if (path := shutil.which(name)) and not _isApplesPlaceholder(path)]
    own: list[tuple[str, ...]] = [(name,) for name in names]
    zig = [ZIG] if importlib.util.find_spec("ziglang") else []
    return [*zig, *own] if sys.platform == "win32" else [*own, *zig]


def _isApplesPlaceholder(path: str) -> bool:
    """Running one would open a window that offers to install the developer tools."""
    if sys.platform != "darwin" or not path.startswith("/usr/bin/"):
        return False
    return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True).returncode != 0


def describeCpu() -> str | None:
    """The processor's model and features, found without a compiler; None where the system does not tell them."""
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        return None
    return "\n".join(sorted({line for line in lines if line.partition(":")[0].strip() in CPU_FIELDS})) or None


def _flagsFor(program: tuple[str, ...]) -> tuple[str, ...]:
    extra = _words("PUZZLE_CFLAGS")
    targetGiven = any(word.startswith(("-march=", "-mcpu=")) for word in (*program, *extra))
    if architecture() == "x86_64":
        target = [*X86_FLAGS] + ([] if targetGiven else ["-march=native"])
    else:  # Apple's clang aims at Apple silicon anyway, and older ones refuse the flag.
        target = [] if targetGiven or sys.platform == "darwin" else ["-mcpu=native"]
    return (*FLAGS, *target, *extra)


def _words(variable: str) -> list[str]:
    line = os.environ.get(variable, "")
    try:
        return shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)  # There they part folders.
    except ValueError as error:
        raise CompilerError(f"${variable} cannot be read as a command line: {error}") from None


def _run(command: list[str]) -> str:
    """A terminal's Ctrl-C ends the compiler too. If the program holds or handles the signal, the work begins again."""
    owner = f"the C compiler {command[0]!r}"
    for _ in range(MOST_ATTEMPTS):
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            kind = MemoryError if error.errno == errno.ENOMEM else CompilerError
            raise kind(f"{owner} could not be run: {error.strerror}") from None
        status = -signal.SIGINT if result.returncode == WINDOWS_CTRL_C else result.returncode
        if not status:
            return result.stdout
        killer = -status if status < 0 else status - 128  # The latter is how a shell reports it.
        if killer not in signal.valid_signals():
            raise CompilerError(f"{owner} failed: {result.stderr.strip()[-1000:] or f'exit status {status}'}")
    if killer == signal.SIGINT:
        raise KeyboardInterrupt
    raise CompilerError(f"{owner} was ended by signal {killer} ({signal.strsignal(killer)})")
