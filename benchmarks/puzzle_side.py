"""Trains a case with puzzle, after writing its layers, weights and batch to a folder for the peer."""

import json
import sys
from pathlib import Path

import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.worker import serve
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.kernels.cpu.library import compiler


def main(name: str, folder: Path) -> None:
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
    (folder / "recipe.json").write_text(json.dumps(recipe))

    net.optimizeForShape(data.shape)
    optimizer.setupOn(net)
    trainer, batch = Trainer(net, cost, optimizer, batchsize=len(data)), (to_gpu(data), to_gpu(labels))
    serve(
        lambda: trainer.train(*batch), cost.getError, f"puzzle {puzzle.__version__} ({compiler().vectorInstructions})"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
