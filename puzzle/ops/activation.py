"""Functions of each element, and the softmax."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels import formula
from puzzle.kernels.broadcast import slopeBelowZero, slopeGradient
from puzzle.kernels.formula import Value, erf, exp, expm1, log1p, maximum, minimum, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.kernels.vector import wherePositive
from puzzle.ops.op import Op, Target
from puzzle.ops.pointwise import Pair, Saved, Span, confined
from puzzle.ops.ranges import asProbabilities


@elementwise
def sigmoidForward(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@elementwise
def sigmoidBackward(g: Value, y: Value) -> Value:
    return g * y * (1 - y)


@elementwise
def tanhForward(x: Value) -> Value:
    return formula.tanh(x)


@elementwise
def tanhBackward(g: Value, y: Value) -> Value:
    return g * (1 - y * y)


@elementwise
def reluForward(x: Value) -> Value:
    return where(x < 0, 0, x)


@elementwise
def leakyReluForward(x: Value, slope: Value) -> Value:
    return where(x > 0, x, slope * x)


@elementwise
def leakyReluBackward(g: Value, y: Value, slope: Value) -> Value:
    return where(y > 0, g, slope * g)


@elementwise
def eluForward(x: Value, depth: Value) -> Value:
    return where(x > 0, x, depth * expm1(x))


@elementwise
def eluBackward(g: Value, y: Value, depth: Value) -> Value:
    return where(y > 0, g, g * (y + depth))


@elementwise
def softPlusForward(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs(x)))  # log(1 + exp(x)), without its overflow.


@elementwise
def softPlusBackward(g: Value, y: Value) -> Value:
    return -g * expm1(-y)


@elementwise
def clipForward(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


@elementwise
def clipBackward(g: Value, y: Value, low: Value, high: Value) -> Value:
    return where((y > low) & (y < high), g, 0)


def normalCdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@elementwise
def geluForward(x: Value) -> Value:
    return x * normalCdf(x)


@elementwise
def geluBackward(g: Value, x: Value) -> Value:
    return g * (normalCdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


@elementwise
def siluForward(x: Value) -> Value:
    return x / (1 + exp(-x))


@elementwise
def siluBackward(g: Value, x: Value) -> Value:
    gate = 1 / (1 + exp(-x))
    return g * gate * (1 + x * (1 - gate))


class Rule(NamedTuple):
    forward: ElementwiseKernel
    backward: ElementwiseKernel
    defaults: tuple[float, ...] = ()
    readsInput: bool = False  # Its derivative cannot be had from the output.


RULES = {
    "sigmoid": Rule(sigmoidForward, sigmoidBackward),
    "tanh": Rule(tanhForward, tanhBackward),
    "relu": Rule(reluForward, wherePositive),
    "leakyRelu": Rule(leakyReluForward, leakyReluBackward, (0.01,)),
    "elu": Rule(eluForward, eluBackward, (1.0,)),
    "softPlus": Rule(softPlusForward, softPlusBackward),
    "clip": Rule(clipForward, clipBackward, (0.0, 6.0)),
    "gelu": Rule(geluForward, geluBackward, readsInput=True),
    "silu": Rule(siluForward, siluBackward, readsInput=True),
}


class Activate(Op):
    """One of the `RULES`, with its `args`, on a `span` of the flattened array or on all of it."""

    kind: str
    args: tuple[float, ...] = ()
    span: Span = None

    def forward(self, x: GPUArray) -> tuple[GPUArray, Saved]:
        rule = RULES[self.kind]
        y = confined(rule.forward, self.span, x, *self.argsIn(x))
        if self.kind == "sigmoid" and self.span is None:
            asProbabilities(y, "sigmoid")
        return y, Saved(x if rule.readsInput else y)

    def backward(self, saved: Saved, dy: GPUArray, dx: Target) -> None:
        dx.put(confined(RULES[self.kind].backward, self.span, dy, saved.array, *self.argsIn(dy)))

    def argsIn(self, array: GPUArray) -> list[float]:
        """Rounded as the output is, so that backward recognises a value that was clipped to a bound."""
        return [float(array.dtype.type(arg)) for arg in self.args]


class SlopeBelowZero(Op):
    """y = x where x > 0, and elsewhere x times the slope of its map, or the one slope of all."""

    def forward(self, x: GPUArray, slopes: GPUArray) -> tuple[GPUArray, Pair]:
        return slopeBelowZero(x, x, slopes), (x, slopes)

    def backward(self, saved: Pair, dy: GPUArray, dx: Target | None, dslopes: Target | None) -> None:
        x, slopes = saved
        if dx is not None:
            dx.put(slopeBelowZero(dy, x, slopes))
        if dslopes is not None:
            dslopes.put(slopeGradient(dy, x, slopes.size == 1).reshape(slopes.shape))


class Softmax(Op):
    """Over axis 1."""

    def forward(self, x: GPUArray) -> tuple[GPUArray, Saved]:
        y = asProbabilities(softmax(x), "SoftMax")
        return y, Saved(y)

    def backward(self, saved: Saved, dy: GPUArray, dx: Target) -> None:
        dx.put(softmaxBackward(saved.array, dy))
