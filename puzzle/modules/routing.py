"""Modules that hand arrays on as they are. Device arrays of any type pass, such as indices or masks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.arguments import integer, wholeNumber
from puzzle.device.array import GPUArray, Shape, numbersIn, to_gpu
from puzzle.device.pool import MemoryPool
from puzzle.errors import ModuleError
from puzzle.kernels.vector import addAll
from puzzle.modules.layer import Layer, plainShapes
from puzzle.nesting import arraysIn, mapArrays, zerosLike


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
    _unreadByBackward = ("inData", "data")

    def updateData(self, data: Any) -> None:
        self.data = data

    def updateGrad(self, grad: Any) -> None:
        self.grad = grad

    def dataShapeFrom(self, shape: Any) -> Any:
        return shape

    def gradShapeFrom(self, shape: Any) -> Any:
        return shape


class Replicate(Router):
    """A list with the same array `times` over, as for a `Parallel`. The gradients are summed."""

    _takesLists = False
    _unreadByBackward = ("inData", "data")

    def __init__(self, times: int, name: str | None = None) -> None:
        super().__init__(name)
        self.times = wholeNumber(self, "times", times)

    def updateData(self, data: GPUArray) -> None:
        self.data = [data] * self.times

    def updateGrad(self, grad: list[GPUArray]) -> None:
        self.grad = sumGradients(grad)

    def dataShapeFrom(self, shape: Shape) -> list[Shape]:
        return [shape] * self.times

    def gradShapeFrom(self, shape: Any) -> Shape:
        return self._expectList(shape, self.times)[0]


class ToList(Router):
    """Makes nested lists one flat list. The gradient gets the nesting back."""

    movesGrad = True
    _unreadByBackward = ("inData", "data")

    def updateData(self, data: Any) -> None:
        self.data = list(arraysIn(data))

    def updateGrad(self, grad: list[GPUArray]) -> None:
        self.grad = _nestedAs(self._inShapes, iter(grad))

    def dataShapeFrom(self, shape: Any) -> list[Shape]:
        shape = plainShapes(shape)
        return [leaf for item in shape for leaf in self.dataShapeFrom(item)] if isinstance(shape, list) else [shape]


class Select(Router):
    """One item of a list. The others get a gradient of zeros."""

    _unreadByBackward = ("data",)

    def __init__(self, index: int, name: str | None = None) -> None:
        super().__init__(name)
        self.index = integer(self, "index", index)

    def updateData(self, data: list[Any]) -> None:
        self.data = data[self.index]

    def updateGrad(self, grad: Any) -> None:
        chosen = self.index % len(self.inData)
        self.grad = [grad if i == chosen else mapArrays(zerosLike, item) for i, item in enumerate(self.inData)]

    def dataShapeFrom(self, shape: Any) -> Any:
        shape = plainShapes(shape)
        if not isinstance(shape, list) or not -len(shape) <= self.index < len(shape):
            raise ModuleError(f"{self}: expected a list with an item {self.index}, got data of shape {shape}")
        return shape[self.index]


def _nestedAs(shapes: Any, items: Iterator[Any]) -> Any:
    return [_nestedAs(shape, items) for shape in shapes] if isinstance(shapes, list) else next(items)
