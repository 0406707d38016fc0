"""The rule for an `Expression`: an operator or a function of `puzzle.autodiff.numpy`, in a user's `forward`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.errors import ExportError
from puzzle.onnx.arranging import convert, indexed, permute
from puzzle.onnx.builder import Builder, Tensor, Value
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.arrange import Permute
from puzzle.ops.op import Op
from puzzle.ops.pointwise import Convert

# By the name of a row, the operator that does the same.
OPERATORS = {
    **{name: name.capitalize() for name in ("abs", "sign", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")},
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
    "expm1": lambda op, x: op("Sub", op("Exp", x), 1),
    "log1p": lambda op, x: op("Log", op("Add", x, 1)),
    "floor_divide": lambda op, a, b: op("Floor", op("Div", a, b)),
    "mod": lambda op, a, b: op("Sub", a, op("Mul", op("Floor", op("Div", a, b)), b)),
    "not_equal": lambda op, a, b: op("Not", op("Equal", a, b)),
    "isfinite": lambda op, x: op("Less", op("Abs", x), math.inf),
}
COMPARISONS = ("less", "less_equal", "equal", "not_equal", "isfinite")


def isResizing(op: Op) -> bool:
    """Whether it has the result's shape among its fields, and so is another op at each batch size."""
    return isinstance(op, Expression) and _rowOf(op)[0] in ("reshape", "broadcast_to")


def expression(graph: Builder, op: Expression, result: Tensor, *operands: Tensor) -> Value:
    """Unlike other rules it is also given the `result`, for its shapes and its type."""
    (name, attributes), given = _rowOf(op), iter(operands)
    terms = [_numberIn(graph, make(**dict(fields))) if make else next(given) for make, fields, _ in op.recipe[:-1]]
    inputs = [terms[place] for place in op.recipe[-1][2]]
    if name in OPERATORS or name in COMPOSITES:
        return _arithmetic(graph, name, result, inputs)

    x = inputs[0]
    match name:
        case "identity" | "copy" | "stop_gradient":
            return x
        case "astype":
            return convert(graph, Convert(attributes["dtype"]), graph.cast(x, result.dtype))
        case "reshape" if result.shape.count(None) <= 1:
            return graph.reshape(x, [-1 if size is None else size for size in result.shape])
        case "reshape" | "broadcast_to":
            sizes = [graph.unsqueeze(graph.number(sizes, np.int64), [0]) for sizes in zip(*result.shapes, strict=True)]
            return graph.op("Reshape" if name == "reshape" else "Expand", x, graph.op("Concat", *sizes, axis=0))
        case "transpose":
            return permute(graph, Permute(attributes["axes"]), x)
        case "getitem":
            return indexed(graph, x, attributes["index"])
        case "concatenate":
            return graph.op("Concat", *(graph.cast(part, result.dtype) for part in inputs), axis=attributes["axis"])
        case "sum":
            axes = graph.integers(attributes["axes"])
            return graph.op("ReduceSum", graph.cast(x, result.dtype), axes, noop_with_empty_axes=1)
        case "max" | "min" if attributes["axes"]:
            extremes = graph.op(f"Reduce{name.capitalize()}", graph.cast(x, np.float32), axes=attributes["axes"])
            return graph.cast(Tensor(extremes, ()), result.dtype)
        case "argmax" | "argmin":
            return graph.op(f"Arg{name[3:].capitalize()}", graph.cast(x, np.float32), axis=attributes["axis"])
    raise ExportError(f"it applies {name}, for which there is no ONNX rule")


def _arithmetic(graph: Builder, name: str, result: Tensor, inputs: list[Tensor]) -> Value:
    """Runtimes have every operator for floats, and few for other types. Integers are exact up to 2**24."""
    working = np.bool_ if name.startswith("logical") else np.float32
    types = [np.bool_ if name == "where" else working, working, working]
    values = list(map(graph.cast, inputs, types))
    found = graph.op(OPERATORS[name], *values) if name in OPERATORS else COMPOSITES[name](graph.op, *values)
    return graph.cast(Tensor(found, (), np.bool_ if name in COMPARISONS else working), result.dtype)


def _rowOf(op: Expression) -> tuple[str, dict[str, Any]]:
    """Its name and its attributes. A trace that is not fused has one row in each expression."""
    row, attributes, _ = op.recipe[-1]
    return getattr(row, "name", ""), dict(attributes)


def _numberIn(graph: Builder, node: Any) -> Tensor:
    """One that is part of the recipe, rather than an operand. It may stand for every element of an array."""
    return Tensor(graph.constant(np.full(node.shape, node.value)), (node.shape,))
