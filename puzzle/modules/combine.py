"""Summing, multiplying and joining arrays, and cutting them apart."""

from collections.abc import Sequence
from typing import Any

from puzzle.core.arguments import integer, integers, several, wholeNumber
from puzzle.core.array import Shape
from puzzle.core.nesting import Nest
from puzzle.errors import ModuleError
from puzzle.kernels.rearrange import axisIndex, splitShapes, withSize
from puzzle.modules.layer import Layer, plainShapes
from puzzle.ops.arrange import Cut, Join, Pad
from puzzle.ops.pointwise import AddAll, MultiplyAll
from puzzle.ops.pool import SumAlong, WeightedSum
from puzzle.plan.trace import Array


class Combination(Layer):
    _takesLists = True

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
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

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        if not self.useWeights and isinstance(plainShapes(shape), list):
            raise ModuleError(f"{self}: expected one array, got a list of {len(shape)}")
        data, weights = self._expectList(shape, 2) if self.useWeights else (plainShapes(shape), None)
        result = self._shapeAfter(SumAlong(self.axis), data)
        leading = data[: self.axis % len(data) + 1]
        self._expect(weights in (None, leading), [data, leading], shape)
        return result


class AlongAxis(Layer):
    _rereadsInput = False

    def __init__(self, axis: int, name: str | None = None) -> None:
        super().__init__(name)
        self.axis = integer(self, "axis", axis)


class Concat(AlongAxis):
    """Joins a list of arrays along an axis."""

    _takesLists = True

    def forward(self, parts: list[Array]) -> Array:
        return Join(self.axis)(*parts)

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        return self._shapeAfter(Join(self.axis), *self._expectList(shape))


class Split(AlongAxis):
    """Cuts an array along an axis into a list. `sections` are the parts' sizes, and add up to the whole."""

    def __init__(self, axis: int, sections: Sequence[int], name: str | None = None) -> None:
        super().__init__(axis, name)
        sizes = integers(self, "sections", sections)
        self.sections = several(self, "sections", sizes, len(sizes) or 1, least=0)

    def forward(self, x: Array) -> Any:
        return Cut(self.axis, tuple(self.sections))(x)

    def dataShapeFrom(self, shape: Shape) -> list[Shape]:
        with self._blamed():
            return splitShapes(shape, self.sections, self.axis)

    def gradShapeFrom(self, shape: Nest[Shape]) -> Shape:
        return self._shapeAfter(Join(self.axis), *self._expectList(shape, len(self.sections)))


class Tile(AlongAxis):
    """Repeats the whole array `times` along an axis."""

    def __init__(self, axis: int, times: int, name: str | None = None) -> None:
        super().__init__(axis, name)
        self.times = wholeNumber(self, "times", times)

    def forward(self, x: Array) -> Array:
        return Join(self.axis)(*[x] * self.times)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        return self._shapeAfter(Join(self.axis), *[shape] * self.times)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        with self._blamed():
            return withSize(shape, self.axis, shape[axisIndex(self.axis, len(shape))] // self.times)


class DepthConcat(Layer):
    """Joins a list of (N, C, H, W) along the maps, each centred among zeros of the largest H and W."""

    movesData = True
    _takesLists = True
    _rereadsInput = False

    def forward(self, parts: list[Array]) -> Array:
        whole = self.dataShapeFrom([part.shape for part in parts])
        return Join(1)(*(Pad(_margins(part.shape, whole))(part) for part in parts))

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        shapes = self._expectList(shape)
        self._expect(all(len(x) == 4 and x[0] == shapes[0][0] for x in shapes), "(N, C, H, W), with one N", shapes)
        _, maps, heights, widths = zip(*shapes, strict=True)
        return shapes[0][0], sum(maps), max(heights), max(widths)


def _margins(shape: Shape, whole: Shape) -> tuple[tuple[int, int], ...]:
    return tuple(((big - size) // 2, (big - size + 1) // 2) for size, big in zip(shape[2:], whole[2:], strict=True))
