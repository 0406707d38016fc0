"""Norms that take each sample by itself, and so work alike in both modes and at any batch size."""

import math
from collections.abc import Sequence

import numpy as np

from puzzle.arguments import several, wholeNumber
from puzzle.checkpoint.limits import reserveWeights
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.group_norm import groupNorm, groupNormBackward
from puzzle.kernels.layout import contiguous
from puzzle.modules.normalizer import Normalizer


class SampleNorm(Normalizer):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, with the biased variance.

    `scale` starts at one and `bias` at zero, and without `affine` they stay so.
    """

    def updateData(self, data: GPUArray) -> None:
        grouped = self._grouped(data)
        scale, bias = (array.reshape(grouped.shape[1:3]) for array in (self.scale, self.bias))
        result, self.savemean, self.saveinvvar = groupNorm(grouped, scale, bias, self.epsilon)
        self.data = result.reshape(data.shape)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._once(grad, self._sums, afresh=True)[2]

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        if self.affine and any(self._gradientOf(name) is not None for name in self.vars):
            for name, fresh in zip(("scale", "bias"), self._once(grad, self._sums), strict=False):
                self._blendGradient(name, fresh, scale, momentum)

    def _sums(self, grad: GPUArray) -> list[GPUArray]:
        x, dy = self._grouped(self.inData), self._grouped(grad)
        dx, *sums = groupNormBackward(x, dy, self.scale.reshape(x.shape[1:3]), self.savemean, self.saveinvvar)
        self.scalegrad, self.biasgrad = (part.reshape(self.scale.shape) for part in sums)
        return [self.scalegrad, self.biasgrad, dx.reshape(grad.shape)]

    def _createNeutral(self, shape: Shape) -> None:
        reserveWeights((2, math.prod(shape)))
        self._createVariables(np.ones(shape))

    def _grouped(self, array: GPUArray) -> GPUArray:
        """As (samples, groups, maps of a group, positions)."""
        raise NotImplementedError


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

    def _grouped(self, array: GPUArray) -> GPUArray:
        return contiguous(array).reshape(-1, 1, math.prod(self.size), 1)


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

    def _grouped(self, array: GPUArray) -> GPUArray:
        return contiguous(array).reshape(len(array), self.groups, self.maps // self.groups, math.prod(array.shape[2:]))


class InstanceNorm2D(SampleNorm):
    """Standardises each map of (N, numOfMaps, H, W). `scale` and `bias` are (1, numOfMaps, 1, 1)."""

    def __init__(self, numOfMaps: int, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name, epsilon, affine)
        self.numOfMaps = wholeNumber(self, "numOfMaps", numOfMaps)
        self._createNeutral((1, self.numOfMaps, 1, 1))

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2, self.numOfMaps)
        self._expect(0 not in shape[2:], "(N, C, H, W) with at least one pixel", shape)

    def _grouped(self, array: GPUArray) -> GPUArray:
        return contiguous(array).reshape(*array.shape[:2], 1, math.prod(array.shape[2:]))
