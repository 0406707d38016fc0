"""Products, running totals, differences and averages along axes. In a rule, g is the gradient of the result y."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from puzzle.core.array import Shape
from puzzle.kernels.broadcast import accumulateAlong
from puzzle.kernels.sums import sumType
from puzzle.ops.algebra.arranging import diagonal, flip, pad, typed
from puzzle.ops.algebra.elementwise import equal, not_equal, sqrt, where
from puzzle.ops.algebra.functions import (
    Axes,
    _axes,
    _dropped,
    _widened,
    broadcast_to,
    clip,
    concatenate,
    mean,
    reshape,
    sharedMax,
    sharedMin,
    squeeze,
    stack,
    total,
    transpose,
    vstack,
)
from puzzle.ops.algebra.graph import BOOL, INTEGER, Node, Row, asFloat, define, number, promoted, recordable
from puzzle.ops.algebra.indexing import along, flatUnless, moveaxis, sort
from puzzle.ops.algebra.offering import offered, require
from puzzle.ops.algebra.structure import _kept, astype, onValues, withShape


def _productAlong(x: np.ndarray, axis: int) -> np.ndarray:
    working = sumType(x.dtype, x.shape[axis]) if x.dtype.kind == "f" else x.dtype
    return x.prod(axis, working, keepdims=True).astype(x.dtype, copy=False)  # type: ignore[no-any-return]


def _delayed(x: Node, axis: int, steps: int, first: float) -> Node:
    """x[i - steps] along the axis, and `first` where there is none."""
    longer = pad(x, tuple((steps * (n == axis), 0) for n in range(x.ndim)), constant_values=first)
    return along(longer, axis, slice(-steps))


def _byFactors(g: Node, y: Node, x: Node, axis: int) -> Node:
    """Nothing is divided, so zeros are no special case. r[i] = g[i] + x[i + 1] * r[i + 1] is solved by doubling."""
    sums, factors, reach = flip(_widened(g), axis), _delayed(flip(_widened(x), axis), axis, 1, 0), 1
    while reach < x.shape[axis]:
        sums = sums + factors * _delayed(sums, axis, reach, 0)
        factors, reach = factors * _delayed(factors, axis, reach, 0), 2 * reach
    return flip(sums, axis) * _delayed(y, axis, 1, 1)  # type: ignore[no-any-return]


def _productOfOthers(x: Node, axis: int) -> Node:
    before, after = (_delayed(cumprod(part, axis), axis, 1, 1) for part in (x, flip(x, axis)))
    return before * flip(after, axis)  # type: ignore[no-any-return]


_runningSum: Row = define(
    "cumsum",
    withShape,
    lambda x, axis: accumulateAlong(x, axis, False),
    lambda g, y, x, axis: flip(_runningSum(flip(g, axis), axis=axis), axis),
)
_runningProduct = define("cumprod", withShape, lambda x, axis: accumulateAlong(x, axis, True), _byFactors)
recordable(_runningSum, _runningProduct)
_product = define(
    "prod",
    lambda x, axis: (_kept(x, (axis,)), x.dtype),
    onValues(_productAlong),
    lambda g, y, x, axis: g * _productOfOthers(_widened(x), axis),
)


def _terms(a: Node, dtype: Any) -> Node:
    return typed(a, INTEGER if dtype is None and a.dtype.kind != "f" else dtype)


def _inRows(a: Node, axes: Shape) -> Node:
    """With these axes as one, the last."""
    a = moveaxis(a, axes, range(-len(axes), 0))
    kept = a.ndim - len(axes)
    return reshape(a, (*a.shape[:kept], math.prod(a.shape[kept:])))


@offered
def cumsum(a: Node, axis: int | None = None, dtype: Any = None) -> Node:
    a, axis = flatUnless(_terms(a, dtype), axis)
    return _runningSum(a, axis=axis)


@offered
def cumprod(a: Node, axis: int | None = None, dtype: Any = None) -> Node:
    a, axis = flatUnless(_terms(a, dtype), axis)
    return _runningProduct(a, axis=axis)


@offered
def prod(a: Node, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    axes = _axes(a, axis)
    rows = _inRows(_terms(a, dtype), axes)
    return _dropped(reshape(_product(rows, axis=rows.ndim - 1), _kept(a, axes)), axes, keepdims)


@offered
def trace(a: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    return total(diagonal(a, offset, axis1, axis2), -1)


@offered
def median(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    axes = _axes(a, axis)
    rows = sort(_inRows(a, axes))
    if not (size := rows.shape[-1]):
        return mean(a, axis, keepdims=keepdims)
    middle, last = mean(along(rows, -1, slice((size - 1) // 2, size // 2 + 1)), -1), along(rows, -1, -1)
    return _dropped(reshape(where(equal(last, last), middle, last), _kept(a, axes)), axes, keepdims)  # NaN sorts last.


@offered
def quantile(a: Node, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    shares, axes = np.array(q, float), _axes(a, axis)
    require(a.size and np.all((shares >= 0) & (shares <= 1)), "quantile", f"q must be from 0 to 1, got {q}", a)
    rows = sort(astype(_inRows(a, axes), dtype=asFloat(a.dtype)))
    last, results = along(rows, -1, -1), []
    for place in (shares.ravel() * (rows.shape[-1] - 1)).tolist():
        low, high = along(rows, -1, math.floor(place)), along(rows, -1, math.ceil(place))
        results.append(where(equal(last, last), low + (high - low) * (place % 1), last))  # NaN sorts last.
    return reshape(stack(*results), shares.shape + (_kept(a, axes) if keepdims else last.shape))


@offered
def percentile(a: Node, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return quantile(a, np.divide(q, 100), axis, keepdims=keepdims)


@offered
def cov(m: Node, y: Node | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Node:
    parts = [m] if y is None else [m, y]
    require(all(x.ndim in (1, 2) for x in parts), "cov", "expected vectors or matrices", *parts)
    rows = vstack(*(_widened(x if rowvar else transpose(x)) for x in parts))
    centred, count = rows - mean(rows, 1, keepdims=True), rows.shape[1] - (int(not bias) if ddof is None else ddof)
    return squeeze(astype(centred @ transpose(centred) / max(count, 0), dtype=asFloat(promoted(*parts))))


@offered
def corrcoef(x: Node, y: Node | None = None, rowvar: bool = True) -> Node:
    moments = cov(x, y, rowvar)
    if not moments.ndim:
        return moments / moments  # type: ignore[no-any-return]
    deviations = sqrt(diagonal(moments))
    return clip(moments / deviations / reshape(deviations, (-1, 1)), number(-1), number(1))


@offered
def average(a: Node, axis: Axes = None, weights: Node | None = None, *, keepdims: bool = False) -> Node:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    if weights.shape != a.shape:
        axes = _axes(a, axis)
        fits = axis is not None and weights.shape == tuple(a.shape[n] for n in axes)
        require(fits, "average", "the weights need the shape of the array, or of the given axes", a, weights)
        weights = moveaxis(reshape(weights, weights.shape + (1,) * (a.ndim - len(axes))), range(len(axes)), axes)
    sums, count = (total(x, axis, keepdims=keepdims) for x in (_widened(a) * weights, _widened(weights)))
    return astype(sums / count, dtype=asFloat(promoted(a, weights)))


@offered
def ptp(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    spread: Node = sharedMax(a, axis, keepdims=keepdims) - sharedMin(a, axis, keepdims=keepdims)
    return spread


@offered
def nansum(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return total(where(equal(a, a), a, 0), axis, keepdims=keepdims)


@offered
def nanmean(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    sums, count = nansum(_widened(a), axis, keepdims=keepdims), total(equal(a, a), axis, keepdims=keepdims)
    return astype(sums / count, dtype=asFloat(a.dtype))


@offered
def count_nonzero(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return total(astype(a, dtype=BOOL), axis, keepdims=keepdims)


def anyOf(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return not_equal(count_nonzero(a, axis, keepdims=keepdims), 0)


def allOf(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return equal(count_nonzero(equal(a, 0), axis, keepdims=keepdims), 0)


offered(anyOf, "any")
offered(allOf, "all")


@offered
def diff(a: Node, n: int = 1, axis: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    require(n >= 0, "diff", f"the order cannot be negative, got {n}", a)
    axis = normalize_axis_index(axis, a.ndim)
    if n and len(parts := [x for x in (prepend, a, append) if x is not None]) > 1:
        dtype, edge = promoted(*parts), _kept(a, (axis,))
        a = concatenate(*(x if x.ndim else broadcast_to(astype(x, dtype=dtype), edge) for x in parts), axis=axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = not_equal(later, earlier) if a.dtype == BOOL else later - earlier
    return a


@offered
def gradient(f: Node, *varargs: Node, axis: Axes = None) -> Node | tuple[Node, ...]:
    """Central differences, and one-sided ones at the ends."""
    axes = _axes(f, axis)
    if any(step.ndim for step in varargs) or len(varargs) not in (0, 1, len(axes)):
        raise NotImplementedError("other spacings than one number for each axis")
    slopes = []
    for place, n in enumerate(axes):
        require(f.shape[n] > 1, "gradient", "each axis needs at least two elements", f)
        steps = diff(astype(f, dtype=asFloat(f.dtype)), axis=n)
        inner = (along(steps, n, slice(1, None)) + along(steps, n, slice(-1))) / 2
        slope = concatenate(along(steps, n, slice(1)), inner, along(steps, n, slice(-1, None)), axis=n)
        slopes.append(slope / varargs[place % len(varargs)] if varargs else slope)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)
