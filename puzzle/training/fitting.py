"""The loop of `Trainer.fit`."""

import contextlib
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from puzzle.checkpoint.hdf import SAFETENSORS
from puzzle.core.arguments import wholeNumber
from puzzle.core.console import Outlet
from puzzle.core.nesting import arraysIn
from puzzle.core.notices import warn
from puzzle.errors import DivergenceError, HandlerError
from puzzle.optimizers import CosineDecay, WarmUp
from puzzle.training import samples, streams
from puzzle.training.divergence import checkWeights
from puzzle.training.fingerprints import checksumOfLabels, fingerprintOf, fingerprintOfCost
from puzzle.training.generators import Generators
from puzzle.training.history import BOOKKEEPING, History, ofValidation, openLog
from puzzle.training.measures import Assessor, EpochMonitor, Means, metricsFrom
from puzzle.training.resume import Checkpointer, Place
from puzzle.training.run_file import LABELS, Progress, RunFile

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
        random: bool,
    ) -> None:
        self._trainer, self._given, self._stopOnNaN, self._random = trainer, (data, labels), stopOnNaN, bool(random)
        self._epochs = wholeNumber(OWNER, "epochs", epochs, error=HandlerError)
        self._accumulate = wholeNumber(OWNER, "accumulate", accumulate, error=HandlerError)
        self._metrics = metricsFrom(OWNER, trainer.cost, metrics)
        self._data = streams.labelled(OWNER, data, labels, trainer._pairOf)
        self._assessor = None
        if validation is not None:
            _checkClasses(data, validation)
            self._assessor = Assessor(trainer.module, trainer.cost, self._metrics, validation, stopOnNaN)
            self._assessor.batchsize, self._assessor.prefetch = trainer.batchsize, trainer.prefetch
            self._assessor.fuse, self._assessor._comm = trainer._mayFuse(), trainer.comm

        for source in (self._data, self._assessor and self._assessor.data):
            if isinstance(source, streams.Batches) and source.runsOnce and self._epochs > 1:
                raise HandlerError(f"{OWNER}: an iterator runs only once; give a function that returns one instead")

    def judgeBy(self, monitor: str | None, higherIsBetter: bool | None, patience: int | None, keepBest: Any) -> None:
        names = ["loss", *self._metrics]
        columns = {name: name for name in names} | {ofValidation(name): name for name in names if self._assessor}
        self._trainedColumns = [*columns, *BOOKKEEPING]
        self._monitor = ("valLoss" if self._assessor else "loss") if monitor is None else monitor
        if self._monitor not in columns:
            raise HandlerError(f"{OWNER}: monitor must be one of {', '.join(columns)}, got {monitor!r}")
        if higherIsBetter is None and columns[self._monitor] not in KNOWN_GOALS:
            raise HandlerError(f"{OWNER}: to monitor {monitor!r}, give higherIsBetter=True or False")
        self._sign = -1 if (KNOWN_GOALS[columns[self._monitor]] if higherIsBetter is None else higherIsBetter) else 1
        self._patience = math.inf if patience is None else wholeNumber(OWNER, "patience", patience, error=HandlerError)

        if not isinstance(keepBest, bool | str | os.PathLike):
            raise HandlerError(f"{OWNER}: keepBest must be True, False or a path, got {keepBest!r}")
        self._keepsBest = keepBest is not False
        self._path = None if isinstance(keepBest, bool) else Path(keepBest).expanduser()
        if self._path and not self._trainer.comm.rank and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise HandlerError(f"{OWNER}: keepBest must be a file in a folder that exists, got {self._path}")
        if self._path and self._path.suffix == SAFETENSORS:
            raise HandlerError(f"{OWNER}: keepBest writes HDF5; give True, and call saveSafetensors afterwards")

    def keepIn(self, checkpoint: Any, every: int | None) -> None:
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise HandlerError(f"{OWNER}: checkpoint must be a path, got {checkpoint!r}")
        self._checkpoint = None if checkpoint is None else Path(checkpoint).expanduser().absolute()
        self._every = None if every is None else wholeNumber(OWNER, "checkpointEvery", every, error=HandlerError)
        self._isSeekable = not isinstance(self._data, streams.Batches)
        if every is not None and checkpoint is None:
            raise HandlerError(f"{OWNER}: checkpointEvery needs a path as checkpoint")
        if self._checkpoint and self._path and self._checkpoint.resolve() == self._path.resolve():
            raise HandlerError(f"{OWNER}: checkpoint and keepBest need a file each, but both are {self._path}")
        if checkpoint is not None and getattr(self._trainer.optimizer.nodeinfo, "gridsize", 1) > 1:
            cure = "give the optimizer none, and the Trainer comm=nodeinfo.comm"
            raise HandlerError(f"{OWNER}: a checkpoint cannot hold the nodes of an optimizer's nodeinfo; {cure}")
        if every is not None and not self._isSeekable and not self._trainer.comm.rank:
            warn(OWNER, "an iterable of batches is saved between epochs only")

    def run(self, schedule: Any, callbacks: Any, logDir: Any, showsBar: bool | None) -> History:
        trainer, net = self._trainer, self._trainer.module
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, callbacks)):
            raise HandlerError(f"{OWNER}: callbacks must be functions of the trainer, got {callbacks!r}")
        if self._assessor is not None:
            self._assessor.check()
        trainer._begin(*self._given)  # Its checks; and train mode, on which the number of batches depends.
        self._batches, self._showsBar = self._countBatches(), False if trainer.comm.rank else showsBar
        schedule = self._scheduleFrom(schedule, self._batches)
        self._generators = Generators(net, self._data)
        self._checkpointer = Checkpointer(trainer, self._runFile(), self._every, self._isSeekable, self._checkWeights)

        with contextlib.ExitStack() as stack:
            log = None if logDir is None or trainer.comm.rank else stack.enter_context(openLog(OWNER, logDir))
            stack.enter_context(self._checkpointer.holdingSignals())
            progress = self._checkpointer.open(Means(trainer.cost, self._metrics))
            stack.enter_context(self._adjusted(schedule, progress.firstStep))
            stack.enter_context(self._endingWithBest(progress))
            history = trainer.history = progress.history
            if self._keepsBest and history.bestEpoch and progress.best is None:
                self._recoverBest(progress)
            if not self._goesOn(history) and (progress.hasNewChoices or not self._isSeekable) and not trainer.comm.rank:
                what = "new settings" if progress.hasNewChoices else "batches, which cannot be compared with its own"
                warn(OWNER, f"the run in {self._checkpoint} had finished, so no step is taken with these {what}")
            steps, skipped = trainer.optimizer.t, trainer.skippedSteps
            while self._goesOn(history):
                isWhole = self._runEpoch(progress)
                if log is not None:
                    history._write(log, history.epochs)
                self._judge(progress)
                for callback in callbacks:
                    callback(trainer)
                trainer._agreeToStop()
                if isWhole:
                    self._checkpointer.afterEpoch(progress)
                if trainer._isStopping:
                    break

        if 0 < trainer.optimizer.t - steps == trainer.skippedSteps - skipped:
            cure = "train for longer, as the loss scale is falling, or scale the targets down"
            warn(OWNER, f"no weight has changed, as each step's gradients overflowed float16's limit of 65504; {cure}")
        net.evalMode()
        return history

    def _goesOn(self, history: History) -> bool:
        return history.epochs < self._epochs and history.epochs - (history.bestEpoch or 0) < self._patience

    @contextlib.contextmanager
    def _endingWithBest(self, progress: Progress) -> Iterator[None]:
        net, history = self._trainer.module, progress.history
        try:
            yield
        except (DivergenceError, KeyboardInterrupt) as error:
            if self._keepsBest and progress.best is not None:
                net.load(progress.best)
                error.add_note(f"The net has the weights of its best epoch, number {history.bestEpoch}.")
            raise
        if self._keepsBest and progress.best is not None and history.bestEpoch != history.epochs:
            net.load(progress.best)

    def _recoverBest(self, progress: Progress) -> None:
        """For a run that was begun without `keepBest`."""
        if progress.history.bestEpoch == progress.history.epochs and progress.position is None:
            self._keepAsBest(progress)
        else:
            warn(
                OWNER,
                f"the run began without keepBest, so its best weights, of epoch {progress.history.bestEpoch}, are lost",
            )

    def _checkWeights(self) -> None:
        if self._stopOnNaN:
            checkWeights(OWNER, self._trainer.module)

    def _runFile(self) -> RunFile | None:
        if self._checkpoint is None:
            return None
        trainer, count = self._trainer, next(arraysIn(self._data)).shape[0] if self._isSeekable else None
        settings = {
            "optimizer": type(trainer.optimizer).__name__,
            "mixedPrecision": bool(trainer._precision.state().size),
            "columns": self._trainedColumns,
            "monitor": self._monitor,
        }
        batching = {"samples": count, "batchsize": int(trainer.batchsize), "random": self._random}
        batching[LABELS] = checksumOfLabels(self._data)
        circumstances = {
            "data": fingerprintOf(self._data),
            "validation data": fingerprintOf(self._assessor and self._assessor.data),
            "cost": fingerprintOfCost(trainer.cost),
            "layers": zlib.crc32(" ".join(module._kind() for _, module in trainer.module._walk()).encode()),
            "higherIsBetter": self._sign < 0,
        }
        return RunFile(self._checkpoint, trainer, self._generators, settings, batching, circumstances)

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
    def _adjusted(self, schedule: Callable[[int], float] | None, start: int) -> Iterator[None]:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        own = optimizer.schedule
        try:
            trainer._batchesPerStep = self._accumulate
            if schedule is not None:
                optimizer.schedule = lambda step: schedule(step - start)
            yield
        finally:
            trainer._batchesPerStep, trainer._epochMonitor, trainer._isStopping, trainer._firstBatch = 1, None, False, 0
            if schedule is not None:
                optimizer.schedule = own

    def _runEpoch(self, progress: Progress) -> bool:
        """Add its row to the history. False if `stop` has cut it short, so that it is not saved as done."""
        from tqdm import tqdm

        trainer, number, checkpointer = self._trainer, progress.history.epochs + 1, self._checkpointer
        place, progress.position = Place(trainer, self._generators, self._metrics, progress.position), None
        title, quiet = f"Epoch {number}/{self._epochs}", None if self._showsBar is None else not self._showsBar
        done, total = trainer._firstBatch, self._batches or None
        outlet: Any = Outlet(sys.stderr)
        with tqdm(
            desc=title, initial=done, total=total, unit="batch", disable=quiet, file=outlet, dynamic_ncols=True
        ) as bar:

            def advance() -> None:
                if bar.update():  # Only when it redraws, as reading the loss waits for a GPU.
                    bar.set_postfix(place.means.row())

            def afterStep() -> None:
                checkpointer.afterStep(progress, place.position)

            trainer._epochMonitor = EpochMonitor(
                trainer, number, place.means, self._stopOnNaN, place.enter, advance, afterStep
            )
            trainer.train(*self._given, random=self._random)
            trainer._epochMonitor, trainer._firstBatch, self._batches = None, 0, self._batches or trainer.currBatch

            self._checkWeights()
            row, end = place.means.row(), place.position()
            isWhole = not trainer._isStopping or trainer.currBatch == trainer.totalBatches
            checkpointer.afterTraining(progress, end, isDue=not isWhole)
            if self._assessor is not None:
                self._assessor.onBatchFinish = lambda _: checkpointer.afterTraining(progress, end)
                row |= self._assessor.measure()
            bar.set_postfix(row)
        progress.history._append(row | {"learnRate": end.learnRate, "seconds": place.seconds})
        return isWhole

    def _judge(self, progress: Progress) -> None:
        history = progress.history
        values = [self._sign * value for value in history[self._monitor]]
        if math.isnan(values[-1]) and not self._trainer.comm.rank:
            warn(OWNER, f"{self._monitor} is NaN in epoch {history.epochs}, which therefore cannot be the best")
        if math.isnan(values[-1]) or (history.bestEpoch is not None and values[-1] >= values[history.bestEpoch - 1]):
            return
        history.bestEpoch = history.epochs
        self._keepAsBest(progress)

    def _keepAsBest(self, progress: Progress) -> None:
        net = self._trainer.module
        progress.best = net.save(compress=None, withBlueprint=False) if self._keepsBest else None
        if self._path is not None and not self._trainer.comm.rank:
            net.save(self._path, compress=None)


def _checkClasses(data: Any, validation: Any) -> None:
    """Two image folders number their classes by the subfolders that each happens to have."""
    if samples.isLazy(data) and samples.isLazy(validation) and data.classes != validation.classes:
        odd = sorted(set(data.classes) ^ set(validation.classes))
        difference = f"in {odd[0]!r}" if odd else "in their order"
        raise HandlerError(
            f"{OWNER}: the classes of the two folders differ {difference}, so their labels would not match; "
            "give the validation folder classes=train.classes"
        )
    if (
        samples.isLazy(data)
        and samples.isLazy(validation)
        and (data.mean, data.std) != (validation.mean, validation.std)
    ):
        warn(OWNER, f"the validation folder is normalised otherwise; give it mean={data.mean}, std={data.std}")
