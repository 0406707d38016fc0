"""Norms that take each sample by itself, and so work alike in both modes and at any batch size."""

import math
from collections.abc import Sequence

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import several, wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.modules.normalizer import Normalizer
from puzzle.ops.norm import Standardize
from puzzle.plan.trace import Array


class SampleNorm(Normalizer):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, with the biased variance.

    `scale` starts at one and `bias` at zero, and without `affine` they stay so.
    """

    def forward(self, x: Array) -> Array:
        return Standardize(self.epsilon, self._groups())(x, self.scale, self.bias)

    def _createNeutral(self, shape: Shape) -> None:
        reserveWeights((2, math.prod(shape)))
        self._createVariables(np.ones(shape))

    def _groups(self) -> int | None:
        """Of maps; None if it works over the last axes."""
        return None


class LayerNorm(SampleNorm):
    """Standardises over the last axes, whose `size` is an integer or a shape. `scale` and `bias` have that shape."""

    def __init__(
        self, size: int | Sequence[int], epsilon: float = 1e-5, affine: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name, epsilon, affine)
        self.size = several(self, "size", size, np.size(size) or 1)
        self._createNeutral(self.size)

    def _checkShape(self, shape: Shape) -> None:
        self._expect(tuple(shape[-len(self.size) :]) == self.size, f"(..., {str(list(self.size))[1:-1]})", shape)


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

    def _checkShape(self, shape: Shape) -> None:
        self._expect(tuple(shape[1:2]) == (self.maps,) and 0 not in shape[2:], f"(N, {self.maps}, ...)", shape)

    def _groups(self) -> int:
        return self.groups


class InstanceNorm2D(SampleNorm):
    """Standardises each map of (N, numOfMaps, H, W). `scale` and `bias` are (1, numOfMaps, 1, 1)."""

    def __init__(self, numOfMaps: int, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name, epsilon, affine)
        self.numOfMaps = wholeNumber(self, "numOfMaps", numOfMaps)
        self._createNeutral((1, self.numOfMaps, 1, 1))

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2, self.numOfMaps)
        self._expect(0 not in shape[2:], "(N, C, H, W) with at least one pixel", shape)

    def _groups(self) -> int:
        return self.numOfMaps
