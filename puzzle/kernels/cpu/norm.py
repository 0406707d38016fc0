"""Batch normalisation on the column passes of src/columns.c."""

import ctypes

import numpy as np

from puzzle.device.array import GPUArray, readable, upload
from puzzle.kernels.blend import blendInto
from puzzle.kernels.cpu.library import FLOAT, native, source
from puzzle.kernels.cpu.matrix import columnsOf, columnSums
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast

SAMPLED_ROWS = 64


@np.errstate(all="ignore")
def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    x = channelsLast(x)
    count = x.size // x.shape[1]

    # Sums are taken about a rough mean, so that one pass does not cancel the variance away.
    rows = np.moveaxis(readable(x), 1, -1).reshape(count, -1)
    shift = upload(rows[:: count // SAMPLED_ROWS + 1].mean(axis=0), FLOAT)
    excess, meanSquare = columnSums(x, x, shift, shift) / count
    blendInto(mean, readable(shift) + excess, 1.0, 0.0)
    blendInto(variance, np.maximum(meanSquare - excess * excess, 0), 1.0, 0.0)


@np.errstate(all="ignore")
def normalize(x: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, bias: GPUArray) -> GPUArray:
    return _scaleColumns(x, None, aShift=_flat(mean), aGain=_flat(scale) * _flat(invStd), offset=_flat(bias))


@np.errstate(all="ignore")
def sumGradients(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> None:
    plain, products = columnSums(channelsLast(dy), channelsLast(x), None, contiguous(mean))
    blendInto(dscale, products * _flat(invStd), 1.0, 0.0)
    blendInto(dbias, plain, 1.0, 0.0)


@np.errstate(all="ignore")
def normalizeBackward(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    gain = _flat(scale) * _flat(invStd)
    share = -gain / (x.size // x.shape[1])
    slope = share * _flat(dscale) * _flat(invStd)
    return _scaleColumns(x, channelsLast(dy), aShift=_flat(mean), aGain=slope, bGain=gain, offset=share * _flat(dbias))


def _flat(values: GPUArray) -> np.ndarray:
    return readable(values).ravel()


def _scaleColumns(a: GPUArray, b: GPUArray | None, **perMap: np.ndarray) -> GPUArray:
    a, out = channelsLast(a), emptyChannelsLast(a.shape, FLOAT)
    pointers = {name: values.ctypes.data for name, values in perMap.items()}
    native().scaleColumns(ctypes.byref(columnsOf(a, b=source(b), out=source(out), **pointers)))
    return out
