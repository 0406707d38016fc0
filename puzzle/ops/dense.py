"""The fully connected layer."""

from typing import Any, NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels.dense import denseBackward
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul
from puzzle.ops.op import Op, Spec, Target, blendingOf, mayOverwrite


class DenseSaved(NamedTuple):
    x: GPUArray
    w: GPUArray
    y: GPUArray | None


class Dense(Op):
    """y = x w + b along the last axis of x, and perhaps a ReLU. With `transpose`, w is (outsize, insize)."""

    transpose: bool = False
    relu: bool = False

    blendsInto = (1, 2)

    def infer(self, x: Spec, w: Spec, b: Spec | None) -> Spec:
        return Spec((*x.shape[:-1], w.shape[0 if self.transpose else 1]), x.dtype)

    def forward(self, x: GPUArray, w: GPUArray, b: GPUArray | None) -> tuple[GPUArray, DenseSaved]:
        y = likeRows(matmul(asMatrix(x), w, transposeB=self.transpose, bias=b, relu=self.relu), x)
        return y, DenseSaved(x, w, y if self.relu else None)

    def backward(self, saved: DenseSaved, dy: GPUArray, dx: Target | None, dw: Any, db: Any) -> None:
        x, w, y = saved
        matrices = asMatrix(x), w, self.transpose, asMatrix(dy), None if y is None else asMatrix(y)
        sums = dw and dw.array, db and db.array, *blendingOf(dw, db)
        gradient = denseBackward(*matrices, dx is not None, *sums, mayOverwrite(dy))
        if dx is not None and gradient is not None:
            dx.put(likeRows(gradient, dy))


def asMatrix(array: GPUArray) -> GPUArray:
    """One row for each vector along the last axis."""
    return array if array.ndim == 2 else contiguous(array).reshape(-1, array.shape[-1])


def likeRows(matrix: GPUArray, array: GPUArray) -> GPUArray:
    """The reverse of `asMatrix(array)`, for rows of any length."""
    return matrix if array.ndim == 2 else matrix.reshape(*array.shape[:-1], matrix.shape[1])
