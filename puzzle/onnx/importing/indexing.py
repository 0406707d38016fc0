"""Rules that pick and place elements by index."""

import numpy as np

from puzzle.core.host_copy import hostValues
from puzzle.onnx.importing.values import Rules, Value, along, asType, axisOf, number, require, traced
from puzzle.ops.algebra.indexing import scatterAdd
from puzzle.ops.algebra.stand_in import applied
from puzzle.ops.arrange import LookUp
from puzzle.plan.trace import Array


def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, isOnHost = axisOf(axis, x.ndim), isinstance(indices, np.ndarray)
    require(indices.dtype.kind in "iu", f"expected integers as indices, got {indices.dtype}")
    if isOnHost and not indices.ndim:
        return x[along(axis, number(indices))]
    isTable = isinstance(x, Array) and x.dtype.kind == "f" and (x.ndim, axis) == (2, 0) and indices.ndim
    if isTable and (isOnHost or indices.values is not None):  # Reading any others would end a replay.
        rows = indices if isOnHost else hostValues(indices.values)
        require(
            rows.max(initial=-1) < len(x), f"index {rows.max(initial=0)} is out of bounds for a table of {len(x)} rows"
        )
        if rows.min(initial=0) >= 0:  # The op takes -1 for padding, and ONNX for the last row.
            return LookUp()(traced(indices), x)
    return np.take(x if isOnHost else traced(x), indices, axis)


def _positions(shape: tuple[int, ...], count: int) -> list[np.ndarray]:
    """Along each of the first axes. They broadcast against the shape."""
    return [np.arange(size).reshape(-1, *[1] * (len(shape) - 1 - axis)) for axis, size in enumerate(shape[:count])]


def _elementsIndex(indices: Value, axis: int) -> tuple[Value, ...]:
    index = _positions(indices.shape, indices.ndim)
    index[axisOf(axis, indices.ndim)] = indices
    return tuple(index)


def _tuplesIndex(indices: Value, batchAxes: int = 0) -> tuple[Value, ...]:
    return *_positions(indices.shape[:-1], batchAxes), *(indices[..., n] for n in range(indices.shape[-1]))


def _picked(x: Value, index: tuple[Value, ...]) -> Value:
    return (traced(x) if any(isinstance(part, Array) for part in index) else x)[index]


def _scattered(x: Value, index: tuple[Value, ...], updates: Value, reduction: str) -> Value:
    require(reduction in ("none", "add"), f"reduction={reduction!r} is not supported")
    index = tuple(map(np.asarray, index))
    sources = np.arange(x.size).reshape(x.shape)
    require(sources[index].shape == updates.shape, f"updates of shape {updates.shape} do not fit the indices")
    if reduction == "add":
        return x + applied(scatterAdd, traced(updates), *np.broadcast_arrays(*index), shape=x.shape)
    sources[index] = x.size + np.arange(updates.size).reshape(updates.shape)
    return np.take(np.concatenate([x.reshape(-1), updates.reshape(-1)]), sources)


def oneHot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, places = int(number(depth)), asType(indices, np.int64)
    isHot = np.where(places < 0, places + count, places)[..., None] == np.arange(count)
    return asType(np.moveaxis(np.where(isHot, values[1:], values[:1]), -1, axis), values.dtype)


RULES: Rules = {
    "Gather": gather,
    "GatherElements": lambda x, indices, *, axis=0: _picked(x, _elementsIndex(indices, axis)),
    "GatherND": lambda x, indices, *, batch_dims=0: _picked(x, _tuplesIndex(indices, batch_dims)),
    "ScatterElements": lambda x, indices, updates, *, axis=0, reduction="none": _scattered(
        x, _elementsIndex(np.asarray(indices), axis), updates, reduction
    ),
    "ScatterND": lambda x, indices, updates, *, reduction="none": _scattered(
        x, _tuplesIndex(np.asarray(indices)), updates, reduction
    ),
    "NonZero": lambda x: np.array(np.nonzero(np.asarray(x)), np.int64),
    "OneHot": oneHot,
}
