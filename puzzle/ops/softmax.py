"""Scores as probabilities."""

from puzzle.core.array import GPUArray
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.ops.activation import OutputSaved
from puzzle.ops.op import Op, Target
from puzzle.ops.ranges import asProbabilities


class Softmax(Op):
    """Over axis 1."""

    def forward(self, x: GPUArray) -> tuple[GPUArray, OutputSaved]:
        y = asProbabilities(softmax(x), "SoftMax")
        return y, OutputSaved(y)

    def backward(self, saved: OutputSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(softmaxBackward(saved.y, dy))
