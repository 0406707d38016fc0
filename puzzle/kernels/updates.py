"""The optimizers' rules. Below, w is the weights and g the descent direction.

Each `...Ker(dtype)` returns a function that updates w and the state arrays in place, in one fused loop.
float16 arrays are computed as float32.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from puzzle.kernels.formula import Value, minimum, sqrt, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.scaling import stepCounts

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Values = tuple[Value, ...]


class UpdateRule:
    """A formula of (w, g, *states, *rates) that returns the new (w, *states). `defaults` are for the last rates."""

    def __init__(self, formula: Callable[..., Values], defaults: tuple[float, ...] = ()) -> None:
        self.__doc__ = formula.__doc__
        self._kernel, self._guarded = elementwise(formula), _guarded(formula)
        self._defaults = defaults

    def __call__(self, dtype: DTypeLike) -> Callable[..., None]:
        """The update function. One serves every float type, as it goes by its arrays."""
        return self.apply

    def apply(self, w: Any, g: Any, *rest: Any, stream: object = None) -> None:
        formula = self._kernel._trace
        if (missing := formula.arguments - 2 - len(rest)) > 0:
            rest += self._defaults[-missing:]
        states = len(formula.results) - 1
        if (counts := stepCounts.get()) is None:
            self._kernel(w, g, *rest, out=(w, *rest[:states]))
        else:
            self._guarded(counts, w, g, *rest, out=(w, *rest[:states]))


def _guarded(formula: Callable[..., Values]) -> ElementwiseKernel:
    """The rule with one more argument in front: where that is 0, everything keeps its value."""

    def rule(counts: Value, w: Value, g: Value, *rest: Value) -> Values:
        return tuple(where(counts, new, old) for new, old in zip(formula(w, g, *rest), (w, *rest), strict=False))

    return ElementwiseKernel(rule, len(inspect.signature(formula).parameters) + 1)


@UpdateRule
def toVectorAddVectorKer(w: Value, g: Value, learnRate: Value) -> Values:
    """(w, g, learnRate): the rule of `SGD`."""
    return (w + learnRate * g,)


@UpdateRule
def classicMomSGDKer(w: Value, g: Value, mom: Value, learnRate: Value, momRate: Value) -> Values:
    """(w, g, mom, learnRate, momRate): the rule of `MomentumSGD`."""
    mom = momRate * mom + learnRate * g
    return w + mom, mom


@UpdateRule
def nesterovMomSGDKer(w: Value, g: Value, mom: Value, learnRate: Value, momRate: Value) -> Values:
    """(w, g, mom, learnRate, momRate): the rule of `NesterovSGD`."""
    mom = momRate * mom + learnRate * g
    return w + (momRate * mom + learnRate * g), mom


@UpdateRule
def adagradKer(w: Value, g: Value, h: Value, learnRate: Value, epsilon: Value) -> Values:
    """(w, g, h, learnRate, epsilon): the rule of `AdaGrad`."""
    h = h + g * g
    return w + learnRate * g / (sqrt(h) + epsilon), h


def adadelta(w: Value, g: Value, msg: Value, msdx: Value, rho: Value, epsilon: Value, learnRate: Value) -> Values:
    """(w, g, msg, msdx, rho, epsilon, learnRate=1): the rule of `AdaDelta`."""
    msg = rho * msg + (1 - rho) * g * g
    step = g * sqrt((msdx + epsilon) / (msg + epsilon))
    return w + learnRate * step, msg, rho * msdx + (1 - rho) * step * step


adadeltaKer = UpdateRule(adadelta, defaults=(1.0,))


@UpdateRule
def rmspropKer(w: Value, g: Value, ms: Value, learnRate: Value, factor: Value, epsilon: Value) -> Values:
    """(w, g, ms, learnRate, factor, epsilon): the rule of `RMSProp`."""
    ms = factor * ms + (1 - factor) * g * g
    return w + learnRate * g / (sqrt(ms) + epsilon), ms


@UpdateRule
def rmspropGravesKer(
    w: Value, g: Value, mg: Value, ms: Value, delta: Value, rate: Value, alpha: Value, momRate: Value, epsilon: Value
) -> Values:
    """(w, g, mg, ms, delta, learnRate, alpha, momRate, epsilon): the rule of `RMSPropGraves`."""
    mg = alpha * mg + (1 - alpha) * g
    ms = alpha * ms + (1 - alpha) * g * g
    variance = ms - mg * mg + epsilon
    delta = momRate * delta + rate * g / sqrt(where(variance > 0, variance, epsilon))  # Rounding can undercut zero.
    return w + delta, mg, ms, delta


def adam(
    w: Value, g: Value, mg: Value, ms: Value, rate: Value, fix1: Value, fix2: Value, epsilon: Value, kept: Value
) -> Values:
    """(w, g, mg, ms, stepSize, 1 - beta1, 1 - beta2, epsilon, kept=1): the rule of `Adam`; `AdamW` sets `kept`."""
    mg = mg + fix1 * (g - mg)
    ms = ms + fix2 * (g * g - ms)
    return kept * w + rate * mg / (sqrt(ms) + epsilon), mg, ms


adamKer = UpdateRule(adam, defaults=(1.0,))


@UpdateRule
def smorms3Ker(w: Value, g: Value, mem: Value, mg: Value, ms: Value, learnRate: Value, epsilon: Value) -> Values:
    """(w, g, mem, mg, ms, learnRate, epsilon): the rule of `SMORMS3`."""
    share = 1 / (1 + mem)
    mg = (1 - share) * mg + share * g
    ms = (1 - share) * ms + share * g * g
    steadiness = mg * mg / (ms + epsilon)
    return w + g * minimum(learnRate, steadiness) / (sqrt(ms) + epsilon), 1 + mem * (1 - steadiness), mg, ms
