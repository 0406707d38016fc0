"""Times one training step of each net beside PyTorch, in turns, in separate processes, on the current device."""

import argparse
import importlib.util
import statistics
import sys
from pathlib import Path

import puzzle
from benchmarks import avx2, peaks
from benchmarks.cases import CASES, GROUPS, MEANS_MUST_REACH, VGG_MUST_REACH_WITH_AVX2
from benchmarks.floor import workOf
from benchmarks.report import megabytes, milliseconds, printTable
from benchmarks.training import Row, measure
from benchmarks.worker import KEEP_FREED_MEMORY
from puzzle.backends.cpu.threads import threadCount


def parseArguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = ", ".join([*GROUPS, *CASES])
    parser.add_argument("nets", nargs="*", metavar="NET", help=f"groups or nets among {known} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each side (default: 7)")
    parser.add_argument("--default-malloc", action="store_true", help="leave PyTorch's allocator as it comes")
    parser.add_argument("--precision", choices=["float32", "tf32", "float16"], default="float32", help="of both sides")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes to start")
    parser.add_argument("--no-bfloat16", action="store_true", help="skip PyTorch's bfloat16 autocast")
    parser.add_argument("--no-floor", action="store_true", help="skip the floors and the machine's peaks")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios")
    args = parser.parse_args()

    args.nets = list(dict.fromkeys(name for word in args.nets or GROUPS for name in GROUPS.get(word, [word])))
    if args.rounds < 1 or not set(args.nets) <= set(CASES):
        parser.error(f"expected at least one round, and nets among {known}")
    if not importlib.util.find_spec("torch"):
        parser.error('PyTorch is missing; run `pip install ".[bench]"`')
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error('matplotlib is missing; run `pip install ".[bench-all]"`')
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f"there is no folder {args.chart.parent} for the chart")
    return args


def cells(name: str, row: Row, variants: list[str], withBfloat16: bool, target: float | None) -> dict[str, str]:
    line = {"Net": name, "puzzle, ms": milliseconds(row.ours)}
    line |= {f"PyTorch {variant}, ms": milliseconds(row.peers.get(variant)) for variant in variants}
    line |= {"Ratio": f"{row.ratio:.2f}x", "Must reach": f"{target}x" if target else ""}
    line |= {"puzzle peak, MB": megabytes(row.ourPeak), "PyTorch peak, MB": megabytes(row.peerPeak)}
    if withBfloat16:
        time, ratio = row.bfloat16 or (None, None)
        line["PyTorch bfloat16, ms"] = milliseconds(time) + (f" ({ratio:.2f}x)" if ratio else "")
    return line


def main() -> None:
    args = parseArguments()
    if args.avx2:
        avx2.hold()
    onCpu = puzzle.currentDevice() is puzzle.cpu()
    isUsual = onCpu and args.precision == "float32"
    variants = ["eager", "compiled"] if onCpu and not args.no_compile else ["eager"]
    withBfloat16, withFloor = isUsual and not (args.no_bfloat16 or args.avx2), isUsual and not args.no_floor
    environment = KEEP_FREED_MEMORY if onCpu and not args.default_malloc else {}
    targets = {name: case.mustReach for name, case in CASES.items() if isUsual}
    if args.avx2:
        targets = {"vgg16": VGG_MUST_REACH_WITH_AVX2}

    rows, samples = {}, []
    for name in args.nets:
        rows[name] = measure(name, args.rounds, args.precision, variants, withBfloat16, environment)
        print(f"{name}: {rows[name].ratio:.2f}x", file=sys.stderr)
        if withFloor:  # After every row, since a shared machine's speed drifts.
            samples.append((peaks.operationsPerSecond(threadCount()), peaks.bytesPerSecond(threadCount())))

    place = f"{threadCount()} threads" if onCpu else puzzle.currentDevice()
    title = f"Median of {args.rounds} turns, in {args.precision}, on {place}{', held to AVX2' * args.avx2}"
    lines = {name: cells(name, row, variants, withBfloat16, targets.get(name)) for name, row in rows.items()}
    if withFloor:
        speed, bandwidth = map(max, zip(*samples, strict=True))
        title += f". The machine's peaks are {speed / 1e9:.0f} GFLOPS and {bandwidth / 1e9:.1f} GB/s"
        for name, line in lines.items():
            line["Floor, ms"] = milliseconds(workOf(CASES[name]).floorMilliseconds(speed, bandwidth))
    printTable(title, list(lines.values()))

    bars = {name: (row.ratio, targets.get(name)) for name, row in rows.items()}
    for group, target in MEANS_MUST_REACH.items():
        if GROUPS[group].keys() <= rows.keys():
            mean = statistics.geometric_mean(bars.pop(name)[0] for name in GROUPS[group])
            bars[f"{group}: mean of {len(GROUPS[group])}"] = mean, target if isUsual and not args.avx2 else None
            print(f"\nGeometric mean of the ratios in the group {group}: {mean:.2f}x")
    if args.chart:
        from benchmarks.chart import draw

        draw(bars, args.chart)


if __name__ == "__main__":
    main()
