"""Batch normalisation over every axis but 1. Statistics and parameters hold one value for each map."""

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate, readable, to_gpu
from puzzle.errors import ArrayError
from puzzle.kernels.blend import blendInto
from puzzle.kernels.checks import expect, expectPerMap, floatType
from puzzle.kernels.dispatch import DOUBLE, SINGLE, tunable


def statisticsType(dtype: np.dtype) -> np.dtype:
    """float16 data keeps its statistics and parameters in float32."""
    return DOUBLE if dtype == DOUBLE else SINGLE


def batchMoments(x: GPUArray) -> tuple[GPUArray, GPUArray]:
    """Return each map's mean and biased variance, shaped (1, C, 1, ...)."""
    checkPerMap("batchMoments", x)
    mean, variance = (allocate(_mapShape(x), statisticsType(x.dtype)) for _ in range(2))
    measureMoments(x, mean, variance)
    return mean, variance


def batchNorm(x: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, bias: GPUArray) -> GPUArray:
    """Return scale * (x - mean) * invStd + bias."""
    checkPerMap("batchNorm", x, mean=mean, invStd=invStd, scale=scale, bias=bias)
    return normalize(x, mean, invStd, scale, bias)


def batchNormSums(x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray) -> tuple[GPUArray, GPUArray]:
    """Return the gradients of scale and bias."""
    checkPerMap("batchNormSums", x, mean=mean, invStd=invStd)
    expect("batchNormSums", "dy", dy, x.shape, x.dtype)
    dscale, dbias = (allocate(_mapShape(x), mean.dtype) for _ in range(2))
    sumGradients(x, dy, mean, invStd, dscale, dbias)
    return dscale, dbias


def batchNormBackward(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    """Return the gradient of x, given `batchNormSums`; or zeros in their place if the statistics were constants."""
    checkPerMap("batchNormBackward", x, mean=mean, invStd=invStd, scale=scale, dscale=dscale, dbias=dbias)
    expect("batchNormBackward", "dy", dy, x.shape, x.dtype)
    return normalizeBackward(x, dy, mean, invStd, scale, dscale, dbias)


def checkPerMap(operation: str, x: GPUArray, **perMap: GPUArray) -> None:
    dtype = statisticsType(floatType(operation, x))
    if x.ndim < 2:
        raise ArrayError(f"{operation}: expected data of shape (N, C, ...), got {x.shape}")
    for name, array in perMap.items():
        expectPerMap(operation, name, array, x.shape[1], dtype)


@tunable
def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    blendInto(mean, readable(x).mean(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)
    blendInto(variance, readable(x).var(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)


@tunable
def normalize(x: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, bias: GPUArray) -> GPUArray:
    return to_gpu(_standardized(x, mean, invStd) * _perMap(scale, x) + _perMap(bias, x))


@tunable
def sumGradients(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> None:
    products = readable(dy) * _standardized(x, mean, invStd)
    blendInto(dscale, products.sum(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)
    blendInto(dbias, readable(dy).sum(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)


@tunable
def normalizeBackward(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    throughMoments = (_perMap(dbias, x) + _standardized(x, mean, invStd) * _perMap(dscale, x)) / (x.size // x.shape[1])
    return to_gpu((readable(dy) - throughMoments) * (_perMap(scale, x) * _perMap(invStd, x)))


def _mapShape(x: GPUArray) -> Shape:
    return (1, x.shape[1], *[1] * (x.ndim - 2))


def _otherAxes(x: GPUArray) -> Shape:
    return (0, *range(2, x.ndim))


def _perMap(values: GPUArray, x: GPUArray) -> np.ndarray:
    return readable(values).reshape(_mapShape(x))


def _standardized(x: GPUArray, mean: GPUArray, invStd: GPUArray) -> np.ndarray:
    standardized: np.ndarray = (readable(x) - _perMap(mean, x)) * _perMap(invStd, x)
    return standardized
