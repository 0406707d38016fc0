"""Elementwise formulas: the functions they may call, and the tracing that turns one into a list of steps."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puzzle.errors import ArrayError
from puzzle.kernels import special


@dataclass(frozen=True)
class Operation:
    portable: Callable[..., Any]
    c: str  # A template over its operands, which are plain names.
    givesTruth: bool = False
    cuda: str | None = None  # Where it differs from `c`.
    ofDenormals: str | None = None  # Where `c` counts on their being flushed.


OPERATIONS = {
    "add": Operation(np.add, "{0} + {1}"),
    "subtract": Operation(np.subtract, "{0} - {1}"),
    "multiply": Operation(np.multiply, "{0} * {1}"),
    "divide": Operation(np.true_divide, "{0} / {1}"),
    "negative": Operation(np.negative, "-{0}"),
    "abs": Operation(np.abs, "__builtin_fabsf({0})", cuda="fabsf({0})"),
    "sqrt": Operation(np.sqrt, "__builtin_sqrtf({0})", cuda="sqrtf({0})"),
    "exp": Operation(np.exp, "floatExp({0})", cuda="expf({0})"),
    "expm1": Operation(np.expm1, "floatExpm1({0})", cuda="expm1f({0})"),
    "log": Operation(np.log, "floatLog({0})", cuda="logf({0})", ofDenormals="floatLogOfAny({0})"),
    "log1p": Operation(np.log1p, "floatLog1p({0})", cuda="log1pf({0})"),
    "tanh": Operation(np.tanh, "floatTanh({0})", cuda="tanhf({0})"),
    "sin": Operation(np.sin, "floatSin({0})", cuda="sinf({0})"),
    "cos": Operation(np.cos, "floatCos({0})", cuda="cosf({0})"),
    "erf": Operation(special.erf, "floatErf({0})", cuda="erff({0})"),
    "rint": Operation(np.rint, "__builtin_rintf({0})", cuda="rintf({0})"),
    "power": Operation(np.power, "__builtin_powf({0}, {1})", cuda="powf({0}, {1})"),
    "maximum": Operation(np.maximum, "(({0} > {1}) | ({0} != {0})) ? {0} : {1}"),
    "minimum": Operation(np.minimum, "(({0} < {1}) | ({0} != {0})) ? {0} : {1}"),
    "where": Operation(np.where, "{0} ? {1} : {2}"),
    "less": Operation(np.less, "{0} < {1}", givesTruth=True),
    "lessEqual": Operation(np.less_equal, "{0} <= {1}", givesTruth=True),
    "equal": Operation(np.equal, "{0} == {1}", givesTruth=True),
    "notEqual": Operation(np.not_equal, "{0} != {1}", givesTruth=True),
    "and": Operation(np.logical_and, "({0} != 0) & ({1} != 0)", givesTruth=True),
    "or": Operation(np.logical_or, "({0} != 0) | ({1} != 0)", givesTruth=True),
    "not": Operation(np.logical_not, "!{0}", givesTruth=True),
}


def _operator(operation: str, swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return Value(operation, other, self) if swapped else Value(operation, self, other)

    return method


class Value:
    """What a formula sees in place of a number while it is traced."""

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to our operators.

    def __init__(self, operation: str, *operands: Value | float, literal: float = 0.0) -> None:
        self.operation = operation
        self.operands = [asValue(operand) for operand in operands]
        self.literal = literal

    def __bool__(self) -> bool:
        raise ArrayError("a formula cannot branch on its arguments; use where(), and & | ~ for and, or, not")

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int):
            raise ArrayError("a formula takes only whole, constant powers; write others with sqrt, or exp and log")
        if exponent < 0:
            return 1 / self**-exponent
        if exponent < 2:
            return self if exponent else asValue(1)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __neg__(self) -> Value:
        return Value("negative", self)

    def __abs__(self) -> Value:
        return Value("abs", self)

    def __invert__(self) -> Value:
        return Value("not", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", swapped=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", swapped=True)
    __lt__ = _operator("less")
    __gt__ = _operator("less", swapped=True)
    __le__ = _operator("lessEqual")
    __ge__ = _operator("lessEqual", swapped=True)
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("notEqual")  # type: ignore[assignment]
    __and__ = _operator("and")
    __or__ = _operator("or")
    __hash__ = object.__hash__


def asValue(operand: Value | float) -> Value:
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, int | float | np.integer | np.floating):
        raise ArrayError(f"a formula works on its arguments and on numbers, got {type(operand).__name__}")
    return Value("constant", literal=float(operand))


def _function(operation: str) -> Callable[..., Value]:
    def function(x: Value | float) -> Value:
        return Value(operation, x)

    function.__name__ = function.__qualname__ = operation
    return function


sqrt = _function("sqrt")
exp = _function("exp")
expm1 = _function("expm1")
log = _function("log")
log1p = _function("log1p")
tanh = _function("tanh")
sin = _function("sin")
cos = _function("cos")
erf = _function("erf")
rint = _function("rint")


def floor(x: Value) -> Value:
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


def power(base: Value | float, exponent: Value | float) -> Value:
    """For any exponent. It is a call of the C library, so the loop is not vectorised."""
    return Value("power", base, exponent)


def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger of the two, or NaN if either is."""
    return Value("maximum", a, b)


def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller of the two, or NaN if either is."""
    return Value("minimum", a, b)


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    return Value("where", condition, yes, no)


def sign(x: Value) -> Value:
    """-1, 0 or 1; or NaN if x is."""
    return where(x == x, (x > 0) - (x < 0), x)


@dataclass(frozen=True)
class Step:
    """One operation, or a constant. Operands index the formula's arguments followed by its steps."""

    operation: str
    operands: tuple[int, ...]
    literal: float


@dataclass(frozen=True)
class Formula:
    arguments: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    returnsTuple: bool
    keepsDenormals: bool = False  # As NumPy does. Otherwise a tuned loop flushes them, which can be much quicker.


def trace(formula: Callable[..., Any], arity: int | None = None, keepsDenormals: bool = False) -> Formula:
    arguments = [Value("argument") for _ in range(arity or len(inspect.signature(formula).parameters))]
    returned = formula(*arguments)
    results = [asValue(value) for value in (returned if isinstance(returned, tuple) else [returned])]

    numbers = {id(value): number for number, value in enumerate(arguments)}
    steps, pending = [], results[::-1]
    while pending:  # Depth first without recursion, so that a formula may be of any length.
        value = pending[-1]
        if missing := [operand for operand in value.operands if id(operand) not in numbers]:
            pending += missing
            continue
        if id(pending.pop()) not in numbers:
            numbers[id(value)] = len(numbers)
            steps.append(Step(value.operation, tuple(numbers[id(x)] for x in value.operands), value.literal))
    places = tuple(numbers[id(x)] for x in results)
    return Formula(len(arguments), tuple(steps), places, isinstance(returned, tuple), keepsDenormals)


def withArguments(formula: Formula, constants: Sequence[int]) -> Formula:
    """The formula with further arguments in place of these steps."""
    kept = [index for index in range(len(formula.steps)) if index not in constants]
    order = [*range(formula.arguments), *(formula.arguments + index for index in (*constants, *kept))]
    renumbered = {old: new for new, old in enumerate(order)}.__getitem__
    steps = (replace(formula.steps[n], operands=tuple(map(renumbered, formula.steps[n].operands))) for n in kept)
    results = tuple(map(renumbered, formula.results))
    return replace(formula, arguments=formula.arguments + len(constants), steps=tuple(steps), results=results)


def isFixed(formula: Callable[..., Any]) -> bool:
    """Whether it is sure to trace the same every time: it is puzzle's own, or names nothing but the functions above."""
    if not inspect.isfunction(formula):
        return False
    code, names = formula.__code__, formula.__globals__
    if names.get("__name__", "").startswith("puzzle."):
        return True
    if code.co_freevars or any(map(inspect.iscode, code.co_consts)):
        return False
    named = (names.get(name, vars(builtins).get(name)) for name in code.co_names)
    return all(x is abs or (inspect.isfunction(x) and x.__globals__ is globals()) for x in named)


def comparesIntegers(step: Step, types: list[np.dtype]) -> bool:
    """Two integer arguments of one type are compared exactly; everything else is computed as floats."""
    if not OPERATIONS[step.operation].givesTruth or max(step.operands) >= len(types):
        return False
    first, last = types[step.operands[0]], types[step.operands[-1]]
    return first == last and first.kind in "iu"
