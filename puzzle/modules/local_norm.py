"""Norms over each element's neighbours, all of (N, C, H, W)."""

from typing import Any, ClassVar

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.local_norm import Neighbourhood, Response
from puzzle.modules.pointwise import SameShapeModule
from puzzle.modules.transient import Transient
from puzzle.ops.norm import ContrastNorm, ResponseNorm, SubtractMeans
from puzzle.plan.trace import Array

PLANE = (2, 3)


class LRN(SameShapeModule):
    """y = x / (K + alpha * the mean of x^2 over a window)^beta. Outside the edges the window counts zeros."""

    _axes: ClassVar[Shape] = PLANE

    def __init__(
        self, N: int = 5, alpha: float = 1e-4, beta: float = 0.75, K: float = 2.0, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.N = wholeNumber(self, "N", N)
        self.alpha, self.beta = realNumber(self, "alpha", alpha), realNumber(self, "beta", beta)
        self.K = realNumber(self, "K", K)

    def forward(self, x: Array) -> Array:
        return ResponseNorm(self._rule())(x)

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2)

    def _rule(self) -> Response:
        return Response(Neighbourhood(self._axes, self.N), self.alpha, self.beta, self.K)


class CrossMapLRN(LRN):
    """`LRN` over N maps, from (N - 1) // 2 before each."""

    gradUsesOutData = True
    _axes = (1,)


class MapLRN(LRN):
    """`LRN` over N x N pixels of a map."""


class LCN(LRN):
    """As `MapLRN`, with the squares taken about each window's mean, which is left in `means`. N is odd.

    With `includePad` the zeros beyond the edges count towards that mean.
    """

    means: Any = Transient()
    _derivedAttributes = ("size", "pad")

    def __init__(
        self,
        N: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        K: float = 2.0,
        includePad: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(N, alpha, beta, K, name)
        self.size, self.pad = _centredWindow(self, "N", N)
        self.includePad = includePad

    def forward(self, x: Array) -> Array:
        return ContrastNorm(self._rule(), bool(self.includePad))(x)


class SubtractMean(SameShapeModule):
    """y = x - `means`, the mean of the size x size pixels around it. size is odd; `includePad` is as for `LCN`."""

    means: Any = Transient()
    _rereadsInput = False
    _derivedAttributes = ("pad",)

    def __init__(self, size: int = 5, includePad: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.size, self.pad = _centredWindow(self, "size", size)
        self.includePad = includePad

    def forward(self, x: Array) -> Array:
        return SubtractMeans(Neighbourhood(PLANE, self.size[0]), bool(self.includePad), not x.trace.fuses)(x)

    def _asArgument(self, option: str, value: Any) -> Any:
        return value[0] if option == "size" and isinstance(value, tuple | list) and len(set(value)) == 1 else value

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2)


def _centredWindow(owner: object, name: str, value: int) -> tuple[Shape, Shape]:
    if (size := wholeNumber(owner, name, value, least=3)) % 2 == 0:
        raise ModuleError(f"{owner}: {name} must be odd, got {size}")
    return (size, size), (size // 2, size // 2)
