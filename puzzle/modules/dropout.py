import math
from typing import Any

import numpy as np

from puzzle.arguments import realNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.gpuarray import empty
from puzzle.kernels.broadcast import repeatTo
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise
from puzzle.kernels.random import RandomGenerator, globalRng, partOfBatch
from puzzle.modules.pointwise import PointwiseModule
from puzzle.modules.transient import Transient


@elementwise
def keepBelow(x: Value, rands: Value, partition: Value, gain: Value) -> Value:
    return x * (rands < partition) * gain


class Dropout(PointwiseModule):
    """In train mode y = x * (rands < partition) / (1 - p), which zeroes a share p of x. In eval mode y = x.

    `rands` is flat, in the logical order of x: uint32, or uint16 for float16. `slicing` confines the
    dropout to a slice of the flattened array.
    """

    rands: Any = Transient()
    _unreadByBackward = ("inData", "data")
    _dependsOnMode = True

    def __init__(
        self,
        p: float = 0.5,
        rng: RandomGenerator | None = globalRng,
        slicing: slice | None = None,
        inplace: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["rng"])
        self.p = realNumber(self, "p", p, below=1)
        self.rng = rng or globalRng
        self.slicing = self._checkSlice("slicing", slicing)
        self._setInplace(inplace)

    @property
    def partition(self) -> int:
        return int((1 - self.p) * np.iinfo(self._randsType()).max)

    def updateData(self, data: GPUArray) -> None:
        self.rands = None
        if self.train:
            self.rands = empty(math.prod(self._drawnShape(data.shape)), self._randsType())
            shaped = self.rands if partOfBatch.get() is None else self.rands.reshape(self._drawnShape(data.shape))
            self.rng.fillInteger(shaped)  # The shape shows where the batch lies.
        self.data = self._drop(data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._drop(grad)

    def _drop(self, array: GPUArray) -> GPUArray:
        if self.rands is None or not self.p:  # Even at p = 0, the largest of rands is not below the partition.
            return array
        rands = self.rands.reshape(self._drawnShape(array.shape))
        rands = rands if rands.shape == array.shape else repeatTo(rands, array.shape)
        return self._apply(keepBelow, self.slicing, array, rands, self._randsType()(self.partition), 1 / (1 - self.p))

    def _drawnShape(self, shape: Shape) -> Shape:
        return shape

    def _randsType(self) -> type[np.uint16] | type[np.uint32]:
        return np.uint16 if self.calctype == np.float16 else np.uint32


class Dropout2D(Dropout):
    """`Dropout` of whole maps of (N, C, H, W): `rands` has N * C values."""

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2)

    def _drawnShape(self, shape: Shape) -> Shape:
        return (*shape[:2], 1, 1)


class RandomDrop:
    """Dropout inside another layer: one mask, to apply to the data and later to its gradient."""

    def __init__(self, shape: Shape, p: float, batchAxis: int = 0) -> None:
        self._p, self._rands = p, empty(shape if p else 0, np.uint32)
        if p:
            globalRng._fill(self._rands, batchAxis)

    def __call__(self, array: GPUArray) -> GPUArray:
        partition = np.uint32((1 - self._p) * np.iinfo(np.uint32).max)
        return keepBelow(array, self._rands, partition, 1 / (1 - self._p)) if self._p else array
