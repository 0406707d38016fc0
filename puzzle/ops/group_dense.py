"""A fully connected layer for each group."""

from puzzle.core.array import GPUArray, permuted
from puzzle.kernels.broadcast import addBroadcast, repeatTo, sumOver
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.portable import widened
from puzzle.ops.op import Op, Spec, Target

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

    def _swapped(self, array: GPUArray) -> GPUArray:
        """Between the caller's order of axes and (groups, N, size)."""
        return array if self.groupsFirst else permuted(array, (1, 0, 2))

    def _forEach(self, array: GPUArray) -> GPUArray:
        return array if len(array) == self.groups else repeatTo(array, (self.groups, *array.shape[1:]))

    def _summedFor(self, operand: GPUArray, gradient: GPUArray) -> GPUArray:
        """The reverse of `_forEach(operand)`."""
        return gradient if len(operand) == self.groups else sumOver(gradient, 0)[None]
