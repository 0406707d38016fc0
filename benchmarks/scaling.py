"""How a training step on the CPU scales: small nets at ten times their batch, and a large one on two threads."""

import argparse
import tempfile
from contextlib import ExitStack

from benchmarks import peaks
from benchmarks.cases import CASES
from benchmarks.report import megabytes, milliseconds, printTable
from benchmarks.worker import Worker, medianMilliseconds, takeTurns
from puzzle.backends.cpu.threads import threadCount

SMALL_NETS = ("small-conv", "fashion", "mlp", "lstm")


def measure(name: str, settings: list[tuple[int, int]], rounds: int) -> tuple[list[float], list[float]]:
    """Milliseconds and peak bytes, for each pair of a factor on the batch and a number of threads."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = []
        for factor, threads in settings:
            environment = {"PUZZLE_DEVICE": "cpu", "PUZZLE_NUM_THREADS": str(threads)}
            arguments = [name, folder, "float32", str(factor)]
            sides.append(stack.enter_context(Worker("benchmarks.puzzle_side", arguments, environment)))
        turns = takeTurns(sides, rounds)
    return list(map(medianMilliseconds, turns)), [results[-1]["peakBytes"] for results in turns]


def byBatch(name: str, rounds: int) -> dict[str, str]:
    times, sizes = measure(name, [(1, threadCount()), (10, threadCount())], rounds)
    line = {"Net": name, "Batch": str(CASES[name].batchShape[0])}
    for unit, show, (usual, tenfold) in (("ms", milliseconds, times), ("MB", megabytes, sizes)):
        line |= {
            f"1x, {unit}": show(usual),
            f"10x, {unit}": show(tenfold),
            f"Growth in {unit}": f"{tenfold / usual:.1f}x",
        }
    return line


def byThreads(name: str, rounds: int) -> list[dict[str, str]]:
    (one, two), _ = measure(name, [(1, 1), (1, 2)], rounds)
    samples = [[peaks.operationsPerSecond(threads) / 1e9 for threads in (1, 2)] for _ in range(rounds)]
    single, double = map(max, zip(*samples, strict=True))
    rows = [
        (f"{name}, ms", milliseconds(one), milliseconds(two), f"{one / two:.2f}x"),
        ("The machine's peak, GFLOPS", f"{single:.0f}", f"{double:.0f}", f"{double / single:.2f}x"),
    ]
    return [dict(zip(("", "One thread", "Two threads", "Gain"), row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each setting (default: 5)")
    parser.add_argument("--threaded", choices=CASES, default="vgg16", metavar="NET", help="(default: vgg16)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("expected at least one round")

    lines = [byBatch(name, args.rounds) for name in SMALL_NETS]
    printTable(f"Time and peak memory by batch, on {threadCount()} threads, median of {args.rounds} turns", lines)
    printTable("By threads", byThreads(args.threaded, args.rounds))


if __name__ == "__main__":
    main()
