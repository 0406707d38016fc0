"""Functions of each element whose derivative is computed from the output."""

from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels import formula
from puzzle.kernels.formula import Value, exp, expm1, log1p, maximum, minimum, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.vector import wherePositive
from puzzle.ops.op import Op, Target
from puzzle.ops.pointwise import Span, confined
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


class Rule(NamedTuple):
    forward: ElementwiseKernel
    backward: ElementwiseKernel
    defaults: tuple[float, ...] = ()


RULES = {
    "sigmoid": Rule(sigmoidForward, sigmoidBackward),
    "tanh": Rule(tanhForward, tanhBackward),
    "relu": Rule(reluForward, wherePositive),
    "leakyRelu": Rule(leakyReluForward, leakyReluBackward, (0.01,)),
    "elu": Rule(eluForward, eluBackward, (1.0,)),
    "softPlus": Rule(softPlusForward, softPlusBackward),
    "clip": Rule(clipForward, clipBackward, (0.0, 6.0)),
}


class OutputSaved(NamedTuple):
    y: GPUArray


class Activate(Op):
    """One of the `RULES`, with its `args`, on a `span` of the flattened array or on all of it."""

    kind: str
    args: tuple[float, ...] = ()
    span: Span = None

    def forward(self, x: GPUArray) -> tuple[GPUArray, OutputSaved]:
        y = confined(RULES[self.kind].forward, self.span, x, *self.argsIn(x))
        return asProbabilities(y, "sigmoid") if self.kind == "sigmoid" and self.span is None else y, OutputSaved(y)

    def backward(self, saved: OutputSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(confined(RULES[self.kind].backward, self.span, dy, saved.y, *self.argsIn(dy)))

    def argsIn(self, array: GPUArray) -> list[float]:
        """Rounded as the output is, so that backward recognises a value that was clipped to a bound."""
        return [float(array.dtype.type(arg)) for arg in self.args]
