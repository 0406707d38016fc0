"""Batch normalisation, with the shortcut and the activation that its kernels take in."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels.formula import Value, sqrt, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.norm import batchMoments
from puzzle.kernels.norm_block import Clamp, normBlock, normBlockBackward
from puzzle.ops.op import Op, Target, mayOverwrite
from puzzle.ops.targets import putEach


@elementwise
def inverseDeviation(variance: Value, epsilon: Value) -> Value:
    return 1 / sqrt(variance + epsilon)


@elementwise
def movedStatistics(
    mean: Value, var: Value, batchMean: Value, batchVar: Value, factor: Value, varFactor: Value, skipsOverflow: Value
) -> tuple[Value, ...]:
    """The new running statistics, and the old."""

    def blended(running: Value, update: Value) -> Value:
        counts = ((abs(batchMean) < math.inf) & (batchVar < math.inf)) | (skipsOverflow < 1)
        return where(counts, where(factor < 1, (1 - factor) * running, 0) + update, running)

    return blended(mean, factor * batchMean), blended(var, varFactor * batchVar), mean, var


class BatchNormSaved(NamedTuple):
    x: GPUArray
    y: GPUArray | None  # Without a shortcut, x tells as much.
    savemean: GPUArray
    saveinvvar: GPUArray
    scale: GPUArray
    bias: GPUArray


class BatchNorm(Op):
    """y = clamp(scale * (x - mean) / sqrt(variance + epsilon) + bias + shortcut), for each map along axis 1.

    If it `tracks`, those are the batch's own moments, and it moves the running `mean` and `var` towards them. Its
    last operands are then two arrays that get their earlier values, and the three numbers of `movedStatistics`.
    """

    epsilon: float
    tracks: bool
    adds: bool = False
    clamp: Clamp | None = None

    def forward(
        self,
        x: GPUArray,
        shortcut: GPUArray | None,
        scale: GPUArray,
        bias: GPUArray,
        mean: GPUArray,
        var: GPUArray,
        *tracking: GPUArray,
    ) -> tuple[GPUArray, BatchNormSaved]:
        centre, variance = (m.reshape(mean.shape) for m in batchMoments(x)) if self.tracks else (mean, var)
        invStd = inverseDeviation(variance, self.epsilon)
        y = normBlock(x, shortcut, centre, invStd, scale, bias, self.clamp)
        if self.tracks:
            movedStatistics(mean, var, centre, variance, *tracking[2:], out=(mean, var, *tracking[:2]))
        return y, BatchNormSaved(x, y if self.adds and self.clamp else None, centre, invStd, scale, bias)

    def backward(self, saved: BatchNormSaved, dy: GPUArray, *targets: Target | None) -> None:
        x, y, *perMap = saved
        found = normBlockBackward(x, y, dy, *perMap, self.clamp, self.tracks, self.adds, mayOverwrite(dy))  # type: ignore[call-arg, arg-type]
        putEach(targets, found)  # Of x, the shortcut, scale and bias.
