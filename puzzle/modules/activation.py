from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

from puzzle.arguments import oneOf
from puzzle.device.array import GPUArray
from puzzle.errors import ModuleError
from puzzle.kernels import formula
from puzzle.kernels.formula import Value, exp, expm1, log1p, maximum, minimum, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.vector import wherePositive
from puzzle.modules.construction import ConflictError
from puzzle.modules.pointwise import PointwiseModule
from puzzle.modules.ranges import asProbabilities


class ActivationType(StrEnum):
    """The functions of `Activation`. Each is also exported by its own name."""

    sigmoid = "sigmoid"
    tanh = "tanh"
    relu = "relu"
    leakyRelu = "leakyRelu"
    elu = "elu"
    softPlus = "softPlus"
    clip = "clip"


sigmoid, tanh, relu, leakyRelu, elu, softPlus, clip = ActivationType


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
    sigmoid: Rule(sigmoidForward, sigmoidBackward),
    tanh: Rule(tanhForward, tanhBackward),
    relu: Rule(reluForward, wherePositive),
    leakyRelu: Rule(leakyReluForward, leakyReluBackward, (0.01,)),
    elu: Rule(eluForward, eluBackward, (1.0,)),
    softPlus: Rule(softPlusForward, softPlusBackward),
    clip: Rule(clipForward, clipBackward, (0.0, 6.0)),
}


class Activation(PointwiseModule):
    """A function of each element, whose derivative is computed from the output.

    `args` are leakyRelu's slope (0.01), elu's depth (1), or clip's bounds (0, 6). `slc` confines the
    function to a slice of the flattened array, and the other elements pass through.
    """

    gradUsesOutData = True
    _readsOutput = True
    _unreadByBackward = ("inData",)
    _parameterNames: ClassVar = {"actArgs": "args"}
    _derivedAttributes = ("actArgs",)  # Those that were not given follow the function.

    def __init__(
        self,
        activation: ActivationType | str,
        slc: slice | None = None,
        inplace: bool = False,
        name: str | None = None,
        args: Sequence[float] = (),
    ) -> None:
        super().__init__(name)
        self.activation = oneOf(self, "activation", activation, ActivationType)
        self.slc = self._checkSlice("slc", slc)

        defaults = RULES[self.activation].defaults
        self.actArgs = tuple(map(float, args)) or defaults
        if len(self.actArgs) != len(defaults):
            raise ConflictError(f"{self}: {activation} takes {len(defaults)} args, got {args!r}")
        if self.activation == clip and not self.actArgs[0] <= self.actArgs[1]:
            raise ModuleError(f"{self}: clip's args must be (low, high), got {args!r}")
        if self.activation in (leakyRelu, elu) and not self.actArgs[0] >= 0:  # The output would not show x's sign.
            raise ModuleError(f"{self}: {activation} needs an argument of at least 0, got {args!r}")
        self._setInplace(inplace)

    def updateData(self, data: GPUArray) -> None:
        self.data = self._apply(RULES[self.activation].forward, self.slc, data, *self._storedArgs())
        if self.activation == sigmoid and self.slc is None:
            asProbabilities(self.data, "sigmoid")

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._apply(RULES[self.activation].backward, self.slc, grad, self.data, *self._storedArgs())

    def _changeAttribute(self, name: str, value: Any) -> None:
        super()._changeAttribute(name, value)
        if name == "actArgs" and isinstance(value, list):  # The program may go on to edit its list.
            vars(self)[name] = value

    def _kind(self) -> str:
        return str(self.activation)

    def _storedArgs(self) -> list[float]:
        """Rounded as the output is, so that backward recognises a value that was clipped to a bound."""
        return [float(self.calctype(arg)) for arg in self.actArgs]
