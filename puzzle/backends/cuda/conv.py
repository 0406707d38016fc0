"""Convolution through cuDNN. The bias, ReLU and pooling after it are one pass of ours, and so is their backward."""

from typing import Any

import numpy as np

from puzzle.backends.cuda.columns import blendSums, dense, finishRows
from puzzle.backends.cuda.launch import kernel
from puzzle.backends.cuda.plans import CudnnPlan, Geometry, Pass, planFor
from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.conv import WINNER_TYPE, ConvAlgo, Convolution
from puzzle.kernels.dispatch import HALF
from puzzle.kernels.layout import channelsLast, emptyChannelsLast
from puzzle.kernels.vector import multiply, weightedAdd, wherePositive
from puzzle.kernels.weight_cache import WeightCache, stampOf
from puzzle.kernels.window import Window


def convolve(
    x: GPUArray, w: GPUArray, bias: GPUArray | None, conv: Convolution, algo: ConvAlgo | None, cache: WeightCache | None
) -> Any:
    if (plan := planFor(Pass.forward, planeGeometry(x.shape, w.shape, conv.window), x.dtype)) is None:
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


def convolveBackward(
    x: GPUArray,
    w: GPUArray,
    dy: GPUArray,
    trace: GPUArray | None,
    conv: Convolution,
    algo: ConvAlgo | None,
    wantInput: bool,
    dw: GPUArray | None,
    dbias: GPUArray | None,
    scale: float,
    momentum: float,
) -> Any:
    geometry = planeGeometry(x.shape, w.shape, conv.window)
    forInput = planFor(Pass.inputGradient, geometry, x.dtype) if wantInput else None
    forFilters = None if dw is None else filterPlan(geometry, x.dtype, scale)
    if (wantInput and forInput is None) or (dw is not None and forFilters is None):
        return NotImplemented

    dy = channelsLast(dy)
    if trace is not None and conv.pool:
        pooled, dy = dy, emptyChannelsLast(geometry.y, x.dtype)
        kernel("pool", "spreadToWinners").overPacks(dy.size, len(w), pooled, channelsLast(trace), dy, *dy.shape[2:])
    elif trace is not None and conv.relu:
        dy = wherePositive(dy, trace)
    if dw is not None and forFilters is not None:
        blendGradients(forFilters(x, dy), dy, dw, dbias, scale, momentum)
    return None if forInput is None else forInput(dy, w)


def filterPlan(geometry: Geometry, dtype: np.dtype, scale: float) -> CudnnPlan | None:
    """cuDNN rounds a sum before it can be scaled, so one in float16 that needs scaling is left to float32."""
    return None if dtype == HALF and scale != 1 else planFor(Pass.filterGradient, geometry, dtype)


def blendGradients(
    fresh: GPUArray, dy: GPUArray, dw: GPUArray, dbias: GPUArray | None, scale: float, momentum: float
) -> None:
    if momentum:
        weightedAdd(dw, momentum, fresh, scale, out=dw)
    else:
        multiply(fresh, scale, out=dw)
    if dbias is not None:
        blendSums(dbias, dy, scale, momentum)


def planeGeometry(shape: Shape, filters: Shape, window: Window) -> Geometry:
    output = (shape[0], filters[0], *window.outputSize(*shape[2:]))
    return Geometry(shape, filters, output, window.stride, window.pad, window.dilation)
