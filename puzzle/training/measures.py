"""What `fit` measures on each batch."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from puzzle.core.array import valuesOf
from puzzle.core.nesting import isNest, lengthOf, mapArrays
from puzzle.cost import BCE, Cost
from puzzle.cost.array_cost import ArrayCost, ClassCost, MeanCost
from puzzle.cost.pairs import PairCost
from puzzle.cost.sum import COUNT_MISTAKES, totalOf
from puzzle.errors import HandlerError
from puzzle.training.class_metrics import AUC, F1, Accuracy, IoU, Perplexity, Precision, Recall, TopK
from puzzle.training.history import BOOKKEEPING, ofValidation
from puzzle.training.metric import Metric
from puzzle.training.tallies import Tallies
from puzzle.training.value_metrics import MAE, R2, oneNumber

Measure = Callable[[Any, Any], float]

NAMED = {x.__name__.lower(): x for x in (Accuracy, Precision, Recall, F1, AUC, IoU, Perplexity, R2, MAE)}


def metricsFrom(owner: object, cost: Cost, given: Any) -> dict[str, Measure]:
    """Each by its name: a `Metric`, or a function of the arrays that the cost gets for one batch."""
    if given is None:
        given = ["accuracy"] if isinstance(cost._main(), COUNT_MISTAKES) else []
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    named = given.items() if isinstance(given, Mapping) else [(_nameOf(x), x) for x in given]

    metrics: dict[str, Measure] = {}
    for name, metric in named:
        measure = _measureFrom(owner, cost, name, metric)
        taken = ["loss", *BOOKKEEPING, *metrics]
        if not isinstance(name, str) or {name, ofValidation(name)} & {*taken, *map(ofValidation, taken)}:
            raise HandlerError(f"{owner}: the metric {name!r} needs a name of its own; give `metrics` as a dict")
        metrics[name] = measure
    return metrics


def _nameOf(metric: Any) -> Any:
    return metric.name if isinstance(metric, Metric) else getattr(metric, "__name__", metric)


def _measureFrom(owner: object, cost: Cost, name: str, metric: Any) -> Measure:
    if isinstance(metric, str):
        if metric == "accuracy" and isinstance(cost._main(), COUNT_MISTAKES):
            return CostAccuracy(cost)
        if metric == "accuracy" and isinstance(cost._main(), MeanCost) and not cost._main()._takesLogits:
            raise HandlerError(f"{owner}: {cost} counts no wrong labels; for outputs of 0 and 1, give Accuracy()")
        if top := re.fullmatch(r"top(\d+)", metric.lower()):
            metric = TopK(int(top[1]))
        elif metric.lower() in NAMED:
            metric = NAMED[metric.lower()]()
    if isinstance(metric, Metric):
        return metric._suitedTo(cost)
    if isinstance(metric, type) and issubclass(metric, Metric):
        raise HandlerError(f"{owner}: give the metric as {metric.__name__}(), not its class")
    if not callable(metric):
        wanted = f"{', '.join(NAMED)}, top5 or another k, a Metric, or a function of (predictions, labels)"
        raise HandlerError(f"{owner}: a metric is {wanted}, got {metric!r}")

    def onHost(pred: Any, target: Any) -> float:
        pair = pred, target if cost._main()._weighing is None else cost._splitTarget(target)[0]
        return oneNumber(owner, name, metric(*(mapArrays(lambda x: valuesOf(x).copy(), part) for part in pair)))

    return onHost


class CostAccuracy:
    """A batch's accuracy as the cost finds it, on the device."""

    higherIsBetter = True

    def __init__(self, cost: Cost) -> None:
        self._cost = cost

    def __call__(self, pred: Any, target: Any) -> float:
        return float(1 - self._cost.validate(pred, target))

    def exactOn(self, data: Any) -> Measure:
        """A mean by the batches' sizes is exact only if every sample has as many labels that count."""
        cost, main = self._cost, self._cost._main()
        isEven = isinstance(data, list) and not isNest(data[1]) and getattr(cost, "ignore", None) is None
        hasOwnRule = type(main).calcVal not in (BCE.calcVal, ClassCost.calcVal)
        if hasOwnRule or (main is cost and isEven):
            return self
        return Accuracy()._suitedTo(cost)


def exactOn(data: Any, metrics: dict[str, Measure]) -> dict[str, Measure]:
    """For what `streams.labelled` returned."""
    return {name: x.exactOn(data) if isinstance(x, CostAccuracy) else x for name, x in metrics.items()}


class Means:
    """Of the loss and of each function of a batch, over the samples so far. Its `tallies` have the other metrics."""

    def __init__(self, cost: Cost, metrics: dict[str, Measure]) -> None:
        self.tallies = Tallies({name: metric for name, metric in metrics.items() if isinstance(metric, Metric)})
        self._metrics = {name: metric for name, metric in metrics.items() if name not in self.tallies.metrics}
        self._cost, self._names, self._sums, self._count = cost, list(metrics), dict.fromkeys(self._metrics, 0.0), 0.0

    def add(self, pred: Any, target: Any) -> None:
        size: float = lengthOf(target)
        if isinstance(main := self._cost._main(), PairCost):  # No tally can follow the weights of pairs.
            (size,) = main._countsOfTerms(lengthOf(target))
        for name, metric in self._metrics.items():
            self._sums[name] += size * metric(pred, target)
        self._count += size
        if self.tallies.metrics:
            self.tallies.add(pred, target)

    def row(self, isFinal: bool = True) -> dict[str, float]:
        count = self._count or math.nan  # A subclass of Trainer may run its batches in its own way.
        loss = totalOf(self._cost.getMeanError())
        found = {name: total / count for name, total in self._sums.items()} | self.tallies.row(isFinal)
        return {"loss": loss} | {name: found[name] for name in self._names if name in found}

    def read(self) -> np.ndarray:
        """The metrics' sums; each cost's sum and its count of samples; and then what those samples weigh for each."""
        costs = self._cost._walk()
        ofCosts = [x for cost in costs for x in (float(cost.accumErr), cost.numOfSamples)]
        return np.array([self._count, *self._sums.values(), *ofCosts, *(cost._meanWeight for cost in costs)])

    def sizesInFiles(self) -> tuple[int, int]:
        """Of a result of `read`: now, and as 0.1.0 saved it, without the weights."""
        return (size := len(self.read())), size - len(self._cost._walk())

    def completed(self, sums: np.ndarray) -> np.ndarray | None:
        """What a file holds, as a result of `read`. None if it cannot be one."""
        sums = np.append(sums, [math.nan] * (len(self.read()) - len(sums)))
        ofMetrics, _, counts, weights = self._partsOf(sums)
        return sums if all(0 <= x < math.inf for x in (ofMetrics[0], *counts, *weights[~np.isnan(weights)])) else None

    def write(self, sums: np.ndarray) -> None:
        """The reverse of `read`."""
        ofMetrics, *ofCosts = self._partsOf(sums)
        self._count, *totals = ofMetrics.tolist()
        self._sums = dict(zip(self._sums, totals, strict=True))
        for cost, *figures in zip(self._cost._walk(), *ofCosts, strict=True):
            cost._restoreSums(*figures)

    def gainSince(self, before: np.ndarray) -> np.ndarray:
        """What one batch has added, in the form of `read`."""
        gain: np.ndarray = self.read() - before
        _, errors, _, weights = self._partsOf(gain)
        for place, cost in enumerate(self._cost._walk()):
            weights[place] = cost._weightIn(cost.batchsize)
            if isinstance(cost, ArrayCost):  # Its sum may have been rescaled for these weights.
                errors[place] = float(cost.devErr)
        return gain

    def join(self, before: np.ndarray, gains: np.ndarray) -> None:
        """Go back, and take the gains of several parts, a row each, as those of one batch."""
        ofMetrics, *ofCosts = self._partsOf(gains.T)
        self.write(np.append(before[: len(ofMetrics)] + ofMetrics.sum(axis=1), before[len(ofMetrics) :]))
        for cost, *parts in zip(self._cost._walk(), *ofCosts, strict=True):
            cost._addParts(*parts)

    def _partsOf(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Views of the metrics' figures, and of the costs' errors, counts and weights."""
        first, last = 1 + len(self._sums), len(sums) - len(self._cost._walk())
        return sums[:first], sums[first:last:2], sums[first + 1 : last : 2], sums[last:]
