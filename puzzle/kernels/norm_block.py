"""Batch normalisation together with its usual neighbours: a shortcut and an activation, or a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, allocate, readable, to_gpu
from puzzle.kernels.checks import expect, expectPerMap
from puzzle.kernels.dispatch import tunable
from puzzle.kernels.norm import checkPerMap, normalize, normalizeBackward, sumGradients
from puzzle.kernels.weight_cache import WeightCache, stampOf


class Clamp(NamedTuple):
    """An activation that passes values from `low` to `high`. Below, it gives slope * x, or with no slope `low`."""

    low: float = 0.0
    high: float = math.inf
    slope: float = 0.0

    @staticmethod
    def of(activation: str, args: Sequence[float]) -> Clamp:
        return Clamp(slope=args[0]) if activation == "leakyRelu" else Clamp(*args)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < self.low, self.slope * x if self.slope else self.low, np.minimum(x, self.high))

    def backward(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where((y > self.low) & (y < self.high), dy, self.slope * dy if self.slope else 0)


def normBlock(
    x: GPUArray,
    shortcut: GPUArray | None,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    clamp: Clamp | None,
) -> GPUArray:
    """Return clamp(scale * (x - mean) * invStd + bias + shortcut)."""
    checkPerMap("normBlock", x, mean=mean, invStd=invStd, scale=scale, bias=bias)
    if shortcut is not None:
        expect("normBlock", "shortcut", shortcut, x.shape, x.dtype)
    return runBlock(x, shortcut, mean, invStd, scale, bias, clamp)


def normBlockBackward(
    x: GPUArray,
    y: GPUArray | None,
    dy: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    clamp: Clamp | None,
    measured: bool,
    hasShortcut: bool,
    mayOverwriteDy: bool,
) -> tuple[GPUArray, GPUArray | None, GPUArray, GPUArray]:
    """Return the gradients of x, the shortcut, scale and bias. The statistics are constants unless `measured` on x.

    The output y is needed only with both a shortcut and a clamp. The results may take the memory of a spare dy.
    """
    checkPerMap("normBlockBackward", x, mean=mean, invStd=invStd, scale=scale, bias=bias)
    expect("normBlockBackward", "dy", dy, x.shape, x.dtype)
    if y is not None or (hasShortcut and clamp):
        expect("normBlockBackward", "y", y, x.shape, x.dtype)
    dscale, dbias = allocate(mean.shape, mean.dtype), allocate(mean.shape, mean.dtype)
    perMap = mean, invStd, scale, bias, dscale, dbias
    return *runBlockBackward(x, y, dy, *perMap, clamp, measured, hasShortcut, mayOverwriteDy), dscale, dbias


def foldNorm(
    w: GPUArray,
    b: GPUArray | None,
    mean: GPUArray,
    variance: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    epsilon: float,
    cache: WeightCache | None,
) -> tuple[GPUArray, GPUArray]:
    """The filters and bias that give a convolution's output already normalised."""
    cache, stamp = cache or WeightCache(), stampOf(epsilon, w, b, mean, variance, scale, bias)
    folded: tuple[GPUArray, GPUArray] | None = cache.find("folded", stamp)
    if folded is None:
        for name, array in {
            "mean": mean,
            "var": variance,
            "scale": scale,
            "bias": bias,
            "b": bias if b is None else b,
        }.items():
            expectPerMap("foldNorm", name, array, len(w), w.dtype)
        with np.errstate(all="ignore"):
            gain = _flat(scale) / np.sqrt(_flat(variance) + w.dtype.type(epsilon))
            offset = _flat(bias) + gain * (-_flat(mean) if b is None else _flat(b) - _flat(mean))
            folded = to_gpu(readable(w) * gain.reshape(-1, 1, 1, 1)), to_gpu(offset)
        cache.keep("folded", stamp, folded)
    return folded


@tunable
def runBlock(
    x: GPUArray,
    shortcut: GPUArray | None,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    clamp: Clamp | None,
) -> GPUArray:
    y = readable(normalize(x, mean, invStd, scale, bias))
    y = y if shortcut is None else y + readable(shortcut)
    return to_gpu(y if clamp is None else clamp.forward(y))


@tunable
def runBlockBackward(
    x: GPUArray,
    y: GPUArray | None,
    dy: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    dscale: GPUArray,
    dbias: GPUArray,
    clamp: Clamp | None,
    measured: bool,
    hasShortcut: bool,
    mayOverwriteDy: bool,
) -> tuple[GPUArray, GPUArray | None]:
    if clamp is not None:
        dy = to_gpu(clamp.backward(readable(dy), readable(normalize(x, mean, invStd, scale, bias) if y is None else y)))
    sumGradients(x, dy, mean, invStd, dscale, dbias)
    sums = (dscale, dbias) if measured else (dscale.copy().fill(0),) * 2
    return normalizeBackward(x, dy, mean, invStd, scale, *sums), dy if hasShortcut else None


def _flat(values: GPUArray) -> np.ndarray:
    return readable(values).ravel()
