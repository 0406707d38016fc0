"""Picking elements by index, and putting gradients back where they were picked."""

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape
from puzzle.core.devices import CPU, currentDevice
from puzzle.kernels.checks import checkPositions
from puzzle.kernels.dispatch import TunableOnRows, backendOf
from puzzle.kernels.portable import portable


@portable
def topK(x: np.ndarray, count: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest values along an axis in ascending order, and their int32 positions. NaN beats any number."""
    checkPositions("topK", x.shape[axis])
    order = np.argsort(x, axis, kind="stable").swapaxes(0, axis)[-count:].swapaxes(0, axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int32)


@portable
def topKBackward(dy: np.ndarray, indices: np.ndarray, shape: Shape, axis: int) -> np.ndarray:
    dx = np.zeros_like(dy, shape=shape, order="C")
    np.put_along_axis(dx, indices, dy, axis)
    return dx


@portable
def unpool(x: np.ndarray, mask: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Scatter x into zeros by a pooling mask. Also returns where each element went, in logical order.

    Where overlapping windows name one place, one element takes it and the others get -1.
    """
    planes = np.arange(shape[0] * shape[1], like=mask).reshape(*shape[:2], 1, 1)
    places = planes * (shape[2] * shape[3]) + mask
    numbers = np.arange(places.size, like=places).reshape(places.shape)
    owners = np.empty_like(places, shape=(planes.size * shape[2] * shape[3],))
    owners[places] = numbers
    won = owners[places] == numbers
    places = np.where(won, places, -1)

    y = np.zeros_like(x, shape=(owners.size + 1,))  # The last element takes the losers.
    y[places] = x
    return y[:-1].reshape(shape), places


@portable
def unpoolBackward(dy: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.where(places >= 0, dy.reshape(-1)[places], 0)


@TunableOnRows
def lookUp(table: GPUArray, indices: GPUArray) -> GPUArray:
    """table[indices], with zeros for the index -1. The indices are in range."""
    rows = GPUArray((*indices.shape, table.shape[1]), table.dtype)
    picks = readable(indices).astype(np.int64)
    writable(rows)[...] = readable(table).take(picks, axis=0)
    np.copyto(writable(rows), False, where=(picks < 0)[..., None])
    return rows


@TunableOnRows
def lookUpBackward(dy: GPUArray, indices: GPUArray, dtable: GPUArray, scale: float, momentum: float) -> None:
    """dtable = momentum * dtable + scale * (for each row, the sum of dy where it was picked)."""
    table = writable(dtable)
    if not momentum:
        table.fill(0)
    elif momentum != 1:
        table *= momentum

    if dtable.device is not CPU:  # The sizes below depend on the indices, which the host would have to wait for.
        if dy.size:
            backendOf(dtable.device).addToRows(dtable, indices, dy, scale)
        return
    picks = readable(indices).astype(np.int64).ravel()
    order = np.argsort(picks, kind="stable")[np.count_nonzero(picks < 0) :]
    if order.size:
        rows, starts = np.unique(picks[order], return_index=True)
        table[rows] += scale * sumRuns(readable(dy).reshape(-1, table.shape[1])[order], starts, 0)


@TunableOnRows
def writeRows(table: GPUArray, indices: GPUArray, rows: GPUArray) -> None:
    """table[indices] = rows. The indices are in range."""
    writable(table)[readable(indices)] = readable(rows).reshape(*indices.shape, table.shape[1])


def sumRuns(values: np.ndarray, starts: np.ndarray, axis: int) -> np.ndarray:
    """The sum from each start to the next, in float32 at least."""
    dtype = np.promote_types(values.dtype, np.float32)
    if isinstance(values, np.ndarray):
        return np.add.reduceat(values, starts, axis, dtype=dtype)
    # CuPy's reduceat takes differences of running sums, so one infinity would spoil every later run.
    return backendOf(currentDevice()).sumRuns(values.astype(dtype, "C", copy=False), starts, axis)
