from enum import StrEnum
from typing import ClassVar

from puzzle.core.arguments import oneOf, wholeNumber
from puzzle.core.array import Shape
from puzzle.modules.layer import SingleOpLayer
from puzzle.ops.resample import Upsample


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
