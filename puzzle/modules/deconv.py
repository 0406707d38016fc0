import math
from typing import Any

from puzzle.core.arguments import perAxis
from puzzle.core.array import Shape
from puzzle.kernels.rearrange import Margins
from puzzle.modules.construction import ConflictError
from puzzle.modules.conv import Extent, FilterBank
from puzzle.modules.init_schemes import Scheme
from puzzle.ops.conv import Deconv
from puzzle.plan.trace import Array


class DeconvND(FilterBank):
    """The transpose of a convolution with the same filters, plus a bias.

    Along each axis the output's size is (in - 1) stride + dilation (size - 1) + 1 - 2 pad + postpad.
    `postpad` extends the far end, and is less than the larger of stride and dilation. b is
    (1, outmaps, 1, ...) and starts at zero.
    """

    def __init__(
        self,
        inmaps: int,
        outmaps: int,
        size: Extent,
        stride: Extent = 1,
        pad: Extent = 0,
        dilation: Extent = 1,
        postpad: Extent = 0,
        wscale: float = 1.0,
        useBias: bool = True,
        name: str | None = None,
        initscheme: Scheme = None,
        empty: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__(name, useBias, stride, pad, dilation, groups)
        self.postpad = perAxis(self, "postpad", postpad, self._rank, least=0)
        if any(extra >= max(steps) for extra, *steps in zip(self.postpad, self.stride, self.dilation, strict=True)):
            raise ConflictError(f"{self}: postpad must be less than stride or dilation, got {postpad!r}")
        self._createFilters(inmaps, outmaps, size, True, initscheme, wscale, empty)

    def forward(self, x: Array) -> Array:
        return self._op()(x, self.W, self.b)

    def dataShapeFrom(self, shape: Shape) -> Any:
        self._expectMaps(shape, self._rank, self._filters()[0])
        return self._shapeAfter(self._op(), shape, self._filters())

    def gradShapeFrom(self, shape: Shape) -> Shape:
        with self._blamed():
            sizes = self._convolution().window.outputSize(shape[2:])
        inner = (size - extra for size, (_, extra) in zip(sizes, self._margins(), strict=True))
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
        return Deconv(self._convolution(), tuple(self.postpad[-self._rank :]), algorithms)

    def _margins(self) -> Margins:
        return self._op().margins


class Deconv1D(DeconvND):
    """Of (N, inmaps, W), as `DeconvND` describes. W is stored as (inmaps, outmaps / groups, 1, size)."""

    _rank = 1


class Deconv2D(DeconvND):
    """Of (N, inmaps, H, W), as `DeconvND` describes. W is (inmaps, outmaps / groups, *size)."""

    _rank = 2


class Deconv3D(DeconvND):
    """Of (N, inmaps, D, H, W), as `DeconvND` describes. W is (inmaps, outmaps / groups, *size)."""

    _rank = 3
