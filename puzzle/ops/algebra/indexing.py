"""Picking and sorting. Indices are operands, so they may change from step to step or be computed by the net."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape, allocate, to_gpu
from puzzle.core.devices import CPU
from puzzle.core.host_copy import hostValues
from puzzle.errors import AutodiffError
from puzzle.gpuarray import zeros
from puzzle.kernels import layout
from puzzle.kernels.dispatch import SINGLE, repeatable
from puzzle.kernels.indexing import lookUp, lookUpBackward
from puzzle.kernels.layout import reshaped
from puzzle.kernels.portable import asType
from puzzle.kernels.sums import LONGEST_RUN, sumType
from puzzle.ops.algebra.functions import Axes, ravel, reshape, transpose
from puzzle.ops.algebra.graph import INTEGER, Form, Node, Row, define, recordable
from puzzle.ops.algebra.offering import Operand, offered, require
from puzzle.ops.algebra.structure import astype, onValues, pick, withShape
from puzzle.ops.op import currentTrace


class Slices(tuple[Any, ...]):
    """An index that can be part of a key, which a slice cannot."""

    def __hash__(self) -> int:
        return hash(repr(self))


class OutOfBoundsError(AutodiffError, IndexError):
    """It is also what NumPy raises."""


def _gatheredForm(x: Node, *indices: Node) -> Form:
    kinds = "iuf" if getattr(currentTrace.get(), "isDry", False) else "iu"  # Given only shapes, it assumes floats.
    if wrong := [part.dtype for part in indices if part.dtype.kind not in kinds]:
        raise ValueError(f"indices must be integers, got {wrong[0]}; convert them with astype(int)")
    return np.broadcast_shapes(*(part.shape for part in indices)) + x.shape[len(indices) :], x.dtype


def _flatPlaces(indices: Sequence[GPUArray], shape: Shape) -> Any:
    """Among the leading axes, taken as one."""
    places: Any = 0
    for part, size in zip(indices, shape, strict=False):
        values = readable(part).astype(INTEGER)
        places = places * size + values + (values < 0) * size
    return places


@repeatable
def _checkedPlaces(indices: Sequence[GPUArray], shape: Shape) -> GPUArray:
    for values, size in zip(map(hostValues, indices), shape, strict=False):
        for extreme in (int(values.min()), int(values.max())) if values.size else ():
            if not -size <= extreme < size:
                raise OutOfBoundsError(f"index {extreme} is out of bounds for an axis of size {size}")
    return to_gpu(_flatPlaces(indices, shape))


def _gather(x: GPUArray, *indices: GPUArray) -> GPUArray:
    places, picked, rest = _checkedPlaces(indices, x.shape), x.shape[: len(indices)], x.shape[len(indices) :]
    return lookUp(reshaped(x, (math.prod(picked), math.prod(rest))), places).reshape(places.shape + rest)


def _scatterAdd(values: GPUArray, *indices: GPUArray, shape: Shape) -> GPUArray:
    places, width = _flatPlaces(indices, shape), math.prod(shape[len(indices) :])
    isTuned = values.device is CPU and values.dtype == SINGLE and values.size >= layout.FEWEST_MOVED
    if isTuned and np.bincount(places.ravel()).max() <= LONGEST_RUN:  # The kernel adds in float32, one by one.
        table = allocate((math.prod(shape) // width, width), SINGLE)
        lookUpBackward(values, to_gpu(places), table, 1.0, 0.0)
        return table.reshape(shape)
    result = zeros(shape, sumType(values.dtype, places.size))
    terms = readable(asType(values, result.dtype)).reshape(-1)
    places = places.reshape(-1, 1) * width + np.arange(width, like=terms)  # With one flat index it is much quicker.
    np.add.at(writable(result).reshape(-1), places.reshape(-1), terms)
    return asType(result, values.dtype)


# x[i, j, ...] for integer arrays that broadcast together, and its adjoint.
gather: Row = define("gather", _gatheredForm, _gather, lambda g, y, x, *at: scatterAdd(g, *at, shape=x.shape))
scatterAdd: Row = define("scatter_add", withShape, _scatterAdd, lambda g, y, x, *at, shape: gather(g, *at))
recordable(gather)

# 0, 1, 2, ... for one axis of an array. A plan that has this rather than a constant serves any size.
positions = define(
    "positions",
    lambda x, axis: ((x.shape[axis],), INTEGER),
    onValues(lambda x, axis: np.arange(x.shape[axis], dtype=INTEGER, like=x)),
)
_order = define(
    "argsort", lambda x, axis: (x.shape, INTEGER), onValues(lambda x, axis: np.argsort(x, axis, kind="stable"))
)
_sorted = define(
    "sort",
    withShape,
    onValues(lambda x, axis: np.sort(x, axis)),
    lambda g, y, x, axis: scatterAdd(g, *_indicesAlong(x, _order(x, axis=axis), axis), shape=x.shape),
)


def along(x: Node, axis: int, part: int | slice) -> Node:
    return pick(x, index=Slices((*[slice(None)] * normalize_axis_index(axis, x.ndim), part, ...)))


def positionsAlong(x: Node, axis: int) -> Node:
    """They broadcast against x."""
    return reshape(positions(x, axis=axis), (x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def _indicesAlong(x: Node, indices: Node, axis: int) -> list[Node]:
    return [indices if n == axis else positionsAlong(x, n) for n in range(x.ndim)]


def flatUnless(x: Node, axis: int | None) -> tuple[Node, int]:
    """The array and the axis to work on: in NumPy, None means all the elements in a row."""
    x = ravel(x) if axis is None or not x.ndim else x
    return x, normalize_axis_index(axis or 0, x.ndim)


@offered
def moveaxis(a: Node, source: Axes, destination: Axes) -> Node:
    sources, targets = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))  # type: ignore[arg-type]
    require(len(sources) == len(targets), "moveaxis", "expected as many destinations as sources", a)
    moved, others = dict(zip(targets, sources, strict=True)), (n for n in range(a.ndim) if n not in sources)
    order = [moved[n] if n in moved else next(others) for n in range(a.ndim)]
    return a if order == sorted(order) else transpose(a, order)


def indexed(x: Node, *operands: Node, index: Slices) -> Node:
    """x[index], in which an array is an `Operand`, or else the shape in which it counts along the whole of its axis."""
    skipped = x.ndim - sum(part is not None and part is not ... for part in index)
    if skipped < 0:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    # Beside an array, an integer counts as one too. If anything stands between them, their axes come first.
    picking = [n for n, part in enumerate(index) if isinstance(part, int | Operand | tuple)]
    basic = Slices(slice(None) if isinstance(part, Operand | tuple) else part for part in index)
    rest = x if all(part in (..., slice(None)) for part in basic) else pick(x, index=basic)
    widths = [skipped if part is ... else int(not isinstance(part, int)) for part in index]
    arrays = {sum(widths[:n]): index[n] for n in picking if widths[n]}
    indices = [
        operands[part.place] if isinstance(part, Operand) else reshape(positions(rest, axis=axis), part)
        for axis, part in arrays.items()
    ]
    picked = gather(moveaxis(rest, list(arrays), range(len(arrays))), *indices)
    first, rank = min(arrays) if picking[-1] - picking[0] < len(picking) else 0, max(x.ndim for x in indices)
    return moveaxis(picked, range(rank), range(first, first + rank))


@offered
def take(a: Node, indices: Node, axis: int | None = None) -> Node:
    a, axis = flatUnless(a, axis)
    indices = astype(indices, dtype=INTEGER) if indices.dtype.kind == "b" or not indices.size else indices
    return indexed(a, indices, index=Slices((*[slice(None)] * axis, Operand(0), ...)))


@offered
def take_along_axis(arr: Node, indices: Node, axis: int | None = -1) -> Node:
    arr, axis = flatUnless(arr, axis)
    require(arr.ndim == indices.ndim, "take_along_axis", "they must have the same number of axes", arr, indices)
    return gather(arr, *_indicesAlong(arr, indices, axis))


@offered
def argsort(a: Node, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Node:
    """Every `kind` is stable."""
    a, axis = flatUnless(a, axis)
    return _order(a, axis=axis)


@offered
def sort(a: Node, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Node:
    a, axis = flatUnless(a, axis)
    return _sorted(a, axis=axis)


def _partitioned(row: Row, a: Node, kth: int | Shape, axis: int | None) -> Node:
    """What is sorted is also partitioned."""
    a, axis = flatUnless(a, axis)
    size = a.shape[axis]
    require(all(-size <= k < size for k in np.ravel(kth)), "partition", f"kth={kth} is out of bounds", a)
    return row(a, axis=axis)


@offered
def argpartition(a: Node, kth: int | Shape, axis: int | None = -1) -> Node:
    return _partitioned(_order, a, kth, axis)


@offered
def partition(a: Node, kth: int | Shape, axis: int | None = -1) -> Node:
    return _partitioned(_sorted, a, kth, axis)
