"""Convolution (cross-correlation) over one, two or three axes, with what may be fused to it.

All run on the kernels for images. A line is an image of height one, and its filters are (K, C / groups, 1, size). For a
volume, each output depth is an image whose maps are those of all the depths in its window; only cuDNN takes it whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from puzzle.core import settings
from puzzle.core.access import dataToRead, readable, writable
from puzzle.core.array import GPUArray, Shape, allocate, permuted, to_gpu, wrap
from puzzle.core.devices import currentDevice
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, expectOutput, expectPerMap, floatType
from puzzle.kernels.dispatch import DOUBLE, Tunable, backendOf, tunedPathIsOn
from puzzle.kernels.layout import (
    asImages,
    asRows,
    broadcast,
    channelsLast,
    contiguous,
    copyStrided,
    emptyChannelsLast,
    fill,
    fromImages,
)
from puzzle.kernels.matrix import sumColumns
from puzzle.kernels.sums import product
from puzzle.kernels.vector import blendInto
from puzzle.kernels.weight_cache import WeightCache
from puzzle.kernels.window import Window, windowOver

NO_WINNER = 4  # As in cpu/src/conv.h.
POOL_WINDOW = Window((2, 2), (2, 2))
WINNER_TYPE = np.dtype(np.uint8)
MOST_PADDED_ELEMENTS = 1 << 40  # Keeps the sizes that native code computes far from overflow.
COLUMN_ELEMENTS = 1 << 22  # The portable version unfolds about this many elements at a time.


class ConvAlgo(StrEnum):
    """The tuned algorithms. All but the first take one group only.

    `winograd` and `winogradStaged` take 3x3 and 5x5 filters with stride 1. `winogradRows` takes those filters that
    are tall enough for their stride to gain by it.
    """

    implicitGemm = "implicitGemm"
    winograd = "winograd"  # Each thread takes tiles through all stages: for small filter banks.
    winogradStaged = "winogradStaged"  # The threads share each stage: for large ones.
    winogradRows = "winogradRows"  # Transforms down the image only: for few maps, large filters and strides.


@dataclass(frozen=True)
class Convolution:
    """A convolution's geometry, and what follows it: `relu`, and `pool` for a 2x2, stride 2 maximum."""

    window: Window
    groups: int = 1
    relu: bool = False
    pool: bool = False

    @functools.cached_property
    def planar(self) -> Convolution:
        return replace(self, window=self.window.plane)

    @functools.cached_property
    def algorithms(self) -> tuple[ConvAlgo, ...]:
        window, found = self.window.plane, [ConvAlgo.implicitGemm]
        tiles = window.size in ((3, 3), (5, 5)) and window.stride == (1, 1)
        if self.groups == 1 and tiles and not (self.pool and window.dilation != (1, 1)):
            found += ConvAlgo.winograd, ConvAlgo.winogradStaged
        if self.groups == 1 and window.dilation[0] == 1 and self.stripeProducts < 3 * window.size[0]:
            found.append(ConvAlgo.winogradRows)
        return tuple(found)

    @property
    def stripeProducts(self) -> int:
        """Winograd's, for four outputs of a filter's column. Its taps go in threes, a stride apart, which take six."""
        size, stride = self.window.plane.size[0], self.window.plane.stride[0]
        taps = [len(range(phase, size, stride)) for phase in range(min(size, stride))]
        return sum(count // 3 * 6 + (0, 4, 5)[count % 3] for count in taps)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  It is a value, and every pass asks.
    def outputShape(self, shape: Shape, outMaps: int) -> Shape:
        size = self.window.outputSize(shape[2:])
        return (shape[0], outMaps, *(POOL_WINDOW.outputSize(size) if self.pool else size))

    def imagesShape(self, shape: Shape) -> Shape:
        """The shape of the images that the kernels get for an input of `shape`."""
        if self.window.depth is None:
            return (*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape)
        return shape[0] * self.window.outputSize(shape[2:])[0], shape[1] * self.window.depth.size[0], *shape[3:]


ConvolutionND = Convolution  # Its name in older pickles.


@functools.lru_cache(maxsize=1024)
def convolutionOf(rank: int, size: Shape, stride: Shape, pad: Shape | str, dilation: Shape, groups: int) -> Convolution:
    return Convolution(windowOver(rank, size, stride, pad, dilation), groups)


def allowWinograd(allowed: bool = True) -> None:
    """Let convolutions use Winograd's algorithm, which is faster but rounds more and spreads a NaN further.

    It is on at first and holds for the whole process. While it is off, a layer's own choice gives way too.
    """
    settings.winograd = bool(allowed)


def tuneConvolution(
    shape: Shape, filters: Shape, conv: Convolution, dtype: np.dtype, memlimit: int | None, caches: bool
) -> tuple[ConvAlgo | None, ConvAlgo | None]:
    """The fastest algorithms, forward and backward, among those with at most `memlimit` bytes of workspace.

    If none fits, the one that needs least. None where there is nothing to choose from, or a GPU keeps the winners
    itself. With `caches`, the forward pass is timed as in eval mode, where the filters are transformed only once.
    """
    if dtype == DOUBLE or 0 in shape or not tunedPathIsOn():
        return None, None
    return backendOf(currentDevice()).tuneConvolution(shape, filters, conv, dtype, memlimit, caches)


class ConvForward(NamedTuple):
    """A pass over x (N, C, ...) with w (K, C / groups, *size)."""

    x: GPUArray
    w: GPUArray
    bias: GPUArray | None
    conv: Convolution
    algo: ConvAlgo | None = None
    cache: WeightCache | None = None  # Keeps the filters as the algorithm needs them, for the next pass.
    shortcut: GPUArray | None = None  # Added before the ReLU.

    def run(self) -> tuple[GPUArray, GPUArray | None]:
        """Return the output, and the mask that backward needs: the pooling's winners, or else the ReLU's output."""
        x, w, bias, conv, algo, _, shortcut = self
        if len(conv.window.size) == 1:
            y, mask = self._replace(x=asImages(x), conv=conv.planar).run()
            return fromImages(y, x.shape), mask
        shape = _check("convolution", x, w, conv, algo)
        if bias is not None:
            expectPerMap("convolution", "bias", bias, len(w), x.dtype)
        if shortcut is not None:
            if conv.pool or x.ndim == 5:
                raise ArrayError("convolution: a shortcut cannot be fused with pooling, or with volumes")
            expect("convolution", "shortcut", shortcut, shape, x.dtype)
        y, winners = convolveImages(self) if x.ndim == 4 else convolveVolumes(self)
        return y, y if conv.relu and not conv.pool else winners


class ConvBackward(NamedTuple):
    """A pass that sets dw and dbias to momentum * old + scale * gradient. It reads x only for dw."""

    x: GPUArray
    w: GPUArray
    dy: GPUArray
    conv: Convolution
    algo: ConvAlgo | None = None
    mask: GPUArray | None = None
    wantInput: bool = True
    dw: GPUArray | None = None
    dbias: GPUArray | None = None
    scale: float = 1.0
    momentum: float = 0.0

    def run(self) -> GPUArray | None:
        """Return the gradient of x if `wantInput`."""
        name, (x, w, dy, conv, algo, mask, _, dw, dbias, _, _) = "convolution's backward", self
        if len(conv.window.size) == 1:
            dx = self._replace(x=asImages(x), dy=asImages(dy), conv=conv.planar).run()
            return None if dx is None else fromImages(dx, x.shape)
        shape = _check(name, x, w, conv, algo)
        if dw is None and dbias is not None:  # The kernels compute the two together.
            return self._replace(dw=allocate(w.shape, x.dtype).fill(0)).run()
        expect(name, "dy", dy, shape, x.dtype)
        if conv.pool or conv.relu:
            expect(name, "mask", mask, shape, WINNER_TYPE if conv.pool else x.dtype)
        if dbias is not None:
            expectPerMap(name, "dbias", dbias, len(w), x.dtype)
            expectOutput(name, "dbias", dbias, x, w, dy, mask, dw)
        if dw is not None:
            expect(name, "dw", dw, w.shape, x.dtype)
            expectOutput(name, "dw", dw, x, w, dy, mask)
        return convolveImagesBackward(self) if x.ndim == 4 else convolveVolumesBackward(self)


def convInputGradient(dy: GPUArray, w: GPUArray, shape: Shape, conv: Convolution, algo: ConvAlgo | None) -> GPUArray:
    """The gradient of an input of `shape`. It is also the forward pass of a transposed convolution."""
    nothing = allocate((), dy.dtype)
    unread = wrap(np.broadcast_to(dataToRead(nothing), shape), nothing._storage)
    dx = ConvBackward(unread, w, dy, conv, algo).run()
    assert dx is not None
    return dx


def addBias(y: GPUArray, bias: GPUArray) -> None:
    """Add one value for each map, in place."""
    copyStrided(y, broadcast(bias.reshape(-1, *[1] * (y.ndim - 2)), y.shape), adds=True)


def biasGradient(dy: GPUArray, dbias: GPUArray, scale: float, momentum: float) -> None:
    sumColumns(asRows(dy), dbias.ravel(), alpha=scale, beta=momentum)


def _check(operation: str, x: GPUArray, w: GPUArray, conv: Convolution, algo: ConvAlgo | None) -> Shape:
    """Returns the output's shape."""
    window = conv.window
    dtype = floatType(operation, x, 2 + len(window.size))
    floatType(operation, w, x.ndim)
    inMaps, outMaps, groups = x.shape[1], w.shape[0], conv.groups
    if min(groups, inMaps, outMaps) < 1 or inMaps % groups or outMaps % groups:
        raise ArrayError(f"{operation}: {inMaps} input and {outMaps} output maps do not divide into {groups} groups")
    expect(operation, "w", w, (outMaps, inMaps // groups, *window.size), dtype)
    if window.same or window.ceil:
        raise ArrayError(f"{operation}: the padding must be alike at both ends, got {window}")
    if algo is not None and algo not in conv.algorithms:
        raise ArrayError(f"{operation}: the algorithm must be one of {', '.join(conv.algorithms)} here, got {algo}")
    if x.ndim == 5 and (conv.relu or conv.pool):
        raise ArrayError(f"{operation}: a ReLU or a pooling cannot be fused with volumes")
    padded = [size + 2 * pad for size, pad in zip(x.shape[2:], window.pad, strict=True)]
    if x.shape[0] * inMaps * math.prod(padded) > MOST_PADDED_ELEMENTS:
        raise ArrayError(f"{operation}: data of shape {x.shape} with pad {window.pad} exceeds 2**40 elements")
    return conv.outputShape(x.shape, outMaps)


@Tunable
def convolveImages(call: ConvForward) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias, conv, _, _, shortcut = call
    if shortcut is not None:  # A twin that cannot add it may still do the rest.
        result, _ = convolveImages(call._replace(conv=replace(conv, relu=False), shortcut=None))
        y = writable(result)
        y += readable(shortcut)
    else:
        result = allocate((len(x), len(w), *conv.window.outputSize(x.shape[2:])), x.dtype)
        y, filters = writable(result), _byGroup(w, conv)
        for images in _chunks(x, conv):
            y[images] = (filters @ _unfold(readable(x)[images], conv)).reshape(y[images].shape)
        if bias is not None:
            y += readable(bias).reshape(-1, 1, 1)
    if conv.relu:
        np.maximum(y, 0, out=y)
    if not conv.pool:
        return result, None

    windows = np.stack(list(POOL_WINDOW.taps(y)))
    best, winners = windows.max(axis=0), windows.argmax(axis=0).astype(WINNER_TYPE)
    return to_gpu(best), to_gpu(np.where(best > 0, winners, NO_WINNER) if conv.relu else winners)


@Tunable
def convolveImagesBackward(call: ConvBackward) -> GPUArray | None:
    x, w, dy, conv, _, mask, wantInput, dw, dbias, scale, momentum = call
    window, filters, gradient = conv.window, _byGroup(w, conv), readable(dy)
    if mask is not None and conv.pool:
        gradient = np.zeros_like(gradient, shape=(*dy.shape[:2], *window.outputSize(x.shape[2:])))
        for position, tap in enumerate(POOL_WINDOW.taps(gradient)):
            tap[...] = np.where(readable(mask) == position, readable(dy), 0)
    elif mask is not None and conv.relu:
        gradient = np.where(readable(mask) > 0, gradient, 0)

    dx, filterSums = allocate(x.shape, x.dtype) if wantInput else None, np.zeros_like(filters)
    for images in _chunks(x, conv):
        part = gradient[images]
        grouped = part.reshape(len(part), *filters.shape[:2], -1)
        if dw is not None:
            columns = _unfold(readable(x)[images], conv)
            filterSums += product(_joinImages(grouped), _joinImages(columns).swapaxes(1, 2))
        if dx is not None:
            columns = (filters.swapaxes(1, 2) @ grouped).reshape(len(part), x.shape[1], -1, *part.shape[2:])
            padded = window.padded(np.zeros_like(readable(x)[images]))
            for index, tap in enumerate(window.taps(padded)):
                tap += columns[:, :, index]
            writable(dx)[images] = window.unpadded(padded, x.shape[2:])

    if dw is not None:
        blendInto(dw, filterSums, scale, momentum)
    if dbias is not None:
        blendInto(dbias, gradient.sum(axis=(0, 2, 3), dtype=np.float64), scale, momentum)
    return dx


def _byGroup(w: GPUArray, conv: Convolution) -> np.ndarray:
    """(groups, output maps of a group, elements of a window)"""
    return readable(w).reshape(conv.groups, w.shape[0] // conv.groups, -1)


def _unfold(images: np.ndarray, conv: Convolution) -> np.ndarray:
    """(images, groups, elements of a window, pixels)"""
    columns = np.stack(list(conv.window.taps(conv.window.padded(images))), axis=2)
    return columns.reshape(len(images), conv.groups, -1, columns.shape[3] * columns.shape[4])


def _joinImages(array: np.ndarray) -> np.ndarray:
    """(images, groups, rows, pixels) -> (groups, rows, images * pixels)"""
    return array.transpose(1, 2, 0, 3).reshape(*array.shape[1:3], -1)


def _chunks(x: GPUArray, conv: Convolution) -> Iterator[slice]:
    (height, width), (sizeH, sizeW) = conv.window.outputSize(x.shape[2:]), conv.window.size
    step = max(1, COLUMN_ELEMENTS // (x.shape[1] * sizeH * sizeW * height * width))
    return (slice(start, start + step) for start in range(0, x.shape[0], step))


def convolveByDepths(call: ConvForward) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias, conv, algo, _, _ = call
    y, _ = ConvForward(_unfoldDepth(x, conv), _planarFilters(w), bias, conv.planar, algo).run()
    return fromImages(y, conv.outputShape(x.shape, len(w))), None


def convolveByDepthsBackward(call: ConvBackward) -> GPUArray | None:
    x, conv, dw = call.x, call.conv, call.dw
    w, dy = _planarFilters(call.w), asImages(call.dy)
    if dw is not None:
        sums = _planarFilters(dw)
        call._replace(x=_unfoldDepth(x, conv), w=w, dy=dy, conv=conv.planar, wantInput=False, dw=sums).run()
        byDepth = permuted(dw, (0, 2, 1, 3, 4))
        copyStrided(byDepth, sums.reshape(byDepth.shape))
    if not call.wantInput:
        return None
    return _foldDepth(convInputGradient(dy, w, conv.imagesShape(x.shape), conv.planar, call.algo), x.shape, conv)


convolveVolumes, convolveVolumesBackward = Tunable(convolveByDepths), Tunable(convolveByDepthsBackward)


def _planarFilters(w: GPUArray) -> GPUArray:
    return contiguous(permuted(w, (0, 2, 1, 3, 4))).reshape(len(w), -1, *w.shape[3:])


def _unfoldDepth(x: GPUArray, conv: Convolution) -> GPUArray:
    images = emptyChannelsLast(conv.imagesShape(x.shape), x.dtype)
    for part, depths in _depthTaps(images, channelsLast(x), conv):
        fill(part, 0) if depths is None else copyStrided(part, depths)
    return images


def _foldDepth(images: GPUArray, shape: Shape, conv: Convolution) -> GPUArray:
    sums = fill(emptyChannelsLast(shape, images.dtype), 0)
    for part, depths in _depthTaps(channelsLast(images), sums, conv):
        if depths is not None:
            copyStrided(depths, part, adds=True)
    return sums


def _depthTaps(images: GPUArray, volumes: GPUArray, conv: Convolution) -> Iterator[tuple[GPUArray, GPUArray | None]]:
    """Parts of the channels-last images, each with the depths of the volumes that it holds, or None for padding."""
    window, (count, maps, depth, height, width) = conv.window, volumes.shape
    size, stride, outputs = window.size[0], window.stride[0], window.outputSize(volumes.shape[2:])[0]
    parts = asRows(images).reshape(count, outputs, height * width, conv.groups, size, maps // conv.groups)
    depths = asRows(volumes).reshape(count, depth, height * width, conv.groups, maps // conv.groups)
    for tap in range(size):
        offset = tap * window.dilation[0] - window.pad[0]
        first = min(max(0, -(offset // stride)), outputs)
        end = min(max(first, -((offset - depth) // stride)), outputs)
        yield parts[:, :first, :, :, tap], None
        yield parts[:, end:, :, :, tap], None
        yield parts[:, first:end, :, :, tap], depths[:, max(0, first * stride + offset) :: stride][:, : end - first]
