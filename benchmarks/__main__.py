"""Times one training step of each net beside PyTorch, in turns, in separate processes, on the current device."""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import puzzle
from benchmarks import avx2, peaks
from benchmarks.cases import CASES, GROUPS, MEANS_MUST_REACH, MUST_REACH_IN_BFLOAT16, VGG_MUST_REACH_WITH_AVX2
from benchmarks.floor import workOf
from benchmarks.report import megabytes, milliseconds, printTable
from benchmarks.training import Row, measure
from benchmarks.worker import KEEP_FREED_MEMORY
from puzzle.backends.cpu.threads import threadCount
from puzzle.kernels.dispatch import backendOf, tunedPathObstacle

PRECISIONS = ["float32", "tf32", "bfloat16", "float16"]


def parseArguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = ", ".join([*GROUPS, *CASES])
    parser.add_argument("nets", nargs="*", metavar="NET", help=f"groups or nets among {known} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each side (default: 7)")
    parser.add_argument("--default-malloc", action="store_true", help="leave PyTorch's allocator as it comes")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="of both sides")
    parser.add_argument("--graphs", action="store_true", help="give both sides CUDA graphs")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes to start")
    parser.add_argument("--no-bfloat16", action="store_true", help="skip the second table, with both sides in it")
    parser.add_argument("--no-floor", action="store_true", help="skip the floors and the machine's peaks")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios")
    args = parser.parse_args()

    args.nets = list(dict.fromkeys(name for word in args.nets or GROUPS for name in GROUPS.get(word, [word])))
    if args.rounds < 1 or not set(args.nets) <= set(CASES):
        parser.error(f"expected at least one round, and nets among {known}")
    if args.graphs and puzzle.currentDevice() is puzzle.cpu():
        parser.error("--graphs needs a GPU")
    if not importlib.util.find_spec("torch"):
        parser.error('PyTorch is missing; run `pip install ".[bench]"`')
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error('matplotlib is missing; run `pip install ".[bench-all]"`')
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f"there is no folder {args.chart.parent} for the chart")
    return args


def cells(name: str, row: Row, variants: list[str], target: float | None) -> dict[str, str]:
    line = {"Net": name, "puzzle, ms": milliseconds(row.ours)}
    line |= {f"PyTorch {variant}, ms": milliseconds(row.peers.get(variant)) for variant in variants}
    line |= {"Ratio": f"{row.ratio:.2f}x", "Must reach": f"{target}x" if target else ""}
    return line | {"puzzle peak, MB": megabytes(row.ourPeak), "PyTorch peak, MB": megabytes(row.peerPeak)}


def targetsIn(precision: str, args: argparse.Namespace) -> Mapping[str, float | None]:
    if args.avx2:
        return {"vgg16": VGG_MUST_REACH_WITH_AVX2}
    byPrecision: dict[str, Mapping[str, float | None]] = {"bfloat16": MUST_REACH_IN_BFLOAT16}
    byPrecision["float32"] = {name: case.mustReach for name, case in CASES.items()} | MEANS_MUST_REACH
    return byPrecision.get(precision, {}) if puzzle.currentDevice() is puzzle.cpu() else {}


def tabulate(nets: list[str], precision: str, args: argparse.Namespace) -> dict[str, Row]:
    """Measure the nets with both sides in this precision, and print their table."""
    device = puzzle.currentDevice()
    if precision == "bfloat16" and (obstacle := tunedPathObstacle(device) or backendOf(device).bfloat16Obstacle()):
        print(f"\nThe rows in bfloat16 are skipped, because {obstacle}.")
        return {}
    onCpu, targets = device is puzzle.cpu(), targetsIn(precision, args)
    variants = ["eager", *["compiled"] * (onCpu and not args.no_compile), *["graphs"] * args.graphs]
    withFloor = onCpu and precision == "float32" and not args.no_floor
    environment = KEEP_FREED_MEMORY if onCpu and not args.default_malloc else {}

    rows, samples = {}, []
    for name in nets:
        rows[name] = measure(name, args.rounds, precision, variants, environment)
        print(f"{name}: {rows[name].ratio:.2f}x", file=sys.stderr)
        if withFloor:  # After every row, since a shared machine's speed drifts.
            samples.append((peaks.operationsPerSecond(threadCount()), peaks.bytesPerSecond(threadCount())))

    place = f"{threadCount()} threads" if onCpu else f"{device}, with{'out' * (not args.graphs)} CUDA graphs"
    title = f"Median of {args.rounds} turns, in {precision}, on {place}{', held to AVX2' * args.avx2}"
    lines = {name: cells(name, row, variants, targets.get(name)) for name, row in rows.items()}
    if withFloor:
        speed, bandwidth = map(max, zip(*samples, strict=True))
        title += f". The machine's peaks are {speed / 1e9:.0f} GFLOPS and {bandwidth / 1e9:.1f} GB/s"
        for name, line in lines.items():
            line["Floor, ms"] = milliseconds(workOf(CASES[name]).floorMilliseconds(speed, bandwidth))
    printTable(title, list(lines.values()))
    return rows


def main() -> None:
    args = parseArguments()
    if args.avx2:
        avx2.hold()
    rows, targets = tabulate(args.nets, args.precision, args), targetsIn(args.precision, args)

    bars = {name: (row.ratio, targets.get(name)) for name, row in rows.items()}
    for group in MEANS_MUST_REACH:
        if GROUPS[group].keys() <= rows.keys():
            mean = statistics.geometric_mean(bars.pop(name)[0] for name in GROUPS[group])
            bars[f"{group}: mean of {len(GROUPS[group])}"] = mean, targets.get(group)
            print(f"\nGeometric mean of the ratios in the group {group}: {mean:.2f}x")
    if args.chart and bars:
        from benchmarks.chart import draw

        draw(bars, args.chart)

    isUsual = puzzle.currentDevice() is puzzle.cpu() and args.precision == "float32" and not args.avx2
    if isUsual and not args.no_bfloat16 and (nets := [name for name in args.nets if name in MUST_REACH_IN_BFLOAT16]):
        tabulate(nets, "bfloat16", args)


if __name__ == "__main__":
    main()
