"""Changes to the gradients just before a step."""

import math
from collections.abc import Sequence
from typing import Any

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray
from puzzle.core.configurable import Configurable
from puzzle.core.devices import CPU
from puzzle.errors import OptimizerError
from puzzle.kernels.formula import Value, sqrt, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.updates import toVectorAddVectorKer
from puzzle.kernels.vector import multiply, sumOfSquares
from puzzle.modules.module import Module
from puzzle.optimizers.states import State
from puzzle.variable import Variable


class Hook(Configurable):
    """The base of what `optimizer.addHook` takes. Frozen variables are passed over."""

    _refusal = OptimizerError
    _keepsArguments = True

    def beforeStep(self, variables: Sequence[Variable]) -> None:
        """Called once for a step, with all that will be updated, before any hook is called for any of them."""

    def __call__(self, var: Variable, state: State, stream: None = None) -> None:
        """Called for each variable that has a gradient, just before its update."""


class WeightDecay(Hook):
    """grad -= rate * var.wc * W. Set a variable's `wc` to 0 to spare it."""

    def __init__(self, rate: float) -> None:
        self.rate = realNumber("WeightDecay", "rate", rate, error=OptimizerError)

    def __call__(self, var: Any, state: State, stream: None = None) -> None:
        if rate := self._decayRate(var):
            toVectorAddVectorKer.apply(var.grad, var.data, rate)

    def _decayRate(self, var: Variable) -> float:
        return -self.rate * self._factor(var) if var.learnRate > 0 else 0.0

    def _factor(self, var: Variable) -> float:
        return var._decay


class ClipGradNorm(Hook):
    """Scales all gradients alike, so that their joint length is at most `maxNorm`. `norm` is what it last was."""

    def __init__(self, maxNorm: float) -> None:
        self.maxNorm = _checkedNorm("ClipGradNorm", maxNorm)
        self._norm: GPUArray | None = None

    @property
    def norm(self) -> float | None:
        return None if self._norm is None else float(self._norm)

    def beforeStep(self, variables: Sequence[Variable]) -> None:
        self._norm = _clip(variables, self.maxNorm)


def clipGradNorm(net: Module, maxNorm: float) -> float:
    """`ClipGradNorm` for a loop of your own. Returns the length that the gradients had."""
    variables = [var for var in net.getVarTable() if var._learns]
    return float(_clip(variables, _checkedNorm("clipGradNorm", maxNorm)))


def _checkedNorm(owner: str, maxNorm: float) -> float:
    if maxNorm != math.inf and not realNumber(owner, "maxNorm", maxNorm, error=OptimizerError):
        raise OptimizerError(f"{owner}: maxNorm must be above 0")
    return float(maxNorm)


@elementwise
def normAndFactor(squares: Value, maxNorm: Value) -> tuple[Value, Value]:
    norm = sqrt(squares)
    return norm, where((maxNorm < norm) & (norm < math.inf), maxNorm / norm, 1)  # Scaling would spread an overflow.


def _clip(variables: Sequence[Variable], maxNorm: float) -> GPUArray:
    gradients = [var.grad for var in variables if var.grad is not None]
    norm, factor = normAndFactor(sumOfSquares(gradients), maxNorm)
    if norm.device is not CPU or float(factor) != 1:  # To ask a GPU would take longer than to multiply.
        for gradient in gradients:
            multiply(gradient, factor, out=gradient)
    return norm  # type: ignore[no-any-return]
