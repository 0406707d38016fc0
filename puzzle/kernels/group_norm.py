"""Normalising each sample by its own statistics: layer, group and instance normalisation.

Data is (N, groups, maps of a group, positions). Each (n, group) is standardised, and then each map is
scaled and shifted. Statistics are (N, groups); scale and bias hold a value for each map. Unless the norm is
`centred`, the mean is taken to be 0, which gives RMS normalisation.
"""

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, allocate, to_gpu
from puzzle.kernels.checks import expect, floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.norm import statisticsType
from puzzle.kernels.sums import summed
from puzzle.kernels.vector import blendInto

WITHIN = (2, 3)


def groupNorm(
    x: GPUArray, scale: GPUArray, bias: GPUArray, epsilon: float, centred: bool = True
) -> tuple[GPUArray, GPUArray, GPUArray]:
    """Return the output, the means, and the inverse deviations."""
    dtype = _check("groupNorm", x, scale=scale, bias=bias)
    mean, invStd = (allocate(x.shape[:2], dtype) for _ in range(2))
    return normalizeGroups(x, scale, bias, mean, invStd, epsilon, centred), mean, invStd


def groupNormBackward(
    x: GPUArray, dy: GPUArray, scale: GPUArray, mean: GPUArray, invStd: GPUArray, centred: bool = True
) -> tuple[GPUArray, GPUArray, GPUArray]:
    """Return the gradients of x, scale and bias."""
    name = "groupNormBackward"
    dtype = _check(name, x, scale=scale)
    expect(name, "dy", dy, x.shape, x.dtype)
    expect(name, "mean", mean, x.shape[:2], dtype)
    expect(name, "invStd", invStd, x.shape[:2], dtype)
    dscale, dbias = (allocate(scale.shape, dtype) for _ in range(2))
    return normalizeGroupsBackward(x, dy, scale, mean, invStd, dscale, dbias, centred), dscale, dbias


def _check(operation: str, x: GPUArray, **perMap: GPUArray) -> np.dtype:
    dtype = statisticsType(floatType(operation, x, 4))
    for name, array in perMap.items():
        expect(operation, name, array, x.shape[1:3], dtype)
    return dtype


@Tunable
def normalizeGroups(
    x: GPUArray, scale: GPUArray, bias: GPUArray, mean: GPUArray, invStd: GPUArray, epsilon: float, centred: bool
) -> GPUArray:
    values = readable(x)
    spread = values.var(WITHIN, np.float64) if centred else np.square(values, dtype=np.float64).mean(WITHIN)
    writable(mean)[...] = values.mean(WITHIN, np.float64) if centred else 0
    writable(invStd)[...] = (spread + epsilon) ** -0.5
    return to_gpu(_standardized(x, mean, invStd) * readable(scale)[..., None] + readable(bias)[..., None])


@Tunable
def normalizeGroupsBackward(
    x: GPUArray,
    dy: GPUArray,
    scale: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    dscale: GPUArray,
    dbias: GPUArray,
    centred: bool,
) -> GPUArray:
    unit, gradient = _standardized(x, mean, invStd), readable(dy)
    blendInto(dscale, (gradient * unit).sum(axis=(0, 3), dtype=np.float64), 1.0, 0.0)
    blendInto(dbias, gradient.sum(axis=(0, 3), dtype=np.float64), 1.0, 0.0)

    scaled = gradient * readable(scale)[..., None]
    level, slope = (summed(terms, WITHIN, keepdims=True) for terms in (scaled, scaled * unit))
    throughMoments = ((level if centred else 0) + unit * slope) / (x.shape[2] * x.shape[3])
    return to_gpu((scaled - throughMoments) * readable(invStd)[..., None, None])


def _standardized(x: GPUArray, mean: GPUArray, invStd: GPUArray) -> np.ndarray:
    return (readable(x) - readable(mean)[..., None, None]) * readable(invStd)[..., None, None]
