import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import OnePassCost, checkClasses
from puzzle.errors import CostError
from puzzle.kernels.softmax import divergence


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
        losses, descent = divergence(pred, target, self.normTarget)
        return losses, descent

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        checkClasses(self, predShape, self.maxlabels)
        super()._checkShapes(predShape, targetShape)

    def _restrictsTargets(self) -> bool:
        return not self.normTarget

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, values >= 0, "probabilities as targets, or normTarget=True for logits")
