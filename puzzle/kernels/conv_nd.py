"""Convolution over one, two or three axes, and its transpose, all on the two-dimensional kernels.

A line is an image of height one. For a volume, each output depth is an image whose maps are those of all
the depths in its window; only cuDNN takes volumes whole. Filters over lines are stored as (K, C / groups, 1, size).
"""

import functools
from dataclasses import dataclass

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate, dataToRead, permuted, readable, wrap, writable
from puzzle.kernels.conv import ConvAlgo, Convolution, conv2d, conv2dBackward
from puzzle.kernels.dispatch import tunable
from puzzle.kernels.layout import asImages, asRows, channelsLast, emptyChannelsLast, fromImages
from puzzle.kernels.matrix import sumColumns
from puzzle.kernels.repeating import repeatable
from puzzle.kernels.weight_cache import WeightCache
from puzzle.kernels.window import WindowND, windowOver


@dataclass(frozen=True)
class ConvolutionND:
    window: WindowND
    groups: int

    @functools.cached_property
    def planar(self) -> Convolution:
        return Convolution(self.window.plane, self.groups)

    def imagesShape(self, shape: Shape) -> Shape:
        """The shape of the images that the two-dimensional kernels get for an input of `shape`."""
        if self.window.depth is None:
            return (*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape)
        return shape[0] * self.window.outputSize(shape[2:])[0], shape[1] * self.window.depth.size[0], *shape[3:]


@functools.lru_cache(maxsize=1024)
def convolutionOf(rank: int, size: Shape, stride: Shape, pad: Shape, dilation: Shape, groups: int) -> ConvolutionND:
    return ConvolutionND(windowOver(rank, size, stride, pad, dilation), groups)


def convForward(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    conv: ConvolutionND,
    algo: ConvAlgo | None,
    cache: WeightCache | None = None,
) -> GPUArray:
    if conv.window.depth is None:
        return _forward(x, w, bias, conv, algo, cache)
    return convolveVolumes(x, w, bias, conv, algo)


def convInputGradient(dy: GPUArray, w: GPUArray, shape: Shape, conv: ConvolutionND, algo: ConvAlgo | None) -> GPUArray:
    """The gradient of an input of `shape`. It is also the forward pass of a transposed convolution."""
    if conv.window.depth is None:
        return fromImages(_imagesGradient(dy, w, shape, conv, algo), shape)
    return volumesGradient(dy, w, shape, conv, algo)


def convFilterGradient(
    x: GPUArray,
    w: GPUArray,
    dy: GPUArray,
    conv: ConvolutionND,
    algo: ConvAlgo | None,
    dw: GPUArray | None,
    dbias: GPUArray | None,
    scale: float,
    momentum: float,
) -> None:
    """Set dw and dbias to momentum * old + scale * gradient."""
    if dw is None and dbias is not None:
        biasGradient(dy, dbias, scale, momentum)
    elif dw is not None and conv.window.depth is not None:
        volumeFilterGradient(x, w, dy, conv, algo, dw, dbias, scale, momentum)
    elif dw is not None:
        operands = asImages(x), w, asImages(dy), conv.planar, algo
        conv2dBackward(*operands, wantInput=False, dw=dw, dbias=dbias, scale=scale, momentum=momentum)


@tunable
def convolveVolumes(
    x: GPUArray, w: GPUArray, bias: GPUArray | None, conv: ConvolutionND, algo: ConvAlgo | None
) -> GPUArray:
    return _forward(x, w, bias, conv, algo)


@tunable
def volumesGradient(dy: GPUArray, w: GPUArray, shape: Shape, conv: ConvolutionND, algo: ConvAlgo | None) -> GPUArray:
    return _foldDepth(_imagesGradient(dy, w, shape, conv, algo), shape, conv)


@tunable
def volumeFilterGradient(
    x: GPUArray,
    w: GPUArray,
    dy: GPUArray,
    conv: ConvolutionND,
    algo: ConvAlgo | None,
    dw: GPUArray,
    dbias: GPUArray | None,
    scale: float,
    momentum: float,
) -> None:
    sums, operands = _planarFilters(dw), (_unfoldDepth(x, conv), _planarFilters(w), asImages(dy), conv.planar, algo)
    conv2dBackward(*operands, wantInput=False, dw=sums, dbias=dbias, scale=scale, momentum=momentum)
    writable(dw).swapaxes(1, 2)[...] = readable(sums).reshape(len(w), w.shape[2], w.shape[1], *w.shape[3:])


def _forward(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    conv: ConvolutionND,
    algo: ConvAlgo | None,
    cache: WeightCache | None = None,
) -> GPUArray:
    y, _ = conv2d(_unfoldDepth(x, conv), _planarFilters(w), bias, conv.planar, algo, cache)
    return fromImages(y, (len(x), len(w), *conv.window.outputSize(x.shape[2:])))


def _imagesGradient(dy: GPUArray, w: GPUArray, shape: Shape, conv: ConvolutionND, algo: ConvAlgo | None) -> GPUArray:
    nothing = allocate((), dy.dtype)
    unread = wrap(np.broadcast_to(dataToRead(nothing), conv.imagesShape(shape)), nothing._storage)
    dx = conv2dBackward(unread, _planarFilters(w), asImages(dy), conv.planar, algo)
    assert dx is not None
    return dx


@repeatable
@np.errstate(all="ignore")
def addBias(y: GPUArray, bias: GPUArray) -> None:
    """Add one value for each map, in place."""
    values = writable(y)
    values += readable(bias).reshape(-1, *[1] * (y.ndim - 2))


def biasGradient(dy: GPUArray, dbias: GPUArray, scale: float, momentum: float) -> None:
    sumColumns(asRows(dy), dbias.ravel(), alpha=scale, beta=momentum)


def _planarFilters(w: GPUArray) -> GPUArray:
    if w.ndim == 4:
        return w
    return permuted(w, (0, 2, 1, 3, 4)).copy().reshape(len(w), -1, *w.shape[3:])


def _unfoldDepth(x: GPUArray, conv: ConvolutionND) -> GPUArray:
    if (depth := conv.window.depth) is None:
        return asImages(x)
    images = emptyChannelsLast(conv.imagesShape(x.shape), x.dtype)
    padded = _byDepth(channelsLast(x), conv)
    if depth.pad[0]:
        padded = np.pad(padded, [(0, 0), (depth.pad[0],) * 2, (0, 0), (0, 0), (0, 0)])
    for part, depths in _depthTaps(writable(images), x.shape, conv):
        part[...] = padded[:, depths]
    return images


@np.errstate(all="ignore")
def _foldDepth(images: GPUArray, shape: Shape, conv: ConvolutionND) -> GPUArray:
    pad = conv.window.pad[0]
    padded = emptyChannelsLast((*shape[:2], shape[2] + 2 * pad, *shape[3:]), images.dtype).fill(0)
    sums = _byDepth(padded, conv)
    for part, depths in _depthTaps(readable(channelsLast(images)), shape, conv):
        sums[:, depths] += part
    return channelsLast(padded[:, :, pad : pad + shape[2]])


def _byDepth(volumes: GPUArray, conv: ConvolutionND) -> np.ndarray:
    """A channels-last array as (N, D, pixels, groups, maps of a group)."""
    count, maps, depth, height, width = volumes.shape
    return np.moveaxis(readable(volumes), 1, -1).reshape(count, depth, height * width, conv.groups, maps // conv.groups)


def _depthTaps(images: np.ndarray, shape: Shape, conv: ConvolutionND) -> list[tuple[np.ndarray, slice]]:
    """For each depth in the window, its part of the channels-last images, and the padded depths that it holds."""
    size, stride, dilation = conv.window.size[0], conv.window.stride[0], conv.window.dilation[0]
    depths, pixels = conv.window.outputSize(shape[2:])[0], shape[3] * shape[4]
    parts = np.moveaxis(images, 1, -1).reshape(shape[0], depths, pixels, conv.groups, size, shape[1] // conv.groups)
    return [(parts[..., k, :], slice(k * dilation, k * dilation + depths * stride, stride)) for k in range(size)]
