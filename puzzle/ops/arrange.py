"""Moving and picking elements, without arithmetic."""

import math
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from puzzle.core.access import isContiguous
from puzzle.core.array import GPUArray, Shape, permuted
from puzzle.errors import ArrayError
from puzzle.kernels.indexing import lookUp, lookUpBackward, topK, topKBackward
from puzzle.kernels.layout import contiguous, copied, isDense
from puzzle.kernels.rearrange import (
    Piece,
    concatenate,
    joinedShape,
    pad,
    paddedShape,
    split,
    splitShapes,
    unpad,
    withSize,
)
from puzzle.ops.op import Op, Spec, Target, mayOverwrite, putEach
from puzzle.ops.pointwise import Span
from puzzle.ops.ranges import keepingRange


class Reshape(Op):
    """The same elements in logical order. In `shape`, a 0 copies that axis of the input, and one -1 takes the rest."""

    shape: Shape

    def infer(self, x: Spec | GPUArray) -> Spec:
        copied = [axis for axis, size in enumerate(self.shape) if size == 0]
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        inferred, remainder = divmod(rest, math.prod(size for size in self.shape if size > 0))
        if max(copied, default=-1) >= len(x.shape) or remainder or (inferred != 1 and -1 not in self.shape):
            raise ArrayError(f"expected data that can take the shape {self.shape}, got {x.shape}")
        sizes = (x.shape[axis] if size == 0 else size for axis, size in enumerate(self.shape))
        return Spec(tuple(inferred if size < 0 else size for size in sizes), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return contiguous(x).reshape(self.infer(x).shape), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(contiguous(dy).reshape(shape))


class Join(Op):
    axis: int

    def infer(self, *parts: Spec) -> Spec:
        return Spec(joinedShape([part.shape for part in parts], self.axis), parts[0].dtype)

    def forward(self, *parts: GPUArray) -> tuple[GPUArray, list[int]]:
        return concatenate(parts, self.axis), [part.shape[self.axis] for part in parts]

    def backward(self, sizes: list[int], dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, split(dy, sizes, self.axis))


class Cut(Op):
    """Into copies of the given `sizes` along an axis."""

    axis: int
    sizes: Shape

    def infer(self, x: Spec) -> list[Spec]:
        return [Spec(shape, x.dtype) for shape in splitShapes(x.shape, self.sizes, self.axis)]

    def forward(self, x: GPUArray) -> tuple[list[GPUArray], None]:
        return split(x, self.sizes, self.axis), None

    def backward(self, saved: None, dy: list[GPUArray], dx: Target) -> None:
        dx.put(concatenate(dy, self.axis))


class Permute(Op):
    """A C-contiguous copy, whose axis i is axis `order[i]` of x. If it `mayShare`, a view in a kernel's layout does."""

    order: Shape
    mayShare: bool = False

    @property
    def inverse(self) -> "Permute":
        return Permute(tuple(sorted(range(len(self.order)), key=self.order.__getitem__)), self.mayShare)

    def infer(self, x: Spec) -> Spec:
        return Spec(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, None]:
        y = self._permuted(x)
        y._storage.pinned |= y._storage is x._storage  # An in-place module must not reach x through it.
        return keepingRange(y, x), None

    def backward(self, saved: None, dy: GPUArray, dx: Target) -> None:
        dx.put(self.inverse._permuted(dy))

    def _copying(self) -> Op:
        return Permute(self.order)

    def _permuted(self, x: GPUArray) -> GPUArray:
        view = permuted(x, self.order)
        if self.mayShare and isDense(view):
            return view
        return view.copy() if isContiguous(view) else contiguous(view)


class TakePart(Op):
    """A copy of x[index]. Each slice of the index is given as a `Span`."""

    parts: tuple[Span | int | EllipsisType, ...]

    @property
    def index(self) -> tuple[slice | int | EllipsisType | None, ...]:
        return tuple(slice(*part) if isinstance(part, tuple) else part for part in self.parts)

    def infer(self, x: Spec) -> Spec:
        return Spec(np.broadcast_to(False, x.shape)[self.index].shape, x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return copied(x[self.index]), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx._putPiece(Piece(dy, self.index, shape))


class Pad(Op):
    """Adds (before, after) to each axis from 2 on: of the value `fill`, or with None of a mirror image."""

    margins: tuple[tuple[int, int], ...]
    fill: float | None = 0.0

    def infer(self, x: Spec) -> Spec:
        return Spec(paddedShape(x.shape, self.margins), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, None]:
        return pad(x, self.margins, self.fill), None

    def backward(self, saved: None, dy: GPUArray, dx: Target) -> None:
        mirrors = self.fill is None
        dx.put(unpad(copied(dy) if mirrors and not mayOverwrite(dy) else dy, self.margins, mirrors))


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
