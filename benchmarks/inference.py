"""Times inference on the CPU beside PyTorch and ONNX Runtime, in turns, in separate processes."""

import argparse
import importlib.util
import sys
import tempfile
from contextlib import ExitStack

import numpy as np

from benchmarks.cases import CASES
from benchmarks.report import milliseconds, printTable
from benchmarks.worker import KEEP_FREED_MEMORY, Worker, medianMilliseconds, startPeers, takeTurns
from puzzle.backends.cpu.threads import threadCount

TOLERANCE = 1e-4  # Of the largest output.


def measure(name: str, batch: int, rounds: int, variants: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ours = Worker("benchmarks.inference_side", [name, str(batch), folder], {"PUZZLE_DEVICE": "cpu"})
        sides, arguments = {"puzzle": stack.enter_context(ours)}, [folder, str(threadCount())]
        sides |= startPeers(stack, "benchmarks.inference_peers", arguments, variants, KEEP_FREED_MEMORY)

        expected = np.load(f"{folder}/eager.npy")
        for variant, side in sides.items():
            error = abs(np.load(f"{folder}/{variant}.npy") - expected).max() / abs(expected).max()
            print(f"{name}, batch {batch}: {side.greeting['description']}: differs by {error:.1e}", file=sys.stderr)
            if not error <= TOLERANCE:
                sys.exit(f"{name}: the outputs differ, so the sides are not doing the same work")
        times = dict(zip(sides, map(medianMilliseconds, takeTurns(list(sides.values()), rounds)), strict=True))

    line = {"Net": name, "Batch": str(batch), "puzzle, ms": milliseconds(times["puzzle"])}
    line |= {f"PyTorch {variant}, ms": milliseconds(times.get(variant)) for variant in variants if variant != "onnx"}
    line["Ratio"] = f"{min(times['eager'], times.get('compiled', np.inf)) / times['puzzle']:.2f}x"
    if "onnx" in variants:
        line["ONNX Runtime, ms"] = milliseconds(times.get("onnx"))
        line["Ratio to it"] = f"{times['onnx'] / times['puzzle']:.2f}x" if "onnx" in times else ""
    return line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("nets", nargs="*", metavar="NET", default=["vgg16", "resnet18"], help="(default: %(default)s)")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], metavar="N", help="(default: 1 16)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each side (default: 7)")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--no-onnx", action="store_true", help="skip ONNX Runtime")
    args = parser.parse_args()
    if min(args.rounds, *args.batches) < 1 or not set(args.nets) <= set(CASES):
        parser.error(f"expected rounds and batches of at least 1, and nets among {', '.join(CASES)}")
    for package in ["torch"] + ["onnxruntime", "onnxscript"] * (not args.no_onnx):
        if not importlib.util.find_spec(package):
            parser.error(f'{package} is missing; run `pip install ".[bench-all]"`')

    variants = ["eager"] + ["compiled"] * (not args.no_compile) + ["onnx"] * (not args.no_onnx)
    lines = [measure(name, batch, args.rounds, variants) for name in args.nets for batch in args.batches]
    printTable(f"Median of {args.rounds} turns, in float32, on {threadCount()} threads", lines)


if __name__ == "__main__":
    main()
