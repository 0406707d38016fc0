from enum import StrEnum
from typing import ClassVar

from puzzle.arguments import oneOf, wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.kernels.resample import upsampleLinear, upsampleLinearBackward, upsampleNearest, upsampleNearestBackward
from puzzle.modules.layer import Layer


class UpsampleMode(StrEnum):
    """How an upsampling layer fills in between the values that it has."""

    nearest = "nearest"
    linear = "linear"


class UpsampleND(Layer):
    """Enlarges every map by a whole `scale`. "linear" aligns the corners: output i reads i (in - 1) / (out - 1)."""

    _unreadByBackward = ("inData", "data")
    _rank: ClassVar[int]

    def __init__(self, scale: int = 2, mode: UpsampleMode | str = "nearest", name: str | None = None) -> None:
        super().__init__(name)
        self.scale, self.mode = wholeNumber(self, "scale", scale), oneOf(self, "mode", mode, UpsampleMode)

    def updateData(self, data: GPUArray) -> None:
        self.data = (upsampleNearest if self.mode == UpsampleMode.nearest else upsampleLinear)(data, self.scale)

    def updateGrad(self, grad: GPUArray) -> None:
        reverse = upsampleNearestBackward if self.mode == UpsampleMode.nearest else upsampleLinearBackward
        self.grad = reverse(grad, self.scale)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, self._rank)
        return (*shape[:2], *(size * self.scale for size in shape[2:]))

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (*shape[:2], *(size // self.scale for size in shape[2:]))


class Upsample2D(UpsampleND):
    """Of (N, C, H, W), as `UpsampleND` describes."""

    _rank = 2


class Upsample3D(UpsampleND):
    """Of (N, C, D, H, W), as `UpsampleND` describes."""

    _rank = 3
