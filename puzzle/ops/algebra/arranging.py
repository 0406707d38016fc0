"""NumPy's functions that make an array of the elements of others: flipped, split, repeated, padded or masked."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from puzzle.core.array import Shape
from puzzle.core.foreign import NUMERIC_KINDS, numericType
from puzzle.kernels import rearrange
from puzzle.ops.algebra.elementwise import equal, where
from puzzle.ops.algebra.functions import Axes, _axes, asShape, broadcast_to, concatenate, ravel, reshape, swapaxes
from puzzle.ops.algebra.graph import BOOL, Node, Row, asFloat, define, fromHost, leaf, promoted, recordable
from puzzle.ops.algebra.indexing import Slices, along, flatUnless, gather, moveaxis, positions, positionsAlong, take
from puzzle.ops.algebra.offering import offered, require
from puzzle.ops.algebra.structure import astype, forAnySize, pick

_padded = define(
    "pad",
    lambda x, widths, value: (tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype),
    lambda x, widths, value: rearrange.pad(x, widths, value),
    lambda g, y, x, widths, value: pick(g, index=Slices(slice(before, -after or None) for before, after in widths)),
)
recordable(_padded)
_extended = Row("extend", _padded.infer, NotImplemented, NotImplemented)  # Its `value` is a mode. It is only exported.


@offered
def flip(m: Node, axis: Axes = None) -> Node:
    axes = _axes(m, axis)
    return pick(m, index=Slices((*[slice(None, None, -1 if n in axes else None) for n in range(m.ndim)], ...)))


offered(lambda m: flip(m, 0), "flipud")
offered(lambda m: flip(m, 1), "fliplr")
offered(lambda x: swapaxes(x, -1, -2), "matrix_transpose")


@offered
def rot90(m: Node, k: int = 1, axes: Shape = (0, 1)) -> Node:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


@offered
def rollaxis(a: Node, axis: int, start: int = 0) -> Node:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


@offered
def roll(a: Node, shift: int | Shape, axis: int | Shape | None = None) -> Node:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    for steps, n in np.broadcast(shift, axis) if a.size else ():
        cut = -int(steps)  # It is reduced only if it must be, so that the ops do not depend on the size.
        size = a.shape[normalize_axis_index(n, a.ndim)]
        cut = cut if abs(cut) <= (1 if forAnySize.get() else size) else cut % size
        a = concatenate(along(a, n, slice(cut, None)), along(a, n, slice(cut)), axis=n)
    return a


def _withAxes(x: Node, ndim: int) -> Node:
    """As NumPy does it, a third axis goes last."""
    x = reshape(x, (1,) * (min(ndim, 2) - x.ndim) + x.shape)
    return reshape(x, x.shape + (1,) * (ndim - x.ndim))


def _offerAtLeast(ndim: int) -> None:
    def atLeast(*arys: Node) -> Node | tuple[Node, ...]:
        results = tuple(_withAxes(x, ndim) for x in arys)
        return results[0] if len(results) == 1 else results

    offered(atLeast, f"atleast_{ndim}d")


for _ndim in 1, 2, 3:
    _offerAtLeast(_ndim)


@offered
def dstack(tup: Sequence[Node]) -> Node:
    return concatenate(*(_withAxes(x, 3) for x in tup), axis=2)


@offered
def column_stack(tup: Sequence[Node]) -> Node:
    return concatenate(*(reshape(x, (x.size, 1)) if x.ndim < 2 else x for x in tup), axis=1)


@offered
def array_split(ary: Node, indices_or_sections: int | Shape, axis: int = 0) -> list[Node]:
    cuts = indices_or_sections
    if not isinstance(cuts, tuple):
        require(cuts >= 1, "split", f"expected at least one section, got {cuts}", ary)
        size, longer = divmod(ary.shape[normalize_axis_index(axis, ary.ndim)], int(cuts))
        cuts = tuple(n * size + min(n, longer) for n in range(1, int(cuts)))
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@offered
def split(ary: Node, indices_or_sections: int | Shape, axis: int = 0) -> list[Node]:
    parts = array_split(ary, indices_or_sections, axis)
    isEven = isinstance(indices_or_sections, tuple) or parts[0].shape == parts[-1].shape
    require(isEven, "split", f"axis {axis} does not divide into {indices_or_sections} equal sections", ary)
    return parts


@offered
def vsplit(ary: Node, indices_or_sections: int | Shape) -> list[Node]:
    return split(ary, indices_or_sections, 0)


@offered
def hsplit(ary: Node, indices_or_sections: int | Shape) -> list[Node]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@offered
def dsplit(ary: Node, indices_or_sections: int | Shape) -> list[Node]:
    return split(ary, indices_or_sections, 2)


@offered
def unstack(x: Node, *, axis: int = 0) -> tuple[Node, ...]:
    return tuple(along(x, axis, n) for n in range(x.shape[normalize_axis_index(axis, x.ndim)]))


def _repeated(x: Node, axis: int, count: int, asWhole: bool) -> Node:
    """The copies lie along a new axis, which is then merged with the one that is repeated."""
    require(count >= 0, "tile" if asWhole else "repeat", f"a count cannot be negative, got {count}", x)
    before, after = x.shape[: axis + (not asWhole)], x.shape[axis + (not asWhole) :]
    copies = broadcast_to(reshape(x, (*before, 1, *after)), (*before, count, *after))
    return reshape(copies, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


@offered
def tile(A: Node, reps: int | Shape) -> Node:
    counts = asShape(reps)
    result = reshape(A, (1,) * (len(counts) - A.ndim) + A.shape)
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1 or forAnySize.get():  # A count may follow a free axis.
            result = _repeated(result, axis, count, asWhole=True)
    return result


@offered
def repeat(a: Node, repeats: int | Shape, axis: int | None = None) -> Node:
    a, axis = flatUnless(a, axis)
    if isinstance(repeats, tuple):
        return take(a, leaf(fromHost(np.repeat(np.arange(a.shape[axis]), repeats), None)), axis)
    return _repeated(a, axis, int(repeats), asWhole=False)


@offered
def broadcast_arrays(*args: Node) -> tuple[Node, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in args))
    return tuple(broadcast_to(x, shape) for x in args)


@offered
def meshgrid(*xi: Node, indexing: str = "xy") -> tuple[Node, ...]:
    require(indexing in ("xy", "ij"), "meshgrid", f"indexing must be 'xy' or 'ij', got {indexing!r}", *xi)
    axes = [1 - n if indexing == "xy" and n < 2 <= len(xi) else n for n in range(len(xi))]
    lines = (reshape(x, (x.size, *[1] * (len(xi) - 1 - axis))) for x, axis in zip(xi, axes, strict=True))
    return broadcast_arrays(*lines)


def _continued(x: Node, axis: int, width: int, mode: str) -> Node:
    """What follows the end of an axis. In each mode it is periodic."""
    if mode == "edge" or x.shape[axis] == 1:
        return _repeated(along(x, axis, slice(-1, None)), axis, width, asWhole=True)
    halves = [x] if mode == "wrap" else [flip(x, axis), x]
    halves = [along(half, axis, slice(1, None)) for half in halves] if mode == "reflect" else halves
    if width > (size := halves[0].shape[axis]):
        halves = [_repeated(concatenate(*halves, axis=axis), axis, width // size + 1, asWhole=True)]
    return along(halves[0], axis, slice(width))


@offered
def pad(array: Node, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Node:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or isinstance(pad_width, dict):
        raise NotImplementedError(f"mode={mode!r} and pad_width={pad_width}")
    fits = np.shape(pad_width)[::-1] in [(), *((n, *m) for n in (1, 2) for m in ((), (1,), (array.ndim,)))]
    require(fits and np.min(pad_width) >= 0, "pad", f"expected (before, after) from 0 up, got {pad_width}", array)
    widths, values = (np.broadcast_to(x, (array.ndim, 2)).tolist() for x in (pad_width, constant_values))
    widths = [tuple(map(operator.index, pair)) for pair in widths]
    if mode == "constant" and np.size(constant_values) == 1:
        return _padded(array, widths=tuple(widths), value=np.ravel(constant_values).item()) if widths else array
    if mode != "constant" and array.lazy and forAnySize.get():
        return _extended(array, widths=tuple(widths), value=mode)

    for axis, side in itertools.product(range(array.ndim), (0, 1)) if mode == "constant" else ():
        alone = [(pair[0] * (1 - side), pair[1] * side) if n == axis else (0, 0) for n, pair in enumerate(widths)]
        array = _padded(array, widths=tuple(alone), value=values[axis][side])
    for axis, (before, after) in enumerate(widths) if mode != "constant" else ():
        if before or after:
            require(array.shape[axis], "pad", f"mode={mode!r} needs an element to repeat", array)
            head = flip(_continued(flip(array, axis), axis, before, mode), axis)
            parts = head, array, _continued(array, axis, after, mode)
            array = concatenate(*(part for part in parts if part.shape[axis]), axis=axis)
    return array


def _diagonalNumbers(m: Node) -> Node:
    """For each place in the last two axes, its column less its row."""
    return positions(m, axis=m.ndim - 1) - positionsAlong(m, m.ndim - 2)  # type: ignore[no-any-return]


def _keptWhere(condition: Node, m: Node) -> Node:
    return where(condition, m, False if m.dtype == BOOL else 0)


def _asSquare(m: Node) -> Node:
    return broadcast_to(m, m.shape * 2) if m.ndim == 1 else m


@offered
def tril(m: Node, k: int = 0) -> Node:
    return _keptWhere(_diagonalNumbers(_asSquare(m)) <= k, m)


@offered
def triu(m: Node, k: int = 0) -> Node:
    return _keptWhere(_diagonalNumbers(_asSquare(m)) >= k, m)


def asDiagonal(v: Node) -> Node:
    """(..., n) -> (..., n, n)"""
    places = positions(v, axis=v.ndim - 1)
    return _keptWhere(equal(places, reshape(places, (places.size, 1))), reshape(v, (*v.shape, 1)))


@offered
def diagonal(a: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    a = moveaxis(a, (axis1, axis2), (0, 1))
    a = along(a, int(offset > 0), slice(abs(offset), None)) if offset else a
    places = positions(a, axis=int(a.shape[1] < a.shape[0]))
    return moveaxis(gather(a, places, places), 0, -1)


@offered
def diag(v: Node, k: int = 0) -> Node:
    require(v.ndim in (1, 2), "diag", "expected a vector or a matrix", v)
    if v.ndim == 2:
        return diagonal(v, k)
    above, below = max(k, 0), max(-k, 0)
    return pad(asDiagonal(v), ((below, above), (above, below))) if k else asDiagonal(v)


def typed(x: Node, dtype: Any) -> Node:
    """For a function's `dtype` argument."""
    if dtype is not None and np.dtype(dtype).kind not in NUMERIC_KINDS:
        raise NotImplementedError(f"dtype={dtype}")
    return x if dtype is None else astype(x, dtype=numericType(np.dtype(dtype)))


offered(typed, "astype")


@offered
def full(shape: int | Shape, fill_value: Node, dtype: Any = None) -> Node:
    return broadcast_to(typed(fill_value, dtype), shape)


@offered
def full_like(a: Node, fill_value: Node, dtype: Any = None) -> Node:
    dtype = a.dtype if dtype is None else dtype
    if fill_value.isNumber:  # Made of `a`, it follows the batch size in an export.
        never = a < -np.inf
        return where(never, typed(never, dtype), typed(fill_value, dtype))
    return full(a.shape, fill_value, dtype)


@offered
def zeros_like(a: Node, dtype: Any = None) -> Node:
    return full_like(a, Node((), BOOL, False), dtype)


@offered
def ones_like(a: Node, dtype: Any = None) -> Node:
    return full_like(a, Node((), BOOL, True), dtype)


@offered
def linspace(start: Node, stop: Node, num: int = 50, endpoint: bool = True) -> Node:
    shares = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * max(start.ndim, stop.ndim))
    share = leaf(fromHost(shares, asFloat(promoted(start, stop))))
    return where(equal(share, 1), stop, start + (stop - start) * share)
