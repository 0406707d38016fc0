"""Rules for sums, extremes and the softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.onnx.importing.values import (
    Rules,
    Value,
    along,
    asType,
    axesOf,
    axisOf,
    filled,
    number,
    require,
    traced,
)
from puzzle.ops.activation import Softmax
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.stand_in import applied
from puzzle.ops.pool import MeanOfMaps
from puzzle.plan.trace import Array


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    """`axes` was an attribute before it became an operand."""

    def rule(x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        chosen = axesOf(axes, x.ndim) or tuple(range(0 if noop_with_empty_axes else x.ndim))
        return asType(reduce(x, chosen, keepdims=bool(keepdims)), x.dtype)

    return rule


def mean(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    if isinstance(x, Array) and x.dtype.kind == "f" and x.ndim > 3 and sorted(axes) == list(range(2, x.ndim)):
        return MeanOfMaps(keepdims)(x)
    return np.mean(x if x.dtype.kind == "f" else x.astype(np.float64), axes, keepdims=keepdims)


def _extreme(name: str, side: int) -> Callable[..., Value]:
    """That of no elements is the far end of the type."""

    def reduce(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
        if all(x.shape[axis] for axis in axes):
            return getattr(np, name)(x, axes, keepdims=keepdims)
        whole = np.iinfo(x.dtype if x.dtype.kind in "iu" else int)
        ends = {"f": (-math.inf, math.inf), "b": (False, True)}.get(x.dtype.kind, (whole.min, whole.max))
        return filled(np.empty(x.shape).sum(axes, keepdims=keepdims).shape, ends[side], x.dtype)

    return reduce


def logSumExp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    if not x.size:
        return np.log(np.sum(x, axes, keepdims=keepdims))
    return applied(functions.logsumexp, traced(x), axis=axes, keepdims=keepdims)


def _search(name: str) -> Callable[..., Value]:
    def rule(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = getattr(np, name)(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return rule


def runningSum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = axisOf(axis, x.ndim)
    sums = asType(np.cumsum(np.flip(x, axis) if reverse else x, axis), x.dtype)
    if exclusive:
        sums = np.pad(sums, [(int(n == axis), 0) for n in range(x.ndim)])[along(axis, slice(-1))]
    return np.flip(sums, axis) if reverse else sums


def topK(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    """Of equal elements the earlier comes first."""
    axis, count = axisOf(axis, x.ndim), number(k)
    require(0 <= count <= x.shape[axis], f"cannot take {count} of {x.shape[axis]} elements")
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    order = (x.shape[axis] - 1 - np.flip(order, axis) if largest else order)[along(axis, slice(count))]
    return np.take_along_axis(x, order, axis), order


def softmax(x: Value, axis: int) -> Value:
    x = traced(x)
    if axis == 1:
        return Softmax()(x)
    if axis < x.ndim - 1 or x.trace.servesAnySize:
        return applied(functions.softmax, x, axis=axis)
    return Softmax()(x.reshape(math.prod(x.shape[:-1]), x.shape[-1])).reshape(x.shape)


def logSoftmax(x: Value, axis: int) -> Value:
    shifted = x - applied(functions.stop_gradient, traced(np.max(x, axis, keepdims=True)))
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _normalising(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """Before opset 13, all the axes from `axis` on count as one."""

    def rule(x: Value, *, axis: int | None = None, opset: int) -> Value:
        first = axisOf((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
        if opset >= 13 or first == x.ndim - 1:
            return function(x, first)
        return function(x.reshape(*x.shape[:first], -1), first).reshape(x.shape)

    return rule


def _length(x: Value, *args: Any, **options: Any) -> Value:
    """Its gradient is zero at the origin, where that of the root is infinite."""
    squares = np.sum(x * x, *args, **options)
    return np.where(squares == 0, 0, np.sqrt(np.where(squares == 0, 1, squares)))


RULES: Rules = {
    "ReduceSum": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ReduceMean": _reduction(mean),
    "ReduceMax": _reduction(_extreme("max", 0)),
    "ReduceMin": _reduction(_extreme("min", 1)),
    "ReduceL1": _reduction(lambda x, axes, keepdims: np.sum(abs(x), axes, keepdims=keepdims)),
    "ReduceL2": _reduction(_length),
    "ReduceSumSquare": _reduction(lambda x, axes, keepdims: np.sum(x * x, axes, keepdims=keepdims)),
    "ReduceLogSum": _reduction(lambda x, axes, keepdims: np.log(np.sum(x, axes, keepdims=keepdims))),
    "ReduceLogSumExp": _reduction(logSumExp),
    "GlobalAveragePool": lambda x: MeanOfMaps(True)(traced(x)),
    "GlobalMaxPool": lambda x: _extreme("max", 0)(x, tuple(range(2, x.ndim)), True),
    "ArgMax": _search("argmax"),
    "ArgMin": _search("argmin"),
    "CumSum": runningSum,
    "TopK": topK,
    "Softmax": _normalising(softmax),
    "LogSoftmax": _normalising(logSoftmax),
}
