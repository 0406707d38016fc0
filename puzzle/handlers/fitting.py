"""The loop of `Trainer.fit`."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from puzzle.arguments import wholeNumber
from puzzle.errors import HandlerError
from puzzle.handlers import streams
from puzzle.handlers.history import History, ofValidation, openLog
from puzzle.handlers.measures import Assessor, Means, Watch, metricsFrom
from puzzle.nesting import arraysIn
from puzzle.optimizers import CosineDecay, WarmUp

OWNER = "Trainer.fit"
WARM_UP_SHARE = 0.05
KNOWN_GOALS = {"loss": False, "accuracy": True}  # Whether higher is better.


class Fitting:
    """Each step checks its arguments, and nothing changes until `run` has checked its own."""

    def __init__(
        self,
        trainer: Any,
        data: Any,
        labels: Any,
        epochs: int,
        validation: Any,
        metrics: Any,
        accumulate: int,
        stopOnNaN: bool,
    ) -> None:
        self._trainer, self._given, self._stopOnNaN = trainer, (data, labels), stopOnNaN
        self._epochs = wholeNumber(OWNER, "epochs", epochs, error=HandlerError)
        self._accumulate = wholeNumber(OWNER, "accumulate", accumulate, error=HandlerError)
        self._metrics = metricsFrom(OWNER, trainer.cost, metrics)
        self._data = streams.labelled(OWNER, data, labels)
        self._assessor = None
        if validation is not None:
            self._assessor = Assessor(trainer.module, trainer.cost, self._metrics, validation)
            self._assessor.batchsize, self._assessor.prefetch = trainer.batchsize, trainer.prefetch
            self._assessor.fuse = trainer._mayFuse()

        for source in (self._data, self._assessor and self._assessor.data):
            if isinstance(source, streams.Batches) and source.runsOnce and self._epochs > 1:
                raise HandlerError(f"{OWNER}: an iterator runs only once; give a function that returns one instead")

    def judgeBy(self, monitor: str | None, higherIsBetter: bool | None, patience: int | None, keepBest: Any) -> None:
        names = ["loss", *self._metrics]
        columns = {name: name for name in names} | {ofValidation(name): name for name in names if self._assessor}
        self._monitor = ("valLoss" if self._assessor else "loss") if monitor is None else monitor
        if self._monitor not in columns:
            raise HandlerError(f"{OWNER}: monitor must be one of {', '.join(columns)}, got {monitor!r}")
        if higherIsBetter is None and columns[self._monitor] not in KNOWN_GOALS:
            raise HandlerError(f"{OWNER}: to monitor {monitor!r}, give higherIsBetter=True or False")
        self._sign = -1 if (KNOWN_GOALS[columns[self._monitor]] if higherIsBetter is None else higherIsBetter) else 1
        self._patience = math.inf if patience is None else wholeNumber(OWNER, "patience", patience, error=HandlerError)

        if not isinstance(keepBest, bool | str | os.PathLike):
            raise HandlerError(f"{OWNER}: keepBest must be True, False or a path, got {keepBest!r}")
        self._keepsBest, self._path = keepBest is not False, None if isinstance(keepBest, bool) else Path(keepBest)
        if self._path is not None and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise HandlerError(f"{OWNER}: keepBest must be a file in a folder that exists, got {self._path}")

    def run(self, schedule: Any, callbacks: Any, logDir: Any, progress: bool | None, random: bool) -> History:
        trainer, net = self._trainer, self._trainer.module
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, callbacks)):
            raise HandlerError(f"{OWNER}: callbacks must be functions of the trainer, got {callbacks!r}")
        if self._assessor is not None:
            self._assessor.check()
        trainer._begin(*self._given)  # Its checks; and train mode, on which the number of batches depends.
        batches = self._countBatches()
        schedule = self._scheduleFrom(schedule, batches)

        best: Any = None
        with self._adjusted(schedule), contextlib.nullcontext() if logDir is None else openLog(OWNER, logDir) as log:
            history = trainer.history = History()
            for epoch in range(1, self._epochs + 1):
                history._append(self._runEpoch(epoch, batches, progress, random))
                if log is not None:
                    history._write(log, epoch)
                if self._isBest(history):
                    history.bestEpoch = epoch
                    if self._keepsBest:
                        best = net.save(self._path, compress=None, withBlueprint=bool(self._path)) or self._path
                for callback in callbacks:
                    callback(trainer)
                if trainer._isStopping or epoch - (history.bestEpoch or 0) >= self._patience:
                    break
                batches = batches or trainer.currBatch

        if best is not None and history.bestEpoch != history.epochs:
            net.load(best)
        net.evalMode()
        return history

    def _countBatches(self) -> int:
        if isinstance(self._data, streams.Batches):
            return self._data.count
        return len(self._trainer._runs(next(arraysIn(self._data)).shape[0]))

    def _scheduleFrom(self, schedule: Any, batches: int) -> Callable[[int], float] | None:
        if schedule is None or callable(schedule):
            return schedule  # type: ignore[no-any-return]
        if schedule != "cosine":
            raise HandlerError(f"{OWNER}: schedule must be 'cosine' or a function of the step, got {schedule!r}")
        if not batches:
            raise HandlerError(f"{OWNER}: 'cosine' needs data with a length; give CosineDecay(steps) instead")
        steps = self._epochs * math.ceil(batches / self._accumulate)
        warm = int(WARM_UP_SHARE * steps)
        return WarmUp(warm, then=CosineDecay(steps - warm))

    @contextlib.contextmanager
    def _adjusted(self, schedule: Callable[[int], float] | None) -> Iterator[None]:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        own, start = optimizer.schedule, optimizer.t
        try:
            trainer._batchesPerStep = self._accumulate
            if schedule is not None:
                optimizer.schedule = lambda step: schedule(step - start)
            yield
        finally:
            trainer._batchesPerStep, trainer._watch, trainer._isStopping = 1, None, False
            if schedule is not None:
                optimizer.schedule = own

    def _runEpoch(self, epoch: int, batches: int, progress: bool | None, random: bool) -> dict[str, float]:
        from tqdm import tqdm

        trainer, means = self._trainer, Means(self._metrics)
        start, rate = time.perf_counter(), trainer.optimizer.currentRate
        quiet = None if progress is None else not progress
        with tqdm(desc=f"Epoch {epoch}/{self._epochs}", total=batches or None, unit="batch", disable=quiet) as bar:

            def advance() -> None:
                if bar.update():  # Only when it redraws, as reading the loss waits for a GPU.
                    bar.set_postfix(means.withLoss(trainer.cost))

            trainer._watch = Watch(trainer, epoch, means, self._stopOnNaN, advance)
            trainer.train(*self._given, random=random)
            trainer._watch = None
            row = means.withLoss(trainer.cost) | (self._assessor.measure() if self._assessor else {})
            bar.set_postfix(row)
        return row | {"learnRate": rate, "seconds": time.perf_counter() - start}

    def _isBest(self, history: History) -> bool:
        values = [self._sign * value for value in history[self._monitor]]
        return not math.isnan(values[-1]) and (history.bestEpoch is None or values[-1] < values[history.bestEpoch - 1])
