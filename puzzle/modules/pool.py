from typing import Any, ClassVar

from puzzle.core.arguments import perAxis
from puzzle.core.array import Shape
from puzzle.kernels.window import WindowND, windowOver
from puzzle.modules.construction import ConflictError
from puzzle.modules.conv import Extent
from puzzle.modules.layer import Layer
from puzzle.modules.transient import Transient
from puzzle.ops.pool import AvgPool, MaxPool, MeanOfMaps
from puzzle.plan.trace import Array


class PoolND(Layer):
    """Along each axis the output's size is (in + 2 pad - size) // stride + 1."""

    gradUsesOutData = True
    _rank: ClassVar[int]
    _windowOptions = ("size", "stride", "pad")

    def __init__(self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, name: str | None = None) -> None:
        super().__init__(name)
        self.size = perAxis(self, "size", size, self._rank)
        self.stride = perAxis(self, "stride", stride, self._rank)
        self.pad = perAxis(self, "pad", pad, self._rank, least=0)
        if any(margin >= extent for margin, extent in zip(self.pad, self.size, strict=True)):
            raise ConflictError(f"{self}: pad must be less than size, or a window is all padding; got {pad} and {size}")

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, self._rank)
        with self._blamed():
            return (*shape[:2], *self._window().outputSize(shape[2:]))

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return self._recalledInput(shape) or (*shape[:2], *self._window().inputSize(shape[2:]))

    def _window(self) -> WindowND:
        return windowOver(self._rank, self.size, self.stride, self.pad)


class Pool1D(PoolND):
    _rank = 1


class Pool2D(PoolND):
    _rank = 2


class Pool3D(PoolND):
    _rank = 3


class MaxPoolND(PoolND):
    """The maximum of each window. Padding never wins, and the first of equal values takes the gradient.

    Over one or two axes, `mask` holds each maximum's h * W + w, as (N, C, H', W'). Handlers may fuse it
    away unless `useMask` or `withMask` is set.
    """

    mask: Any = Transient()
    _parameterNames: ClassVar = {"withMask": "useMask"}

    def __init__(
        self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, useMask: bool = False, name: str | None = None
    ) -> None:
        super().__init__(size, stride, pad, name)
        self.withMask = useMask

    @property
    def _keepsArrays(self) -> bool:  # type: ignore[override]
        return self.withMask

    def forward(self, x: Array) -> Array:
        return MaxPool(self._window())(x)


class AvgPoolND(PoolND):
    """The mean of each window. With `includePad` the zeros of the padding count."""

    def __init__(
        self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, includePad: bool = True, name: str | None = None
    ) -> None:
        super().__init__(size, stride, pad, name)
        self.includePad = includePad

    def forward(self, x: Array) -> Array:
        return AvgPool(self._window(), bool(self.includePad))(x)


class MaxPool1D(MaxPoolND, Pool1D):
    """Of (N, C, W), as `MaxPoolND` describes."""


class MaxPool2D(MaxPoolND, Pool2D):
    """Of (N, C, H, W), as `MaxPoolND` describes."""


class MaxPool3D(MaxPoolND, Pool3D):
    """Of (N, C, D, H, W), as `MaxPoolND` describes."""

    def __init__(self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, name: str | None = None) -> None:
        super().__init__(size, stride, pad, name=name)


class AvgPool1D(AvgPoolND, Pool1D):
    """Of (N, C, W), as `AvgPoolND` describes."""


class AvgPool2D(AvgPoolND, Pool2D):
    """Of (N, C, H, W), as `AvgPoolND` describes."""


class AvgPool3D(AvgPoolND, Pool3D):
    """Of (N, C, D, H, W), as `AvgPoolND` describes."""


class GlobalAvgPool(Layer):
    """The mean of each map, whatever its size: (N, C, *spatial) -> (N, C), or (N, C, 1, ...) with `keepdims`."""

    def __init__(self, keepdims: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.keepdims = keepdims

    def forward(self, x: Array) -> Array:
        return MeanOfMaps(bool(self.keepdims))(x)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expect(len(shape) > 2 and 0 not in shape[2:], "(N, C, ...) with at least one position", shape)
        return (*shape[:2], *[1] * (len(shape) - 2 if self.keepdims else 0))
