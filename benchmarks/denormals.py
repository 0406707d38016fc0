"""Denormal numbers must not slow the kernels down: each ratio should be near 1, and is at fault above 2."""

import statistics
from collections.abc import Callable

import numpy as np

import puzzle
from puzzle.gpuarray import to_gpu
from puzzle.modules import Conv2D, Linear
from puzzle.optimizers import Adam

Work = Callable[[], object]


def convolution(weight: float) -> Work:
    conv, data = Conv2D(64, 64, 3, pad=1), to_gpu(np.random.standard_normal((8, 64, 32, 32)).astype(np.float32))
    conv.W.fill(weight)
    return lambda: conv(data)


def adam(zeroGradients: int) -> Work:
    layer, optimizer = Linear(512, 512), Adam()
    optimizer.setupOn(layer)
    for var in layer.getVarTable():
        var.set(puzzle.Variable(var.data, grad=np.full(var.data.shape, 0.01, np.float32)))
    optimizer.update()
    for _ in range(zeroGradients):  # The running mean decays into the denormal range, and would stick there.
        optimizer.zeroGradParams()
        optimizer.update()
    return optimizer.update


def report(title: str, usual: Work, tiny: Work) -> None:
    turns = [[puzzle.timeKernel(work, looplength=50, log=False) for work in (usual, tiny)] for _ in range(15)]
    print(f"{title}: {statistics.median(slow / quick for quick, slow in turns):.2f}x the usual time")


if __name__ == "__main__":
    report("Convolution with weights of 1e-40", convolution(0.01), convolution(1e-40))
    report("Adam after 2000 zero gradients", adam(0), adam(2000))
