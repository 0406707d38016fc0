from __future__ import annotations

import contextlib
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.arguments import oneOf
from puzzle.core.array import GPUArray, numbersIn, upload
from puzzle.core.nesting import isNest
from puzzle.errors import ModuleError
from puzzle.modules.pointwise import SameShapeModule
from puzzle.ops.pointwise import Convert
from puzzle.plan.trace import Array

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class DataType(StrEnum):
    """The types that `Cast` converts between."""

    float16 = "float16"
    float32 = "float32"
    float64 = "float64"


class Cast(SameShapeModule):
    """Converts data from `intype` to `outtype`, and the gradient back.

    `calcMode` sets both, since a net that is given one precision has nothing left to convert.
    """

    _rereadsInput = False
    _derivedAttributes = ("calctype",)

    def __init__(self, intype: DTypeLike, outtype: DTypeLike, name: str | None = None) -> None:
        super().__init__(name)
        self.intype, self.outtype = self._dataType("intype", intype), self._dataType("outtype", outtype)
        self.calctype = np.dtype(self.intype).type

    def forward(self, x: Array) -> Array:
        return Convert(np.dtype(self.outtype))(x)

    def checkGradType(self, dtype: Any) -> None:
        if not isinstance(dtype, list) and dtype != self.outtype:
            raise ModuleError(f"{self}: expected a gradient of type {self.outtype}, got {dtype}")

    def calcMode(self, T: DTypeLike) -> None:
        super().calcMode(T)
        self.intype = self.outtype = self._dataType("T", T)

    def _checkGradient(self, grad: Any) -> Any:
        if not isinstance(grad, GPUArray) and not isNest(grad):
            grad = upload(numbersIn(self, grad, ModuleError), np.dtype(self.outtype))
        return super()._checkGradient(grad)

    def _dataType(self, name: str, value: Any) -> DataType:
        with contextlib.suppress(TypeError):
            value = value if value is None else np.dtype(value).name
        return oneOf(self, name, value, DataType)
