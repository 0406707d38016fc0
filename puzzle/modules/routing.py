"""Modules that hand arrays on as they are. Device arrays of any type pass, such as indices or masks."""

from typing import Any

import numpy as np

from puzzle.core.arguments import integer, wholeNumber
from puzzle.core.array import GPUArray, Shape, numbersIn, to_gpu
from puzzle.core.nesting import LISTS, Nest, arraysIn, isNest, leaves
from puzzle.core.pool import MemoryPool
from puzzle.errors import ModuleError
from puzzle.kernels.vector import addAll
from puzzle.modules.layer import Layer, plainShapes
from puzzle.modules.tracing import DryTrace
from puzzle.plan.trace import Array


class ConvertedIntegers(GPUArray):
    """Host integers as floats, which most layers want. They come along unrounded, for those that take indices."""

    __slots__ = ("_integers", "_version")

    def __init__(self, integers: GPUArray, dtype: np.dtype) -> None:
        super().__init__(integers.shape, dtype)
        with np.errstate(over="ignore"):  # An index need not fit in float16.
            self.set(integers)
        self._integers, self._version = integers, self._storage.version

    def copy(self, allocator: MemoryPool | None = None) -> GPUArray:
        return super().copy(allocator) if unconverted(self) is self else ConvertedIntegers(self._integers, self.dtype)


def unconverted(data: Any) -> Any:
    """The integers that a router made this array from, unless it was written to since; else the data itself."""
    return data._integers if isinstance(data, ConvertedIntegers) and data._storage.version == data._version else data


def asIndices(owner: object, given: Any) -> Any:
    """On the device in their own type, where any other input would become floats. A list is left to its checks."""
    if isinstance(given, Array):
        if isinstance(given.trace, DryTrace):  # It was given only a shape.
            return given.trace.inputsOf(given.shape, np.int32)
        if given.values is None or type(given.values) is GPUArray:
            return given
        given = given.values
    if type(given) is GPUArray:
        return given
    if isinstance(given, GPUArray) or (isinstance(given, LISTS) and isNest(given)):  # The middle test spares a call.
        return unconverted(given)
    return to_gpu(numbersIn(owner, given, ModuleError))


def sumGradients(terms: list[GPUArray]) -> GPUArray:
    """Those of an integer type are zeros that stand in for the gradient of indices."""
    return addAll([term for term in terms if term.dtype.kind == "f"] or terms)


class Router(Layer):
    movesData = True
    _takesLists = True

    def _checkType(self, what: str, dtype: Any) -> None:
        """The modules that compute with the arrays check them."""

    def _onDevice(self, array: Any) -> GPUArray:
        converts = not isinstance(array, GPUArray) and type(self).checkDataType is Layer.checkDataType
        if converts and (array := numbersIn(self, array, ModuleError)).dtype.kind in "iu":
            return ConvertedIntegers(to_gpu(array), np.dtype(self.calctype))
        return super()._onDevice(array)


class Identity(Router):
    """y = x, for an array or a list. It is the shortcut of a residual block, or a `Graph`'s bare input."""

    movesGrad = True

    def forward(self, x: Nest[Array]) -> Nest[Array]:
        return x

    def dataShapeFrom(self, shape: Nest[Shape]) -> Nest[Shape]:
        return shape

    def gradShapeFrom(self, shape: Nest[Shape]) -> Nest[Shape]:
        return shape


class Replicate(Router):
    """A list with the same array `times` over, as for a `Parallel`. The gradients are summed."""

    _takesLists = False

    def __init__(self, times: int, name: str | None = None) -> None:
        super().__init__(name)
        self.times = wholeNumber(self, "times", times)

    def forward(self, x: Array) -> list[Array]:
        return [x] * self.times

    def dataShapeFrom(self, shape: Shape) -> list[Shape]:
        return [shape] * self.times

    def gradShapeFrom(self, shape: Nest[Shape]) -> Shape:
        return self._expectList(shape, self.times)[0]


class ToList(Router):
    """Makes nested lists one flat list. The gradient gets the nesting back."""

    movesGrad = True

    def forward(self, x: Nest[Array]) -> list[Array]:
        return list(arraysIn(x))

    def dataShapeFrom(self, shape: Nest[Shape]) -> list[Shape]:
        return leaves(plainShapes(shape))


class Select(Router):
    """One item of a list. The others get a gradient of zeros."""

    def __init__(self, index: int, name: str | None = None) -> None:
        super().__init__(name)
        self.index = integer(self, "index", index)

    def forward(self, items: list[Nest[Array]]) -> Nest[Array]:
        return items[self.index]

    def dataShapeFrom(self, shape: Nest[Shape]) -> Nest[Shape]:
        shape = plainShapes(shape)
        if not isinstance(shape, list) or not -len(shape) <= self.index < len(shape):
            raise ModuleError(f"{self}: expected a list with an item {self.index}, got data of shape {shape}")
        return shape[self.index]
