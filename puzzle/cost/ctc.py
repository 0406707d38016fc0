from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, Shape, to_gpu
from puzzle.core.nesting import isNest, shapesOf, zerosLike
from puzzle.cost.array_cost import OnePassCost, checkLabels
from puzzle.errors import CostError
from puzzle.kernels.ctc import ctcLoss
from puzzle.kernels.portable import asType
from puzzle.modules.routing import unconverted


class CTC(OnePassCost):
    """Connectionist temporal classification: the mean over samples of the labels' negative log-likelihood.

    pred is [scores (T, N, V), their lengths (N,)], or the scores alone if all are T long. They are logits,
    or probabilities if `normalized`. target is [labels, their counts (N,)], with the labels joined end to
    end; or, as a handler needs, padded with anything to (N, L). With weights it is [[labels, counts], weights].
    The gradient is that of the scores alone. `vocabsize` only insists on V. It is its own validation measure.
    """

    def __init__(self, blank: int, vocabsize: int | None = None, normalized: bool = False) -> None:
        super().__init__()
        self.blank = wholeNumber(self, "blank", blank, 0, CostError)
        self.vocabsize = None if vocabsize is None else wholeNumber(self, "vocabsize", vocabsize, error=CostError)
        self.normalized = normalized

    @property
    def _takesLogits(self) -> bool:  # type: ignore[override]
        return not self.normalized

    def getBatchsize(self, pred: Any) -> int:
        return int((pred[0] if isNest(pred) else pred).shape[1])

    def _gradientForNet(self, pred: Any, grad: Any) -> Any:
        return [grad, zerosLike(pred[1])] if isNest(pred) and not isNest(grad) else grad

    def _run(self, pred: list[GPUArray], target: list[GPUArray]) -> tuple[GPUArray, GPUArray]:
        scale = 1 / pred[0].shape[1]
        losses, descent = ctcLoss(*pred, *target, self.blank, self.normalized, not self.normalized, scale)
        return losses, asType(descent, pred[0].dtype)

    def _admit(self, pred: Any, target: Any) -> tuple[Any, Any]:
        if isNest(pred) and len(pred) != 2:
            raise CostError(f"{self}: expected scores, or [scores, lengths], got arrays of shapes {shapesOf(pred)}")
        scores = self._admitPrediction(pred[0] if isNest(pred) else pred)
        if scores.ndim != 3 or self.vocabsize not in (None, scores.shape[2]) or scores.shape[2] <= self.blank:
            wanted = f"(T, N, {self.vocabsize or 'V'}) with the blank, {self.blank}, among the classes"
            raise CostError(f"{self}: expected scores of shape {wanted}, got {scores.shape}")

        steps, samples, _ = scores.shape
        lengths = self._counts("lengths", pred[1], samples, steps) if isNest(pred) else np.full(samples, steps)
        target, weights = self._splitTarget(target)
        labels, counts = self._paddedLabels(target, scores.shape, lengths)
        self._weighing = None
        if weights is not None:
            self._weighBy(scores, self._weightsFor((samples,), weights).reshape(1, -1, 1))
        return [scores, to_gpu(lengths)], [to_gpu(labels), to_gpu(counts)]

    def _splitTarget(self, target: Any) -> tuple[Any, Any]:
        isWeighted = isinstance(target, list | tuple) and len(target) == 2 and isNest(target[0])
        return (target[0], target[1]) if isWeighted else (target, None)

    def _checksEachBatch(self) -> bool:
        return True

    def _checkAllTargets(self, predShapes: Any, targets: Any) -> None:
        steps, _, classes = predShapes[0] if isinstance(predShapes, list) else predShapes
        targets, weights = self._splitTarget(targets)
        samples = len(targets[1])
        if weights is not None:
            self._weightsFor((samples,), weights[:samples])
        self._paddedLabels(targets, (steps, samples, classes), np.full(samples, steps))

    def _paddedLabels(self, target: Any, shape: Shape, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels as (N, L), filled up with blanks, and their counts."""
        if not isinstance(target, list | tuple) or len(target) != 2:
            raise CostError(f"{self}: expected [labels, their counts] as the target, got {type(target).__name__}")
        given = self._values(target[0])
        counts = self._counts("label counts", target[1], shape[1], given.shape[-1] if given.ndim else 0)
        used = np.arange(counts.max()) < counts[:, None]
        if given.shape != (counts.sum(),) and given.shape[:-1] != (shape[1],):
            raise CostError(f"{self}: expected labels of shape ({counts.sum()},) or ({shape[1]}, L), got {given.shape}")

        values = given if given.ndim == 1 else given[:, : used.shape[1]][used]
        checkLabels(self, values, shape[2])
        self._refuse(values, values != self.blank, "labels other than the blank")
        labels = np.full(used.shape, self.blank)
        labels[used] = values

        needed = counts + (used[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(axis=1)  # A blank parts repeats.
        if (short := np.flatnonzero(lengths < needed)).size:
            n = short[0]
            raise CostError(f"{self}: the labels of sample {n} need {needed[n]} steps, but it has {lengths[n]}")
        return labels, counts

    def _counts(self, name: str, given: Any, samples: int, most: int) -> np.ndarray:
        values = self._values(unconverted(given))
        if values.shape != (samples,):
            raise CostError(f"{self}: expected {name} of shape ({samples},), got {values.shape}")
        self._refuse(values, (values >= 0) & (values <= most) & (values % 1 == 0), f"whole {name} from 0 to {most}")
        return values.astype(np.int64)
