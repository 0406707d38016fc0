"""Normalising by the statistics of a batch, of one sample, or of each element's neighbours."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray, allocate
from puzzle.kernels import local_norm
from puzzle.kernels.broadcast import rescale, rescaleBackward
from puzzle.kernels.formula import Value, sqrt, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.group_norm import groupNorm, groupNormBackward
from puzzle.kernels.layout import contiguous, reshaped
from puzzle.kernels.local_norm import Neighbourhood, Response
from puzzle.kernels.norm import Clamp, Norm, batchMoments, batchNorm, batchNormBackward
from puzzle.kernels.pool import Mask, Tilted, pool, poolBackward
from puzzle.kernels.window import Window
from puzzle.ops.op import Op, Spec, Target, mayOverwrite, putEach
from puzzle.ops.pool import MaxPool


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


@elementwise
def throughMoments(scale: Value, invStd: Value, dscale: Value, dbias: Value, count: Value) -> tuple[Value, ...]:
    """The tilt and the offset of the gradient that reaches x through the moments of `count` values."""
    share = -scale * invStd / count
    return share * dscale * invStd, share * dbias


class BatchNormSaved(NamedTuple):
    x: GPUArray
    winners: GPUArray  # Of the pooling; without one, x.
    masks: list[Mask]
    y: GPUArray | None  # Without a shortcut, x tells as much.
    savemean: GPUArray
    saveinvvar: GPUArray
    scale: GPUArray
    bias: GPUArray


class BatchNorm(Op):
    """y = clamp(scale * (x - mean) / sqrt(variance + epsilon) + bias + shortcut), for each map along axis 1.

    If it `tracks`, those are the batch's own moments, and it moves the running `mean` and `var` towards them. Its
    last operands are then two arrays that get their earlier values, and the three numbers of `movedStatistics`.

    It takes in a max pooling over the window `pool`, which goes first: each map's function only rises or only falls, as
    its scale says, so the winners can be told from x, and they alone need normalising.
    """

    epsilon: float
    tracks: bool
    adds: bool = False
    clamp: Clamp | None = None
    pool: Window | None = None

    def infer(self, x: Spec, *others: Spec | None) -> Spec:
        return x if self.pool is None else MaxPool(self.pool).infer(x)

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
        winners, *masks = (x,) if self.pool is None else pool(x, self.pool, "max", gains=scale)
        y = batchNorm(winners, Norm(centre, invStd, scale, bias, self.clamp), shortcut)
        if self.tracks:
            movedStatistics(mean, var, centre, variance, *tracking[2:], out=(mean, var, *tracking[:2]))
        return y, BatchNormSaved(
            x, winners, masks, y if self.adds and self.clamp else None, centre, invStd, scale, bias
        )

    def backward(self, saved: BatchNormSaved, dy: GPUArray, *targets: Target | None) -> None:
        x, winners, masks, y, mean, invStd, scale, bias = saved
        norm = Norm(mean, invStd, scale, bias, self.clamp, self.tracks and self.pool is None, self.adds)
        dx, dshortcut, dscale, dbias = batchNormBackward(winners, y, dy, norm, mayOverwrite(dy))
        if self.pool is not None and targets[0] is not None:
            # The moments are those of all of x, so their gradient reaches the losers too.
            terms = scale.reshape(mean.shape), invStd, dscale, dbias, float(x.size // x.shape[1])
            onto = Tilted(x, mean, *throughMoments(*terms)) if self.tracks else None
            dx = poolBackward(dx, x.shape, self.pool, "max", masks[0], masks[1], onto)
        putEach(targets, (dx, dshortcut, dscale, dbias))


class StandardizeSaved(NamedTuple):
    x: GPUArray
    scale: GPUArray
    savemean: GPUArray
    saveinvvar: GPUArray


class Standardize(Op):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias.

    The moments are over each of `groups` runs of maps; or with None, over the last axes, which `scale` covers.
    Unless it is `centred`, the mean is taken to be 0, and there is no bias.
    """

    epsilon: float
    groups: int | None
    centred: bool = True

    def forward(self, x: GPUArray, scale: GPUArray, bias: GPUArray | None) -> tuple[GPUArray, StandardizeSaved]:
        grouped = self._grouped(x, scale.size)
        maps = grouped.shape[1:3]
        bias = allocate(maps, scale.dtype).fill(0) if bias is None else bias.reshape(maps)
        y, mean, invStd = groupNorm(grouped, scale.reshape(maps), bias, self.epsilon, self.centred)
        return y.reshape(x.shape), StandardizeSaved(x, scale, mean, invStd)

    def backward(self, saved: StandardizeSaved, dy: GPUArray, *targets: Target | None) -> None:
        x, scale, mean, invStd = saved
        x, grouped = self._grouped(x, scale.size), self._grouped(dy, scale.size)
        dx, dscale, dbias = groupNormBackward(x, grouped, scale.reshape(x.shape[1:3]), mean, invStd, self.centred)
        putEach(targets, (dx.reshape(dy.shape), dscale.reshape(scale.shape), dbias.reshape(scale.shape)))

    def _grouped(self, array: GPUArray, maps: int) -> GPUArray:
        """As (samples, groups, maps of a group, positions)."""
        if self.groups is None:
            return contiguous(array).reshape(-1, 1, maps, 1)
        return reshaped(array, (len(array), self.groups, maps // self.groups, math.prod(array.shape[2:])))


class Rescale(Op):
    """y = (x - mean) / std, with constants for each place along `axis`. With `fillNaN`, NaN gives 0."""

    axis: int
    fillNaN: bool

    def forward(self, x: GPUArray, mean: GPUArray, std: GPUArray) -> tuple[GPUArray, tuple[GPUArray | None, GPUArray]]:
        return rescale(x, mean, std, self.axis, self.fillNaN), (x if self.fillNaN else None, std)

    def backward(self, saved: tuple[GPUArray | None, GPUArray], dy: GPUArray, dx: Target, *constants: None) -> None:
        dx.put(rescaleBackward(dy, *saved, self.axis))


class ResponseNorm(Op):
    rule: Response

    def forward(self, x: GPUArray) -> tuple[GPUArray, GPUArray]:
        return local_norm.responseNorm(x, self.rule), x

    def backward(self, x: GPUArray, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.responseNormBackward(x, dy, self.rule))


class MeansSaved(NamedTuple):
    x: GPUArray | None
    means: GPUArray | None  # Only to be shown.


class ContrastNorm(Op):
    """As `ResponseNorm`, with the squares taken about each window's mean."""

    rule: Response
    includePad: bool

    def forward(self, x: GPUArray) -> tuple[GPUArray, MeansSaved]:
        y, means = local_norm.contrastNorm(x, self.rule, self.includePad)
        return y, MeansSaved(x, means)

    def backward(self, saved: MeansSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.contrastNormBackward(saved.x, dy, self.rule, self.includePad))


class SubtractMeans(Op):
    window: Neighbourhood
    includePad: bool
    keepsMeans: bool

    def forward(self, x: GPUArray) -> tuple[GPUArray, MeansSaved]:
        y, means = local_norm.subtractMeans(x, self.window, self.includePad)
        return y, MeansSaved(None, means if self.keepsMeans else None)

    def backward(self, saved: MeansSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.subtractMeansBackward(dy, self.window, self.includePad))
