"""Trains a case with puzzle, after writing its layers, weights and batch to a folder for the peer."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import puzzle
from benchmarks.cases import CASES, Case
from benchmarks.worker import Memory, droppingLater, serve
from benchmarks.written import Written
from puzzle.backends.cpu.library import vectorInstructions
from puzzle.containers import Container
from puzzle.cost import MSE, CrossEntropy
from puzzle.gpuarray import GPUArray, memoryPool, to_gpu
from puzzle.handlers import Trainer
from puzzle.kernels import allowGraphs, allowTF32
from puzzle.modules import Dropout, Module, MultiHeadAttention

MIXED = ("float16", "bfloat16")


class GpuMemory(Memory):
    def forgetSetUp(self) -> None:
        memoryPool.freeHeld()

    def peakBytes(self) -> int:
        import cupy

        return int(cupy.get_default_memory_pool().total_bytes())  # It shrinks only when told to.


def export(module: Module, stem: Path) -> dict[str, Any]:
    """The tree that `twin.build` reads. Arrays go to files whose names start with `stem`."""
    if isinstance(module, Container):
        children = [export(child, Path(f"{stem}.{index}")) for index, child in enumerate(module.modules.values())]
        formula = module.formula.__name__ if isinstance(module, Written) else None
        return {"classname": type(module).__name__, "children": children, "formula": formula}
    arrays = {name: var.data for name, var in module.vars.items()}
    arrays |= {name: array for name, array in module.attrs.items() if isinstance(array, GPUArray)}
    for name, array in arrays.items():
        np.save(f"{stem}.{name}.npy", array.get())
    return {**module.getBlueprint(), "arrays": {name: f"{stem}.{name}.npy" for name in arrays}}


def prepare(case: Case, folder: Path, precision: str, tune: bool) -> tuple[Callable[[], object], Callable[[], float]]:
    """A step, and a function that gives its loss."""
    puzzle.seed(0)
    net, optimizer, size = case.build(), case.optimizer(), case.batchShape[0]
    data = case.randomData(case.batches * size)
    shape = list(net.dataShapeFrom(data.shape))
    cost = MSE() if case.classAxis is None else CrossEntropy(axis=case.classAxis)
    if case.classAxis is None:
        labels: np.ndarray = np.random.uniform(-1, 1, shape).astype(np.float32)
    else:
        labels = np.random.randint(shape.pop(case.classAxis), size=shape, dtype=np.int64)

    np.savez(folder / "batch.npz", data=data, labels=labels)
    recipe: dict[str, Any] = {"net": export(net, folder / "net"), "device": str(puzzle.currentDevice())}
    recipe |= {"precision": precision, "classAxis": case.classAxis}
    recipe |= {"optimizer": type(optimizer).__name__, "rates": optimizer.getAttrDict(), "batchsize": size}
    (folder / "recipe.json").write_text(json.dumps(recipe))

    if tune:
        net.optimizeForShape(case.batchShape)
    optimizer.setupOn(net)
    trainer = Trainer(net, cost, optimizer, batchsize=size, mixedPrecision=precision in MIXED and precision)
    batch = to_gpu(data), to_gpu(labels)
    shares = {Dropout: "p", MultiHeadAttention: "dropout"}
    dropouts = [(x, shares[type(x)]) for _, x in net._walk() if type(x) in shares]
    shuffles = case.isShuffled and case.batches == 1
    return droppingLater(lambda: trainer.train(*batch, random=shuffles), dropouts), cost.getError


def description() -> str:
    device = puzzle.currentDevice()
    return f"puzzle {puzzle.__version__} ({vectorInstructions() if device is puzzle.cpu() else device._model()})"


def main(name: str, folder: Path, precision: str, batchFactor: int = 1, graphs: int = 0) -> None:
    allowGraphs(bool(graphs))
    allowTF32(precision == "tf32")
    count, *sample = CASES[name].batchShape
    case = dataclasses.replace(CASES[name], batchShape=(batchFactor * count, *sample))
    memory = Memory() if puzzle.currentDevice() is puzzle.cpu() else GpuMemory()
    serve(*prepare(case, folder, precision, tune=True), memory, description())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
