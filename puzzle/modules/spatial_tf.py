from collections.abc import Sequence
from typing import Any

from puzzle.core.arguments import integers, several
from puzzle.core.array import Shape
from puzzle.modules.layer import Layer
from puzzle.ops.resample import Warp
from puzzle.plan.trace import Array


class SpatialTf(Layer):
    """A spatial transformer: the pixel at (u, v) is read bilinearly from theta (u, v, 1), and is zero outside.

    Shapes: [images (N, C, H, W), theta (N, 2, 3)] -> (N, C, H, W), or (N, *shape) for a `shape` (C, H', W').
    u runs along the width. Both go from -1 at the centre of the first pixel to 1 at that of the last.
    """

    _takesLists = True

    def __init__(self, shape: Sequence[int] | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self.shape = None if shape is None else several(self, "shape", integers(self, "shape", shape), 3)

    def forward(self, data: list[Array]) -> Array:
        return Warp(tuple(self.shape[-2:]) if self.shape else None)(*data)

    def dataShapeFrom(self, shape: Any) -> Shape:
        images, theta = self._expectList(shape, 2)
        self._expectMaps(images, 2, self.shape[0] if self.shape else None)
        self._expect(theta == (images[0], 2, 3) and 0 not in images[1:], "[(N, C, H, W), (N, 2, 3)]", shape)
        return (images[0], *(self.shape or images[1:]))

    def gradShapeFrom(self, shape: Shape) -> Any:
        return [tuple(shape), (shape[0], 2, 3)] if self.shape is None else super().gradShapeFrom(shape)
