"""Sums and products of several arrays."""

from typing import Any

from puzzle.core.arguments import integer
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.rearrange import axisIndex
from puzzle.modules.layer import Layer, plainShapes
from puzzle.ops.pointwise import AddAll, MultiplyAll
from puzzle.ops.pool import SumAlong, WeightedSum
from puzzle.plan.trace import Array


class Combination(Layer):
    _takesLists = True

    def dataShapeFrom(self, shape: Any) -> Shape:
        shapes = self._expectList(shape)
        if len(set(shapes)) != 1:
            raise ModuleError(f"{self}: expected arrays of one shape, got {shapes}")
        return shapes[0]

    def gradShapeFrom(self, shape: Shape) -> list[Shape]:
        if self._inShapes is None:
            raise ModuleError(f"{self}: the number of its inputs is known only after a forward pass")
        return [tuple(shape)] * len(self._inShapes)


class Add(Combination):
    """The sum of a list of arrays of one shape. Each one's gradient is the given array itself."""

    movesGrad = True

    def forward(self, terms: list[Array]) -> Array:
        return AddAll()(*terms)


class Mul(Combination):
    """The elementwise product of a list of arrays of one shape."""

    def forward(self, factors: list[Array]) -> Array:
        return MultiplyAll()(*factors)


class Sum(Layer):
    """Sums an axis away. With `useWeights` it takes [data, weights], where the weights have data's axes up to that."""

    _takesLists = True

    def __init__(self, axis: int, useWeights: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.axis, self.useWeights = integer(self, "axis", axis), useWeights

    def forward(self, data: Any) -> Array:
        y: Array = WeightedSum()(*data) if self.useWeights else SumAlong(self.axis)(data)
        return y

    def dataShapeFrom(self, shape: Any) -> Shape:
        if not self.useWeights and isinstance(plainShapes(shape), list):
            raise ModuleError(f"{self}: expected one array, got a list of {len(shape)}")
        data, weights = self._expectList(shape, 2) if self.useWeights else (tuple(shape), None)
        with self._blamed():
            axis = axisIndex(self.axis, len(data))
        self._expect(weights in (None, data[: axis + 1]), [data, data[: axis + 1]], shape)
        return data[:axis] + data[axis + 1 :]
