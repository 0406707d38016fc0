from typing import Any

import numpy as np

from puzzle.arguments import realNumber
from puzzle.device.array import GPUArray
from puzzle.gpuarray import empty
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise
from puzzle.kernels.random import RandomGenerator, globalRng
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
            self.rands = empty(data.size, self._randsType())
            self.rng.fillInteger(self.rands)
        self.data = self._drop(data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._drop(grad)

    def _drop(self, array: GPUArray) -> GPUArray:
        if self.rands is None:
            return array
        partition = self._randsType()(self.partition)
        return self._apply(keepBelow, self.slicing, array, self.rands.reshape(array.shape), partition, 1 / (1 - self.p))

    def _randsType(self) -> type[np.uint16] | type[np.uint32]:
        return np.uint16 if self.calctype == np.float16 else np.uint32
