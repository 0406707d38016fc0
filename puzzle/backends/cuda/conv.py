"""Convolution through cuDNN. The bias, ReLU and pooling after it are one pass of ours, and so is their backward."""

import numpy as np

from puzzle.backends.cuda.columns import blendSums, dense, finishRows
from puzzle.backends.cuda.launch import kernel
from puzzle.backends.cuda.plans import Geometry, Pass, planFor, timePlans
from puzzle.core.array import GPUArray, Shape
from puzzle.kernels import conv as kernels
from puzzle.kernels.conv import WINNER_TYPE, ConvBackward, ConvForward, Convolution
from puzzle.kernels.dispatch import HALF
from puzzle.kernels.layout import channelsLast, emptyChannelsLast
from puzzle.kernels.vector import multiply, weightedAdd, wherePositive
from puzzle.kernels.weight_cache import WeightCache, stampOf


@kernels.convolveImages.onCuda
@kernels.convolveVolumes.onCuda
def convolve(call: ConvForward) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias, conv, _, cache, shortcut = call
    if shortcut is not None or (plan := planFor(Pass.forward, geometryOf(x.shape, w.shape, conv), x.dtype)) is None:
        return NotImplemented
    y = plan(x, w if cache is None else _cachedChannelsLast(w, cache))
    if not conv.pool:
        finishRows(y, bias, conv.relu)
        return y, None

    shape = conv.outputShape(x.shape, len(w))
    pooled, winners = emptyChannelsLast(shape, x.dtype), emptyChannelsLast(shape, WINNER_TYPE)
    kernel("pool", "finishPooled").overPacks(
        pooled.size, len(w), y, dense(bias), pooled, winners, *y.shape[2:], conv.relu
    )
    return pooled, winners


def _cachedChannelsLast(w: GPUArray, cache: WeightCache) -> GPUArray:
    cached: GPUArray | None = cache.find("channelsLast", stamp := stampOf(None, w))
    filters = channelsLast(w) if cached is None else cached
    if filters is not w:
        cache.keep("channelsLast", stamp, filters)
    return filters


@kernels.convolveImagesBackward.onCuda
@kernels.convolveVolumesBackward.onCuda
def convolveBackward(call: ConvBackward) -> GPUArray | None:
    x, w, dy, conv, _, mask, wantInput, dw, dbias, scale, momentum = call
    if dw is not None and x.dtype == HALF and scale != 1:
        return NotImplemented  # cuDNN rounds a sum before it can be scaled, so this is left to float32.
    geometry = geometryOf(x.shape, w.shape, conv)
    forInput = planFor(Pass.inputGradient, geometry, x.dtype) if wantInput else None
    forFilters = None if dw is None else planFor(Pass.filterGradient, geometry, x.dtype)
    if (wantInput and forInput is None) or (dw is not None and forFilters is None):
        return NotImplemented

    dy = channelsLast(dy)
    if mask is not None and conv.pool:
        pooled, dy = dy, emptyChannelsLast(geometry.y, x.dtype)
        kernel("pool", "spreadToWinners").overPacks(dy.size, len(w), pooled, channelsLast(mask), dy, *dy.shape[2:])
    elif mask is not None and conv.relu:
        dy = wherePositive(dy, mask)
    if dw is not None and forFilters is not None:
        if momentum:
            weightedAdd(dw, momentum, forFilters(x, dy), scale, out=dw)
        else:
            multiply(forFilters(x, dy), scale, out=dw)
    if dbias is not None:
        blendSums(dbias, dy, scale, momentum)
    return None if forInput is None else forInput(dy, w)


def tuneConvolution(
    shape: Shape, filters: Shape, conv: Convolution, dtype: np.dtype, memlimit: int | None, caches: bool
) -> tuple[None, None]:
    timePlans(geometryOf(shape, filters, conv), dtype, memlimit)
    return None, None


def geometryOf(shape: Shape, filters: Shape, conv: Convolution) -> Geometry:
    shape, window = (conv.imagesShape(shape), conv.window.plane) if len(shape) == 3 else (shape, conv.window)
    output = (shape[0], filters[0], *window.outputSize(shape[2:]))
    return Geometry(shape, filters, output, window.stride, window.pad, window.dilation)
