"""Trains a case with puzzle, after writing its layers, weights and batch to a folder for the peer."""

import json
import sys
from pathlib import Path

import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.worker import Memory, serve
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import memoryPool, to_gpu
from puzzle.handlers import Trainer
from puzzle.kernels import allowTF32
from puzzle.kernels.cpu.library import compiler


class GpuMemory(Memory):
    def forgetSetUp(self) -> None:
        memoryPool.freeHeld()

    def peakBytes(self) -> int:
        import cupy

        return int(cupy.get_default_memory_pool().total_bytes())  # It shrinks only when told to.


def main(name: str, folder: Path, precision: str) -> None:
    device = puzzle.currentDevice()
    allowTF32(precision == "tf32")
    puzzle.seed(0)
    case = CASES[name]
    net, optimizer, cost = case.build(), case.optimizer(), CrossEntropy()
    data = np.random.standard_normal(case.batchShape).astype(np.float32)
    labels = np.random.randint(net.dataShapeFrom(data.shape)[1], size=len(data))

    np.savez(folder / "batch.npz", data=data, labels=labels)
    for index, layer in enumerate(net):
        for varName, var in layer.vars.items():
            np.save(folder / f"{index}.{varName}.npy", var.data.get())
    layers = [layer.getBlueprint() for layer in net]
    recipe = {"layers": layers, "optimizer": type(optimizer).__name__, "rates": optimizer.getAttrDict()}
    (folder / "recipe.json").write_text(json.dumps({**recipe, "device": str(device), "precision": precision}))

    net.optimizeForShape(data.shape)
    optimizer.setupOn(net)
    trainer = Trainer(net, cost, optimizer, batchsize=len(data), mixedPrecision=precision == "float16")
    batch, onCpu = (to_gpu(data), to_gpu(labels)), device is puzzle.cpu()
    description = f"puzzle {puzzle.__version__} ({compiler().vectorInstructions if onCpu else device._model()})"
    serve(lambda: trainer.train(*batch), cost.getError, Memory() if onCpu else GpuMemory(), description)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
