"""Memory order. Convolutions work channels-last: axis 1 of the logical shape is the innermost in memory."""

import functools
import math

import numpy as np

from puzzle.core.access import checkPlaced, copyInto, isContiguous, readable, writable
from puzzle.core.array import GPUArray, Shape, allocate, permuted, wrap
from puzzle.core.devices import CPU, currentDevice
from puzzle.kernels.dispatch import SINGLE, Tunable

FEWEST_MOVED = 1 << 12  # NumPy copies fewer elements before a tuned kernel has begun.


@functools.cache
def _toLast(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


@functools.cache
def _fromLast(ndim: int) -> Shape:
    return (0, ndim - 1, *range(1, ndim - 1))


def isChannelsLast(array: GPUArray) -> bool:
    return array.ndim >= 2 and array._data.transpose(_toLast(array.ndim)).flags.c_contiguous


def emptyChannelsLast(shape: Shape, dtype: np.dtype) -> GPUArray:
    return permuted(allocate((shape[0], *shape[2:], shape[1]), dtype), _fromLast(len(shape)))


def emptyLike(array: GPUArray, dtype: np.dtype, shape: Shape | None = None) -> GPUArray:
    """A new array that is channels-last if `array` is, or is cut from one that is; else C-contiguous.

    So a net's convolutions stay channels-last, whatever lies between them.
    """
    empty = allocate if isContiguous(array) or not _hasMapsInnermost(array) else emptyChannelsLast
    return empty(shape or array.shape, dtype)


def _hasMapsInnermost(array: GPUArray) -> bool:
    if array.ndim < 3 or array.shape[1] == 1:
        return False
    steps = [abs(step) for size, step in zip(array.shape, array.strides, strict=True) if size > 1]
    return 0 < min(steps) == abs(array.strides[1])


def copied(array: GPUArray, like: GPUArray | None = None) -> GPUArray:
    """A copy in the layout that is nearest to its own, or to that of another array of its shape."""
    copyStrided(out := emptyLike(array if like is None else like, array.dtype), array)
    return out


def fill(out: GPUArray, value: float) -> GPUArray:
    """As the array's method, but on all threads."""
    if out.size < FEWEST_MOVED or out.device is not CPU:
        return out.fill(value)
    copyStrided(out, broadcast(allocate((), out.dtype).fill(value), out.shape))
    return out


def contiguous(array: GPUArray) -> GPUArray:
    """The array itself if it is C-contiguous, else a copy that is."""
    if array._data.flags.c_contiguous:  # Every operand of every kernel comes here.
        return array
    if array.dtype != SINGLE or array.device is not currentDevice():
        return array.copy()
    out = allocate(array.shape, array.dtype)
    if isChannelsLast(array):
        transposeMatrices(out, array, array.shape[0], math.prod(array.shape[2:]), array.shape[1])
    else:
        copyStrided(out, array)
    return out


def channelsLast(array: GPUArray) -> GPUArray:
    """The array itself if it is channels-last, else a copy that is."""
    if isChannelsLast(array):
        return array
    out = emptyChannelsLast(array.shape, array.dtype)
    if array.dtype == SINGLE and isContiguous(array):
        transposeMatrices(out, array, array.shape[0], array.shape[1], math.prod(array.shape[2:]))
    else:
        copyStrided(out, array)
    return out


def isDense(array: GPUArray) -> bool:
    """Whether it has one of the two layouts that kernels give."""
    return isContiguous(array) or isChannelsLast(array)


def reshaped(array: GPUArray, shape: Shape) -> GPUArray:
    """A view if the layout allows one, and else a copy that a replay makes again."""
    if array.device is CPU:  # NumPy can tell without making a copy of its own.
        try:
            return wrap(array._data.reshape(shape, copy=False), array._storage, array._address)
        except ValueError:
            return contiguous(array).reshape(shape)
    view = array.reshape(shape)
    return view if view._storage is array._storage else contiguous(array).reshape(shape)


def broadcast(array: GPUArray, shape: Shape) -> GPUArray:
    """A view that repeats the array along new and single axes, not to be written to."""
    return wrap(np.broadcast_to(array._data, shape), array._storage, array._address)


def asRows(array: GPUArray) -> GPUArray:
    """A matrix with a column for each map, and a row for each position of each sample."""
    return permuted(channelsLast(array), _toLast(array.ndim)).reshape(-1, array.shape[1])


def asImages(array: GPUArray) -> GPUArray:
    """Lines (N, C, W) as images of height one, or volumes (N, C, D, H, W) as N * D images."""
    if array.ndim < 5:
        return array[:, :, None] if array.ndim == 3 else array
    count, maps, depth, *plane = array.shape
    return permuted(channelsLast(array), (0, 2, 1, 3, 4)).reshape(count * depth, maps, *plane)


def fromImages(images: GPUArray, shape: Shape) -> GPUArray:
    """The reverse of `asImages`, as a view."""
    if len(shape) < 5:
        return images[:, :, 0] if len(shape) == 3 else images
    return permuted(images.reshape(shape[0], shape[2], *images.shape[1:]), (0, 2, 1, 3, 4))


@Tunable
def transposeMatrices(out: GPUArray, array: GPUArray, matrices: int, rows: int, columns: int) -> None:
    """Copy between two layouts that hold (matrices, rows, columns) and (matrices, columns, rows)."""
    writable(out)[...] = readable(array)


def copyStrided(out: GPUArray, array: GPUArray, adds: bool = False) -> None:
    """out = array, or out += array, for two of one shape and type that do not overlap."""
    if adds or (array.dtype == SINGLE and array.size >= FEWEST_MOVED):
        moveElements(out, array, adds)
    else:
        checkPlaced(array)
        copyInto(out, array)


@Tunable
def moveElements(out: GPUArray, array: GPUArray, adds: bool) -> None:
    values = writable(out)
    if adds:
        values += readable(array)
    else:
        values[...] = readable(array)
