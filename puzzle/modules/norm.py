"""Norms that take each sample by itself, and so work alike in both modes and at any batch size."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import realNumber, several, wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.local_norm import Neighbourhood, Response
from puzzle.kernels.norm import statisticsType
from puzzle.modules.layer import LearningSwitch, SameShapeLayer
from puzzle.modules.transient import Transient
from puzzle.ops.norm import ContrastNorm, ResponseNorm, Standardize, SubtractMeans
from puzzle.plan.trace import Array
from puzzle.variable import Variable


class Normalizer(SameShapeLayer):
    """Standardises, and then applies a `scale` and a `bias`."""

    scale: Any
    bias: Any
    savemean: Any = Transient()
    saveinvvar: Any = Transient()
    scalegrad: Any = Transient()
    biasgrad: Any = Transient()
    affine: Any = LearningSwitch()

    _optionalVariables: ClassVar[tuple[str, ...]] = ("scale", "bias")
    _freshGradients: ClassVar = {"scale": "scalegrad", "bias": "biasgrad"}

    def __init__(self, name: str | None, epsilon: float, affine: bool) -> None:
        super().__init__(name)
        self.epsilon = realNumber(self, "epsilon", epsilon)
        self.affine = affine
        for variable in self._optionalVariables:
            setattr(self, variable, None)

    def setVar(self, name: str, var: Variable) -> None:
        if isinstance(var, Variable) and name in self.vars and var.data.size != (held := self.vars[name].data).size:
            raise ModuleError(f"{self}: expected {name} of shape {held.shape}, got {var.data.shape}")
        super().setVar(name, var)

    @property
    def _trainsVariables(self) -> bool:  # type: ignore[override]
        return bool(self.affine)

    def checkDataShape(self, shape: Shape) -> None:
        if any(getattr(self, name) is None for name in self._optionalVariables):
            raise ModuleError(f"{self}: it was built with empty=True, and needs setVar for 'scale' and 'bias'")
        self._checkShape(shape)

    def _createVariables(self, scale: np.ndarray) -> None:
        self.setVar("scale", Variable(scale.astype(np.float32)))
        if "bias" in self._optionalVariables:
            self.setVar("bias", Variable(zeros(scale.shape)))
        for var in self.vars.values():
            var.learnRate = float(self.affine)

    def _stateType(self) -> np.dtype:
        return statisticsType(np.dtype(self.calctype))


class SampleNorm(Normalizer):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, with the biased variance.

    `scale` starts at one and `bias` at zero, and without `affine` they stay so.
    """

    def _createNeutral(self, shape: Shape) -> None:
        reserveWeights((2, math.prod(shape)))
        self._createVariables(np.ones(shape))


class LastAxesNorm(SampleNorm):
    def __init__(
        self, size: int | Sequence[int], epsilon: float = 1e-5, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name, epsilon, affine)
        self.size = several(self, "size", size, np.size(size) or 1)
        self._createNeutral(self.size)

    def _checkShape(self, shape: Shape) -> None:
        self._expect(tuple(shape[-len(self.size) :]) == self.size, f"(..., {str(list(self.size))[1:-1]})", shape)


class LayerNorm(LastAxesNorm):
    """Standardises over the last axes, whose `size` is an integer or a shape. `scale` and `bias` have that shape."""

    def forward(self, x: Array) -> Array:
        return Standardize(self.epsilon, None)(x, self.scale, self.bias)


class RMSNorm(LastAxesNorm):
    """y = scale * x / sqrt(the mean of x^2 + epsilon), over the last axes, whose `size` is an integer or a shape.

    `scale` has that shape and starts at one, where it stays without `affine`. There is no bias.
    """

    _optionalVariables = ("scale",)
    _freshGradients: ClassVar = {"scale": "scalegrad"}

    def __init__(
        self, size: int | Sequence[int], epsilon: float = 1e-6, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(size, epsilon, affine, name)

    def forward(self, x: Array) -> Array:
        return Standardize(self.epsilon, None, centred=False)(x, self.scale, None)


class GroupNorm(SampleNorm):
    """Standardises (N, maps, ...) over each of `groups` runs of maps. `scale` and `bias` are (maps,)."""

    def __init__(
        self, groups: int, maps: int, epsilon: float = 1e-5, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name, epsilon, affine)
        self.groups, self.maps = wholeNumber(self, "groups", groups), wholeNumber(self, "maps", maps)
        if self.maps % self.groups:
            raise ModuleError(f"{self}: maps ({maps}) must divide by groups ({groups})")
        self._createNeutral((self.maps,))

    def forward(self, x: Array) -> Array:
        return Standardize(self.epsilon, self.groups)(x, self.scale, self.bias)

    def _checkShape(self, shape: Shape) -> None:
        self._expect(tuple(shape[1:2]) == (self.maps,) and 0 not in shape[2:], f"(N, {self.maps}, ...)", shape)


class InstanceNorm2D(SampleNorm):
    """Standardises each map of (N, numOfMaps, H, W). `scale` and `bias` are (1, numOfMaps, 1, 1)."""

    def __init__(self, numOfMaps: int, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name, epsilon, affine)
        self.numOfMaps = wholeNumber(self, "numOfMaps", numOfMaps)
        self._createNeutral((1, self.numOfMaps, 1, 1))

    def forward(self, x: Array) -> Array:
        return Standardize(self.epsilon, self.numOfMaps)(x, self.scale, self.bias)

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2, self.numOfMaps)
        self._expect(0 not in shape[2:], "(N, C, H, W) with at least one pixel", shape)


PLANE = (2, 3)


class LRN(SameShapeLayer):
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


class SubtractMean(SameShapeLayer):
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
