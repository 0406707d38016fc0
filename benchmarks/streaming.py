"""A shuffled epoch over a large HDF5 file that the system has cached, beside one over the same data in memory."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.report import megabytes, printTable
from benchmarks.worker import Memory, Worker, medianMilliseconds, serve, takeTurns
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer

PLACES = ("memory", "file")
BLOCK = 4096


def writeData(path: Path, name: str, gigabytes: float) -> None:
    block = np.random.default_rng(0).standard_normal((BLOCK, *CASES[name].batchShape[1:]), np.float32)
    count = BLOCK * max(1, round(gigabytes * 1e9 / block.nbytes))
    with h5py.File(path, "w") as file:
        file["labels"] = np.arange(count, dtype=np.int32) % 10
        data = file.create_dataset("data", (count, *block.shape[1:]), np.float32)
        for first in range(0, count, BLOCK):
            data[first : first + BLOCK] = block


def serveEpochs(name: str, path: str, place: str) -> None:
    puzzle.seed(0)
    case, cost = CASES[name], CrossEntropy()
    (optimizer := case.optimizer()).setupOn(net := case.build())
    trainer = Trainer(net, cost, optimizer, batchsize=case.batchShape[0])
    with h5py.File(path) as file:
        pair = [file[key] if place == "file" else file[key][:] for key in ("data", "labels")]
        serve(lambda: trainer.train(*pair), cost.getError, Memory(), place, checkedSteps=0)


def compare(name: str, gigabytes: float, rounds: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        writeData(path := Path(folder, "data.hdf"), name, gigabytes)
        arguments = [["--worker", name, str(path), place] for place in PLACES]
        sides = [stack.enter_context(Worker("benchmarks.streaming", x, {"PUZZLE_DEVICE": "cpu"})) for x in arguments]
        turns, size = takeTurns(sides, rounds), path.stat().st_size
    inMemory, fromFile = (medianMilliseconds(results) / 1000 for results in turns)
    return {
        "Net": name,
        "File, MB": megabytes(size),
        "From memory, s": f"{inMemory:.1f}",
        "From the file, s": f"{fromFile:.1f}",
        "Ratio": f"{fromFile / inMemory:.2f}",
        "Peak from the file, MB": megabytes(turns[1][-1]["peakBytes"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("net", nargs="?", choices=("small-conv", "fashion", "mlp", "lstm"), default="small-conv")
    parser.add_argument("--gigabytes", type=float, default=2, help="of the file (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="epochs for each side (default: 3)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("expected at least one round")
    printTable(f"Median of {args.rounds} turns", [compare(args.net, args.gigabytes, args.rounds)])


if __name__ == "__main__":
    serveEpochs(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
