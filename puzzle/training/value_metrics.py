"""Metrics of regression, and a user's function over a whole set."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.core.array import numbersIn
from puzzle.core.nesting import arraysIn, isNest, mapArrays, mapLeaves
from puzzle.errors import HandlerError
from puzzle.training.metric import Cases, Metric, Summary, weighedSum


class ValueMetric(Metric):
    def _casesOf(self, pred: np.ndarray, target: np.ndarray, given: Any) -> Cases:
        if pred.size != target.size:
            raise HandlerError(f"{self}: expected a target for each element of shape {pred.shape}, got {target.shape}")
        scores, labels, weights = super()._casesOf(pred, target, given)
        scores, labels = (np.where(weights > 0, array.astype(np.float64), 0) for array in (scores, labels))
        return Cases(scores, labels, weights)


class MAE(ValueMetric):
    """The mean of |prediction - target| over all elements. The options are `Metric`'s."""

    higherIsBetter = False

    def _summarise(self, cases: Cases) -> Summary:
        return weighedSum(abs(cases.scores - cases.labels), cases.weights)


class R2(ValueMetric):
    """1 - sum (target - prediction)² / sum (target - its mean)², as a mean over the outputs along `axis`.

    An output whose target is constant gives 1 if it is met exactly, and else 0. The options are `Metric`'s.
    """

    def _summarise(self, cases: Cases) -> Summary:
        """For each output: its weight, the targets' mean, the squares around that, and the squared errors."""
        pred, target, weights = cases
        weight, mean, spread = _moments(target, weights)
        return [np.stack([weight, mean, spread, (weights * (target - pred) ** 2).sum(axis=0)])]

    def _join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Plain sums of squares would cancel when the targets lie far from 0."""
        weights, means, spreads, errors = np.stack(arrays, axis=1)
        weight, mean, spread = _moments(means, weights)
        return np.stack([weight, mean, spread + spreads.sum(axis=0), errors.sum(axis=0)])

    def _finish(self, *figures: np.ndarray) -> Any:
        weight, _, spread, error = figures[0]
        return np.where((spread == 0) & ~np.isnan(error), error == 0, 1 - error / spread)[weight > 0].mean()


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along axis 0. They are taken around one of the values, so that equal values have a spread of exactly 0."""
    weight, origin = weights.sum(axis=0), np.take_along_axis(values, weights.argmax(axis=0)[None], axis=0)[0]
    mean = origin + (weights * (values - origin)).sum(axis=0) / np.where(weight > 0, weight, 1)
    return weight, mean, (weights * (values - mean) ** 2).sum(axis=0)


class WholeSet(Metric):
    """Has `fit` call `function(predictions, labels)` once, on NumPy arrays of the whole set, and not on each batch.

    It returns one number; `higherIsBetter` lets `monitor` go by it. The arrays are those that the cost gets, joined
    along axis 0, without weights. Where a label is to be ignored, they have a row for each label that counts: scores
    (M, C) and labels (M,); or (M,) each, with as many labels as scores. The other options are `Metric`'s.
    """

    _keepsAll = True

    def __init__(
        self, function: Callable[[Any, Any], float], higherIsBetter: bool | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        if not callable(function):
            raise HandlerError(f"{self}: expected a function of (predictions, labels), got {function!r}")
        self.function, self.higherIsBetter = function, higherIsBetter

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "wholeSet")

    def _summaryOf(self, pred: Any, target: Any, weights: Any) -> Summary:
        """The first array tells how the others are nested, as JSON, so that a checkpoint can hold it."""
        pair = [mapArrays(lambda array: numbersIn(self, array, HandlerError).copy(), x) for x in (pred, target)]
        if self.ignore is not None and not any(map(isNest, pair)):
            scores, labels, counts = self._casesOf(pair[0], pair[1], None)
            pair = [scores[counts > 0], labels[counts > 0]]
        nesting = json.dumps(mapArrays(lambda _: None, pair)).encode()
        return [np.frombuffer(nesting, np.uint8), *arraysIn(pair)]

    def _joined(self, summaries: Sequence[Summary]) -> Summary:
        nestings, *columns = zip(*summaries, strict=True)
        return [nestings[0], *map(np.concatenate, columns)]

    def _valueOf(self, summary: Summary) -> float:
        nesting, arrays = json.loads(summary[0].tobytes()), iter(summary[1:])
        if not len(summary[1]):
            return np.nan
        return oneNumber(self, self.name, self.function(*mapLeaves(lambda _: next(arrays).copy(), nesting)))


def oneNumber(owner: object, name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        got = f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise HandlerError(f"{owner}: the metric {name!r} must return one number, got {got}") from None
