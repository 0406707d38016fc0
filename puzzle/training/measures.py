"""What `fit` measures on each batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from puzzle.core.array import valuesOf
from puzzle.core.nesting import lengthOf, mapArrays
from puzzle.cost import BCE, Cost, L1Hinge
from puzzle.cost.array_cost import ClassCost
from puzzle.errors import HandlerError
from puzzle.training.history import BOOKKEEPING, ofValidation

Metric = Callable[[Any, Any], float]

COUNT_MISTAKES = (BCE, ClassCost, L1Hinge)  # The costs that validate by the share of wrong labels.


def totalOf(error: Any) -> float:
    """A Multi's errors come as a list."""
    return sum(map(totalOf, error)) if isinstance(error, list | tuple) else float(error)


def metricsFrom(owner: object, cost: Cost, given: Any) -> dict[str, Metric]:
    """Each by its name, as a function of the arrays that the cost gets."""
    if given is None:
        given = ["accuracy"] if isinstance(cost, COUNT_MISTAKES) else []
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    named = given.items() if isinstance(given, Mapping) else [(getattr(x, "__name__", x), x) for x in given]

    metrics: dict[str, Metric] = {}
    for name, metric in named:
        if metric == "accuracy" and not isinstance(cost, COUNT_MISTAKES):
            raise HandlerError(f"{owner}: {cost} counts no wrong labels, so give accuracy as a function of your own")
        if metric != "accuracy" and not callable(metric):
            raise HandlerError(
                f"{owner}: a metric is 'accuracy' or a function of (predictions, labels), got {metric!r}"
            )
        taken = ["loss", *BOOKKEEPING, *metrics]
        if not isinstance(name, str) or {name, ofValidation(name)} & {*taken, *map(ofValidation, taken)}:
            raise HandlerError(f"{owner}: the metric {name!r} needs a name of its own; give `metrics` as a dict")
        metrics[name] = _onHost(owner, name, metric) if callable(metric) else lambda *pair: 1 - cost.validate(*pair)
    return metrics


def _onHost(owner: object, name: str, metric: Metric) -> Metric:
    def measure(*pair: Any) -> float:
        value = metric(*(mapArrays(lambda array: valuesOf(array).copy(), part) for part in pair))
        try:
            return float(value)
        except (TypeError, ValueError):
            got = f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
            raise HandlerError(f"{owner}: the metric {name!r} must return one number, got {got}") from None

    return measure


class Means:
    """Of the loss and of each metric, over the samples so far."""

    def __init__(self, cost: Cost, metrics: dict[str, Metric]) -> None:
        self._cost, self._metrics, self._sums, self._count = cost, metrics, dict.fromkeys(metrics, 0.0), 0.0

    def add(self, pred: Any, target: Any) -> None:
        size = lengthOf(target)
        for name, metric in self._metrics.items():
            self._sums[name] += size * metric(pred, target)
        self._count += size

    def row(self) -> dict[str, float]:
        count = self._count or math.nan  # A subclass of Trainer may run its batches in its own way.
        loss = totalOf(self._cost.getMeanError())
        return {"loss": loss} | {name: total / count for name, total in self._sums.items()}

    def read(self) -> np.ndarray:
        """All the sums that the means are made of: the metrics', and then each cost's."""
        ofCosts = [x for cost in self._cost._walk() for x in (float(cost.accumErr), cost.numOfSamples)]
        return np.array([self._count, *self._sums.values(), *ofCosts])

    def couldBe(self, sums: np.ndarray) -> bool:
        """Whether, as a result of `read`, they have counts of samples where those belong."""
        return all(0 <= count < math.inf for count in (sums[0], *sums[2 + len(self._sums) :: 2]))

    def write(self, sums: np.ndarray, latest: np.ndarray | None = None) -> None:
        """The reverse of `read`. `latest` is what the last batch has added."""
        first = 1 + len(self._sums)
        self._count, *totals = sums[:first].tolist()
        self._sums = dict(zip(self._sums, totals, strict=True))
        for cost, place in zip(self._cost._walk(), range(first, len(sums), 2), strict=True):
            cost.accumErr.fill(sums[place])
            cost.numOfSamples = int(sums[place + 1])
            if latest is not None:
                cost.devErr.fill(latest[place])
                cost.batchsize = int(latest[place + 1])
