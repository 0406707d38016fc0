"""Fully connected layers."""

import math
from typing import Any, NamedTuple

from puzzle.core.array import GPUArray, allocate, permuted
from puzzle.kernels.broadcast import addBroadcast, repeatTo, sumOver
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import batchedMatmul, matmul, reluAndBiasBackward, sumColumns
from puzzle.kernels.portable import widened
from puzzle.kernels.vector import wherePositive
from puzzle.kernels.weight_cache import WeightCache
from puzzle.ops.op import Op, Spec, Target, mayOverwrite


class DenseSaved(NamedTuple):
    x: GPUArray
    w: GPUArray
    y: GPUArray | None


class Dense(Op):
    """y = x w + b along the last axis of x, and perhaps a ReLU. With `transpose`, w is (outsize, insize).

    A `cache` may keep w at half its width, where that loses nothing.
    """

    transpose: bool = False
    relu: bool = False

    blendsInto = (1, 2)

    def infer(self, x: Spec, w: Spec, b: Spec | None, cache: None = None) -> Spec:
        return Spec((*x.shape[:-1], w.shape[0 if self.transpose else 1]), x.dtype)

    def forward(
        self, x: GPUArray, w: GPUArray, b: GPUArray | None, cache: WeightCache | None = None
    ) -> tuple[GPUArray, DenseSaved]:
        y = likeRows(matmul(asMatrix(x), w, transposeB=self.transpose, bias=b, relu=self.relu, cache=cache), x)
        return y, DenseSaved(x, w, y if self.relu else None)

    def backward(
        self, saved: DenseSaved, dy: GPUArray, dx: Target | None, dw: Target | None, db: Target | None, *_: None
    ) -> None:
        (x, w, y), gradient = saved, contiguous(asMatrix(dy))
        if y is not None:
            passed = gradient if mayOverwrite(dy) else allocate(gradient.shape, dy.dtype)
            if db is None:
                wherePositive(gradient, asMatrix(y), out=passed)
            else:
                reluAndBiasBackward(gradient, asMatrix(y), passed, db.array, db.scale, db.momentum)
            gradient = passed
        elif db is not None:
            sumColumns(gradient, db.array, alpha=db.scale, beta=db.momentum)
        if dx is not None:
            dx.put(likeRows(matmul(gradient, w, transposeB=not self.transpose), dy))
        if dw is not None:
            factors = (gradient, asMatrix(x)) if self.transpose else (asMatrix(x), gradient)
            matmul(*factors, dw.array, transposeA=True, alpha=dw.scale, beta=dw.momentum)

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return math.prod((*result.shape, operands[0].shape[-1]))


def asMatrix(array: GPUArray) -> GPUArray:
    """One row for each vector along the last axis."""
    return array if array.ndim == 2 else contiguous(array).reshape(-1, array.shape[-1])


def likeRows(matrix: GPUArray, array: GPUArray) -> GPUArray:
    """The reverse of `asMatrix(array)`, for rows of any length."""
    return matrix if array.ndim == 2 else matrix.reshape(*array.shape[:-1], matrix.shape[1])


Operands = tuple[GPUArray, GPUArray | None, GPUArray | None]


class GroupDense(Op):
    """y[n, g] = x[n, g] w[g] + b[g], where w or b may be None. An operand with one group serves all the `groups`.

    With `groupsFirst`, x and y are (groups, N, size). With `transpose`, w is (groups, outsize, insize).
    """

    groups: int
    groupsFirst: bool
    transpose: bool

    def infer(self, x: Spec, w: Spec | None, b: Spec | None) -> Spec:
        leading = (self.groups, x.shape[1]) if self.groupsFirst else (x.shape[0], self.groups)
        return Spec((*leading, x.shape[2] if w is None else w.shape[1 if self.transpose else 2]), x.dtype)

    def forward(self, x: GPUArray, w: GPUArray | None, b: GPUArray | None) -> tuple[GPUArray, Operands]:
        y = self._forEach(self._swapped(x))
        if w is not None:
            y = batchedMatmul(y, self._forEach(w), transposeB=self.transpose)
        if b is not None:
            y = addBroadcast(y, b[:, None])
        return contiguous(self._swapped(y)), (x, w, b)

    def backward(self, saved: Operands, dy: GPUArray, dx: Target | None, dw: Target | None, db: Target | None) -> None:
        x, w, b = saved
        if dx is not None:
            gradient = self._swapped(dy)
            if w is not None:
                gradient = batchedMatmul(gradient, self._forEach(w), transposeB=not self.transpose)
            dx.put(contiguous(self._swapped(self._summedFor(self._swapped(x), gradient))))
        dy = self._swapped(widened(dy))  # Sums may overflow float16.
        if w is not None and dw is not None:
            pair = self._forEach(self._swapped(widened(x))), dy
            dw.put(self._summedFor(w, batchedMatmul(*pair[:: -1 if self.transpose else 1], transposeA=True)))
        if b is not None and db is not None:
            db.put(sumOver(dy, 1 if len(b) == self.groups else (0, 1)).reshape(b.shape))

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return 0 if operands[1] is None else Dense()._multiplyAdds(result, *operands)

    def _swapped(self, array: GPUArray) -> GPUArray:
        """Between the caller's order of axes and (groups, N, size)."""
        return array if self.groupsFirst else permuted(array, (1, 0, 2))

    def _forEach(self, array: GPUArray) -> GPUArray:
        return array if len(array) == self.groups else repeatTo(array, (self.groups, *array.shape[1:]))

    def _summedFor(self, operand: GPUArray, gradient: GPUArray) -> GPUArray:
        """The reverse of `_forEach(operand)`."""
        return gradient if len(operand) == self.groups else sumOver(gradient, 0)[None]
