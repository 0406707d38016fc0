"""New shapes for the same elements in logical order. The result is a view wherever the layout allows."""

import math
from collections.abc import Sequence

from puzzle.core.arguments import integers
from puzzle.core.array import Shape
from puzzle.core.notices import warnOnce
from puzzle.errors import ModuleError
from puzzle.modules.layer import Layer
from puzzle.ops import arrange
from puzzle.plan.trace import Array


class Reshaping(Layer):
    movesData = True
    movesGrad = True


class Flatten(Reshaping):
    """(N, ...) -> (N, the rest)."""

    def forward(self, x: Array) -> Array:
        return arrange.Reshape((0, -1))(x)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expect(len(shape) > 0, "(N, ...)", shape)
        return shape[0], math.prod(shape[1:])


class Reshape(Reshaping):
    """To a `shape` that includes the batch axis. A 0 copies that axis of the input, and one -1 takes the rest.

    With `showWarnings` it logs, once, if the batch axis changes.
    """

    def __init__(self, shape: Sequence[int], showWarnings: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.shape = integers(self, "shape", shape)
        if min(self.shape, default=0) < -1 or self.shape.count(-1) > 1:
            raise ModuleError(f"{self}: a shape has at most one -1 and no other negative size, got {shape}")
        self.showWarnings = showWarnings

    def forward(self, x: Array) -> Array:
        y: Array = arrange.Reshape(tuple(self.shape))(x)
        if self.showWarnings and y.shape[:1] != x.shape[:1]:
            warnOnce(self, "batch", f"it changes the batch axis: {x.shape} becomes {y.shape}")
        return y

    def dataShapeFrom(self, shape: Shape) -> Shape:
        with self._blamed():
            return arrange.Reshape(tuple(self.shape)).shapeFrom(shape)
