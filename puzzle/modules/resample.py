"""Layers that read maps on another grid."""

from collections.abc import Sequence
from enum import StrEnum
from typing import ClassVar

from puzzle.core.arguments import integers, oneOf, several, wholeNumber
from puzzle.core.array import Shape
from puzzle.core.nesting import Nest
from puzzle.modules.layer import Layer, SingleOpLayer
from puzzle.ops.resample import Upsample, Warp
from puzzle.plan.trace import Array


class UpsampleMode(StrEnum):
    """How an upsampling layer fills in between the values that it has."""

    nearest = "nearest"
    linear = "linear"


class UpsampleND(SingleOpLayer):
    """Enlarges every map by a whole `scale`. "linear" aligns the corners: output i reads i (in - 1) / (out - 1)."""

    _rank: ClassVar[int]

    def __init__(self, scale: int = 2, mode: UpsampleMode | str = "nearest", name: str | None = None) -> None:
        super().__init__(name)
        self.scale, self.mode = wholeNumber(self, "scale", scale), oneOf(self, "mode", mode, UpsampleMode)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (*shape[:2], *(size // self.scale for size in shape[2:]))

    def _op(self, shape: Shape) -> Upsample:
        self._expectMaps(shape, self._rank)
        return Upsample(self.scale, self.mode != UpsampleMode.nearest)


class Upsample2D(UpsampleND):
    """Of (N, C, H, W), as `UpsampleND` describes."""

    _rank = 2


class Upsample3D(UpsampleND):
    """Of (N, C, D, H, W), as `UpsampleND` describes."""

    _rank = 3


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

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        images, theta = self._expectList(shape, 2)
        self._expectMaps(images, 2, self.shape[0] if self.shape else None)
        self._expect(theta == (images[0], 2, 3) and 0 not in images[1:], "[(N, C, H, W), (N, 2, 3)]", shape)
        return (images[0], *(self.shape or images[1:]))

    def gradShapeFrom(self, shape: Shape) -> Nest[Shape]:
        return [tuple(shape), (shape[0], 2, 3)] if self.shape is None else super().gradShapeFrom(shape)
