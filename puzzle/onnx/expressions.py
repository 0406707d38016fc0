"""The rule for an `Expression`: an operator or a function of `puzzle.autodiff.numpy`, in a user's `forward`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from puzzle.errors import ExportError
from puzzle.onnx.arranging import convert, indexed, permute
from puzzle.onnx.builder import TYPES, Builder, Tensor, Value
from puzzle.onnx.varying import CannotFollowError
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.arrange import Permute
from puzzle.ops.pointwise import Convert

# By the name of a row, the operator that does the same.
OPERATORS = {
    **{name: name.capitalize() for name in ("abs", "sign", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")},
    **{name: name.replace("arc", "a").capitalize() for name in ("tan", "sinh", "cosh", "arcsin", "arccos", "arctan")},
    **{name: name.replace("arc", "a").capitalize() for name in ("arcsinh", "arccosh", "arctanh")},
    "erf": "Erf",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "maximum": "Max",
    "at_least": "Max",
    "minimum": "Min",
    "at_most": "Min",
    "matmul": "MatMul",
    "rint": "Round",
    "ceil": "Ceil",
    "floor": "Floor",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "where": "Where",
}
COMPOSITES: dict[str, Callable[..., str]] = {
    "square": lambda op, x: op("Mul", x, x),
    # These two keep their digits near zero, as exp(x) - 1 and log(1 + x) would not.
    "expm1": lambda op, x: op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1)),
    "log1p": lambda op, x: _logOfOnePlus(op, x),
    "floor_divide": lambda op, a, b: op("Floor", op("Div", a, b)),
    "mod": lambda op, a, b: op("Sub", a, op("Mul", op("Floor", op("Div", a, b)), b)),
    "cbrt": lambda op, x: op("Mul", op("Sign", x), op("Pow", op("Abs", x), 1 / 3)),
    "hypot": lambda op, a, b: op("Sqrt", op("Add", op("Mul", a, a), op("Mul", b, b))),
    "logaddexp": lambda op, a, b: _logOfSum(op, op("Max", a, b), op("Min", a, b)),
    "not_equal": lambda op, a, b: op("Not", op("Equal", a, b)),
    "isfinite": lambda op, x: op("Less", op("Abs", x), math.inf),
}
COMPARISONS = ("less", "less_equal", "equal", "not_equal", "isfinite")
# For integers, where the above would round or a runtime lacks the operator.
WHOLE: dict[str, Any] = {
    **dict.fromkeys(("maximum", "at_least"), lambda graph, a, b: graph.op("Where", graph.op("Less", a, b), b, a)),
    **dict.fromkeys(("minimum", "at_most"), lambda graph, a, b: graph.op("Where", graph.op("Less", a, b), a, b)),
    "floor_divide": lambda graph, a, b: _unlessByZero(graph, graph.floorDivide, a, b),
    "mod": lambda graph, a, b: _unlessByZero(graph, functools.partial(graph.op, "Mod"), a, b),
    "power": lambda graph, a, b: _wholePower(graph, a, b),
    "isfinite": lambda graph, x: graph.op("Equal", x, x),
}


class Application(NamedTuple):
    """An expression of one row, which is all that a trace has unless it is fused."""

    name: str
    attributes: dict[str, Any]
    terms: tuple[Any, ...]  # None for an operand, or the shape, type and value of a number that fills an array.
    inputs: tuple[int, ...]  # Their places among the terms.


def applicationOf(op: Expression) -> Application:
    *terms, (row, attributes, inputs) = op.recipe
    numbers = [make and make(**dict(fields)) for make, fields, _ in terms]
    forms = tuple(x and (x.shape, x.dtype, x.value) for x in numbers)
    return Application(getattr(row, "name", ""), dict(attributes), forms, inputs)


def expression(graph: Builder, op: Application, result: Tensor, *operands: Tensor) -> Value:
    """Unlike other rules it is also given the `result`, for its shapes and its type."""
    name, attributes, given = op.name, op.attributes, iter(operands)
    terms = [_numberIn(graph, *form) if form else next(given) for form in op.terms]
    inputs = [terms[place] for place in op.inputs]
    if name in OPERATORS or name in COMPOSITES:
        return _arithmetic(graph, name, result, inputs)

    x = inputs[0]
    match name:
        case "identity" | "copy" | "stop_gradient":
            return x
        case "astype":
            return convert(graph, Convert(attributes["dtype"]), graph.cast(x, result.dtype))
        case "reshape":
            return _reshaped(graph, x, result)
        case "broadcast_to":
            return graph.op("Expand", x, graph.integers(result.sizes))
        case "transpose":
            return permute(graph, Permute(attributes["axes"]), x)
        case "getitem":
            return indexed(graph, x, attributes["index"])
        case "concatenate":
            return graph.op("Concat", *(graph.cast(part, result.dtype) for part in inputs), axis=attributes["axis"])
        case "sum" if x.dtype is np.int64 and all(map(all, x.shapes)):  # ONNX Runtime's ReduceSum rounds integers.
            total: Value = x
            for axis in attributes["axes"]:
                running = graph.op("CumSum", total, graph.integers(axis))
                total = graph.op("Gather", running, graph.integers([-1]), axis=axis)
            return total
        case "sum":
            axes = graph.integers(attributes["axes"])
            return graph.op("ReduceSum", graph.cast(x, result.dtype), axes, noop_with_empty_axes=1)
        case "max" | "min" if attributes["axes"]:
            extremes = graph.op(f"Reduce{name.capitalize()}", _ordered(graph, x), axes=attributes["axes"])
            return extremes if x.dtype is np.float32 else graph.op("Cast", extremes, to=result.dtype)
        case "argmax" | "argmin":
            return graph.op(f"Arg{name[3:].capitalize()}", _ordered(graph, x), axis=attributes["axis"])
        case "gather":
            return _gathered(graph, x, [graph.cast(part, np.int64) for part in inputs[1:]])
        case "positions":
            return graph.countTo(graph.sizeOf(x, attributes["axis"]))
        case "sort" | "argsort":  # Of equal elements TopK gives the earlier first, as a stable sort does.
            count = graph.unsqueeze(graph.sizeOf(x, attributes["axis"]), [0])
            values, order = graph.opWithOutputs("TopK", 2, _ordered(graph, x), count, **attributes, largest=0)
            return order if name == "argsort" else graph.op("Cast", values, to=result.dtype)
        case "pad":
            widths = graph.integers([pair[side] for side in (0, 1) for pair in attributes["widths"]])
            return graph.op("Pad", x, widths, graph.constant(attributes["value"], x.dtype))
        case "extend":
            return _extended(graph, x, attributes["widths"], attributes["value"])
        case "cumsum":
            return graph.op("CumSum", x, graph.integers(attributes["axis"]))
        case "prod":
            return graph.op("ReduceProd", x, axes=[attributes["axis"]])
        case "norm":
            return graph.op("ReduceL2", x, axes=attributes["axes"]) if attributes["axes"] else graph.op("Abs", x)
        case "det":
            return graph.unsqueeze(graph.op("Det", graph.cast(x, np.float32)), [-2, -1])
    raise ExportError(f"it applies {name}, for which there is no ONNX rule")


def _gathered(graph: Builder, x: Tensor, indices: list[Tensor]) -> str:
    if len(indices) == 1:
        return graph.op("Gather", x, indices[0], axis=0)
    shape = graph.op("Shape", functools.reduce(functools.partial(graph.op, "Add"), map(graph.nameOf, indices)))
    columns = [graph.unsqueeze(graph.op("Expand", part, shape), [-1]) for part in indices]
    return graph.op("GatherND", x, graph.op("Concat", *columns, axis=-1))


def _extended(graph: Builder, x: Tensor, widths: tuple[Any, ...], mode: str) -> Value:
    """NumPy's other modes of padding. ONNX's Pad lacks two of them, and reflects only once."""
    result: Value = x
    for axis, (before, after) in ((axis, pair) for axis, pair in enumerate(widths) if pair != (0, 0)):
        size, zero, one = graph.sizeOf(x, axis), graph.integers(0), graph.integers(1)
        places = graph.op("Range", graph.integers(0 - before), graph.op("Add", size, graph.integers(after)), one)
        last = graph.op("Sub", size, one)
        if mode in ("edge", "wrap"):
            places = graph.op("Clip", places, zero, last) if mode == "edge" else graph.op("Mod", places, size)
        else:
            mirror = graph.op("Add", last, last if mode == "reflect" else size)  # A place and its image add up to it.
            period = graph.op("Max", mirror, one) if mode == "reflect" else graph.op("Add", mirror, one)
            places = graph.op("Mod", places, period)
            places = graph.op("Min", places, graph.op("Sub", mirror, places))
        result = graph.op("Gather", result, places, axis=axis)
    return result


def _logOfOnePlus(op: Callable[..., str], x: str) -> str:
    nearZero = op("Mul", op("Atanh", op("Div", x, op("Add", x, 2))), 2)
    return op("Where", op("Less", op("Abs", x), 0.5), nearZero, op("Log", op("Add", x, 1)))


def _logOfSum(op: Callable[..., str], high: str, low: str) -> str:
    gap = op("Where", op("Equal", high, low), 0, op("Sub", low, high))  # Equal infinities have no difference.
    return op("Add", high, op("Softplus", gap))


def _reshaped(graph: Builder, x: Tensor, result: Tensor) -> str:
    """One size can be left to the runtime, which knows how many elements there are."""
    sizes, rest = list(result.sizes), None
    for axis in (axis for axis, size in enumerate(result.shape) if size is None):
        if result.shape.count(None) == 1 and 0 not in result.shape:
            return graph.reshape(x, [-1 if size is None else size for size in result.shape])
        try:
            graph.integers(sizes[axis])
        except CannotFollowError:
            if rest is not None:
                raise
            rest, sizes[axis] = axis, -1
    mayBeEmpty = rest is None and any(0 in shape for shape in result.shapes)
    return graph.op("Reshape", x, graph.integers(sizes), **{"allowzero": 1} if mayBeEmpty else {})


def _arithmetic(graph: Builder, name: str, result: Tensor, inputs: list[Tensor]) -> Value:
    """Runtimes have few operators for truths, so those are counted as integers."""
    isWhole = all(x.dtype is not np.float32 for x in (result, *inputs[name == "where" :]))
    working = np.bool_ if name.startswith("logical") else np.int64 if isWhole else np.float32
    types = [np.bool_ if name == "where" else working, working, working]
    values = list(map(graph.cast, inputs, types))
    if isWhole and name in WHOLE:
        found = graph.nameOf(WHOLE[name](graph, *values))
    else:
        found = graph.op(OPERATORS[name], *values) if name in OPERATORS else COMPOSITES[name](graph.op, *values)
    return graph.cast(Tensor(found, (), np.bool_ if name in COMPARISONS else working), result.dtype)


def _unlessByZero(graph: Builder, divide: Callable[[Value, Value], str], a: Value, b: Value) -> str:
    """NumPy gives 0 there, whereas a runtime may crash."""
    isZero = graph.op("Equal", b, zero := graph.integers(0))
    return graph.op("Where", isZero, zero, divide(a, graph.op("Where", isZero, graph.integers(1), b)))


def _wholePower(graph: Builder, base: Value, exponent: Value) -> str:
    """By squaring, since Pow goes through floats. Six bits of exponent reach the end of int64."""
    one, two = graph.integers(1), graph.integers(2)
    result = one
    for _ in range(6):
        isOdd = graph.op("Equal", graph.op("Mod", exponent, two), one)
        result = graph.op("Mul", result, graph.op("Where", isOdd, base, one))
        base, exponent = graph.op("Mul", base, base), graph.op("Div", exponent, two)
    return graph.op("Mul", result, graph.op("Pow", base, exponent))


def _ordered(graph: Builder, x: Tensor) -> Tensor:
    return graph.cast(x, np.float32 if x.dtype is np.float32 else np.int64)


def _numberIn(graph: Builder, shape: tuple[Any, ...], dtype: np.dtype, value: Any) -> Tensor:
    """One that is part of the recipe, rather than an operand. It may stand for every element of an array."""
    kind = TYPES[dtype.kind]
    number = graph.constant(value, kind)
    return Tensor(graph.op("Expand", number, graph.integers(shape)) if shape else number, (shape,), kind)
