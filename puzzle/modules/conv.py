"""Convolutions and their transposes, over one, two or three axes."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import ClassVar

import numpy as np

from puzzle.core.arguments import padding, perAxis, wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.conv import ConvAlgo, Convolution, convolutionOf, tuneConvolution
from puzzle.kernels.rearrange import paddedShape
from puzzle.kernels.weight_cache import WeightCache
from puzzle.modules.construction import ConflictError
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.arrange import Pad, TakePart
from puzzle.ops.conv import Conv, Deconv, evenlyPadded
from puzzle.ops.op import Op
from puzzle.plan.trace import Array

Extent = int | Sequence[int]

# During a container's `optimizeForShape`: by a layer's id, the op that it will run as, with its neighbours fused to it.
fusedOps = ContextVar[dict[int, Op]]("fusedOps")


class FilterBank(WeightedModule):
    """What a convolution and its transpose share. Both keep W as the convolution's (out, in / groups, *size)."""

    _rank: ClassVar[int]
    _isTransposed: ClassVar[bool] = False
    _sizeOptions = ("groups",)
    _windowOptions = ("stride", "pad", "dilation", "postpad")

    def __init__(
        self,
        inmaps: int,
        outmaps: int,
        size: Extent,
        stride: Extent = 1,
        pad: Extent | str = 0,
        dilation: Extent = 1,
        wscale: float = 1.0,
        useBias: bool = True,
        name: str | None = None,
        initscheme: Scheme = None,
        empty: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__(name, useBias)
        self.stride = perAxis(self, "stride", stride, self._rank)
        self.pad = padding(self, pad, self._rank)
        self.dilation = perAxis(self, "dilation", dilation, self._rank)
        self.groups = wholeNumber(self, "groups", groups)
        self.fwdAlgo: ConvAlgo | None = None
        self.bwdDataAlgo: ConvAlgo | None = None
        self.bwdFilterAlgo: ConvAlgo | None = None
        self._cache = WeightCache()

        inmaps, outmaps = wholeNumber(self, "inmaps", inmaps), wholeNumber(self, "outmaps", outmaps)
        if inmaps % groups or outmaps % groups:
            raise ModuleError(f"{self}: inmaps ({inmaps}) and outmaps ({outmaps}) must divide by groups ({groups})")
        first, second = (inmaps, outmaps) if self._isTransposed else (outmaps, inmaps)
        self._filterShape = shape = (first, second // self.groups, *perAxis(self, "size", size, self._rank))
        if not empty:
            weights = createTensorWithScheme(initscheme, shape, wscale, factorTranspose=self._isTransposed)
            self._createVariables(weights, (1, outmaps, *[1] * len(shape[2:])))

    def trainMode(self) -> None:
        self._cache.clear()
        super().trainMode()

    def _filters(self) -> Shape:
        if self.W is not None and self.W.ndim != len(self._filterShape):
            raise ModuleError(f"{self}: expected W of a shape like {self._filterShape}, got {self.W.shape}")
        return self._filterShape if self.W is None else tuple(self.W.shape)

    def _convolution(self) -> Convolution:
        return convolutionOf(self._rank, self._filters()[2:], self.stride, self.pad, self.dilation, self.groups)

    def _problem(self, shape: Shape) -> tuple[Shape, Convolution]:
        """What the kernels get for the convolution of an input of `shape`."""
        margins, conv = evenlyPadded(self._convolution(), tuple(shape[2:]))
        return paddedShape(shape, margins), conv

    def _fastest(self, shape: Shape, memlimit: int | None) -> tuple[ConvAlgo | None, ConvAlgo | None]:
        """The best algorithms, forward and backward, for the convolution of an input of `shape`."""
        op, (shape, conv) = fusedOps.get({}).get(id(self)), self._problem(shape)
        conv = op.fused if isinstance(op, Conv) and op.pool else conv  # A ReLU alone changes no choice.
        problem = shape, self._filters(), conv, np.dtype(self.calctype)
        return tuneConvolution(*problem, memlimit, caches=not self.train)


class ConvND(FilterBank):
    """Cross-correlation with zero padding: y[n, k] = b[k] + the sum over c of x[n, c] * W[k, c].

    Along each axis the output's size is (in + 2 pad - dilation (size - 1) - 1) // stride + 1. Each of
    those is an integer, or one for each axis. b is (1, outmaps, 1, ...) and starts at zero.

    `pad="valid"` is 0. `pad="same"` adds as many zeros as give ceil(in / stride) outputs, and an odd one at the end.

    `fwdAlgo`, `bwdDataAlgo` and `bwdFilterAlgo` are a `ConvAlgo`, or None to let a fixed rule choose.
    They are for the CPU; on a GPU, cuDNN chooses.
    """

    def forward(self, x: Array) -> Array:
        w, algorithms = self.W, (self.fwdAlgo, self.bwdDataAlgo, self.bwdFilterAlgo)
        geometry = convolutionOf(self._rank, w.shape[2:], self.stride, self.pad, self.dilation, self.groups)
        if geometry.window.same and not x.trace.servesAnySize:
            margins, geometry = evenlyPadded(geometry, x.shape[2:])
            x = Pad(margins)(x) if any(after for _, after in margins) else x
        isDepthwise = self.groups > 1 and w.shape[1] == 1
        return Conv(geometry, isDepthwise, algorithms)(x, w, self.b, None if self.train else self._cache)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, self._rank, self._filters()[1] * self.groups)
        return self._shapeAfter(Conv(self._convolution()), shape, self._filters())

    def gradShapeFrom(self, shape: Shape) -> Shape:
        smallest = (shape[0], self._filters()[1] * self.groups, *self._convolution().window.inputSize(shape[2:]))
        return self._recalledInput(shape) or smallest

    def optimizeForShape(self, shape: Shape, memlimit: int | None = None) -> None:
        self.dataShapeFrom(shape)
        self.fwdAlgo, self.bwdDataAlgo = self._fastest(shape, memlimit)
        self.bwdFilterAlgo = self.bwdDataAlgo

    def _multiplyAdds(self, shape: Shape) -> tuple[int, int, int]:
        return shape[0] * math.prod(self.dataShapeFrom(shape)[2:]) * self.W.size, 0, 0


class Conv1D(ConvND):
    """Convolution of (N, inmaps, W), as `ConvND` describes. W is stored as (outmaps, inmaps / groups, 1, size)."""

    _rank = 1


class Conv2D(ConvND):
    """Convolution of (N, inmaps, H, W), as `ConvND` describes. W is (outmaps, inmaps / groups, *size)."""

    _rank = 2


class Conv3D(ConvND):
    """Convolution of (N, inmaps, D, H, W), as `ConvND` describes. W is (outmaps, inmaps / groups, *size)."""

    _rank = 3


class DeconvND(FilterBank):
    """The transpose of a convolution with the same filters, plus a bias.

    Along each axis the output's size is (in - 1) stride + dilation (size - 1) + 1 - 2 pad + postpad.
    `postpad` extends the far end, and is less than the larger of stride and dilation. b is
    (1, outmaps, 1, ...) and starts at zero.

    `pad="valid"` is 0. `pad="same"` transposes that convolution, and the output's size is in stride + postpad.
    """

    _isTransposed = True

    def __init__(
        self,
        inmaps: int,
        outmaps: int,
        size: Extent,
        stride: Extent = 1,
        pad: Extent | str = 0,
        dilation: Extent = 1,
        postpad: Extent | str = 0,
        wscale: float = 1.0,
        useBias: bool = True,
        name: str | None = None,
        initscheme: Scheme = None,
        empty: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__(inmaps, outmaps, size, stride, pad, dilation, wscale, useBias, name, initscheme, empty, groups)
        self.postpad = perAxis(self, "postpad", postpad, self._rank, least=0)
        if any(extra >= max(steps) for extra, *steps in zip(self.postpad, self.stride, self.dilation, strict=True)):
            raise ConflictError(f"{self}: postpad must be less than stride or dilation, got {postpad!r}")

    def forward(self, x: Array) -> Array:
        y = self._op()(x, self.W, self.b)
        if self.pad == "same" and min(ends := self._ends()) < 0:
            y = TakePart((..., *((None, end if end < 0 else None, None) for end in ends)))(y)
        return y

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, self._rank, self._filters()[0])
        whole = self._shapeAfter(self._op(), shape, self._filters())
        return paddedShape(whole, [(0, min(end, 0)) for end in self._ends()])

    def gradShapeFrom(self, shape: Shape) -> Shape:
        with self._blamed():
            whole = paddedShape(shape, [(0, -min(end, 0)) for end in self._ends()])
            sizes = self._op().geometry.window.outputSize(whole[2:])
        inner = (size - extra for size, (_, extra) in zip(sizes, self._op().margins, strict=True))
        return (shape[0], self._filters()[0], *inner)

    def optimizeForShape(self, shape: Shape, memlimit: int | None = None) -> None:
        self.bwdDataAlgo, self.fwdAlgo = self._fastest(self.dataShapeFrom(shape), memlimit)
        self.bwdFilterAlgo = self.fwdAlgo

    def _multiplyAdds(self, shape: Shape) -> tuple[int, int, int]:
        return shape[0] * math.prod(shape[2:]) * self.W.size, 0, 0

    def _requireVariables(self) -> None:
        super()._requireVariables()
        if self.b is not None:
            filters = self._filters()
            maps = filters[1] * self.groups
            self._expectVariable("b", self.b.size == maps, (1, maps, *[1] * len(filters[2:])))

    def _op(self) -> Deconv:
        algorithms = self.fwdAlgo, self.bwdDataAlgo, self.bwdFilterAlgo
        conv, postpad = self._convolution(), tuple(self.postpad[-self._rank :])
        if conv.window.same:
            conv, postpad = evenlyPadded(conv, conv.window.stride)[1], tuple(max(end, 0) for end in self._ends())
        return Deconv(conv, postpad, algorithms)

    def _ends(self) -> Shape:
        """What each axis gains at its end beyond an even padding: the postpad, and for "same" as little as -1 more."""
        window, ends = self._convolution().window, self.postpad[-self._rank :]
        if not window.same:
            return ends
        even = window.plain(window.stride).inputSize((1,) * self._rank)
        return tuple(end + stride - size for end, stride, size in zip(ends, window.stride, even, strict=True))


class Deconv1D(DeconvND):
    """Of (N, inmaps, W), as `DeconvND` describes. W is stored as (inmaps, outmaps / groups, 1, size)."""

    _rank = 1


class Deconv2D(DeconvND):
    """Of (N, inmaps, H, W), as `DeconvND` describes. W is (inmaps, outmaps / groups, *size)."""

    _rank = 2


class Deconv3D(DeconvND):
    """Of (N, inmaps, D, H, W), as `DeconvND` describes. W is (inmaps, outmaps / groups, *size)."""

    _rank = 3
