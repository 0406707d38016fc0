"""Convolution of volumes through cuDNN, and `optimizeForShape` for every rank."""

from typing import Any

import numpy as np

from puzzle.backends.cuda import plans
from puzzle.backends.cuda.columns import finishRows
from puzzle.backends.cuda.conv import blendGradients, filterPlan, planeGeometry
from puzzle.backends.cuda.plans import Geometry, Pass, planFor
from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.checks import expect, expectOutput, expectPerMap
from puzzle.kernels.conv import ConvAlgo
from puzzle.kernels.conv_nd import ConvolutionND
from puzzle.kernels.layout import channelsLast


def convolveVolumes(x: GPUArray, w: GPUArray, bias: GPUArray | None, conv: ConvolutionND, algo: ConvAlgo | None) -> Any:
    expect("convolveVolumes", "x", x, (len(x), w.shape[1] * conv.groups, *x.shape[2:]), w.dtype)
    if bias is not None:
        expectPerMap("convolveVolumes", "bias", bias, len(w), w.dtype)
    if (plan := planFor(Pass.forward, _geometry(x.shape, w.shape, conv), w.dtype)) is None:
        return NotImplemented
    finishRows(y := plan(x, w), bias, False)
    return y


def volumesGradient(dy: GPUArray, w: GPUArray, shape: Shape, conv: ConvolutionND, algo: ConvAlgo | None) -> Any:
    geometry = _geometry(shape, w.shape, conv)
    expect("volumesGradient", "dy", dy, geometry.y, w.dtype)
    plan = planFor(Pass.inputGradient, geometry, w.dtype)
    return NotImplemented if plan is None else plan(dy, w)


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
) -> Any:
    name, geometry = "volumeFilterGradient", _geometry(x.shape, w.shape, conv)
    expect(name, "dy", dy, geometry.y, x.dtype)
    if dbias is not None:
        expectPerMap(name, "dbias", dbias, len(w), x.dtype)
        expectOutput(name, "dbias", dbias)
    if (plan := filterPlan(geometry, x.dtype, scale)) is None:
        return NotImplemented
    dy = channelsLast(dy)
    return blendGradients(plan(x, dy), dy, dw, dbias, scale, momentum)


def timePlans(shape: Shape, filters: Shape, conv: ConvolutionND, dtype: np.dtype, memlimit: int | None) -> None:
    plans.timePlans(_geometry(shape, filters, conv), dtype, memlimit)


def _geometry(shape: Shape, filters: Shape, conv: ConvolutionND) -> Geometry:
    window = conv.window
    if window.depth is None:
        return planeGeometry(conv.imagesShape(shape), filters, window.plane)
    output = (shape[0], filters[0], *window.outputSize(shape[2:]))
    return Geometry(tuple(shape), filters, output, window.stride, window.pad, window.dilation)
