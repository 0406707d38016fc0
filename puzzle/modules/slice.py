from typing import Any, Self

import numpy as np

from puzzle.device.array import GPUArray, Shape, basicIndex
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.modules.layer import Layer


class Slice(Layer):
    """A copy of x[slc], for integers and slices. `Slice()[:, 1:-1]` sets `slc` and returns the module."""

    _unreadByBackward = ("inData", "data")
    __iter__ = None  # Or Python would iterate by `__getitem__`, for ever.

    def __init__(self, slc: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self.slc = None if slc is None else self._checked(slc)

    def __getitem__(self, slc: Any) -> Self:
        self.slc = self._checked(slc)
        return self

    def updateData(self, data: GPUArray) -> None:
        self.data = data[self.slc].copy()

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = zeros(self._inShapes, grad.dtype)
        self.grad[self.slc] = grad

    def dataShapeFrom(self, shape: Shape) -> Shape:
        if self.slc is None:
            raise ModuleError(f"{self}: it has no slice yet; give it one as in Slice()[:, 1:-1]")
        try:
            return tuple(np.broadcast_to(False, shape)[basicIndex(self.slc)].shape)
        except (IndexError, TypeError, ValueError) as error:
            raise ModuleError(f"{self}: expected data that has the part {self.slc}, got {shape}: {error}") from None

    def _checked(self, slc: Any) -> tuple[Any, ...]:
        parts = tuple(slc) if isinstance(slc, tuple | list) else (slc,)
        with self._blamed():
            basicIndex(parts)
        return parts
