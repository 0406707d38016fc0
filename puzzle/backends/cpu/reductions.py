"""The twins of sums, extremes and running totals: columns.c and reductions.c."""

import math
from collections.abc import Callable
from typing import Any

from puzzle.backends.cpu.library import Binding, target
from puzzle.core.access import addressOf, isContiguous
from puzzle.core.array import GPUArray, Shape, allocate, permuted
from puzzle.kernels import broadcast, layout, matrix, vector
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.layout import copied, isDense

COLUMNS = Binding("matrices rows columns", "a y passed out", "scale momentum")
REDUCTION = Binding("matrices length columns", "x out", "scale", workspace=False)
LOSSES = Binding("count divisor", "losses error accumulated", workspace=False)
SQUARES = Binding("count parts", "x sums", workspace=False)

SQUARED_AT_ONCE = 1 << 15

# Given x as (matrices, length, columns), and those sizes, it fills (matrices, columns).
Reducer = Callable[[GPUArray, GPUArray, Shape], None]


@matrix.sumColumnsInto.onCpu
def sumColumnsInto(out: GPUArray, a: GPUArray, alpha: float, beta: float, relu: matrix.Rectifier | None) -> None:
    y, passed = relu or (None, None)
    written = {"passed": target(passed), "out": target(out)}
    COLUMNS("blendColumnSums", 1, *a.shape, a=a, y=y, **written, scale=alpha, momentum=beta)


@broadcast.sumOverAxes.onCpu
def sumOverAxes(x: GPUArray, axes: Shape, factor: float) -> Any:
    factors = iter([factor])  # For the first pass alone.

    def addUp(stored: GPUArray, out: GPUArray, sizes: Shape) -> None:
        scale = next(factors, 1)
        if sizes[2] == 1:
            REDUCTION("sumRows", *sizes, x=stored, out=target(out), scale=scale)
        else:
            COLUMNS("blendColumnSums", *sizes, a=stored, out=target(out), scale=scale)

    return _reduced(x, axes, addUp)


@broadcast.extremeOverAxes.onCpu
def extremeOverAxes(x: GPUArray, axes: Shape, isMaximum: bool) -> Any:
    def find(stored: GPUArray, out: GPUArray, sizes: Shape) -> None:
        REDUCTION("findExtremes", *sizes, x=stored, out=target(out), scale=1 if isMaximum else -1)

    return _reduced(x, axes, find)


@broadcast.accumulateAlong.onCpu
def accumulateAlong(x: GPUArray, axis: int, multiplies: bool) -> Any:
    if not _isWorthTuning(x):
        return NotImplemented
    stored, order = _asStored(x)
    out, place = allocate(stored.shape, SINGLE), order.index(axis)
    sizes = math.prod(stored.shape[:place]), x.shape[axis], math.prod(stored.shape[place + 1 :])
    REDUCTION("runningProducts" if multiplies else "runningSums", *sizes, x=stored, out=target(out))
    return permuted(out, map(order.index, range(x.ndim)))


def _isWorthTuning(x: GPUArray) -> bool:
    """NumPy is as quick for few elements."""
    return x.dtype == SINGLE and x.size >= layout.FEWEST_MOVED


def _asStored(x: GPUArray) -> tuple[GPUArray, list[int]]:
    """A C-contiguous form with the axes in their order in memory, and that order."""
    x = x if isDense(x) else copied(x)
    order = list(range(x.ndim)) if isContiguous(x) else [0, *range(2, x.ndim), 1]
    return permuted(x, order), order


def _reduced(x: GPUArray, axes: Shape, reduce: Reducer) -> Any:
    """Axes that are neighbours in memory go in one pass."""
    if not _isWorthTuning(x) or all(x.shape[axis] == 1 for axis in axes):
        return NotImplemented
    stored, order = _asStored(x)
    left = sorted(order.index(axis) for axis in axes if x.shape[axis] > 1)
    while left:
        first = end = left[-1] + 1
        while first and (first - 1 in left or stored.shape[first - 1] == 1):
            first -= 1
        before, run, after = stored.shape[:first], stored.shape[first:end], stored.shape[end:]
        out = allocate((*before, *[1] * len(run), *after), SINGLE)
        reduce(stored, out, (math.prod(before), math.prod(run), math.prod(after)))
        stored, left = out, [n for n in left if n < first]
    return permuted(stored, map(order.index, range(x.ndim)))


@vector.addUpLosses.onCpu
def addUpLosses(losses: GPUArray, divisor: int, error: GPUArray, accumulated: GPUArray) -> Any:
    if not error.dtype == accumulated.dtype == DOUBLE:
        return NotImplemented
    written = {"error": target(error), "accumulated": target(accumulated)}
    return LOSSES("addUpLosses", losses.size, divisor, losses=_inAnyOrder(losses), **written)


@vector.partialSquares.onCpu
def partialSquares(array: GPUArray) -> Any:
    if not _isWorthTuning(array):
        return NotImplemented
    sums = allocate((math.ceil(array.size / SQUARED_AT_ONCE),), DOUBLE)
    SQUARES("sumSquares", array.size, sums.size, x=_inAnyOrder(array), sums=target(sums))
    return sums


def _inAnyOrder(array: GPUArray) -> GPUArray | int:
    return addressOf(array) if isDense(array) else array
