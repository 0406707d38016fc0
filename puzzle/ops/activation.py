"""Functions of each element, and the softmax."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.kernels.broadcast import sumOver
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.formula import Value, erf, exp, expm1, log1p, maximum, minimum, tanh, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.layout import broadcast, emptyLike
from puzzle.kernels.portable import asType
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.ops.op import Op, Target, mayOverwrite, putEach
from puzzle.ops.pointwise import Pair, Saved, Span, confined
from puzzle.ops.ranges import asProbabilities

Args = tuple[float, ...]
Formula = Callable[..., Value]

# GELU's tanh form is x * sigmoid(GATE_LINEAR * x + GATE_CUBIC * x^3).
GATE_LINEAR = math.sqrt(8 / math.pi)
GATE_CUBIC = 0.044715 * GATE_LINEAR


class Rule(NamedTuple):
    forward: ElementwiseKernel  # Of x and the args.
    backward: ElementwiseKernel  # Of the gradient, y and the args.
    defaults: Args
    readsInput: bool  # Backward gets x in place of y.


RULES: dict[str, Rule] = {}


def _define(kind: str, forward: Formula, backward: Formula, args: Args = (), readsInput: bool = False) -> None:
    forward.__name__, backward.__name__ = f"{kind}Forward", f"{kind}Backward"  # For the kernels' errors.
    RULES[kind] = Rule(elementwise(forward), elementwise(backward), args, readsInput)


def _normalCdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _geluGradient(g: Value, x: Value) -> Value:
    return g * (_normalCdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


def _tanhGate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 as the sigmoid of 2u, which keeps its digits far below zero."""
    return 1 / (1 + exp(-x * (GATE_LINEAR + GATE_CUBIC * x * x)))


def _tanhGeluGradient(g: Value, x: Value) -> Value:
    gate = _tanhGate(x)
    bell = x * gate * (1 - gate)  # It is 0 long before x * x overflows, so it goes first.
    return g * (gate + bell * GATE_LINEAR + bell * x * x * (3 * GATE_CUBIC))


def _siluGradient(g: Value, x: Value) -> Value:
    gate = 1 / (1 + exp(-x))
    return g * gate * (1 + x * (1 - gate))


_define("sigmoid", lambda x: 1 / (1 + exp(-x)), lambda g, y: g * y * (1 - y))
_define("tanh", lambda x: tanh(x), lambda g, y: g * (1 - y * y))
_define("relu", lambda x: where(x < 0, 0, x), lambda g, y: where(y > 0, g, 0))
_define(
    "leakyRelu",
    lambda x, slope: where(x > 0, x, slope * x),
    lambda g, y, slope: where(y > 0, g, slope * g),
    args=(0.01,),
)
_define(
    "elu",
    lambda x, depth: where(x > 0, x, depth * expm1(x)),
    lambda g, y, depth: where(y > 0, g, g * (y + depth)),
    args=(1.0,),
)
# This is log(1 + exp(x)), without its overflow.
_define("softPlus", lambda x: maximum(x, 0) + log1p(exp(-abs(x))), lambda g, y: -g * expm1(-y))
_define(
    "clip",
    lambda x, low, high: minimum(maximum(x, low), high),
    lambda g, y, low, high: where((y > low) & (y < high), g, 0),
    args=(0.0, 6.0),
)
_define("gelu", lambda x: x * _normalCdf(x), _geluGradient, readsInput=True)
_define("tanhGelu", lambda x: x * _tanhGate(x), _tanhGeluGradient, readsInput=True)
_define("silu", lambda x: x / (1 + exp(-x)), _siluGradient, readsInput=True)


class Activate(Op):
    """One of the `RULES`, with its `args`, on a `span` of the flattened array or on all of it."""

    kind: str
    args: Args = ()
    span: Span = None

    def forward(self, x: GPUArray) -> tuple[GPUArray, Saved]:
        rule = RULES[self.kind]
        y = confined(rule.forward, self.span, x, *self.argsIn(x))
        if self.kind == "sigmoid" and self.span is None:
            asProbabilities(y, "sigmoid")
        return y, Saved(x if rule.readsInput else y)

    def backward(self, saved: Saved, dy: GPUArray, dx: Target) -> None:
        kernel, (kept,), args = RULES[self.kind].backward, saved, self.argsIn(dy)
        isSpare = self.span is None and mayOverwrite(dy) and dy.strides == kept.strides
        dx.put(kernel(dy, kept, *args, out=dy) if isSpare else confined(kernel, self.span, dy, kept, *args))

    def argsIn(self, array: GPUArray) -> list[float]:
        """Rounded as the output is, so that backward recognises a value that was clipped to a bound."""
        return [float(array.dtype.type(arg)) for arg in self.args]


@elementwise
def throughSlope(g: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    """The gradient of x, and the terms of the slope's."""
    return where(x > 0, g, slope * g), g * minimum(x, 0)


class SlopeBelowZero(Op):
    """y = x where x > 0, and elsewhere x times the slope of its map, or the one slope of all."""

    def forward(self, x: GPUArray, slopes: GPUArray) -> tuple[GPUArray, Pair]:
        return RULES["leakyRelu"].forward(x, _spreadOverMaps(slopes, x)), (x, slopes)

    def backward(self, saved: Pair, dy: GPUArray, *targets: Target | None) -> None:
        x, slopes = saved
        if targets[1] is None:
            return putEach(targets, [RULES["leakyRelu"].backward(dy, x, _spreadOverMaps(slopes, x))])
        dx, terms = emptyLike(x, x.dtype), emptyLike(x, np.promote_types(x.dtype, SINGLE))
        throughSlope(dy, x, _spreadOverMaps(slopes, x), out=(dx, terms))
        axes = tuple(axis for axis in range(x.ndim) if axis != 1 or slopes.size == 1)
        return putEach(targets, (dx, asType(sumOver(terms, axes), slopes.dtype).reshape(slopes.shape)))


def _spreadOverMaps(slopes: GPUArray, x: GPUArray) -> GPUArray:
    return slopes.reshape(()) if slopes.size == 1 else broadcast(slopes.reshape(-1, *[1] * (x.ndim - 2)), x.shape)


class Softmax(Op):
    """Over axis 1."""

    def forward(self, x: GPUArray) -> tuple[GPUArray, Saved]:
        y = asProbabilities(softmax(x), "SoftMax")
        return y, Saved(y)

    def backward(self, saved: Saved, dy: GPUArray, dx: Target) -> None:
        dx.put(softmaxBackward(saved.array, dy))
