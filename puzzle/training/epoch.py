"""One epoch of `Trainer.fit`: following its training, and measuring on the validation data."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from puzzle.core.nesting import mapArrays, pin, shapesOf
from puzzle.cost.sum import totalOf
from puzzle.errors import DivergenceError, HandlerError
from puzzle.kernels.random import globalRng
from puzzle.training import replicas, samples, streams
from puzzle.training.divergence import causeOf
from puzzle.training.generators import Generators, States
from puzzle.training.handler import Handler
from puzzle.training.history import ofValidation
from puzzle.training.indexed import asDataset
from puzzle.training.measures import Means, Measure, exactOn
from puzzle.training.tallies import Summaries

if TYPE_CHECKING:
    from puzzle.training.trainer import Trainer


class Position(NamedTuple):
    """A place within an epoch. From its `opening` generators the same order of samples is drawn again."""

    batches: int
    opening: States
    current: States
    sums: np.ndarray
    learnRate: float
    seconds: float
    summaries: Summaries


class EpochMonitor:
    """Looks on as a Trainer runs one epoch, from its start or from a `resumed` position."""

    onBatch: Callable[[], object]
    onStep: Callable[[], object]

    def __init__(
        self, trainer: Trainer, epoch: int, means: Means, stopsOnNaN: bool, random: Generators, resumed: Position | None
    ) -> None:
        self.means, self.stopsOnNaN = means, stopsOnNaN
        self._trainer, self._epoch, self._generators, self._resumed = trainer, epoch, random, resumed
        self._start, self._learnRate = time.perf_counter(), trainer.optimizer.currentRate
        if resumed is not None:
            self._generators.restore(resumed.opening)
            trainer._firstBatch, self._learnRate = resumed.batches, resumed.learnRate
            self._start -= resumed.seconds
        self._opening = self._generators.states()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def position(self) -> Position:
        current, sums, summaries = self._generators.states(), self.means.read(), self.means.tallies.read()
        return Position(self._trainer.currBatch, self._opening, current, sums, self._learnRate, self.seconds, summaries)

    def onStart(self) -> None:
        """Once the epoch's order has been drawn again, move on to where it was left."""
        if self._resumed is not None:
            self._generators.restore(self._resumed.current)
            self.means.write(self._resumed.sums)
            self.means.tallies.absorb(self._resumed.summaries)

    def beforeForward(self, data: Any) -> None:
        """Keep what `causeOf` would need to run the batch again."""
        pin(data)
        self._rngBeforeBatch = dict(vars(globalRng))

    def checkLoss(self, data: Any, target: Any) -> None:
        trainer = self._trainer
        if self.stopsOnNaN and not math.isfinite(loss := totalOf(trainer.cost.getError())):
            trainer.module._undoForward()
            vars(globalRng).update(self._rngBeforeBatch)
            cause = causeOf(trainer.module, trainer.cost, data, target)
            raise DivergenceError(
                f"{trainer}: the loss is {loss} in batch {trainer.currBatch} of epoch {self._epoch}: {cause}"
            )

    def afterCost(self, pred: Any, target: Any) -> None:
        self.means.add(pred, target)
        self.onBatch()


class Assessor(Handler):
    """Measures a trainer's loss and the metrics on one set of data, in eval mode."""

    def __init__(self, trainer: Trainer, metrics: dict[str, Measure], given: Any, stopsOnNaN: bool) -> None:
        super().__init__(trainer.module, fuse=trainer._mayFuse())
        self.batchsize, self.prefetch, self._comm = trainer.batchsize, trainer.prefetch, trainer.comm
        self._cost, self._stopsOnNaN = trainer.cost, stopsOnNaN
        given = asDataset(given)
        areBatches = isinstance(given, list) and all(isinstance(item, list | tuple) for item in given)
        if areBatches and len(given) == 2:  # Two lists may also be the inputs and the labels.
            areBatches = all(len(item) == 2 for item in given)
        if isinstance(given, list | tuple) and len(given) == 2 and not areBatches:
            self.data = self._pairOf(self, asDataset(given[0]), given[1])
        elif areBatches or samples.isLazy(given) or streams.isStream(given):
            self.data = streams.labelled(self, given, None, self._pairOf)
        else:
            wanted = "a share such as 0.2, (data, labels), a data set or an iterable of batches"
            raise HandlerError(f"{self}: expected {wanted}, got {type(given).__name__}")
        self._metrics = exactOn(self.data, metrics)

    def __str__(self) -> str:
        return "Trainer.fit, validation"

    def check(self) -> None:
        """Try a few samples and all labels now, so that a fault does not wait until an epoch has been spent."""
        if not isinstance(self.data, streams.Batches):
            data, target = samples.load(self.data, 0, self.batchsize)
            self._setMode(train=False)
            shapes = shapesOf(pred := self._tracedOutputs(mapArrays(lambda array: array.copy(), data)))
            self.module.reset()
            self._cost.validate(pred, target)
            self._cost._checkAllTargets(shapes, self.data[1] if isinstance(self.data, list) else target)

    def measure(self) -> dict[str, float]:
        self._setMode(train=False)
        self._cost.resetAccumulator()
        self.handle(self.data, means := Means(self._cost, self._metrics), random=False)
        return {ofValidation(name): value for name, value in means.row().items()}

    def handleBatch(self, batch: Any, idx: int, state: Means) -> None:
        with contextlib.nullcontext() if self._part is None else replicas.pooled(self._comm, self._part, state):
            pin(batch[0])  # For `causeOf`.
            pred = self._tracedOutputs(batch[0])
            self._cost(pred, batch[1], queryError=False)
            if self._stopsOnNaN and not math.isfinite(loss := totalOf(self._cost.getError())):
                cause = causeOf(self.module, self._cost, *batch)
                raise DivergenceError(f"{self}: the loss is {loss} in batch {self.currBatch}: {cause}")
            state.add(pred, batch[1])
