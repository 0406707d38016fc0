"""Summing an axis away."""

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.broadcast import repeatTo, sumOver, weightedSum, weightedSumBackward
from puzzle.kernels.rearrange import axisIndex, withSize
from puzzle.ops.op import Op, Spec, Target
from puzzle.ops.targets import putEach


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

    def forward(self, x: GPUArray, weights: GPUArray) -> tuple[GPUArray, tuple[GPUArray, GPUArray]]:
        return weightedSum(x, weights), (x, weights)

    def backward(self, saved: tuple[GPUArray, GPUArray], dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, weightedSumBackward(dy, *saved))
