"""What `fit` measures on each batch."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.core.array import valuesOf
from puzzle.core.nesting import lengthOf, mapArrays, pin, shapesOf
from puzzle.cost import BCE, Cost, L1Hinge
from puzzle.cost.array_cost import ClassCost
from puzzle.errors import DivergenceError, HandlerError
from puzzle.kernels.random import globalRng
from puzzle.modules import Module
from puzzle.training import replicas, samples, streams
from puzzle.training.divergence import causeOf
from puzzle.training.handler import Handler
from puzzle.training.history import ofValidation

Metric = Callable[[Any, Any], float]

COUNT_MISTAKES = (BCE, ClassCost, L1Hinge)  # The costs that validate by the share of wrong labels.
RESERVED = ("loss", "learnRate", "seconds")


def totalOf(error: Any) -> float:
    """A Multi's errors come as a list."""
    return sum(map(totalOf, error)) if isinstance(error, list | tuple) else float(error)


def metricsFrom(owner: object, cost: Cost, given: Any) -> dict[str, Metric]:
    """Each by its name, as a function of the arrays that the cost gets."""
    if given is None:
        given = ["accuracy"] * isinstance(cost, COUNT_MISTAKES)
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
        taken = [*RESERVED, *metrics]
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


@dataclass
class EpochMonitor:
    """Looks on as a Trainer runs one epoch."""

    trainer: Any
    epoch: int
    means: Means
    stopsOnNaN: bool
    onStart: Callable[[], object]
    onBatch: Callable[[], object]
    onStep: Callable[[], object]

    def beforeForward(self, data: Any) -> None:
        """Keep what a replay would need."""
        pin(data)
        self._generator = dict(vars(globalRng))

    def checkLoss(self, data: Any, target: Any) -> None:
        trainer = self.trainer
        if self.stopsOnNaN and not math.isfinite(loss := totalOf(trainer.cost.getError())):
            trainer.module._undoForward()
            vars(globalRng).update(self._generator)
            cause = causeOf(trainer.module, trainer.cost, data, target)
            raise DivergenceError(
                f"{trainer}: the loss is {loss} in batch {trainer.currBatch} of epoch {self.epoch}: {cause}"
            )

    def afterCost(self, pred: Any, target: Any) -> None:
        self.means.add(pred, target)
        self.onBatch()


class Assessor(Handler):
    """Measures the loss and the metrics on one set of data, in eval mode."""

    def __init__(self, mod: Module, cost: Cost, metrics: dict[str, Metric], given: Any, stopsOnNaN: bool) -> None:
        super().__init__(mod)
        self._cost, self._metrics, self._stopsOnNaN = cost, metrics, stopsOnNaN
        areBatches = isinstance(given, list) and all(isinstance(item, list | tuple) for item in given)
        if areBatches and len(given) == 2 and any(len(item) != 2 for item in given):
            areBatches = False
        if isinstance(given, list | tuple) and len(given) == 2 and not areBatches:
            self.data = self._pairOf(self, *given)
        elif areBatches or samples.isLazy(given) or streams.isStream(given):
            self.data = streams.labelled(self, given, None, self._pairOf)
        else:
            wanted = "(data, labels), an ImageFolder or an iterable of batches"
            raise HandlerError(f"{self}: expected {wanted}, got {type(given).__name__}")

    def __str__(self) -> str:
        return "Trainer.fit, validation"

    def check(self) -> None:
        """Try a few samples and all labels now, so that a fault does not wait until an epoch has been spent."""
        if isinstance(self.data, list):
            data, target = samples.load(self.data, 0, self.batchsize)
            self._setMode(train=False)
            shapes = shapesOf(pred := self._predict(mapArrays(lambda array: array.copy(), data)))
            self.module.reset()
            self._cost.validate(pred, target)
            self._cost._checkAllTargets(shapes, self.data[1])

    def measure(self) -> dict[str, float]:
        self._setMode(train=False)
        self._cost.resetAccumulator()
        self.handle(self.data, means := Means(self._cost, self._metrics), random=False)
        return {ofValidation(name): value for name, value in means.row().items()}

    def handleBatch(self, batch: Any, idx: int, state: Means) -> None:
        with contextlib.nullcontext() if self._part is None else replicas.pooled(self._comm, self._part, state):
            pin(batch[0])  # For a replay.
            pred = self._predict(batch[0])
            self._cost(pred, batch[1], queryError=False)
            if self._stopsOnNaN and not math.isfinite(loss := totalOf(self._cost.getError())):
                cause = causeOf(self.module, self._cost, *batch)
                raise DivergenceError(f"{self}: the loss is {loss} in batch {self.currBatch}: {cause}")
            state.add(pred, batch[1])
