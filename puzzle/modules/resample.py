"""Layers that read maps on another grid."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import anyNumber, integers, oneOf, several, wholeNumber
from puzzle.core.array import Shape
from puzzle.core.nesting import Nest
from puzzle.errors import ModuleError
from puzzle.kernels.window import LARGEST_EXTENT
from puzzle.modules.construction import ConflictError
from puzzle.modules.layer import Layer, SingleOpLayer, plainShapes
from puzzle.ops.resample import Resample, Shuffle, Warp
from puzzle.plan.trace import Array

Sizes = int | Sequence[int | None]

ANY_MAPS = "(N, C, ...) with one, two or three more axes"


class UpsampleMode(StrEnum):
    """How an upsampling layer fills in between the values that it has."""

    nearest = "nearest"
    linear = "linear"


class Coordinates(StrEnum):
    """Where output i of a `Resize` lies among the inputs, with s the scale, or else out / in."""

    halfPixel = "halfPixel"  # At (i + 0.5) / s - 0.5
    alignCorners = "alignCorners"  # At i (in - 1) / (out - 1)
    asymmetric = "asymmetric"  # At i / s


class Resize(Layer):
    """Resizes the maps of (N, C, ...), over one, two or three axes: to a `size`, or to floor(in `scale`).

    Each is one number, or one for each axis, and a size of None leaves its axis as it is. With neither, the layer takes
    [x, like], and gives the maps of x the size of those of `like`.

    With s the scale, or else out / in, output i lies at (i + 0.5) / s - 0.5 for the `coordinates` "halfPixel", at
    i (in - 1) / (out - 1) for "alignCorners", and at i / s for "asymmetric". The `mode` "linear" blends the inputs on
    either side of that place. "nearest" rounds it: down for "asymmetric", and otherwise with halves up. The defaults
    are PyTorch's, "halfPixel" for "linear" and "asymmetric" for "nearest".
    """

    _takesLists = True
    _rereadsInput = False

    def __init__(
        self,
        size: Sizes | None = None,
        scale: float | Sequence[float] | None = None,
        mode: UpsampleMode | str = "nearest",
        coordinates: Coordinates | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.size = None if size is None else _eachAxis(self, "size", size, sizeOrNone)
        self.scale = None if scale is None else _eachAxis(self, "scale", scale, _factor)
        self.mode = oneOf(self, "mode", mode, UpsampleMode)
        self.coordinates = None if coordinates is None else oneOf(self, "coordinates", coordinates, Coordinates)
        self._checkChoice()

    def forward(self, data: Array | list[Array]) -> Array:
        operands = data if isinstance(data, list) else [data]
        return self._op(len(operands[0].shape) - 2)(*operands)

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        self._checkChoice()
        isList = isinstance(shapes := plainShapes(shape), list)
        if isList != (self.size is None and self.scale is None) or (isList and len(shapes) != 2):
            raise ModuleError(f"{self}: expected one array with a size or a scale, or else [x, like], but got {shapes}")
        x, *like = self._expectList(shapes) if isList else [shapes]
        self._expect(3 <= len(x) <= 5, ANY_MAPS, x)
        op = self._op(len(x) - 2)
        for maps in (x, *like):
            self._expectMaps(maps, len(op.size or op.scale or x[2:]))
        return self._shapeAfter(op, x, *like)

    def _checkChoice(self) -> None:
        if self.size is not None and self.scale is not None:
            raise ConflictError(f"{self}: give a size or a scale, not both; got {self.size} and {self.scale}")

    def _op(self, rank: int) -> Resample:
        usual = "halfPixel" if self.mode == UpsampleMode.linear else "asymmetric"
        size, scale = spread(self.size, rank), spread(self.scale, rank)
        return Resample(str(self.mode), str(self.coordinates or usual), size, scale)


def spread(value: Any, rank: int) -> tuple[Any, ...]:
    """A size or a scale for each axis; for None, nothing."""
    return () if value is None else tuple(value) if np.iterable(value) else (value,) * rank


def sizeOrNone(owner: object, size: Any) -> int | None:
    return None if size is None else wholeNumber(owner, "size", size)


def _factor(owner: object, scale: Any) -> float:
    if not 0 < anyNumber(owner, "scale", scale) <= LARGEST_EXTENT:
        raise ModuleError(f"{owner}: scale must be above 0 and at most {LARGEST_EXTENT}, got {scale!r}")
    return float(scale)


def _eachAxis(owner: object, name: str, value: Any, checked: Callable[[object, Any], Any]) -> Any:
    if isinstance(value, str) or not np.iterable(value):
        return checked(owner, value)
    if not 1 <= len(values := tuple(value)) <= 3:
        raise ModuleError(f"{owner}: {name} must be one number, or one for each of up to three axes, got {value!r}")
    return tuple(checked(owner, item) for item in values)


class UpsampleND(SingleOpLayer):
    """Enlarges every map by a whole `scale`. "linear" aligns the corners: output i reads i (in - 1) / (out - 1)."""

    _rank: ClassVar[int]

    def __init__(self, scale: int = 2, mode: UpsampleMode | str = "nearest", name: str | None = None) -> None:
        super().__init__(name)
        self.scale, self.mode = wholeNumber(self, "scale", scale), oneOf(self, "mode", mode, UpsampleMode)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (*shape[:2], *(size // self.scale for size in shape[2:]))

    def _op(self, shape: Shape) -> Resample:
        self._expectMaps(shape, self._rank)
        coordinates = "asymmetric" if self.mode == UpsampleMode.nearest else "alignCorners"
        return Resample(str(self.mode), coordinates, scale=(self.scale,) * self._rank)


class Upsample2D(UpsampleND):
    """Of (N, C, H, W), as `UpsampleND` describes."""

    _rank = 2


class Upsample3D(UpsampleND):
    """Of (N, C, D, H, W), as `UpsampleND` describes."""

    _rank = 3


class Shuffling(SingleOpLayer):
    _gathers: ClassVar[bool]

    def __init__(self, scale: int = 2, name: str | None = None) -> None:
        super().__init__(name)
        self.scale = wholeNumber(self, "scale", scale)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return self._shapeAfter(Shuffle(self.scale, not self._gathers), shape)

    def _op(self, shape: Shape) -> Shuffle:
        self._expect(3 <= len(shape) <= 5, ANY_MAPS, shape)
        return Shuffle(self.scale, self._gathers)


class PixelShuffle(Shuffling):
    """Trades maps for resolution. With r the `scale`, y[n, c, r h + i, r w + j] = x[n, (c r + i) r + j, h, w].

    Shapes: (N, C r r, H, W) -> (N, C, r H, r W), and likewise over one axis or three.
    """

    _gathers = False


class PixelUnshuffle(Shuffling):
    """The inverse of `PixelShuffle`: (N, C, r H, r W) -> (N, C r r, H, W), and likewise over one axis or three."""

    _gathers = True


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
