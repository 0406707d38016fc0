"""python -m benchmarks.builds: training steps with a platform wheel's kernels and with gcc's build, by turns."""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.cases import CASES, MAIN
from benchmarks.puzzle_side import prepare
from benchmarks.report import milliseconds, printTable
from benchmarks.worker import Memory, Worker, medianMilliseconds, serve, takeTurns
from puzzle.backends.cpu.compiler import isBuildAskedFor
from puzzle.backends.cpu.library import compiler, native, vectorInstructions
from puzzle.backends.cpu.prebuilt import Prebuilt
from tools.wheels.platforms import ownPlatform

ROOT = Path(__file__).parent.parent
MOST_RATIO = 1.1


def runSide(name: str) -> None:
    """No algorithm is timed, so both sides run the same ones."""
    sys.modules["ziglang"] = None  # type: ignore[assignment]
    if isinstance(native(), Prebuilt) == isBuildAskedFor():
        raise SystemExit("the sides would run the same kernels: one needs a wheel's, and the other gcc")
    description = f"{compiler().description if isBuildAskedFor() else 'prebuilt'}, {vectorInstructions()}"
    with tempfile.TemporaryDirectory() as folder:
        step, lastLoss = prepare(CASES[name], Path(folder), "float32", tune=False)
    serve(step, lastLoss, Memory(), description, checkedSteps=1)


def settingsOfSides(wheel: Path | None, folder: Path, avx2: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Both run the wheel's files. The first has no compiler, and the second is told to use one."""
    if wheel is None:
        subprocess.run([sys.executable, "-m", "tools.wheels", ownPlatform(), "--out", folder], cwd=ROOT, check=True)
        (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if not (avx2 and "-AVX-512." in name)])
    both = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1", "PUZZLE_DEVICE": "cpu"}
    bare = {"CC": "", "PUZZLE_CFLAGS": "", "PATH": "", "PUZZLE_CACHE_DIR": str(folder / "cache")}
    return both | bare, both | {"CC": "gcc", "PUZZLE_CFLAGS": "-march=haswell" if avx2 else ""}


def compare(name: str, settings: tuple[dict[str, str], dict[str, str]], rounds: int) -> tuple[dict[str, str], str]:
    """A row of the table, and what ran."""
    with (
        Worker("benchmarks.builds", ["--side", name], settings[0]) as wheel,
        Worker("benchmarks.builds", ["--side", name], settings[1]) as gcc,
    ):
        ours, theirs = takeTurns([wheel, gcc], rounds)
    losses = wheel.greeting["losses"][0], gcc.greeting["losses"][0]
    if not math.isclose(*losses, rel_tol=1e-4):
        raise SystemExit(f"{name}: the sides' first losses differ: {losses}")
    ratio = statistics.median(a["seconds"] / b["seconds"] for a, b in zip(ours, theirs, strict=True))
    row = {"net": name, "wheel, ms": milliseconds(medianMilliseconds(ours))}
    row |= {"gcc, ms": milliseconds(medianMilliseconds(theirs)), "wheel / gcc": f"{ratio:.2f}"}
    row["within 10%"] = "yes" if ratio <= MOST_RATIO else "NO"
    print(*row.values(), file=sys.stderr)
    return row, f"{wheel.greeting['description']}; against {gcc.greeting['description']}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(MAIN), metavar="net", help="the main ones by default")
    parser.add_argument("--wheel", type=Path, help="by default, one is built")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.nets) - set(CASES):
        parser.error(f"there is no net {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if options.side:
        return runSide(options.side)

    with tempfile.TemporaryDirectory() as folder:
        settings = settingsOfSides(options.wheel, Path(folder), options.avx2)
        rows, descriptions = zip(*(compare(name, settings, options.rounds) for name in options.nets), strict=True)
    printTable(f"A training step: {descriptions[0]}", rows)


if __name__ == "__main__":
    main()
