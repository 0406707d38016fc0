"""Runs a net in eval mode with puzzle, after writing it, its batch and its output to a folder for the peers."""

import json
import sys
from pathlib import Path

import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.puzzle_side import description, export
from benchmarks.worker import Memory, serve
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Calculator
from puzzle.modules import BatchNorm2D


def main(name: str, count: int, folder: Path) -> None:
    puzzle.seed(0)
    net = CASES[name].build()
    for norm in net.getAllByType(BatchNorm2D):  # A fresh one does nearly nothing, and would hide a wrong fold.
        for array, middle in ((norm.mean, 0), (norm.var, 1), (norm.scale, 1), (norm.bias, 0)):
            array.set(np.random.uniform(middle - 0.5, middle + 0.5, array.shape).astype(np.float32))
    data = np.random.standard_normal((count, *CASES[name].batchShape[1:])).astype(np.float32)
    np.save(folder / "data.npy", data)
    (folder / "net.json").write_text(json.dumps(export(net, folder / "net")))

    net.evalMode()
    net.optimizeForShape(data.shape)
    calculator, batch = Calculator(net, batchsize=count), to_gpu(data)
    np.save(folder / "puzzle.npy", calculator.calc(batch).get())
    serve(lambda: calculator.calc(batch), lambda: 0.0, Memory(), description())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
