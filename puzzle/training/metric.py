"""What all metrics share: reading predictions against labels, and summaries of batches that join exactly."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from puzzle.core.array import numbersIn
from puzzle.core.nesting import isNest
from puzzle.core.notices import warnOnce
from puzzle.cost import Cost, KLDivergence, Multi
from puzzle.cost.array_cost import MeanCost
from puzzle.errors import HandlerError

Summary = list[np.ndarray]

FEWEST_TO_DOUBT = 30  # So many logits hardly all lie from 0 to 1.


class Cases(NamedTuple):
    """A row for each sample, pixel or token. `scores` are (M, C).

    `labels` and `weights` are (M,) if each row has one class, and else (M, C). An ignored label is 0 and weighs 0.
    """

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class Metric:
    """A figure over a whole set. Give it to `fit`, or call it as `metric(predictions, labels, weights=None)`.

    The shapes tell the task. Scores (N, C, ...) against labels (N, ...) have one class for each sample, pixel or token.
    With as many labels as scores, each of the C columns is a question of yes or no; one column is a binary task.

    - `axis`: that of the C classes, or outputs. By default it is the cost's, or 1.
    - `ignore`: a label that does not count. By default it is the cost's.
    - `logits`: False if the scores are probabilities, so that yes begins above 0.5 and not above 0.
    - `output`: which output of a net with several is measured.

    Weights have the first axes of the labels. The figure is NaN if no label counts, or if a score is NaN.
    """

    higherIsBetter: bool | None = True

    _keepsAll = False  # Its summaries grow with the set, so they are joined only when needed.
    _hasOneHotLabels = False
    _cost: Cost | None = None

    def __init__(
        self,
        *,
        axis: int | None = None,
        ignore: float | None = None,
        logits: bool | None = None,
        output: int | None = None,
    ) -> None:
        for name, value in (("axis", axis), ("output", output)):
            if not isinstance(value, int | np.integer | None):
                raise HandlerError(f"{self}: {name} must be an integer, got {value!r}")
        if not isinstance(ignore, int | float | np.number | None):
            raise HandlerError(f"{self}: ignore must be one label, got {ignore!r}")
        self.axis, self.ignore, self.logits, self.output = axis, ignore, logits, output

    def __str__(self) -> str:
        return type(self).__name__

    def __call__(self, predictions: Any, labels: Any, weights: Any = None) -> float:
        return self._valueOf(self._summaryOf(*self._chosen(predictions, labels), weights))

    @property
    def name(self) -> str:
        """Its column in a `History`."""
        return str(self).lower()

    def _suitedTo(self, cost: Cost) -> Self:
        """A copy that reads predictions as the cost does, wherever it has not been told otherwise."""
        suited, cost = copy.copy(self), cost._main()
        if self.output is not None and isinstance(cost, Multi) and -len(cost.costs) <= self.output < len(cost.costs):
            cost = cost.costs[self.output]._main()
        for name in ("axis", "ignore"):
            if getattr(self, name) is None and isinstance(value := getattr(cost, name, None), int | np.integer):
                setattr(suited, name, value)
        if self.logits is None and (cost._takesLogits or isinstance(cost, MeanCost)):
            suited.logits = cost._takesLogits
        suited._cost, suited._hasOneHotLabels = cost, isinstance(cost, KLDivergence)
        return suited

    def _summaryOfBatch(self, pred: Any, target: Any) -> Summary:
        """Of what the cost was given."""
        pred, target = self._chosen(pred, target)
        return self._summaryOf(pred, *((target, None) if self._cost is None else self._cost._splitTarget(target)))

    def _chosen(self, pred: Any, target: Any) -> tuple[Any, Any]:
        if self.output is None:
            return pred, target
        if not isNest(pred) or not -len(pred) <= self.output < len(pred):
            raise HandlerError(f"{self}: there is no output {self.output} among {len(pred) if isNest(pred) else 1}")
        return pred[self.output], target[self.output] if isNest(target) and len(target) == len(pred) else target

    def _summaryOf(self, pred: Any, target: Any, weights: Any) -> Summary:
        """The first array counts the scores: all, those that are NaN, and those that may be mistaken for logits."""
        if isNest(pred) or isNest(target):
            raise HandlerError(f"{self}: expected one array each of predictions and labels; choose one with output=")
        cases = self._casesOf(numbersIn(self, pred, HandlerError), numbersIn(self, target, HandlerError), weights)
        scores = cases.scores if cases.labels.ndim == 1 else cases.scores[cases.weights > 0]
        mayMistake = self.logits is None and self._dependsOnScale(cases)
        census = [scores.size, np.isnan(scores).sum(), mayMistake and ((scores >= 0) & (scores <= 1)).sum()]
        with np.errstate(all="ignore"):
            return [np.array(census, np.float64), *self._summarise(cases)]

    def _checkAlike(self, first: Summary, other: Summary) -> None:
        for one, another in zip(first[1:], other[1:], strict=True):
            if one.shape[self._keepsAll :] != another.shape[self._keepsAll :]:
                cure = "give it the axis of the classes, and as ignore the label that pads"
                raise HandlerError(f"{self}: the batches differ in shape, so they cannot be joined; {cure}")

    def _joined(self, summaries: Sequence[Summary]) -> Summary:
        """As if their batches had been one."""
        censuses, *columns = zip(*summaries, strict=True)
        return [np.sum(censuses, axis=0), *map(self._join, columns)]

    def _valueOf(self, summary: Summary) -> float:
        (count, missing, doubtful), *figures = summary
        if doubtful == count >= FEWEST_TO_DOUBT:
            warnOnce(self, "logits", "it takes logits, but all scores lie from 0 to 1; give logits=False, or True")
        with np.errstate(all="ignore"):
            return float(self._finish(*figures)) if count and not missing else math.nan

    def _dependsOnScale(self, cases: Cases) -> bool:
        """Whether probabilities would give another figure than their logits."""
        return False

    def _casesOf(self, pred: np.ndarray, target: np.ndarray, given: Any) -> Cases:
        weights = self._weightsFor(target, given)
        if self.ignore is not None:
            isIgnored = np.isnan(target) if math.isnan(self.ignore) else target == self.ignore
            target, weights = np.where(isIgnored, 0, target), np.where(isIgnored, 0, weights)
        shapes = f"predictions of shape {pred.shape} and labels of shape {target.shape}"
        if not pred.ndim or not pred.size or pred.shape[:1] != target.shape[:1]:
            raise HandlerError(f"{self}: expected at least one sample, and labels for each, got {shapes}")
        isOneForEachToken = self.axis is None and pred.shape[2:] == (1,) and pred.size == target.size
        if pred.ndim == 1 or isOneForEachToken:
            pred, axis = pred.reshape(-1, 1), 1
        elif not 0 < (axis := 1 if self.axis is None else self.axis + pred.ndim * (self.axis < 0)) < pred.ndim:
            raise HandlerError(f"{self}: axis {self.axis} cannot hold the classes in {shapes}")

        def rowsOf(array: np.ndarray) -> np.ndarray:
            return np.moveaxis(array.reshape(pred.shape), axis, -1).reshape(-1, pred.shape[axis])

        others = pred.shape[:axis] + pred.shape[axis + 1 :]
        if pred.size == target.size and (pred.shape[axis] == 1 or _sides(pred.shape) == _sides(target.shape)):
            return Cases(rowsOf(pred), rowsOf(target), rowsOf(weights))
        if _sides(others) != _sides(target.shape):
            raise HandlerError(f"{self}: {shapes} do not fit with the classes along axis {axis}")
        counts = weights.ravel() > 0
        return Cases(rowsOf(pred)[counts], target.ravel()[counts], weights.ravel()[counts])

    def _weightsFor(self, target: np.ndarray, given: Any) -> np.ndarray:
        weights = np.ones(()) if given is None else numbersIn(self, given, HandlerError).astype(np.float64)
        if not ((weights >= 0) & (weights < math.inf)).all():
            raise HandlerError(f"{self}: weights must be finite and at least 0")
        try:
            return np.broadcast_to(weights.reshape(weights.shape + (1,) * (target.ndim - weights.ndim)), target.shape)
        except ValueError:
            raise HandlerError(f"{self}: weights of shape {weights.shape} do not fit labels {target.shape}") from None

    def _summarise(self, cases: Cases) -> Summary:
        raise NotImplementedError(f"{self} is only a base; give a function of your own to WholeSet")

    def _join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays) if self._keepsAll else np.sum(arrays, axis=0)

    def _finish(self, *figures: np.ndarray) -> Any:
        """By default, a sum over its weight."""
        total, weight = figures[0]
        return total / weight


def weighedSum(values: np.ndarray, weights: np.ndarray) -> Summary:
    """What `Metric._finish` takes. A value that weighs nothing may be anything."""
    return [np.array([np.sum(values * weights, where=weights > 0), weights.sum()])]


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
