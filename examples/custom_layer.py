"""Writes a layer with its own backward pass, checks its gradients, and trains it to tell two spirals apart."""

import numpy as np

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import GPUArray, to_gpu
from puzzle.handlers import Trainer
from puzzle.modules import Linear, Module
from puzzle.optimizers import Adam


class RadialBasis(Module):
    """Nearness to learned centres: y[n, k] = exp(-|x[n] - centres[k]|^2). Shapes: (N, insize) -> (N, outsize)."""

    centres: GPUArray

    def __init__(self, insize: int, outsize: int, name: str | None = None) -> None:
        super().__init__(name)
        self.setVar("centres", puzzle.Variable(np.random.randn(outsize, insize).astype(np.float32)))

    def updateData(self, data: GPUArray) -> None:
        self.data = to_gpu(np.exp(-np.sum((data.get()[:, None] - self.centres.get()) ** 2, axis=2)))

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = to_gpu(-self.pulls(grad).sum(axis=1))

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        if (total := self.vars["centres"].grad) is not None:
            total.set(momentum * total.get() + scale * self.pulls(grad).sum(axis=0))

    def pulls(self, grad: GPUArray) -> np.ndarray:
        """Each sample's gradient for each centre, as (N, outsize, insize). The sample itself gets the opposite."""
        offsets = self.inData.get()[:, None] - self.centres.get()
        return np.asarray(2 * offsets * (grad.get() * self.data.get())[..., None])


def spirals(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels, radii = np.random.randint(2, size=count), np.random.uniform(0.5, 4, count)
    angles = 2 * radii + np.pi * labels
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]) + np.random.normal(0, 0.1, (count, 2))
    return points.astype(np.float32), labels


puzzle.seed(0)
net, cost = Sequential().append(RadialBasis(2, 32)).append(Linear(32, 2)), CrossEntropy()
print(puzzle.gradientCheck(net, *spirals(4), cost))

optimizer = Adam(0.05)
optimizer.setupOn(net)
print(Trainer(net, cost, optimizer, batchsize=32).fit(*spirals(1000), epochs=12, validation=spirals(500)))
