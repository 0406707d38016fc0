"""Batch normalisation over every axis but 1, with its usual neighbours: a shortcut and an activation, or a convolution.

Statistics and parameters hold one value for each map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from puzzle.core.access import readable
from puzzle.core.array import GPUArray, Shape, allocate, to_gpu
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, expectPerMap, floatType
from puzzle.kernels.dispatch import DOUBLE, SINGLE, Tunable
from puzzle.kernels.vector import blendInto
from puzzle.kernels.weight_cache import WeightCache, stampOf


class Clamp(NamedTuple):
    """An activation that passes values from `low` to `high`. Below, it gives slope * x, or with no slope `low`.

    A `smooth` one is the SiLU. Its backward pass needs its input as y, where the others take their output too.
    """

    low: float = 0.0
    high: float = math.inf
    slope: float = 0.0
    smooth: bool = False

    @staticmethod
    def of(activation: str, args: Sequence[float]) -> Clamp:
        if activation == "silu":
            return Clamp(smooth=True)
        return Clamp(slope=args[0]) if activation == "leakyRelu" else Clamp(*args)  # type: ignore[arg-type]

    def forward(self, x: np.ndarray) -> np.ndarray:
        if self.smooth:
            return x / (1 + np.exp(-x))
        return np.where(x < self.low, self.slope * x if self.slope else self.low, np.minimum(x, self.high))

    def backward(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.smooth:
            return dy * (1 + y / (1 + np.exp(y))) / (1 + np.exp(-y))
        return np.where((y > self.low) & (y < self.high), dy, self.slope * dy if self.slope else 0)


class Norm(NamedTuple):
    """y = clamp(scale * (x - mean) * invStd + bias + shortcut). The statistics are constants unless `measured` on x."""

    mean: GPUArray
    invStd: GPUArray
    scale: GPUArray
    bias: GPUArray
    clamp: Clamp | None = None
    measured: bool = True
    adds: bool = False  # Whether there is a shortcut.


def statisticsType(dtype: np.dtype) -> np.dtype:
    """float16 data keeps its statistics and parameters in float32."""
    return DOUBLE if dtype == DOUBLE else SINGLE


def batchMoments(x: GPUArray) -> tuple[GPUArray, GPUArray]:
    """Return each map's mean and biased variance, shaped (1, C, 1, ...)."""
    dtype = _check("batchMoments", x)
    mean, variance = allocate(_mapShape(x), dtype), allocate(_mapShape(x), dtype)
    measureMoments(x, mean, variance)
    return mean, variance


def batchNorm(x: GPUArray, norm: Norm, shortcut: GPUArray | None = None) -> GPUArray:
    _check("batchNorm", x, *norm[:4])
    if norm.adds or shortcut is not None:
        expect("batchNorm", "shortcut", shortcut, x.shape, x.dtype)
    return normalize(x, norm, shortcut)


def batchNormBackward(
    x: GPUArray, y: GPUArray | None, dy: GPUArray, norm: Norm, mayOverwriteDy: bool = False
) -> tuple[GPUArray, GPUArray | None, GPUArray, GPUArray]:
    """Return the gradients of x, the shortcut, scale and bias. y is needed only with both a shortcut and a clamp."""
    dtype = _check("batchNormBackward", x, *norm[:4])
    expect("batchNormBackward", "dy", dy, x.shape, x.dtype)
    if y is not None or (norm.adds and norm.clamp):
        expect("batchNormBackward", "y", y, x.shape, x.dtype)
    dscale, dbias = allocate(norm.mean.shape, dtype), allocate(norm.mean.shape, dtype)
    return *normalizeBackward(x, y, dy, norm, dscale, dbias, mayOverwriteDy), dscale, dbias


def foldNorm(
    w: GPUArray, b: GPUArray | None, norm: Sequence[GPUArray], epsilon: float, cache: WeightCache | None
) -> tuple[GPUArray, GPUArray]:
    """The filters and bias that give a convolution's output already normalised, by (scale, bias, mean, variance)."""
    cache, stamp = cache or WeightCache(), stampOf(epsilon, w, b, *norm)
    if (folded := cache.find("folded", stamp)) is not None:
        return folded
    for name, array in zip(("scale", "bias", "mean", "var", "b"), norm if b is None else (*norm, b), strict=False):
        expectPerMap("foldNorm", name, array, len(w), w.dtype)
    scale, bias, mean, variance = (readable(array).ravel() for array in norm)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + w.dtype.type(epsilon))
        offset = bias + gain * (-mean if b is None else readable(b).ravel() - mean)
        folded = to_gpu(readable(w) * gain.reshape(-1, 1, 1, 1)), to_gpu(offset)
    cache.keep("folded", stamp, folded)
    return folded


def _check(operation: str, x: GPUArray, *perMap: GPUArray) -> np.dtype:
    """Returns the type of the statistics."""
    dtype = statisticsType(floatType(operation, x))
    if x.ndim < 2:
        raise ArrayError(f"{operation}: expected data of shape (N, C, ...), got {x.shape}")
    for name, array in zip(Norm._fields, perMap, strict=False):
        expectPerMap(operation, name, array, x.shape[1], dtype)
    return dtype


@Tunable
def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    blendInto(mean, readable(x).mean(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)
    blendInto(variance, readable(x).var(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)


@Tunable
def normalize(x: GPUArray, norm: Norm, shortcut: GPUArray | None) -> GPUArray:
    y = _standardized(x, norm) * _perMap(norm.scale, x) + _perMap(norm.bias, x)
    if shortcut is not None:
        y += readable(shortcut)
    return to_gpu(y if norm.clamp is None else norm.clamp.forward(y))


@Tunable
def normalizeBackward(
    x: GPUArray, y: GPUArray | None, dy: GPUArray, norm: Norm, dscale: GPUArray, dbias: GPUArray, mayOverwriteDy: bool
) -> tuple[GPUArray, GPUArray | None]:
    if norm.clamp is not None:
        y = normalize(x, norm._replace(clamp=None), None) if y is None else y
        dy = to_gpu(norm.clamp.backward(readable(dy), readable(y)))
    gradient, unit = readable(dy), _standardized(x, norm)
    blendInto(dscale, (gradient * unit).sum(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)
    blendInto(dbias, gradient.sum(axis=_otherAxes(x), dtype=np.float64), 1.0, 0.0)

    level, slope = (_perMap(dbias, x), _perMap(dscale, x)) if norm.measured else (0, 0)
    throughMoments = (level + unit * slope) / (x.size // x.shape[1])
    dx = (gradient - throughMoments) * (_perMap(norm.scale, x) * _perMap(norm.invStd, x))
    return to_gpu(dx), dy if norm.adds else None


def _mapShape(x: GPUArray) -> Shape:
    return (1, x.shape[1], *[1] * (x.ndim - 2))


def _otherAxes(x: GPUArray) -> Shape:
    return (0, *range(2, x.ndim))


def _perMap(values: GPUArray, x: GPUArray) -> np.ndarray:
    return readable(values).reshape(_mapShape(x))


def _standardized(x: GPUArray, norm: Norm) -> np.ndarray:
    return (readable(x) - _perMap(norm.mean, x)) * _perMap(norm.invStd, x)
