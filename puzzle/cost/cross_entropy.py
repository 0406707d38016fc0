from typing import Any

import numpy as np

from puzzle.arguments import wholeNumber
from puzzle.cost.cost import ArrayCost
from puzzle.device.array import GPUArray, Shape, upload
from puzzle.errors import CostError
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.softmax import LABEL_TYPE, crossEntropy
from puzzle.kernels.vector import bestClasses, countMistakes, total


class CrossEntropy(ArrayCost):
    """The mean of -log softmax(pred)[label]: predictions are logits.

    Shapes: pred (N, C, *spatial), labels (N, *spatial) from 0 to C - 1, of any integer type. `weights` (C,)
    multiply each term by its label's weight. `maxlabels` only insists on C. The validation measure is the
    share of wrong labels, unweighted; it leaves the predicted ones in `mostProb`.
    """

    _restrictsTargets = True

    def __init__(self, maxlabels: int | None = None, weights: GPUArray | np.ndarray | None = None) -> None:
        super().__init__()
        self.maxlabels = None if maxlabels is None else wholeNumber(self, "maxlabels", maxlabels, error=CostError)
        self.weights = None if weights is None else upload(self._values(weights), SINGLE)
        if self.weights is not None and not all(0 <= weight < np.inf for weight in self.weights.get().flat):
            raise CostError(f"{self}: weights must be finite and at least 0, got {self.weights.get()}")
        self.mostProb: GPUArray | None = None
        self._losses: Any = None

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        scores = pred.astype(SINGLE) if pred.dtype == np.float16 else pred
        weights = None if self.weights is None else self.weights.astype(scores.dtype)
        self._losses, grad = crossEntropy(scores, target, weights, scale=1 / target.size)
        return self._likePrediction(grad, pred)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        if self._losses is None:  # A subclass has its own calcGrad.
            CrossEntropy.calcGrad(self, pred, target)
        self._record(total(self._losses) * (len(pred) / target.size))
        self._losses = None

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        self.mostProb = bestClasses(pred)
        return countMistakes(pred, self.mostProb, target) / target.size

    def _targetType(self, pred: GPUArray) -> np.dtype:
        return LABEL_TYPE

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if len(predShape) < 2 or predShape[1] != (self.maxlabels or predShape[1]):
            raise CostError(f"{self}: expected scores of shape (N, {self.maxlabels or 'C'}, ...), got {predShape}")
        if targetShape != (expected := predShape[:1] + predShape[2:]):
            hint = "; labels are class numbers, so take argmax(axis=1) of one-hot ones" * (targetShape == predShape)
            raise CostError(
                f"{self}: scores of shape {predShape} need labels of shape {expected}, got {targetShape}{hint}"
            )
        if self.weights is not None and self.weights.shape != predShape[1:2]:
            raise CostError(f"{self}: expected weights of shape {predShape[1:2]}, got {self.weights.shape}")

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and (fractions := values[values != np.floor(values)]).size:
            raise CostError(f"{self}: expected whole numbers as labels, got {fractions[0]}")
        for extreme in (values.min().item(), values.max().item()):
            if not 0 <= extreme < predShape[1]:
                raise CostError(f"{self}: {predShape[1]} classes have labels 0 to {predShape[1] - 1}, got {extreme}")
