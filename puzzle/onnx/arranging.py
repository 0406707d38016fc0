"""Rules for ops that reorder, cut and join arrays, and for those that work on each element."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.onnx.builder import Builder, Rules, Tensor, Value
from puzzle.onnx.varying import each
from puzzle.ops.activation import GATE_CUBIC, GATE_LINEAR, Activate, SlopeBelowZero, Softmax
from puzzle.ops.arrange import Cut, Join, Permute, Reshape, TakePart, TopK
from puzzle.ops.pointwise import AddAll, Affine, Convert, MultiplyAll, Penalize
from puzzle.ops.pool import SumAlong, WeightedSum

FAR = 2**62  # Beyond the end of any axis.
ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "softPlus": "Softplus", "clip": "Clip"}
ACTIVATIONS_WITH_ALPHA = {"leakyRelu": "LeakyRelu", "elu": "Elu"}


def reshape(graph: Builder, op: Reshape, x: Tensor) -> Value:
    if op.shape == (0, -1):
        return x if x.ndim == 2 else graph.op("Flatten", x, axis=1)
    return graph.reshape(x, op.shape)


def permute(graph: Builder, op: Permute, x: Value) -> Value:
    return x if list(op.order) == sorted(op.order) else graph.op("Transpose", x, perm=op.order)


def topK(graph: Builder, op: TopK, x: Tensor) -> Value:
    descending, _ = graph.opWithOutputs("TopK", 2, x, graph.integers([op.count]), axis=op.axis % x.ndim)
    return _sliceAlong(graph, descending, op.axis % x.ndim, slice(None, None, -1))


def weightedSum(graph: Builder, op: WeightedSum, x: Tensor, weights: Tensor) -> Value:
    terms = graph.op("Mul", x, graph.unsqueeze(weights, range(weights.ndim, x.ndim)))
    return graph.op("ReduceSum", terms, graph.integers([weights.ndim - 1]), keepdims=0)


def addAll(graph: Builder, op: AddAll, *terms: Value) -> Value:
    """Runtimes fuse an Add into the convolution before it more readily than a Sum."""
    return functools.reduce(functools.partial(graph.op, "Add"), terms)


def affine(graph: Builder, op: Affine, x: Tensor, a: Tensor, b: Tensor) -> Value:
    scaled = x if set(a.values) == {1} else graph.op("Mul", x, a)
    return scaled if set(b.values) == {0} else graph.op("Add", scaled, b)


def activate(graph: Builder, op: Activate, x: Tensor) -> Value:
    if op.span is None:
        return _activated(graph, op, x)
    flat = graph.reshape(x, [-1])
    places = _sliceAlong(graph, graph.countTo(graph.op("Size", x)), 0, slice(*op.span))
    changed = _activated(graph, op, graph.op("Gather", flat, places))
    return graph.reshapeLike(graph.op("ScatterElements", flat, places, changed), x)


def convert(graph: Builder, op: Convert, x: Value) -> Value:
    """The model is float32 throughout, so all that is left of a conversion is its rounding."""
    return graph.op("Cast", graph.op("Cast", x, to=np.float16), to=np.float32) if op.dtype == np.float16 else x


def indexed(graph: Builder, x: Tensor, index: Sequence[Any]) -> Value:
    """x[index], for numbers, slices, None and an ellipsis."""
    skipped = x.ndim - sum(part is not None and part is not ... for part in index)
    result: Value = x
    axis = 0
    for part in index:
        if part is ...:
            axis += skipped
        elif part is None:
            result, axis = graph.unsqueeze(result, [axis]), axis + 1
        elif isinstance(part, slice):
            result, axis = _sliceAlong(graph, result, axis, part), axis + 1
        else:
            result = graph.op("Gather", result, graph.integers(part), axis=axis)
    return result


def _activated(graph: Builder, op: Activate, x: Value) -> Value:
    if op.kind == "gelu":  # In the order of operators that runtimes recognise and fuse.
        gate = graph.op("Add", graph.op("Erf", graph.op("Div", x, math.sqrt(2))), 1)
        return graph.op("Mul", graph.op("Mul", x, gate), 0.5)
    if op.kind == "tanhGelu":
        factor = graph.op("Add", graph.op("Mul", graph.op("Mul", x, x), GATE_CUBIC), GATE_LINEAR)
        return graph.op("Mul", x, graph.op("Sigmoid", graph.op("Mul", x, factor)))
    if op.kind == "silu":
        return graph.op("Mul", x, graph.op("Sigmoid", x))
    if op.kind in ACTIVATIONS_WITH_ALPHA:
        return graph.op(ACTIVATIONS_WITH_ALPHA[op.kind], x, alpha=float(op.args[0]))
    return graph.op(ACTIVATIONS[op.kind], x, *op.args)


def _sliceAlong(graph: Builder, x: Value, axis: int, part: slice) -> Value:
    """Python's slice, for an axis of any length."""

    def sliced(x: Value, *bounds: Any) -> str:
        start, stop, step = (each(lambda n: max(-FAR, min(int(n), FAR)), bound) for bound in bounds)
        return graph.op("Slice", x, *(graph.integers([value]) for value in (start, stop, axis, step)))

    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if step < 0:  # Going backwards, ONNX moves a start that lies before the axis onto it, where Python gives nothing.
        x, step = sliced(x, -1, -FAR, -1), -step
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    start = 0 if start is None else start
    return x if (start, stop, step) == (0, None, 1) else sliced(x, start, FAR if stop is None else stop, step)


RULES: Rules = {
    Reshape: reshape,
    Permute: permute,
    TopK: topK,
    WeightedSum: weightedSum,
    AddAll: addAll,
    Affine: affine,
    Activate: activate,
    Convert: convert,
    Join: lambda graph, op, *parts: graph.op("Concat", *parts, axis=op.axis % parts[0].ndim),
    Cut: lambda graph, op, x: graph.opWithOutputs(
        "Split", len(op.sizes), x, graph.integers(op.sizes), axis=op.axis % x.ndim
    ),
    TakePart: lambda graph, op, x: indexed(graph, x, op.index),
    SumAlong: lambda graph, op, x: graph.op("ReduceSum", x, graph.integers([op.axis % x.ndim]), keepdims=0),
    MultiplyAll: lambda graph, op, *factors: functools.reduce(functools.partial(graph.op, "Mul"), factors),
    SlopeBelowZero: lambda graph, op, x, slopes: graph.op("PRelu", x, graph.weight(slopes, [-1, *[1] * (x.ndim - 2)])),
    Softmax: lambda graph, op, x: graph.op("Softmax", x, axis=1),
    Penalize: lambda graph, op, x, *numbers: x,
}
