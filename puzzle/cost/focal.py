"""Cross-entropies in which a label counts the less, the better it is predicted."""

import numpy as np

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray
from puzzle.cost.array_cost import OnePassCost, upToOne
from puzzle.cost.bce import BCE
from puzzle.cost.cross_entropy import CrossEntropy
from puzzle.errors import CostError
from puzzle.kernels.formula import Value, exp, expm1, log, log1p, maximum, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import crossEntropy
from puzzle.kernels.vector import multiply


@elementwise
def focusOf(entropy: Value, gamma: Value, factor: Value) -> tuple[Value, Value]:
    """(1 - p)^gamma, and `factor` times the derivative of the focal loss by the entropy, -log p."""
    miss = maximum(-expm1(-entropy), 1e-30)
    focus = exp(gamma * log(miss))
    return focus, where(factor == 0, 0, factor * focus * (1 + gamma * exp(-entropy) * entropy / miss))


@elementwise
def binaryFocal(
    logit: Value, target: Value, gamma: Value, onPositive: Value, onNegative: Value, scale: Value
) -> tuple[Value, Value]:
    small = exp(-abs(logit))
    yes, no = where(logit > 0, 1, small) / (1 + small), where(logit > 0, small, 1) / (1 + small)
    entropy = maximum(logit, 0) - logit * target + log1p(small)
    miss = maximum(no * target + yes * (1 - target), 1e-30)
    focus = exp(gamma * log(miss)) * (onPositive * target + onNegative * (1 - target))
    descent = no * target - yes * (1 - target) + gamma * entropy * (2 * target - 1) * (yes * no / miss)
    return focus * entropy, focus * descent * scale


class Focal(CrossEntropy):
    """The mean of -(1 - p)^gamma log p, where p is softmax(pred)[label].

    Shapes, the classes' `weights`, `ignore`, `axis` and validation are as for `CrossEntropy`.
    """

    _fixedNames = ("smoothing",)

    def __init__(
        self,
        gamma: float = 2.0,
        weights: GPUArray | np.ndarray | None = None,
        *,
        ignore: int | None = None,
        axis: int = 1,
    ) -> None:
        super().__init__(None, weights, ignore=ignore, axis=axis)
        self.gamma = realNumber(self, "gamma", gamma, error=CostError)

    def _score(self, scores: GPUArray, target: GPUArray, factors: GPUArray | None) -> tuple[GPUArray, GPUArray]:
        """A second pass of the tuned kernel is quicker than scaling the rows of the first one's gradient."""
        entropies = crossEntropy(scores, target, factors=factors)[0]
        focus, slopes = focusOf(entropies, self.gamma, 1.0 if factors is None else factors)
        losses, grad = super()._score(scores, target, slopes)
        return multiply(losses, focus), grad


class BinaryFocal(OnePassCost, BCE):
    """The mean of `BCE`'s terms, each times (1 - p)^gamma, where p is the chance that sigmoid(pred) gives its target.

    With `alpha`, positive targets weigh alpha and negative ones 1 - alpha. Shapes and validation are as for `BCE`.
    """

    calcVal = BCE.calcVal

    def __init__(self, gamma: float = 2.0, alpha: float | None = None) -> None:
        super().__init__()
        self.gamma = realNumber(self, "gamma", gamma, error=CostError)
        self.alpha = None if alpha is None else upToOne(self, "alpha", alpha)

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        balance = (1.0, 1.0) if self.alpha is None else (self.alpha, 1 - self.alpha)
        losses, descent = binaryFocal(widened(pred), target.reshape(pred.shape), self.gamma, *balance, 1 / pred.size)
        return losses, asType(descent, pred.dtype)
