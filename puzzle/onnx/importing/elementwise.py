"""Rules for arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.kernels.random import globalRng
from puzzle.onnx.importing.values import Rules, Value, asType, filled, number, operands, require, traced
from puzzle.ops.activation import Activate, SlopeBelowZero
from puzzle.ops.algebra.mathematics import erf
from puzzle.ops.algebra.stand_in import applied
from puzzle.ops.noise import DrawMask, Drop
from puzzle.plan.trace import Array

UNARY = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Sign", "Sqrt", "Exp", "Log", "Ceil", "Floor", "IsNaN")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Reciprocal")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Neg": np.negative,
    "Round": np.rint,
    "Not": np.logical_not,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _unary(function: np.ufunc) -> Callable[..., Value]:
    return lambda x: function(x)


def _binary(function: np.ufunc) -> Callable[..., Value]:
    return lambda a, b: function(*operands(a, b))


def _folded(function: np.ufunc) -> Callable[..., Value]:
    return lambda first, *others: functools.reduce(_binary(function), others, first)


def activated(kind: str, x: Value, *args: float) -> Value:
    return Activate(kind, tuple(map(float, args)))(traced(x))


def divide(a: Value, b: Value) -> Value:
    """Integers are rounded towards zero."""
    return np.divide(*operands(a, b)) if a.dtype.kind == "f" else np.floor_divide(a - modulo(a, b, fmod=1), b)


def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return np.where(a < 0, -1, 1).astype(a.dtype) * np.mod(abs(a), abs(b)) if fmod else np.mod(*operands(a, b))


def power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind != "f" and exponent.dtype.kind == "f":
        return np.power(base.astype(np.float64), exponent).astype(base.dtype)
    return np.power(*operands(base, asType(exponent, base.dtype)))


def choose(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, Array) and not isinstance(a, Array) and not isinstance(b, Array):
        a = traced(a)  # It gives the result its type.
    return np.where(condition, *operands(a, b))


def clip(x: Value, low: Value = None, high: Value = None) -> Value:
    if isinstance(x, Array) and x.dtype.kind == "f" and all(isinstance(end, np.ndarray) for end in (low, high)):
        return activated("clip", x, number(low), number(high))
    x = x if low is None else np.maximum(*operands(x, low))
    return x if high is None else np.minimum(*operands(x, high))


def isInfinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    above, below = math.inf if detect_positive else math.nan, -math.inf if detect_negative else math.nan
    return np.logical_or(x == above, x == below)


def slopeBelowZero(x: Value, slope: Value) -> Value:
    isByMap = x.ndim > 1 and (1,) * (x.ndim - slope.ndim) + slope.shape == (1, slope.size, *[1] * (x.ndim - 2))
    if isByMap and x.dtype.kind == "f" and slope.size in (1, x.shape[1]):
        return SlopeBelowZero()(traced(x), traced(slope))
    return np.where(x < 0, x * slope, x)


def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activated({"none": "gelu", "tanh": "tanhGelu"}[approximate], x)


def hardSigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activated("clip", x * alpha + beta, 0, 1)


def dropout(x: Value, ratio: Value = 0.5, training: Value = None, *, seed: int = 0, outputs: int, net: Any) -> Value:
    """The net's mode decides, whichever the file was written in."""
    require(not isinstance(training, Array), "training_mode cannot be an input; use trainMode() and evalMode()")
    if not net.train:
        return x, filled(x.shape, True, bool)
    share = 0.5 if ratio is None else float(number(ratio))
    require(0 <= share < 1, f"expected a ratio from 0 to below 1, got {share}")
    rands = DrawMask(globalRng._key)(x := traced(x), globalRng._nextDraw())
    return Drop(share)(x, rands), Drop(share)(traced(filled(x.shape, 1, x.dtype)), rands) > 0 if outputs > 1 else None


def cast(x: Value, *, to: str, saturate: int = 1, round_mode: str = "up", net: Any) -> Value:
    """The options concern only floats of 8 bits, which are refused."""
    return asType(x, net._typeFor(to))


RULES: Rules = {
    **{operator: _unary(function) for operator, function in UNARY.items()},
    **{operator: _binary(function) for operator, function in BINARY.items()},
    "Max": _folded(np.maximum),
    "Min": _folded(np.minimum),
    "Sum": _folded(np.add),
    "Mean": lambda *terms: _folded(np.add)(*terms) / len(terms),
    "Div": divide,
    "Mod": modulo,
    "Pow": power,
    "Where": choose,
    "Clip": clip,
    "IsInf": isInfinite,
    "Erf": lambda x: applied(erf, traced(x)),
    "Cast": cast,
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": asType(x, like.dtype),
    "Relu": lambda x: activated("relu", x) if x.dtype.kind == "f" else np.maximum(x, 0),
    "Sigmoid": lambda x: activated("sigmoid", x),
    "Tanh": lambda x: activated("tanh", x),
    "Softplus": lambda x: activated("softPlus", x),
    "LeakyRelu": lambda x, *, alpha=0.01: (
        activated("leakyRelu", x, alpha) if alpha >= 0 else np.where(x < 0, alpha * x, x)
    ),
    "Elu": lambda x, *, alpha=1.0: activated("elu", x, alpha),
    "Selu": lambda x, *, alpha=SELU_ALPHA, gamma=SELU_GAMMA: gamma * activated("elu", x, alpha),
    "Celu": lambda x, *, alpha=1.0: alpha * activated("elu", x / alpha, 1),
    "Swish": lambda x, *, alpha=1.0: activated("silu", x) if alpha == 1 else x * activated("sigmoid", alpha * x),
    "Mish": lambda x: x * activated("tanh", activated("softPlus", x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "ThresholdedRelu": lambda x, *, alpha=1.0: np.where(x > alpha, x, 0),
    "HardSwish": lambda x: x * hardSigmoid(x, alpha=1 / 6),
    "HardSigmoid": hardSigmoid,
    "Gelu": gelu,
    "PRelu": slopeBelowZero,
    "Dropout": dropout,
}
