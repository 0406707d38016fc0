from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, upload
from puzzle.core.notices import warn, warnOnce
from puzzle.core.row_labels import isPandas
from puzzle.cost.array_cost import ClassCost
from puzzle.errors import CostError
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import crossEntropy


class CrossEntropy(ClassCost):
    """The mean of -log softmax(pred)[label]: predictions are logits.

    Shapes: pred (N, C, *spatial), labels (N, *spatial) from 0 to C - 1, of any integer type. `weights` (C,)
    multiply each term by its label's weight. `maxlabels` only insists on C. The validation measure is the
    share of wrong labels, unweighted; it leaves the predicted ones in `mostProb`.
    """

    def __init__(self, maxlabels: int | None = None, weights: GPUArray | np.ndarray | None = None) -> None:
        super().__init__(maxlabels)
        if isPandas(weights) and set(weights.index) == set(range(len(weights))):  # type: ignore[union-attr, arg-type]
            weights = weights.sort_index()  # type: ignore[union-attr]  # `value_counts` orders classes by their size.
        elif isPandas(weights) and not weights.index.is_monotonic_increasing:  # type: ignore[union-attr]
            warn(
                self,
                "the index of its weights is not the labels 0, 1, ..., so they are taken in the order that they have",
            )
        self.weights = None if weights is None else upload(self._values(weights), SINGLE)
        if self.weights is not None and not all(0 <= weight < np.inf for weight in self.weights.get().flat):
            raise CostError(f"{self}: weights must be finite and at least 0, got {self.weights.get()}")
        self._losses: Any = None

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        scores = widened(pred)
        weights = None if self.weights is None else self.weights.astype(scores.dtype)
        self._losses, grad = crossEntropy(scores, target, weights, scale=1 / target.size)
        return asType(grad, pred.dtype)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        if self._losses is None:  # A subclass has its own calcGrad.
            CrossEntropy.calcGrad(self, pred, target)
        self._recordSum(self._losses, target.size // len(pred))
        self._losses = None

    def checkDataShape(self, pred: GPUArray, target: GPUArray) -> None:
        if pred.shape[1] == 1:
            warnOnce(self, "one class", "with one score for each sample its error is always 0; give it two, or use BCE")
        if self.weights is not None and self.weights.shape != pred.shape[1:2]:
            raise CostError(f"{self}: expected weights of shape {pred.shape[1:2]}, got {self.weights.shape}")

    def checkValDataShape(self, pred: GPUArray, target: GPUArray) -> None:
        """Validation does not use the weights."""
