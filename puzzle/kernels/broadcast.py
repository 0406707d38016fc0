"""Products and sums in which one operand has fewer axes than the other."""

from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from puzzle.core.access import readable
from puzzle.core.array import GPUArray, Shape, allocate, to_gpu, upload
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.layout import broadcast, copyStrided
from puzzle.kernels.portable import portable
from puzzle.kernels.sums import summed, sumType


@portable
def addBroadcast(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x + y


def sumOver(x: GPUArray, axes: int | Shape, factor: float = 1.0) -> GPUArray:
    """factor times the sum over some axes."""
    axes = normalize_axis_tuple(axes, x.ndim)
    return sumOverAxes(x, axes, factor).reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@Tunable
def sumOverAxes(x: GPUArray, axes: Shape, factor: float) -> GPUArray:
    """It keeps them, with a size of one."""
    return to_gpu(factor * summed(readable(x), axes, keepdims=True))


@Tunable
def extremeOverAxes(x: GPUArray, axes: Shape, isMaximum: bool) -> GPUArray:
    """It keeps them too. NaN beats any number."""
    values = readable(x)
    return to_gpu((values.max if isMaximum else values.min)(axes, keepdims=True))


@Tunable
def accumulateAlong(x: GPUArray, axis: int, multiplies: bool) -> GPUArray:
    """The running sums, or products."""
    values, working = readable(x), sumType(x.dtype, x.shape[axis]) if x.dtype.kind == "f" else x.dtype
    return upload((values.cumprod if multiplies else values.cumsum)(axis, working), x.dtype)


def repeatTo(x: GPUArray, shape: Shape, empty: Callable[[Shape, np.dtype], GPUArray] = allocate) -> GPUArray:
    copyStrided(out := empty(shape, x.dtype), broadcast(x, shape))
    return out


@portable
def weigh(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """x * weights, but 0 where a weight is, even for NaN. They have as many elements, or broadcast from the front."""
    x, weights = (x, weights.reshape(x.shape)) if x.size == weights.size else (_leading(x, weights.ndim), weights)
    product = x * weights
    np.copyto(product, 0, where=weights == 0)
    return product


@portable
def weightedSum(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights have the leading axes of x, and the last of them is summed away."""
    return summed(x * _leading(weights, x.ndim), weights.ndim - 1)


@portable
def weightedSumBackward(dy: np.ndarray, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dy = np.expand_dims(dy, weights.ndim - 1)
    return dy * _leading(weights, x.ndim), summed(dy * x, tuple(range(weights.ndim, x.ndim)))


@portable
def rescale(x: np.ndarray, mean: np.ndarray, std: np.ndarray, axis: int, fillNaN: bool) -> np.ndarray:
    """The mean goes first, so that a large one costs no digits."""
    y = x - _leading(mean.astype(x.dtype), x.ndim - axis)
    y /= _leading(std.astype(x.dtype), x.ndim - axis)
    if fillNaN:
        np.copyto(y, 0, where=np.isnan(x))
    return y


@portable
def rescaleBackward(dy: np.ndarray, filled: np.ndarray | None, std: np.ndarray, axis: int) -> np.ndarray:
    """`filled` is the input, if its NaN gave zeros."""
    dx = dy / _leading(std.astype(dy.dtype), dy.ndim - axis)
    return dx if filled is None else np.where(np.isnan(filled), 0, dx)


def _leading(values: np.ndarray, ndim: int) -> np.ndarray:
    return values.reshape(*values.shape, *[1] * (ndim - values.ndim))
