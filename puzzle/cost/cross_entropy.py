import numpy as np

from puzzle.core.array import GPUArray, upload
from puzzle.core.notices import warn, warnOnce
from puzzle.core.row_labels import isPandas
from puzzle.cost.array_cost import ClassCost, OnePassCost, upToOne
from puzzle.errors import CostError
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import crossEntropy


class CrossEntropy(ClassCost, OnePassCost):
    """The mean of -log softmax(pred)[label]: predictions are logits.

    Shapes: pred (N, C, *spatial), or with the classes along another `axis`, such as (N, T, C) for -1. The labels
    have the other axes, and are from 0 to C - 1, of any integer type. Those equal to `ignore` count for nothing,
    and the error is 0 if none counts. `smoothing` is the share of each label that is spread evenly over all classes.
    `weights` (C,) multiply each term by its class's weight. `maxlabels` only insists on C. The validation measure is
    the share of wrong labels, whatever their classes weigh; it leaves the predicted ones in `mostProb`.
    """

    smoothing = 0.0

    _weighsGradient = True

    def __init__(
        self,
        maxlabels: int | None = None,
        weights: GPUArray | np.ndarray | None = None,
        *,
        ignore: int | None = None,
        smoothing: float = 0.0,
        axis: int = 1,
    ) -> None:
        super().__init__(maxlabels, ignore=ignore, axis=axis)
        self.smoothing = upToOne(self, "smoothing", smoothing)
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

    def checkDataShape(self, pred: GPUArray, target: GPUArray) -> None:
        if (classes := pred.shape[self.axis]) == 1:
            warnOnce(self, "one class", "with one score for each sample its error is always 0; give it two, or use BCE")
        if self.weights is not None and self.weights.shape != (classes,):
            raise CostError(f"{self}: expected weights of shape ({classes},), got {self.weights.shape}")

    def checkValDataShape(self, pred: GPUArray, target: GPUArray) -> None:
        """Validation does not use the weights."""

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        factors = None if self._weighing is None else self._weighing.factors.reshape(target.shape)
        losses, grad = self._score(self._classesSecond(widened(pred)), target, factors)
        return losses, asType(self._classesInPlace(grad), pred.dtype)

    def _score(self, scores: GPUArray, target: GPUArray, factors: GPUArray | None) -> tuple[GPUArray, GPUArray]:
        weights = None if self.weights is None else self.weights.astype(scores.dtype)
        return crossEntropy(scores, target, weights, 1 / target.size, factors=factors, smoothing=self.smoothing)
