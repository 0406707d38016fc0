"""Standardising each sample by its own statistics."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels.group_norm import groupNorm, groupNormBackward
from puzzle.kernels.layout import contiguous
from puzzle.ops.op import Op, Target
from puzzle.ops.targets import putEach


class StandardizeSaved(NamedTuple):
    x: GPUArray
    scale: GPUArray
    savemean: GPUArray
    saveinvvar: GPUArray


class Standardize(Op):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias.

    The moments are over each of `groups` runs of maps; or with None, over the last axes, which `scale` covers.
    """

    epsilon: float
    groups: int | None

    def forward(self, x: GPUArray, scale: GPUArray, bias: GPUArray) -> tuple[GPUArray, StandardizeSaved]:
        grouped = self._grouped(x, scale.size)
        maps = grouped.shape[1:3]
        y, mean, invStd = groupNorm(grouped, scale.reshape(maps), bias.reshape(maps), self.epsilon)
        return y.reshape(x.shape), StandardizeSaved(x, scale, mean, invStd)

    def backward(self, saved: StandardizeSaved, dy: GPUArray, *targets: Target | None) -> None:
        x, scale, mean, invStd = saved
        x, grouped = self._grouped(x, scale.size), self._grouped(dy, scale.size)
        dx, dscale, dbias = groupNormBackward(x, grouped, scale.reshape(x.shape[1:3]), mean, invStd)
        putEach(targets, (dx.reshape(dy.shape), dscale.reshape(scale.shape), dbias.reshape(scale.shape)))

    def _grouped(self, array: GPUArray, maps: int) -> GPUArray:
        """As (samples, groups, maps of a group, positions)."""
        if self.groups is None:
            return contiguous(array).reshape(-1, 1, maps, 1)
        return contiguous(array).reshape(
            len(array), self.groups, array.shape[1] // self.groups, math.prod(array.shape[2:])
        )
