"""Picking elements by their index or their rank."""

from typing import NamedTuple

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.indexing import lookUp, lookUpBackward, topK, topKBackward
from puzzle.kernels.rearrange import withSize
from puzzle.ops.op import Op, Spec, Target


class LookUp(Op):
    """table[indices], with zeros for -1. The caller checks their range. Unless it `learns`, the gradient is zero."""

    learns: bool = True

    blendsInto = (1,)

    def infer(self, indices: Spec, table: Spec) -> Spec:
        return Spec((*indices.shape, table.shape[1]), table.dtype)

    def forward(self, indices: GPUArray, table: GPUArray) -> tuple[GPUArray, GPUArray]:
        return lookUp(table, indices), indices

    def backward(self, indices: GPUArray, dy: GPUArray, _: Target | None, dtable: Target | None) -> None:
        if dtable is not None:
            picked = slice(None if self.learns else 0)
            lookUpBackward(dy[picked], indices[picked], dtable.array, dtable.scale, dtable.momentum)


class TopKSaved(NamedTuple):
    indices: GPUArray
    shape: Shape


class TopK(Op):
    """The `count` largest values along an axis, in ascending order."""

    count: int
    axis: int

    def infer(self, x: Spec) -> Spec:
        return Spec(withSize(x.shape, self.axis, self.count), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, TopKSaved]:
        y, indices = topK(x, self.count, self.axis)
        return y, TopKSaved(indices, x.shape)

    def backward(self, saved: TopKSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(topKBackward(dy, *saved, self.axis))
