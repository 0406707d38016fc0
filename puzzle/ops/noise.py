"""Random numbers, and dropout by them."""

from typing import NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.broadcast import repeatTo
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import broadcast
from puzzle.kernels.portable import asType
from puzzle.kernels.random import drawIntegers
from puzzle.kernels.vector import add, keepBelow, multiply
from puzzle.ops.op import Op, Spec, Target
from puzzle.ops.pointwise import Span, confined


def maskSpec(x: Spec | GPUArray, wholeMaps: bool) -> Spec:
    """Of the integers that decide for each element of x, or for each of its maps."""
    shape: Shape = (*x.shape[:2], *[1] * len(x.shape[2:])) if wholeMaps else x.shape
    return Spec(shape, np.dtype(np.uint16 if x.dtype == np.float16 else np.uint32))


class DrawMask(Op):
    """Integers for `Drop` of x: the draw of a given number, from the generator with this `key`."""

    key: int
    wholeMaps: bool = False

    def infer(self, x: Spec, draw: Spec) -> Spec:
        return maskSpec(x, self.wholeMaps)

    def forward(self, x: GPUArray, draw: GPUArray | int) -> tuple[GPUArray, None]:
        return drawIntegers(self.key, draw, *maskSpec(x, self.wholeMaps)), None


def partitionFor(p: float, dtype: np.dtype) -> np.integer:
    partition: np.integer = dtype.type(int((1 - p) * (256**dtype.itemsize - 1)))
    return partition


class NoiseSaved(NamedTuple):
    rands: GPUArray  # Dropout's are flat,
    shape: Shape  # and this is their own shape.


@elementwise
def isDropped(rands: Value, partition: Value) -> Value:
    return rands >= partition


class Drop(Op):
    """y = x * (rands < partition) / (1 - p), which zeroes a share p of x, or of a `span` of it."""

    p: float
    span: Span = None
    partition: int | None = None  # By default it follows from p.

    def forward(self, x: GPUArray, rands: GPUArray) -> tuple[GPUArray, NoiseSaved]:
        saved = NoiseSaved(rands.ravel(), rands.shape)
        return self._masked(x, saved), saved

    def backward(self, saved: NoiseSaved, dy: GPUArray, dx: Target, _: None) -> None:
        dx.put(self._masked(dy, saved))

    def _masked(self, array: GPUArray, saved: NoiseSaved) -> GPUArray:
        if not self.p:  # Even then, the largest of rands is not below the partition.
            return array
        rands = saved.rands.reshape(saved.shape)
        partition = partitionFor(self.p, rands.dtype) if self.partition is None else rands.dtype.type(self.partition)
        if rands.shape != array.shape and self.span is None:  # Of whole maps, so each is decided once.
            dropped = asType(isDropped(rands, partition), array.dtype)
            return keepBelow(array, broadcast(dropped, array.shape), 1, 1 / (1 - self.p))  # type: ignore[no-any-return]
        rands = rands if rands.shape == array.shape else repeatTo(rands, array.shape)
        return confined(keepBelow, self.span, array, rands, partition, 1 / (1 - self.p))


class Inject(Op):
    """y = x * rands if it `multiplies`, else x + rands; on a `span` of the flattened array or on all of it."""

    multiplies: bool
    span: Span = None

    def forward(self, x: GPUArray, rands: GPUArray) -> tuple[GPUArray, NoiseSaved]:
        return confined(multiply if self.multiplies else add, self.span, x, rands), NoiseSaved(rands, rands.shape)

    def backward(self, saved: NoiseSaved, dy: GPUArray, dx: Target, _: None) -> None:
        dx.put(confined(multiply, self.span, dy, saved.rands) if self.multiplies else dy)
