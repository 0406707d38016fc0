"""Max and average pooling over one, two or three axes, all on the kernels for images.

A volume is pooled within each depth, and then across the depths.
"""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from puzzle.core.access import readable
from puzzle.core.array import GPUArray, Shape, to_gpu, upload
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, expectPerMap, floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.layout import asImages, fromImages
from puzzle.kernels.sums import sumType
from puzzle.kernels.window import Window

MASK_TYPE = np.dtype(np.int32)

Mode = Literal["max", "mean", "meanWithPad"]  # In the last, the zeros of the padding count, but no overhang does.
Mask = GPUArray | None  # For each maximum, h * W + w of its first occurrence. NaN beats any number.


class Tilted(NamedTuple):
    """(x - mean) * tilt + offset, by the values of each map. Such a gradient comes through a batch norm's moments."""

    x: GPUArray
    mean: GPUArray
    tilt: GPUArray
    offset: GPUArray


def pooledShape(shape: Shape, window: Window) -> Shape:
    """Of images."""
    if window.dilation != (1, 1):
        raise ArrayError(f"pooling has no dilation, got {window.dilation}")
    if window.pad[0] >= window.size[0] or window.pad[1] >= window.size[1]:
        raise ArrayError(f"pad must be less than size, or a window is all padding; got {window.pad} and {window.size}")
    if len(shape) != 4 or shape[2] * shape[3] > np.iinfo(MASK_TYPE).max:
        raise ArrayError(f"expected data of shape (N, C, H, W) with H * W below 2**31, got {shape}")
    return (*shape[:2], *window.outputSize(shape[2:]))


def pool(x: GPUArray, window: Window, mode: Mode, gains: GPUArray | None = None) -> tuple[GPUArray, Mask, Mask]:
    """Return the output; for maxima, the mask within each image; and for those of volumes, that across the depths.

    Given `gains`, one for each map, a window's maximum is the value that is greatest times their signs.
    """
    dtype = floatType("pool", x)
    if gains is not None:
        expectPerMap("pool", "gains", gains, x.shape[1], dtype)
    shape, images = (*x.shape[:2], *window.outputSize(x.shape[2:])), asImages(x)
    y, mask = poolImages(images, window.plane, pooledShape(images.shape, window.plane), mode, gains)
    if window.depth is None:
        return fromImages(y, shape), mask, None
    columns = fromImages(y, x.shape).reshape(*x.shape[:3], math.prod(shape[3:]))
    y, depthMask = poolImages(columns, window.depth, pooledShape(columns.shape, window.depth), mode, gains)
    return y.reshape(shape), mask, depthMask


def poolBackward(
    dy: GPUArray,
    shape: Shape,
    window: Window,
    mode: Mode,
    mask: Mask = None,
    depthMask: Mask = None,
    onto: Tilted | None = None,
) -> GPUArray:
    """The gradient of an input of `shape`, with `onto` added."""
    if onto is not None:
        expect("poolBackward", "x", onto.x, shape, dy.dtype)
        for name, array in zip(onto._fields[1:], onto[1:], strict=True):
            expectPerMap("poolBackward", name, array, shape[1], dy.dtype)
        onto = onto._replace(x=asImages(onto.x))
    if window.depth is not None:
        plane, pixels = dy.shape[3:], math.prod(dy.shape[3:])
        dy = _spread(dy.reshape(*dy.shape[:3], pixels), depthMask, window.depth, (*shape[:3], pixels), mode)
        dy = dy.reshape(*shape[:3], *plane)
    imagesShape = (shape[0] * math.prod(shape[2:-2]), shape[1], *(1, *shape[2:])[-2:])
    return fromImages(_spread(asImages(dy), mask, window.plane, imagesShape, mode, onto), shape)


def _spread(
    dy: GPUArray, mask: Mask, window: Window, inShape: Shape, mode: Mode, onto: Tilted | None = None
) -> GPUArray:
    expect("poolBackward", "dy", dy, pooledShape(inShape, window), floatType("poolBackward", dy))
    if mode == "max" or mask is not None:
        expect("poolBackward", "mask", mask, dy.shape, MASK_TYPE)
    return poolImagesBackward(dy, mask, window, inShape, mode, onto)


@Tunable
def poolImages(
    x: GPUArray, window: Window, outShape: Shape, mode: Mode, gains: GPUArray | None
) -> tuple[GPUArray, Mask]:
    values = readable(x)
    taps = window.taps(window.padded(values))
    if mode != "max":
        sums = np.zeros_like(values, sumType(x.dtype, math.prod(window.size)), shape=outShape)
        for tap in taps:
            sums += tap
        return upload(sums / _divisors(values, x.shape, window, mode), x.dtype), None

    best, sign = np.zeros_like(values, shape=outShape), 1 if gains is None else np.sign(_perMap(gains))
    mask = np.full_like(values, -1, dtype=MASK_TYPE, shape=outShape)
    for tap, place in zip(taps, _places(values, x.shape, window), strict=True):
        better = (place >= 0) & ((mask < 0) | (~(tap * sign <= best * sign) & ~np.isnan(best * sign)))
        best, mask = np.where(better, tap, best), np.where(better, place, mask)
    return to_gpu(best), to_gpu(mask)


@Tunable
def poolImagesBackward(
    dy: GPUArray, mask: Mask, window: Window, inShape: Shape, mode: Mode, onto: Tilted | None
) -> GPUArray:
    gradient = readable(dy)
    dtype = sumType(dy.dtype, math.prod(window.size)) if mask is None else dy.dtype
    padded = window.padded(np.zeros_like(gradient, dtype, shape=inShape))
    if mask is None:
        share = gradient / _divisors(gradient, inShape, window, mode)
        for tap in window.taps(padded):
            tap += share
    else:
        for tap, place in zip(window.taps(padded), _places(gradient, inShape, window), strict=True):
            tap += np.where(readable(mask) == place, gradient, 0)
    dx = window.unpadded(padded, inShape[2:])
    if onto is not None:
        dx += (readable(onto.x) - _perMap(onto.mean)) * _perMap(onto.tilt) + _perMap(onto.offset)
    return upload(dx, dy.dtype)


@functools.lru_cache(maxsize=1024)
def nativeGeometry(inShape: Shape, outShape: Shape, window: Window) -> Shape:
    """As pool.c and pool.cu take it. It ends with where the padding does, beyond which no cell counts in a mean."""
    sizes = inShape[2:]
    before, after = zip(*window.margins(sizes), strict=True)
    ends = (size + margin for size, margin in zip(sizes, window.pad if window.ceil else after, strict=True))
    return *sizes, *outShape[2:], *window.size, *window.stride, *before, *ends


def _perMap(values: GPUArray) -> np.ndarray:
    return readable(values).reshape(-1, 1, 1)


def _places(like: np.ndarray, inShape: Shape, window: Window) -> list[np.ndarray]:
    """For each tap, the h * W + w that it reads in every window; -1 in the padding."""
    numbers = np.arange(inShape[2] * inShape[3], dtype=MASK_TYPE, like=like).reshape(inShape[2:])
    return list(window.taps(window.padded(numbers, -1)))


def _divisors(like: np.ndarray, inShape: Shape, window: Window, mode: Mode) -> np.ndarray:
    counted = window.padded(np.ones_like(like, shape=inShape[2:]), mode == "meanWithPad")
    if window.ceil:
        counted[inShape[2] + 2 * window.pad[0] :] = counted[:, inShape[3] + 2 * window.pad[1] :] = 0
    return np.asarray(sum(window.taps(counted)), like=like)
