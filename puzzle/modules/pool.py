"""Pooling, and its reverse."""

from collections.abc import Iterable
from typing import Any, ClassVar

from puzzle.core.arguments import integer, padding, perAxis, wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.indexing import unpool, unpoolBackward
from puzzle.kernels.window import Window, windowOver
from puzzle.modules.construction import ConflictError
from puzzle.modules.conv import Extent
from puzzle.modules.layer import Layer, SingleOpLayer
from puzzle.modules.module import Module
from puzzle.modules.resample import Sizes, sizeOrNone, spread
from puzzle.modules.transient import Transient
from puzzle.ops.arrange import TopK
from puzzle.ops.pool import AvgPool, MaxPool, MeanOfMaps, Pooling
from puzzle.ops.resample import Resample
from puzzle.plan.trace import Array


class PoolND(Layer):
    """Along each axis the output's size is (in + 2 pad - size) // stride + 1.

    With `ceil` that division rounds up: the last window may overhang, unless it would start in the padding.
    `pad="valid"` is 0. `pad="same"` is as much as gives ceil(in / stride) outputs, with an odd cell at the end.
    """

    gradUsesOutData = True
    ceil = False
    _rank: ClassVar[int]
    _windowOptions = ("size", "stride", "pad")

    def __init__(
        self,
        size: Extent = 2,
        stride: Extent = 2,
        pad: Extent | str = 0,
        name: str | None = None,
        *,
        ceil: bool = False,
    ) -> None:
        super().__init__(name)
        self.size = perAxis(self, "size", size, self._rank)
        self.stride = perAxis(self, "stride", stride, self._rank)
        self.pad, self.ceil = padding(self, pad, self._rank), ceil
        if isinstance(self.pad, tuple) and any(x >= extent for x, extent in zip(self.pad, self.size, strict=True)):
            raise ConflictError(f"{self}: pad must be less than size, or a window is all padding; got {pad} and {size}")

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, self._rank)
        return self._shapeAfter(Pooling(self._window()), shape)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return self._recalledInput(shape) or (*shape[:2], *self._window().inputSize(shape[2:]))

    def _window(self) -> Window:
        return windowOver(self._rank, self.size, self.stride, self.pad, ceil=bool(self.ceil))

    def _windowFor(self, x: Array) -> Window:
        window = windowOver(self._rank, self.size, self.stride, self.pad, ceil=bool(self.ceil))
        return window.simplified(x.shape[2:]) if (window.same or window.ceil) and not x.trace.servesAnySize else window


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
        self,
        size: Extent = 2,
        stride: Extent = 2,
        pad: Extent | str = 0,
        useMask: bool = False,
        name: str | None = None,
        *,
        ceil: bool = False,
    ) -> None:
        super().__init__(size, stride, pad, name, ceil=ceil)
        self.withMask = useMask

    @property
    def useMask(self) -> bool:
        return self.withMask

    @useMask.setter
    def useMask(self, value: bool) -> None:
        self.withMask = value

    @property
    def _keepsArrays(self) -> bool:  # type: ignore[override]
        return self.withMask

    def forward(self, x: Array) -> Array:
        return MaxPool(self._windowFor(x))(x)


class AvgPoolND(PoolND):
    """The mean of each window. With `includePad` the zeros of the padding count, but never what `ceil` overhangs."""

    def __init__(
        self,
        size: Extent = 2,
        stride: Extent = 2,
        pad: Extent | str = 0,
        includePad: bool = True,
        name: str | None = None,
        *,
        ceil: bool = False,
    ) -> None:
        super().__init__(size, stride, pad, name, ceil=ceil)
        self.includePad = includePad

    def forward(self, x: Array) -> Array:
        return AvgPool(self._windowFor(x), bool(self.includePad))(x)


class MaxPool1D(MaxPoolND, Pool1D):
    """Of (N, C, W), as `MaxPoolND` describes."""


class MaxPool2D(MaxPoolND, Pool2D):
    """Of (N, C, H, W), as `MaxPoolND` describes."""


class MaxPool3D(MaxPoolND, Pool3D):
    """Of (N, C, D, H, W), as `MaxPoolND` describes."""

    def __init__(
        self,
        size: Extent = 2,
        stride: Extent = 2,
        pad: Extent | str = 0,
        name: str | None = None,
        *,
        ceil: bool = False,
    ) -> None:
        super().__init__(size, stride, pad, name=name, ceil=ceil)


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
        return self._shapeAfter(MeanOfMaps(bool(self.keepdims)), shape)


class AdaptiveAvgPoolND(SingleOpLayer):
    """Means over windows that give maps of `size`, whatever the input's. None leaves an axis as it is.

    Along each axis, output i is the mean of the inputs from floor(i in / size) up to ceil((i + 1) in / size).
    """

    _rank: ClassVar[int]

    def __init__(self, size: Sizes, name: str | None = None) -> None:
        super().__init__(name)
        self.size = tuple(sizeOrNone(self, item) for item in spread(size, self._rank))
        if len(self.size) != self._rank:
            raise ModuleError(f"{self}: size must be an integer, or one for each of {self._rank} axes, got {size!r}")

    def _op(self, shape: Shape) -> Resample:
        self._expectMaps(shape, self._rank)
        return Resample("mean", size=self.size)


class AdaptiveAvgPool1D(AdaptiveAvgPoolND):
    """Of (N, C, W), as `AdaptiveAvgPoolND` describes."""

    _rank = 1


class AdaptiveAvgPool2D(AdaptiveAvgPoolND):
    """Of (N, C, H, W), as `AdaptiveAvgPoolND` describes."""

    _rank = 2


class AdaptiveAvgPool3D(AdaptiveAvgPoolND):
    """Of (N, C, D, H, W), as `AdaptiveAvgPoolND` describes."""

    _rank = 3


class KMaxPool(SingleOpLayer):
    """The `topk` largest values along an axis, in ascending order. `indices` holds where they were."""

    indices: Any = Transient()

    def __init__(self, topk: int, axis: int, name: str | None = None) -> None:
        super().__init__(name)
        self.topk, self.axis = wholeNumber(self, "topk", topk), integer(self, "axis", axis)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        result = super().dataShapeFrom(shape)
        self._expect(shape[self.axis] >= self.topk, f"{result} or more along axis {self.axis}", shape)
        return result

    def _op(self, shape: Shape) -> TopK:
        return TopK(self.topk, self.axis)


class MaxUnpool2D(Layer):
    """Puts each value where a `MaxPool2D` last found its maximum, among zeros of the shape of that pool's input.

    Where overlapping windows found the same maximum, one of their values takes the place, and its gradient.
    """

    _places: Any = Transient()

    def __init__(self, maxpool2d: MaxPool2D, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(maxpool2d, MaxPool2D):
            raise ModuleError(f"{self}: expected the MaxPool2D to reverse, got {maxpool2d!r}")
        self.maxpool2d = maxpool2d
        maxpool2d.withMask = True

    def updateData(self, data: GPUArray) -> None:
        self.data, self._places = unpool(data, self.maxpool2d.mask, self.maxpool2d._inShapes)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = unpoolBackward(grad, self._places)

    def checkDataShape(self, shape: Shape) -> None:
        if (mask := self.maxpool2d.mask) is None:
            raise ModuleError(f"{self}: {self.maxpool2d} must run before it")
        self._expect(shape == mask.shape, f"{mask.shape}, like the output of {self.maxpool2d}", shape)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, 2)
        return self.maxpool2d.gradShapeFrom(shape)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return self.maxpool2d.dataShapeFrom(shape)

    def _modulesRead(self) -> Iterable[Module]:
        return [self.maxpool2d]
