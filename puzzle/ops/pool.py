"""Pooling over windows and whole maps, and summing an axis away."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.broadcast import repeatTo, sumOver, weightedSum, weightedSumBackward
from puzzle.kernels.layout import emptyChannelsLast
from puzzle.kernels.pool import Mode, pool, poolBackward
from puzzle.kernels.rearrange import axisIndex, withSize
from puzzle.kernels.vector import multiply
from puzzle.kernels.window import Window
from puzzle.ops.op import Op, Spec, Target, putEach
from puzzle.ops.pointwise import Pair


class Pooling(Op):
    window: Window

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape[:2], *self.window.outputSize(x.shape[2:])), x.dtype)


class MaxPoolSaved(NamedTuple):
    mask: GPUArray | None
    depthMask: GPUArray | None
    shape: Shape


class MaxPool(Pooling):
    def forward(self, x: GPUArray) -> tuple[GPUArray, MaxPoolSaved]:
        y, mask, depthMask = pool(x, self.window, "max")
        return y, MaxPoolSaved(mask, depthMask, x.shape)

    def backward(self, saved: MaxPoolSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(poolBackward(dy, saved.shape, self.window, "max", saved.mask, saved.depthMask))


class AvgPool(Pooling):
    includePad: bool

    @property
    def mode(self) -> Mode:
        return "meanWithPad" if self.includePad else "mean"

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return pool(x, self.window, self.mode)[0], x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(poolBackward(dy, shape, self.window, self.mode))


class MeanOfMaps(Op):
    """(N, C, *spatial) -> (N, C), or (N, C, 1, ...) with `keepdims`."""

    keepdims: bool

    def infer(self, x: Spec | GPUArray) -> Spec:
        return Spec((*x.shape[:2], *[1] * (len(x.shape) - 2) * self.keepdims), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        means = sumOver(x, tuple(range(2, x.ndim)), 1 / math.prod(x.shape[2:]))
        return means.reshape(self.infer(x).shape), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        share = multiply(dy, 1 / math.prod(shape[2:])).reshape(*shape[:2], *[1] * len(shape[2:]))
        dx.put(repeatTo(share, shape, emptyChannelsLast))  # As the convolution before it wants.


class SumAlong(Op):
    axis: int

    def infer(self, x: Spec) -> Spec:
        axis = axisIndex(self.axis, len(x.shape))
        return Spec(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return sumOver(x, self.axis), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(repeatTo(dy.reshape(withSize(shape, self.axis, 1)), shape))


class WeightedSum(Op):
    """The weights have the leading axes of x, and the last of them is summed away."""

    def infer(self, x: Spec, weights: Spec) -> Spec:
        return SumAlong(len(weights.shape) - 1).infer(x)

    def forward(self, x: GPUArray, weights: GPUArray) -> tuple[GPUArray, Pair]:
        return weightedSum(x, weights), (x, weights)

    def backward(self, saved: Pair, dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, weightedSumBackward(dy, *saved))
