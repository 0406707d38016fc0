"""Elementwise operations, with NumPy's broadcasting. In a rule, g is the gradient of the result y."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle import kernels
from puzzle.core.access import readable
from puzzle.core.array import GPUArray, allocate, wrap
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.storage import Storage
from puzzle.kernels import formula as formulas
from puzzle.kernels.broadcast import repeatTo
from puzzle.kernels.dispatch import DOUBLE, HALF, SINGLE
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.ops.algebra.graph import BOOL, TABLE, Form, Node, Row, Rule, asFloat, constant, promoted, vjpOf
from puzzle.ops.algebra.recipe import GIVEN, Recipe
from puzzle.ops.algebra.statistics import Statistics

FEWEST_POOLED = 1 << 13
FEWEST_FOR_A_KERNEL = 1 << 15  # On the CPU, NumPy is as quick below this, and has nothing to compile.
FEWEST_FOR_ARITHMETIC = 1 << 18  # A kernel gains on plain arithmetic only by its threads.


class Elementwise(Row):
    """`portable` takes the device's own arrays. `formula` is the same for fused kernels, where they can express it.

    The operands are brought to one type, which `needsFloats` may widen. A `condition` comes before them.
    """

    def __init__(
        self,
        name: str,
        portable: Callable[..., Any],
        formula: Callable[..., Any] | None,
        *rules: Rule,
        needsFloats: bool = False,
        givesTruth: bool = False,
        condition: bool = False,
    ) -> None:
        super().__init__(name, self._form, portable, vjpOf(rules), formula=formula)
        self.arity: int = getattr(portable, "nin", len(rules))
        self._alone: Recipe = (*[GIVEN] * self.arity, (self, (), tuple(range(self.arity))))
        self._needsFloats, self._givesTruth, self._conditions = needsFloats, givesTruth, int(condition)
        self._fewest = FEWEST_FOR_A_KERNEL if needsFloats and name != "divide" else FEWEST_FOR_ARITHMETIC
        TABLE[name] = self

    def compute(self, node: Node, values: list[Any]) -> Any:
        Statistics.count(self.name)
        device, arrays = currentDevice(), [x for x in values if isinstance(x, GPUArray)]
        if (device is not CPU or node.size >= self._fewest) and self._suitsKernel(arrays, node):
            return kernelOf(self._alone)(*values)

        working = self._workingType(node.inputs) if self._givesTruth else node.dtype
        types = [BOOL] * self._conditions + [working] * len(values)
        with np.errstate(all="ignore"):
            operands = [
                readable(x).astype(kind, copy=False) if isinstance(x, GPUArray) else kind.type(x)
                for x, kind in zip(values, types, strict=False)
            ]
            if arrays and device is CPU and node.size >= FEWEST_POOLED and isinstance(self.kernel, np.ufunc):
                out = allocate(node.shape, node.dtype)  # NumPy's own would fault in fresh pages.
                self.kernel(*operands, out=readable(out))
                return out
            result = self.kernel(*operands)
        if not arrays:
            return result.item()
        array = wrap(np.asarray(result) if device is CPU else result, Storage(device))
        return array if array.shape == node.shape else repeatTo(array, node.shape)

    def _form(self, *inputs: Node) -> Form:
        model = inputs[-1] if inputs[0].weak else inputs[0]
        if not (model.weak or self._givesTruth or self._conditions) and model.dtype.kind == "f":
            other = inputs[0] if model is inputs[-1] else inputs[-1]
            if (other.weak and not other.shape) or (other.shape == model.shape and other.dtype == model.dtype):
                return model.shape, model.dtype  # The usual case, and much the quickest.

        shapes = {x.shape for x in inputs if x.shape}
        try:
            shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else ()
        except ValueError:
            raise ValueError("they do not broadcast to one shape") from None
        return shape, BOOL if self._givesTruth else self._workingType(inputs)

    def _workingType(self, inputs: Sequence[Node]) -> np.dtype:
        dtype = promoted(*inputs[self._conditions :])
        return asFloat(dtype) if self._needsFloats else dtype

    def _suitsKernel(self, arrays: list[GPUArray], node: Node) -> bool:
        fits = {x.shape for x in arrays} == {node.shape} and {x.dtype for x in arrays} - {BOOL} == {node.dtype}
        return fits and self.formula is not None and node.dtype in (HALF, SINGLE)


@functools.lru_cache(maxsize=1024)
def kernelOf(stretch: Recipe, results: tuple[int, ...] = (-1,)) -> Callable[..., Any]:
    """One loop for rows that have formulas. It gives the terms at these places."""
    steps: list[Any] = [term for term in stretch if term[0] is not None]

    def formula(*arguments: Any) -> Any:
        values = list(arguments)
        for row, _, inputs in steps:
            values.append(row.formula(*(values[n] for n in inputs)))
        return tuple(values[n] for n in results) if results[1:] else values[results[0]]

    return ElementwiseKernel(formula, len(stretch) - len(steps), keepsDenormals=True)


def unchanged(g: Node, *inputs: Node, **attrs: Any) -> Node:
    """The rule that passes the gradient on. The reverse pass fits its shape and type to the input."""
    return g


def _sigmoid(exp: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: 1 / (1 + exp(-x))


def _halvedOnTies(rule: Callable[..., Node]) -> Callable[..., Node]:
    return lambda g, y, a, b: rule(where(equal(a, b), g * 0.5, g), y, a, b)


def _byBase(g: Node, y: Node, base: Node, exponent: Node) -> Node:
    lowered = exponent - (Node((), DOUBLE, 1) if y.dtype == DOUBLE else 1)  # Two numbers would meet in float32.
    if not (exponent.isNumber and exponent.value):  # x**0 is flat, even where 1/x is infinite.
        lowered = where(equal(exponent, 0), where(isfinite(1 / base), lowered, 0), lowered)
    return g * (exponent * base**lowered)  # type: ignore[no-any-return]


def _byExponent(g: Node, y: Node, base: Node, exponent: Node) -> Node:
    atZero = where(exponent < 0, 0, constant(1, y))  # 0**x is flat unless x is negative.
    return g * y * log(where(equal(base, 0), atZero, base))  # type: ignore[no-any-return]


def _simplerPower(base: Node, exponent: Node) -> Node | None:
    """The common powers, which a fused kernel should not take logarithms for."""
    if not exponent.isNumber or exponent.shape or base.dtype.kind != "f" or promoted(base, exponent) != base.dtype:
        return None
    match exponent.value:
        case 0:
            return constant(1.0, base)
        case 1:
            return multiply(base, 1)
        case 2 | 3 | 4 as power:
            return multiply(square(base), base) if power == 3 else square(base if power == 2 else square(base))
        case 0.5:
            return sqrt(base)
        case -0.5 | -1 as power:
            return divide(1, base**-power)
        case -2:
            return square(divide(1, base))  # The other order has no gradient at zero.
    return None


add = Elementwise("add", np.add, operator.add, unchanged, unchanged)
subtract = Elementwise("subtract", np.subtract, operator.sub, unchanged, lambda g, y, a, b: -g)
multiply = Elementwise("multiply", np.multiply, operator.mul, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
divide = Elementwise(
    "divide", np.divide, operator.truediv, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b, needsFloats=True
)
mod = Elementwise("mod", np.mod, None, unchanged, lambda g, y, a, b: -(g * floor_divide(a, b)))
power = Elementwise("power", np.power, formulas.power, _byBase, _byExponent)
power.shortcut = _simplerPower
negative = Elementwise("negative", np.negative, operator.neg, lambda g, y, x: -g)
absolute = Elementwise("abs", np.abs, abs, lambda g, y, x: g * sign(x))
square = Elementwise("square", np.square, lambda x: x * x, lambda g, y, x: g * 2 * x)

_ofFloats = functools.partial(Elementwise, needsFloats=True)
sqrt: Row = _ofFloats("sqrt", np.sqrt, kernels.sqrt, lambda g, y, x: g * 0.5 / y)
exp: Row = _ofFloats("exp", np.exp, kernels.exp, lambda g, y, x: g * y)
expm1 = _ofFloats("expm1", np.expm1, kernels.expm1, lambda g, y, x: g * (y + 1))
log: Row = _ofFloats("log", np.log, kernels.log, lambda g, y, x: g / x)
log1p = _ofFloats("log1p", np.log1p, kernels.log1p, lambda g, y, x: g / (x + 1))
sin: Row = _ofFloats("sin", np.sin, formulas.sin, lambda g, y, x: g * cos(x))
cos: Row = _ofFloats("cos", np.cos, formulas.cos, lambda g, y, x: -g * sin(x))
tanh = _ofFloats("tanh", np.tanh, kernels.tanh, lambda g, y, x: g * (1 - y * y))
sigmoid = _ofFloats("sigmoid", _sigmoid(np.exp), _sigmoid(kernels.exp), lambda g, y, x: g * y * (1 - y))

# The halves of clip. At a bound, both operands get the whole gradient.
_ifNotBelow, _ifNotAbove = lambda g, y, a, b: where(a < b, 0, g), lambda g, y, a, b: where(a > b, 0, g)
atLeast = Elementwise("at_least", np.maximum, kernels.maximum, _ifNotBelow, _ifNotAbove)
atMost = Elementwise("at_most", np.minimum, kernels.minimum, _ifNotAbove, _ifNotBelow)
_ifAbove, _ifBelow = _halvedOnTies(_ifNotBelow), _halvedOnTies(_ifNotAbove)
maximum = Elementwise("maximum", np.maximum, kernels.maximum, _ifAbove, _ifBelow)
minimum = Elementwise("minimum", np.minimum, kernels.minimum, _ifBelow, _ifAbove)
_ifChosen, _ifNotChosen = lambda g, y, chosen, a, b: where(chosen, g, 0), lambda g, y, chosen, a, b: where(chosen, 0, g)
where: Row = Elementwise("where", np.where, kernels.where, None, _ifChosen, _ifNotChosen, condition=True)

# These are constant almost everywhere, so their gradient is zero.
sign: Row = Elementwise("sign", np.sign, formulas.sign)
rint, floor = _ofFloats("rint", np.rint, formulas.rint), _ofFloats("floor", np.floor, formulas.floor)
ceil = _ofFloats("ceil", np.ceil, lambda x: -formulas.floor(-x))
floor_divide: Row = Elementwise("floor_divide", np.floor_divide, None)

_truth = functools.partial(Elementwise, givesTruth=True)
less, less_equal = _truth("less", np.less, operator.lt), _truth("less_equal", np.less_equal, operator.le)
equal: Row = _truth("equal", np.equal, operator.eq)
not_equal = _truth("not_equal", np.not_equal, operator.ne)
logical_and = _truth("logical_and", np.logical_and, operator.and_)
logical_or = _truth("logical_or", np.logical_or, operator.or_)
logical_not = _truth("logical_not", np.logical_not, operator.invert)
isfinite: Row = _truth("isfinite", np.isfinite, lambda x: abs(x) < math.inf)
