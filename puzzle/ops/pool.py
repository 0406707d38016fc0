"""Pooling over windows, and over whole maps."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.broadcast import meanOverPositionsBackward, sumOver
from puzzle.kernels.pool_nd import avgPool, avgPoolBackward, maxPool, maxPoolBackward
from puzzle.kernels.window import WindowND
from puzzle.ops.op import Op, Spec, Target


class Pooling(Op):
    window: WindowND

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape[:2], *self.window.outputSize(x.shape[2:])), x.dtype)


class MaxPoolSaved(NamedTuple):
    mask: GPUArray
    depthMask: GPUArray | None
    shape: Shape


class MaxPool(Pooling):
    def forward(self, x: GPUArray) -> tuple[GPUArray, MaxPoolSaved]:
        y, mask, depthMask = maxPool(x, self.window)
        return y, MaxPoolSaved(mask, depthMask, x.shape)

    def backward(self, saved: MaxPoolSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(maxPoolBackward(dy, *saved, self.window))


class AvgPool(Pooling):
    includePad: bool

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return avgPool(x, self.window, self.includePad), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(avgPoolBackward(dy, shape, self.window, self.includePad))


class MeanOfMaps(Op):
    """(N, C, *spatial) -> (N, C), or (N, C, 1, ...) with `keepdims`."""

    keepdims: bool

    def infer(self, x: Spec | GPUArray) -> Spec:
        return Spec((*x.shape[:2], *[1] * (len(x.shape) - 2) * self.keepdims), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        means = sumOver(x, tuple(range(2, x.ndim)), 1 / math.prod(x.shape[2:]))
        return means.reshape(self.infer(x).shape), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(meanOverPositionsBackward(dy, shape))
