"""Times one training step of each net beside PyTorch, in turns, in separate processes, on the current device."""

import argparse
import contextlib
import importlib.util
import math
import statistics
import sys
import tempfile

import puzzle
from benchmarks.cases import CASES
from benchmarks.worker import KEEP_FREED_MEMORY, Worker, takeTurns
from puzzle.kernels.cpu.threads import threadCount

LOSS_TOLERANCES = (1e-4, 1e-3, 1e-2)  # For each step. Rounding flips some ReLUs, and the difference then grows.
COARSE_TOLERANCES = (1e-2, 3e-2, 1e-1)  # With 10 bits of mantissa.


def measure(name: str, rounds: int, precision: str, peerEnvironment: dict[str, str]) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ours = stack.enter_context(contextlib.closing(Worker("benchmarks.puzzle_side", [name, folder, precision], {})))
        peer = Worker("benchmarks.torch_side", [folder, str(threadCount())], peerEnvironment)
        sides = ours, stack.enter_context(contextlib.closing(peer))

        for side in sides:
            losses = ", ".join(f"{loss:.5f}" for loss in side.greeting["losses"])
            print(f"{name}: {side.greeting['description']}: first losses {losses}", file=sys.stderr)
        tolerances = LOSS_TOLERANCES if precision == "float32" else COARSE_TOLERANCES
        pairs = zip(ours.greeting["losses"], peer.greeting["losses"], tolerances, strict=True)
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in pairs):
            sys.exit(f"{name}: the losses differ, so the two sides are not doing the same work")

        turns = takeTurns(sides, rounds)

    if not all(math.isfinite(results[-1]["loss"]) for results in turns):
        sys.exit(f"{name}: training diverged, so the times mean nothing")
    ourTime, peerTime = (1000 * statistics.median(turn["seconds"] for turn in results) for results in turns)
    ourPeak, peerPeak = (results[-1]["peakBytes"] / 1e6 for results in turns)
    return (
        f"| {name} | {ourTime:,.2f} | {peerTime:,.2f} | {peerTime / ourTime:.2f}x | {ourPeak:,.0f} | {peerPeak:,.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("nets", nargs="*", metavar="NET", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each side (default: 7)")
    parser.add_argument("--default-malloc", action="store_true", help="leave PyTorch's allocator as it comes")
    parser.add_argument("--precision", choices=["float32", "tf32", "float16"], default="float32", help="of both sides")
    args = parser.parse_args()
    if args.rounds < 1 or not set(args.nets) <= set(CASES):
        parser.error(f"expected at least one round, and nets among {', '.join(CASES)}")
    if not importlib.util.find_spec("torch"):
        parser.error('PyTorch is missing; run `pip install ".[bench]"`')

    environment, device = {} if args.default_malloc else KEEP_FREED_MEMORY, puzzle.currentDevice()
    rows = [measure(name, args.rounds, args.precision, environment) for name in args.nets or CASES]
    place = f"{threadCount()} threads" if device is puzzle.cpu() else device
    print(f"\nMedian of {args.rounds} turns, in {args.precision}, on {place}\n")
    print("| Net | puzzle, ms | PyTorch, ms | Ratio | puzzle peak, MB | PyTorch peak, MB |")
    print("|---|--:|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
