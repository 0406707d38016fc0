"""The rarer elementwise functions. In a rule, g is the gradient of the result y."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle import kernels
from puzzle.kernels import special
from puzzle.ops.algebra.elementwise import (
    Elementwise,
    ceil,
    equal,
    exp,
    floor,
    isfinite,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    not_equal,
    sigmoid,
    sin,
    sqrt,
    where,
)
from puzzle.ops.algebra.functions import _widened
from puzzle.ops.algebra.graph import BOOL, Node, Row, Rule, asFloat
from puzzle.ops.algebra.offering import offered, require
from puzzle.ops.algebra.structure import astype

SINC_SERIES_BELOW = 0.25  # Nearer to zero, the derivative of sin(t) / t is lost in rounding.


def _row(ufunc: np.ufunc, *rules: Rule, formula: Callable[..., Any] | None = None) -> Row:
    row = Elementwise(name := ufunc.__name__, ufunc, formula, *rules, needsFloats=True)
    offered((lambda x: row(x)) if ufunc.nin == 1 else lambda x1, x2: row(x1, x2), name, name.replace("arc", "a"))
    return row


def overLength(x: Node, length: Node) -> Node:
    """Zero at the origin."""
    return x / where(equal(length, 0), 1, length)  # type: ignore[no-any-return]


def _turning(g: Node, a: Node, b: Node) -> Node:
    length = hypot(a, b)
    return g * overLength(overLength(b, length), length)  # type: ignore[no-any-return]


def _logOfSum(a: Any, b: Any) -> Any:
    return kernels.maximum(a, b) + kernels.log1p(kernels.exp(kernels.where(a == b, 0.0, -abs(a - b))))


def _share(g: Node, a: Node, b: Node) -> Node:
    """Equal infinities get half each."""
    return g * sigmoid(where(logical_or(isfinite(a), not_equal(a, b)), a - b, 0))  # type: ignore[no-any-return]


_row(np.tan, lambda g, y, x: g * (1 + y * y))
_row(np.arcsin, lambda g, y, x: g / sqrt((1 - x) * (1 + x)))
_row(np.arccos, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)))
_row(np.arctan, lambda g, y, x: g / (1 + x * x))
_row(np.arctan2, lambda g, y, a, b: _turning(g, a, b), lambda g, y, a, b: -_turning(g, b, a))
_row(np.arcsinh, lambda g, y, x: g / hypot(x, 1))
_row(np.arccosh, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)))
_row(np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
_row(np.cbrt, lambda g, y, x: g / (3 * y * y))
sinh: Row = _row(np.sinh, lambda g, y, x: g * cosh(x))
cosh: Row = _row(np.cosh, lambda g, y, x: g * sinh(x))
hypot: Row = _row(np.hypot, lambda g, y, a, b: g * overLength(a, y), lambda g, y, a, b: g * overLength(b, y))
logaddexp = _row(
    np.logaddexp, lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a), formula=_logOfSum
)

erf: Row = Elementwise(  # NumPy has no name for it.
    "erf", special.erf, kernels.erf, lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)), needsFloats=True
)


@offered
def isnan(x: Node) -> Node:
    return not_equal(x, x)


offered(lambda x: equal(abs(x), math.inf), "isinf")
offered(lambda x1, x2: not_equal(astype(x1, dtype=BOOL), astype(x2, dtype=BOOL)), "logical_xor")
offered(lambda x1, x2: logaddexp(x1 * math.log(2), x2 * math.log(2)) / math.log(2), "logaddexp2")
offered(lambda x1, x2: where(isnan(x2), x1, where(isnan(x1), x2, maximum(x1, x2))), "fmax")
offered(lambda x1, x2: where(isnan(x2), x1, where(isnan(x1), x2, minimum(x1, x2))), "fmin")
offered(lambda x: abs(astype(x, dtype=asFloat(x.dtype))), "fabs")
offered(lambda x: x * (math.pi / 180), "deg2rad", "radians")
offered(lambda x: x * (180 / math.pi), "rad2deg", "degrees")
offered(lambda x: x, "positive", "real", "real_if_close", "conj", "conjugate")
offered(lambda x: where(x < 0, ceil(x), floor(x)) if x.dtype.kind == "f" else x, "trunc")


@offered
def isclose(a: Node, b: Node, rtol: float = 1e-5, atol: float = 1e-8) -> Node:
    return logical_or(equal(a, b), logical_and(isfinite(b), abs(a - b) <= atol + rtol * abs(b)))


@offered
def select(condlist: Sequence[Node], choicelist: Sequence[Node], default: Node | None = None) -> Node:
    require(0 < len(condlist) == len(choicelist), "select", "expected a choice for each condition", *choicelist)
    result: Any = 0 if default is None else default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = where(condition, choice, result)
    return result  # type: ignore[no-any-return]


@offered
def sinc(x: Node) -> Node:
    angle = _widened(x) * math.pi
    isNear = abs(angle) < SINC_SERIES_BELOW
    near, far = where(isNear, angle, 0), where(logical_not(isNear), angle, 1)
    series: Any = 1
    for n in range(12, 0, -2):
        series = 1 - series * near * near / (n * (n + 1))
    return astype(where(isNear, series, sin(far) / far), dtype=asFloat(x.dtype))


@offered
def nan_to_num(x: Node, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Node:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    above = where(equal(x, math.inf), largest if posinf is None else posinf, x)
    return where(isnan(x), nan, where(equal(x, -math.inf), -largest if neginf is None else neginf, above))
