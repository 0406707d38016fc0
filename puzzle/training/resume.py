"""Where `Trainer.fit` is, when it saves that, and when it stops for a signal."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from puzzle.training.generators import Generators
from puzzle.training.interrupts import Interrupts
from puzzle.training.measures import Means, Metric
from puzzle.training.run_file import Position, Progress, RunFile


class Place:
    """Follows one epoch, from its start or from a `resumed` position."""

    def __init__(
        self, trainer: Any, generators: Generators, metrics: dict[str, Metric], resumed: Position | None
    ) -> None:
        self.means, self._trainer, self._generators = Means(trainer.cost, metrics), trainer, generators
        self._resumed, self._start, self._learnRate = resumed, time.perf_counter(), trainer.optimizer.currentRate
        if resumed is not None:
            generators.restore(resumed.opening)
            trainer._firstBatch, self._learnRate = resumed.batches, resumed.learnRate
            self._start -= resumed.seconds
        self._opening = generators.states()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def enter(self) -> None:
        """Once the epoch's order has been drawn again, move on to where it was left."""
        if self._resumed is not None:
            self._generators.restore(self._resumed.current)
            self.means.write(self._resumed.sums)

    def position(self) -> Position:
        current, sums = self._generators.states(), self.means.read()
        return Position(self._trainer.currBatch, self._opening, current, sums, self._learnRate, self.seconds)


class Checkpointer:
    """Without a file it does nothing. `isSeekable` tells whether an epoch can be taken up in its middle.

    `check` raises if the state is not fit to replace the last one.
    """

    def __init__(
        self, trainer: Any, file: RunFile | None, every: int | None, isSeekable: bool, check: Callable[[], None]
    ) -> None:
        self._trainer, self._file, self._every, self._isSeekable = trainer, file, every, isSeekable
        self._check, self._interrupts = check, Interrupts()

    def holdingSignals(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._file is None else self._interrupts.held()

    def open(self, means: Means) -> Progress:
        """A new run is saved at once, so that a path that cannot be written shows before any time is spent."""
        progress = None if self._file is None else self._file.load(means)
        if progress is None:
            progress = Progress(self._trainer.optimizer.t)
            if self._file is not None:
                self._file.save(progress)
        return progress

    def afterStep(self, progress: Progress, position: Callable[[], Position]) -> None:
        isDue = self._every is not None and (self._trainer.optimizer.t - progress.firstStep) % self._every == 0
        self._withinEpoch(progress, position, isDue)

    def afterTraining(self, progress: Progress, position: Position, isDue: bool = False) -> None:
        """Up to the end of validation. Where this place cannot be saved, a signal waits for that end."""
        if self._isSeekable:
            self._withinEpoch(progress, lambda: position, isDue)

    def _withinEpoch(self, progress: Progress, position: Callable[[], Position], isDue: bool) -> None:
        if self._file is not None:
            signal = self._agreedSignal()
            if self._isSeekable and (isDue or signal):
                self._check()
                self._file.save(Progress(progress.firstStep, progress.history, progress.best, position()))
            self._heed(signal)

    def afterEpoch(self, progress: Progress) -> None:
        if self._file is not None:
            self._file.save(progress)
            self._heed(self._agreedSignal())

    def _agreedSignal(self) -> int:
        return int(max(self._trainer.comm._allGather("a check for signals", self._interrupts.pending)))

    def _heed(self, signal: int) -> None:
        if signal:
            self._trainer.comm.barrier()  # A rank that ends may take the others with it, so rank 0 must have saved.
            self._interrupts.release(signal)
