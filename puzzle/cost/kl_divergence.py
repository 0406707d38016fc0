import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import OnePassCost, checkClasses
from puzzle.errors import CostError
from puzzle.kernels.broadcast import extremeOverAxes, sumOver, sumOverAxes
from puzzle.kernels.formula import Value, exp, log, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import broadcast, reshaped
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import softmax


@elementwise
def expOfGap(score: Value, peak: Value) -> Value:
    return exp(score - peak)


@elementwise
def logOf(x: Value) -> Value:
    return log(x)


@elementwise
def divergence(
    score: Value, wanted: Value, peak: Value, logSum: Value, total: Value, scale: Value
) -> tuple[Value, Value]:
    """One term of a sample's loss, and its descent. `total` is the sum of what is wanted."""
    logChance = score - peak - logSum
    return where(wanted == 0, 0, wanted * (log(wanted) - logChance)), scale * (wanted - exp(logChance) * total)


class KLDivergence(OnePassCost):
    """The mean over samples of the sum of t (log t - log softmax(pred)): predictions are logits.

    The softmax is over all axes but the first. The targets t have the prediction's shape, and are
    probabilities; or, with `normTarget`, logits too. `maxlabels` only insists on the size of axis 1.
    It is its own validation measure.
    """

    _takesLogits = True

    def __init__(self, maxlabels: int | None = None, normTarget: bool = False) -> None:
        super().__init__()
        self.maxlabels = None if maxlabels is None else wholeNumber(self, "maxlabels", maxlabels, error=CostError)
        self.normTarget = normTarget

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        scores = reshaped(widened(pred), (len(pred), -1))
        wanted = reshaped(target, scores.shape)
        wanted = softmax(wanted) if self.normTarget else wanted
        peaks = broadcast(extremeOverAxes(scores, (1,), True), scores.shape)
        logSums = logOf(sumOverAxes(expOfGap(scores, peaks), (1,), 1.0))
        spread = (broadcast(x, scores.shape) for x in (logSums, sumOverAxes(wanted, (1,), 1.0)))
        terms, descent = divergence(scores, wanted, peaks, *spread, 1 / len(pred))
        return sumOver(terms, 1), asType(descent, pred.dtype).reshape(pred.shape)

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        checkClasses(self, predShape, self.maxlabels)
        super()._checkShapes(predShape, targetShape)

    def _restrictsTargets(self) -> bool:
        return not self.normTarget

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, values >= 0, "probabilities as targets, or normTarget=True for logits")
