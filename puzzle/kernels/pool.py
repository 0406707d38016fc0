"""Max and average pooling over the last two axes of (N, C, H, W)."""

import math

import numpy as np

from puzzle.core.array import GPUArray, Shape, readable, to_gpu, upload
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, floatType
from puzzle.kernels.dispatch import tunable
from puzzle.kernels.sums import sumType
from puzzle.kernels.window import Window

MASK_TYPE = np.dtype(np.int32)


def checkPoolWindow(window: Window) -> None:
    if window.dilation != (1, 1):
        raise ArrayError(f"pooling has no dilation, got {window.dilation}")
    if window.pad[0] >= window.size[0] or window.pad[1] >= window.size[1]:
        raise ArrayError(f"pad must be less than size, or a window is all padding; got {window.pad} and {window.size}")


def pooledShape(shape: Shape, window: Window) -> Shape:
    checkPoolWindow(window)
    if len(shape) != 4 or shape[2] * shape[3] > np.iinfo(MASK_TYPE).max:
        raise ArrayError(f"expected data of shape (N, C, H, W) with H * W below 2**31, got {shape}")
    return (*shape[:2], *window.outputSize(shape[2], shape[3]))


def maxPool2d(x: GPUArray, window: Window) -> tuple[GPUArray, GPUArray]:
    """Return each window's maximum, and a mask with h * W + w of its first occurrence. NaN beats any number."""
    floatType("maxPool2d", x)
    return poolMaxima(x, window, pooledShape(x.shape, window))


def maxPool2dBackward(dy: GPUArray, mask: GPUArray, inShape: Shape, window: Window) -> GPUArray:
    dtype, shape = floatType("maxPool2dBackward", dy), pooledShape(inShape, window)
    expect("maxPool2dBackward", "dy", dy, shape, dtype)
    expect("maxPool2dBackward", "mask", mask, shape, MASK_TYPE)
    return spreadMaxima(dy, mask, window, inShape)


def avgPool2d(x: GPUArray, window: Window, includePad: bool = True) -> GPUArray:
    """Return each window's mean. With `includePad` the zeros of the padding count."""
    floatType("avgPool2d", x)
    return poolMeans(x, window, pooledShape(x.shape, window), bool(includePad))


def avgPool2dBackward(dy: GPUArray, inShape: Shape, window: Window, includePad: bool = True) -> GPUArray:
    expect("avgPool2dBackward", "dy", dy, pooledShape(inShape, window), floatType("avgPool2dBackward", dy))
    return spreadMeans(dy, window, inShape, bool(includePad))


@tunable
def poolMaxima(x: GPUArray, window: Window, outShape: Shape) -> tuple[GPUArray, GPUArray]:
    values = readable(x)
    best = np.full_like(values, -np.inf, shape=outShape)
    mask = np.full_like(values, -1, dtype=MASK_TYPE, shape=outShape)
    for tap, place in zip(window.taps(window.padded(values)), _places(values, x.shape, window), strict=True):
        better = (place >= 0) & ((mask < 0) | (~(tap <= best) & ~np.isnan(best)))
        best, mask = np.where(better, tap, best), np.where(better, place, mask)
    return to_gpu(best), to_gpu(mask)


@tunable
def spreadMaxima(dy: GPUArray, mask: GPUArray, window: Window, inShape: Shape) -> GPUArray:
    gradient = readable(dy)
    padded = window.padded(np.zeros_like(gradient, shape=inShape))
    for tap, place in zip(window.taps(padded), _places(gradient, inShape, window), strict=True):
        tap += np.where(readable(mask) == place, gradient, 0)
    return to_gpu(window.unpadded(padded))


@tunable
def poolMeans(x: GPUArray, window: Window, outShape: Shape, includePad: bool) -> GPUArray:
    values = readable(x)
    sums = np.zeros_like(values, sumType(x.dtype, math.prod(window.size)), shape=outShape)
    for tap in window.taps(window.padded(values)):
        sums += tap
    return upload(sums / _divisors(values, x.shape, window, includePad), x.dtype)


@tunable
def spreadMeans(dy: GPUArray, window: Window, inShape: Shape, includePad: bool) -> GPUArray:
    share = readable(dy) / _divisors(readable(dy), inShape, window, includePad)
    padded = window.padded(np.zeros_like(share, sumType(dy.dtype, math.prod(window.size)), shape=inShape))
    for tap in window.taps(padded):
        tap += share
    return upload(window.unpadded(padded), dy.dtype)


def _places(like: np.ndarray, inShape: Shape, window: Window) -> list[np.ndarray]:
    """For each tap, the h * W + w that it reads in every window; -1 in the padding."""
    numbers = np.arange(inShape[2] * inShape[3], dtype=MASK_TYPE, like=like).reshape(inShape[2:])
    return list(window.taps(window.padded(numbers, -1)))


def _divisors(like: np.ndarray, inShape: Shape, window: Window, includePad: bool) -> np.ndarray:
    return np.asarray(sum(window.taps(window.padded(np.ones_like(like, shape=inShape[2:]), includePad))), like=like)
