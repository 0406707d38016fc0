"""The loop of `Trainer.fit`."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puzzle.checkpoint.hdf import SAFETENSORS
from puzzle.core.arguments import wholeNumber
from puzzle.core.console import Outlet
from puzzle.core.nesting import arraysIn
from puzzle.core.notices import warn
from puzzle.errors import DivergenceError, HandlerError
from puzzle.optimizers import CosineDecay, WarmUp
from puzzle.training import samples, streams
from puzzle.training.divergence import checkWeights
from puzzle.training.epoch import Assessor, EpochMonitor, Position
from puzzle.training.fingerprints import Fingerprint
from puzzle.training.generators import Generators
from puzzle.training.history import BOOKKEEPING, History, ofValidation, openLog
from puzzle.training.holdout import heldOut
from puzzle.training.interrupts import Interrupts
from puzzle.training.measures import Means, exactOn, metricsFrom
from puzzle.training.run_file import OWNER, Progress, RunFile

if TYPE_CHECKING:
    from puzzle.training.trainer import Trainer

WARM_UP_SHARE = 0.05
KNOWN_GOALS = {"loss": False, "accuracy": True}  # Whether higher is better.


class Fitting:
    """Each step checks its arguments, and nothing changes until `run` has checked its own."""

    _file: RunFile | None = None

    def __init__(self, trainer: Trainer, data: Any, labels: Any, epochs: int, accumulate: int, random: bool) -> None:
        self._trainer, self._given, self._random = trainer, (data, labels), bool(random)
        self._epochs, self._accumulate = _count("epochs", epochs), _count("accumulate", accumulate)
        self._data = streams.labelled(OWNER, data, labels, trainer._pairOf)
        self._isSeekable = not isinstance(self._data, streams.Batches)  # An epoch can be taken up in its middle.

    def measureBy(self, metrics: Any, validation: Any, stopOnNaN: bool) -> None:
        self._metrics, self._stopOnNaN = metricsFrom(OWNER, self._trainer.cost, metrics), stopOnNaN
        if isinstance(validation, numbers.Real):
            self._data, held = heldOut(OWNER, self._data, float(validation))
            self._given = tuple(self._data) if isinstance(self._data, list) else (self._data, None)
            validation = tuple(held) if isinstance(held, list) else held
        if samples.isFolder(data := self._given[0]) and samples.isFolder(validation):
            _compareFolders(data, validation)
        self._assessor = None if validation is None else Assessor(self._trainer, self._metrics, validation, stopOnNaN)
        self._metrics = exactOn(self._data, self._metrics)
        self._validation = None if self._assessor is None else self._assessor.data
        for source in (self._data, self._validation):
            if isinstance(source, streams.Batches) and source.runsOnce and self._epochs > 1:
                raise HandlerError(f"{OWNER}: an iterator runs only once; give a function that returns one instead")

    def judgeBy(self, monitor: str | None, higherIsBetter: bool | None, patience: int | None, keepBest: Any) -> None:
        names = ["loss", *self._metrics]
        columns = {name: name for name in names} | {ofValidation(name): name for name in names if self._assessor}
        self._columns = [*columns, *BOOKKEEPING]
        self._monitor = ("valLoss" if self._assessor else "loss") if monitor is None else monitor
        if self._monitor not in columns:
            raise HandlerError(f"{OWNER}: monitor must be one of {', '.join(columns)}, got {monitor!r}")
        name = columns[self._monitor]
        goal = getattr(self._metrics.get(name), "higherIsBetter", KNOWN_GOALS.get(name))
        if higherIsBetter is None and goal is None:
            raise HandlerError(f"{OWNER}: to monitor {monitor!r}, give higherIsBetter=True or False")
        self._higherIsBetter = bool(goal if higherIsBetter is None else higherIsBetter)
        self._patience = math.inf if patience is None else _count("patience", patience)

        if not isinstance(keepBest, bool | str | os.PathLike):
            raise HandlerError(f"{OWNER}: keepBest must be True, False or a path, got {keepBest!r}")
        self._keepsBest = keepBest is not False
        path = self._bestPath = None if isinstance(keepBest, bool) else Path(keepBest).expanduser()
        if path and not self._trainer.comm.rank and (path.is_dir() or not path.parent.is_dir()):
            raise HandlerError(f"{OWNER}: keepBest must be a file in a folder that exists, got {path}")
        if path and path.suffix == SAFETENSORS:
            raise HandlerError(f"{OWNER}: keepBest writes HDF5; give True, and call saveSafetensors afterwards")

    def keepIn(self, checkpoint: Any, every: int | None) -> None:
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise HandlerError(f"{OWNER}: checkpoint must be a path, got {checkpoint!r}")
        self._checkpoint = None if checkpoint is None else Path(checkpoint).expanduser().absolute()
        self._every = None if every is None else _count("checkpointEvery", every)
        if every is not None and checkpoint is None:
            raise HandlerError(f"{OWNER}: checkpointEvery needs a path as checkpoint")
        if self._checkpoint and self._bestPath and self._checkpoint.resolve() == self._bestPath.resolve():
            raise HandlerError(f"{OWNER}: checkpoint and keepBest need a file each, but both are {self._bestPath}")
        if checkpoint is not None and getattr(self._trainer.optimizer.nodeinfo, "gridsize", 1) > 1:
            cure = "give the optimizer none, and the Trainer comm=nodeinfo.comm"
            raise HandlerError(f"{OWNER}: a checkpoint cannot hold the nodes of an optimizer's nodeinfo; {cure}")
        if every is not None and not self._isSeekable:
            self._tell("an iterable of batches is saved between epochs only")

    def run(self, schedule: Any, callbacks: Any, logDir: Any, showsBar: bool | None) -> History:
        trainer = self._trainer
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, callbacks)):
            raise HandlerError(f"{OWNER}: callbacks must be functions of the trainer, got {callbacks!r}")
        if self._assessor is not None:
            self._assessor.check()
        trainer._begin(*self._given)  # Its checks; and train mode, on which the number of batches depends.
        count = next(arraysIn(self._data)).shape[0] if self._isSeekable else None
        self._batches = self._data.count if count is None else len(trainer._runs(count))
        schedule = self._scheduleFrom(schedule)
        self._generators, self._interrupts = Generators(trainer.module, self._data), Interrupts()
        self._progress = Progress(trainer.optimizer.t)

        with contextlib.ExitStack() as stack:
            log = None if logDir is None or trainer.comm.rank else stack.enter_context(openLog(OWNER, logDir))
            if self._checkpoint is not None:
                goal = self._columns, self._monitor, self._higherIsBetter
                fingerprint = Fingerprint(trainer, self._data, self._validation, self._random, *goal)
                self._file = RunFile(self._checkpoint, trainer, self._generators, fingerprint)
                stack.enter_context(self._interrupts.held())
                self._progress = self._file.open(Means(trainer.cost, self._metrics))
            self._history = trainer.history = self._progress.history
            stack.enter_context(self._inCharge(schedule))
            self._reviewResumed()
            steps, skipped = trainer.optimizer.t, trainer.skippedSteps
            while self._goesOn() and not trainer._isStopping:
                isWhole = self._runEpoch(False if trainer.comm.rank else showsBar)
                if log is not None:
                    self._history._write(log, self._history.epochs)
                self._judge()
                for callback in callbacks:
                    callback(trainer)
                trainer._agreeToStop()
                if isWhole and self._file is not None:
                    self._file.save(self._progress)
                    self._heed(self._agreedSignal())

        if 0 < trainer.optimizer.t - steps == trainer.skippedSteps - skipped:
            cure = "train for longer, as the loss scale is falling, or scale the targets down"
            warn(OWNER, f"no weight has changed, as each step's gradients overflowed float16's limit of 65504; {cure}")
        trainer.module.evalMode()
        return self._history

    def _goesOn(self) -> bool:
        history = self._history
        return history.epochs < self._epochs and history.epochs - (history.bestEpoch or 0) < self._patience

    def _reviewResumed(self) -> None:
        """Tell of what the program now asks for, and the run cannot give."""
        progress, history = self._progress, self._history
        if self._keepsBest and history.bestEpoch and progress.best is None:
            if history.bestEpoch == history.epochs and progress.resumed is None:
                self._keepAsBest()
            else:
                lost = f"its best weights, of epoch {history.bestEpoch}, are lost"
                warn(OWNER, f"the run began without keepBest, so {lost}")
        if not self._goesOn() and (progress.hasNewChoices or not self._isSeekable):
            what = "new settings" if progress.hasNewChoices else "batches, which cannot be compared with its own"
            self._tell(f"the run in {self._checkpoint} had finished, so no step is taken with these {what}")

    def _scheduleFrom(self, schedule: str | Callable[[int], float] | None) -> Callable[[int], float] | None:
        if schedule is None or callable(schedule):
            return schedule
        if schedule != "cosine":
            raise HandlerError(f"{OWNER}: schedule must be 'cosine' or a function of the step, got {schedule!r}")
        if not self._batches:
            raise HandlerError(f"{OWNER}: 'cosine' needs data with a length; give CosineDecay(steps) instead")
        steps = self._epochs * math.ceil(self._batches / self._accumulate)
        warm = int(WARM_UP_SHARE * steps)
        return WarmUp(warm, then=CosineDecay(steps - warm))

    @contextlib.contextmanager
    def _inCharge(self, schedule: Callable[[int], float] | None) -> Iterator[None]:
        """The trainer goes by this call's settings in the block, and the net leaves it with the best weights."""
        trainer, optimizer, progress, history = self._trainer, self._trainer.optimizer, self._progress, self._history
        own, start = optimizer.schedule, progress.firstStep
        try:
            trainer._batchesPerStep = self._accumulate
            if schedule is not None:
                optimizer.schedule = lambda step: schedule(step - start)
            yield
            if self._keepsBest and progress.best is not None and history.bestEpoch != history.epochs:
                trainer.module.load(progress.best)
        except (DivergenceError, KeyboardInterrupt) as error:
            if self._keepsBest and progress.best is not None:
                trainer.module.load(progress.best)
                error.add_note(f"The net has the weights of its best epoch, number {history.bestEpoch}.")
            raise
        finally:
            trainer._batchesPerStep, trainer._epochMonitor, trainer._isStopping, trainer._firstBatch = 1, None, False, 0
            if schedule is not None:
                optimizer.schedule = own

    def _runEpoch(self, showsBar: bool | None) -> bool:
        """Add its row to the history. False if `stop` has cut it short, so that it is not saved as done."""
        from tqdm import tqdm

        trainer, progress, number = self._trainer, self._progress, self._history.epochs + 1
        means = Means(trainer.cost, self._metrics)
        monitor = EpochMonitor(trainer, number, means, self._stopOnNaN, self._generators, progress.resumed)
        progress.resumed = None
        title, quiet = f"Epoch {number}/{self._epochs}", None if showsBar is None else not showsBar
        done, total = trainer._firstBatch, self._batches or None
        outlet: Any = Outlet(sys.stderr)
        bar = tqdm(desc=title, initial=done, total=total, unit="batch", disable=quiet, file=outlet, dynamic_ncols=True)

        def afterBatch() -> None:
            if bar.update():  # Only when it redraws, as reading the loss waits for a GPU.
                bar.set_postfix(means.row(isFinal=False))

        def afterStep() -> None:
            isDue = self._every is not None and (trainer.optimizer.t - progress.firstStep) % self._every == 0
            self._offerToSave(monitor.position, isDue)

        with bar:
            monitor.onBatch, monitor.onStep, trainer._epochMonitor = afterBatch, afterStep, monitor
            trainer.train(*self._given, random=self._random)
            trainer._epochMonitor, trainer._firstBatch, self._batches = None, 0, self._batches or trainer.currBatch

            self._checkWeights()
            row, end = means.row(), monitor.position()
            isWhole = not trainer._isStopping or trainer.currBatch == trainer.totalBatches
            if self._isSeekable:  # Or else a signal waits for the end of validation.
                self._offerToSave(lambda: end, isDue=not isWhole)
            if self._assessor is not None:
                self._assessor.onBatchFinish = (lambda _: self._offerToSave(lambda: end)) if self._isSeekable else None
                row |= self._assessor.measure()
            bar.set_postfix(row)
        self._history._append(row | {"learnRate": end.learnRate, "seconds": monitor.seconds})
        return isWhole

    def _offerToSave(self, position: Callable[[], Position], isDue: bool = False) -> None:
        """Within an epoch, at a place where the state is whole and a signal may end the run."""
        if self._file is not None:
            signal = self._agreedSignal()
            if self._isSeekable and (isDue or signal):
                self._checkWeights()
                self._file.save(self._progress, position())
            self._heed(signal)

    def _agreedSignal(self) -> int:
        return int(max(self._trainer.comm._allGather("a check for signals", self._interrupts.pending)))

    def _heed(self, signal: int) -> None:
        if signal:
            self._trainer.comm.barrier()  # A rank that ends may take the others with it, so rank 0 must have saved.
            self._interrupts.release(signal)

    def _checkWeights(self) -> None:
        if self._stopOnNaN:
            checkWeights(OWNER, self._trainer.module)

    def _judge(self) -> None:
        history = self._history
        losses = [-value if self._higherIsBetter else value for value in history[self._monitor]]
        if math.isnan(losses[-1]):
            self._tell(f"{self._monitor} is NaN in epoch {history.epochs}, which therefore cannot be the best")
        elif history.bestEpoch is None or losses[-1] < losses[history.bestEpoch - 1]:
            history.bestEpoch = history.epochs
            self._keepAsBest()

    def _keepAsBest(self) -> None:
        net = self._trainer.module
        self._progress.best = net.save(compress=None, withBlueprint=False) if self._keepsBest else None
        if self._bestPath is not None and not self._trainer.comm.rank:
            net.save(self._bestPath, compress=None)

    def _tell(self, message: str) -> None:
        if not self._trainer.comm.rank:
            warn(OWNER, message)


def _count(name: str, value: Any) -> int:
    return wholeNumber(OWNER, name, value, error=HandlerError)


def _compareFolders(data: Any, validation: Any) -> None:
    """Two image folders number their classes by the subfolders that each happens to have."""
    if data.classes != validation.classes:
        odd = sorted(set(data.classes) ^ set(validation.classes))
        difference = f"in {odd[0]!r}" if odd else "in their order"
        raise HandlerError(
            f"{OWNER}: the classes of the two folders differ {difference}, so their labels would not match; "
            "give the validation folder classes=train.classes"
        )
    if (data.mean, data.std) != (validation.mean, validation.std):
        warn(OWNER, f"the validation folder is normalised otherwise; give it mean={data.mean}, std={data.std}")
