"""Fixed arithmetic on each element, or on its gradient."""

from __future__ import annotations

import contextlib
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.arguments import anyNumber, oneOf, realNumber
from puzzle.core.array import GPUArray, Shape, numbersIn, upload
from puzzle.core.nesting import isNest
from puzzle.errors import ModuleError
from puzzle.kernels.scaling import lossScale
from puzzle.modules.layer import SameShapeLayer
from puzzle.ops.pointwise import Affine, Convert, Penalize
from puzzle.plan.trace import Array

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class MulAddConst(SameShapeLayer):
    """y = a * x + b, for two fixed numbers."""

    _rereadsInput = False

    def __init__(self, a: float = 1.0, b: float = 0.0, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.a, self.b = anyNumber(self, "a", a), anyNumber(self, "b", b)
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return Affine()(x, self.a, self.b)


class DataType(StrEnum):
    """The types that `Cast` converts between."""

    float16 = "float16"
    float32 = "float32"
    float64 = "float64"


class Cast(SameShapeLayer):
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


class PenaltyMode(StrEnum):
    """What `Penalty` charges for: the sum of |x|, or half the sum of x^2."""

    l1 = "l1"
    l2 = "l2"


class Penalty(SameShapeLayer):
    """y = x, with a gradient as if the error also had weight / N times the sum of |x|, or of x^2 / 2.

    The reported error does not include that term, so `gradientCheck` leaves it out.
    """

    gradUsesOutData = True
    movesData = True
    _readsOutput = True
    _rereadsInput = False

    def __init__(self, mode: PenaltyMode | str = "l1", weight: float = 1e-2, name: str | None = None) -> None:
        super().__init__(name)
        self.mode = oneOf(self, "mode", mode, PenaltyMode)
        self.weight = realNumber(self, "weight", weight)

    def forward(self, x: Array) -> Array:
        return Penalize(self.mode != PenaltyMode.l1)(x, -self.weight / max(len(x), 1), lossScale.get())

    def _checkShape(self, shape: Shape) -> None:
        self._expect(len(shape) > 0, "(N, ...)", shape)
