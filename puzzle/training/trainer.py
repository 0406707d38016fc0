import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.configurable import signatureOf
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import arraysIn, lengthOf, mapArrays, shapesOf
from puzzle.core.notices import warnOnce
from puzzle.cost import Cost
from puzzle.cost.array_cost import ArrayCost, MissingTargetError
from puzzle.cost.composite import Composite
from puzzle.errors import HandlerError
from puzzle.kernels.random import Part
from puzzle.modules import Module
from puzzle.modules.ownership import tellOfEvalMode, tellOfLooseState
from puzzle.modules.passes import backwardThrough
from puzzle.optimizers import Optimizer
from puzzle.optimizers.ranks import ALONE, Communicator
from puzzle.optimizers.states import GlobalStates
from puzzle.plan.trace import Array, Sequel, Trace
from puzzle.training import replicas, streams, suitability
from puzzle.training.divergence import tellOfDivergence
from puzzle.training.epoch import EpochMonitor
from puzzle.training.fitting import Fitting
from puzzle.training.handler import Callback, Handler
from puzzle.training.history import History
from puzzle.training.measures import Means, Measure
from puzzle.training.precision import MixedPrecision, precisionFor

_gradientOf, _slotOf, _valuesOf = map(operator.attrgetter, ("grad", "slot", "values"))

WEIGHING = (ArrayCost, Composite)  # Any other cost counts samples.

Pending = tuple[int, list[float]]  # Of a batch whose gradients await a step: its size, and the cost's `_countsOfTerms`.


class Trainer(Handler):
    """Trains a net, one epoch for each call. `cost.getMeanError()` then gives that epoch's error.

    All labels are checked before the first update, so bad input leaves the net as it was. In a net with
    batch norm, a lone last sample joins the batch before it.

    With `mixedPrecision="bfloat16"`, products and convolutions round their inputs to it, and all arrays stay float32.
    With "float16" or True, a float32 net runs its passes in float16, on copies of its weights. Gradients then carry
    `lossScale`, which adapts; a step whose gradients overflow changes no weight.

    With `comm`, from `puzzle.distributed.world()`, every rank is given the same data and takes a part of each batch.
    `batchsize` is that of the whole batch, and the cost's errors are the whole batch's too.
    """

    history: History | None = None  # Of the last `fit`, even one that was cut short.

    _runsBackward = True
    _epochMonitor: EpochMonitor | None = None
    _batchesPerStep = 1
    _isStreaming = False
    _countOfGradients = 0.0  # The pending gradients are their weighted sum over this.
    _countsOfStep: list[float] | None = None  # Over all its batches, if the cost's terms weigh those differently.

    def __init__(
        self,
        mod: Module,
        cost: Cost,
        optimizer: Optimizer,
        onBatchFinish: Callback | None = None,
        batchsize: int = 128,
        *,
        fuse: bool = True,
        mixedPrecision: bool | str = False,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(mod, onBatchFinish, batchsize, fuse=fuse)
        if not isinstance(cost, Cost) or not isinstance(optimizer, Optimizer):
            raise HandlerError(f"{self}: expected a Cost and an Optimizer, got {cost!r} and {optimizer!r}")
        if not isinstance(comm, Communicator | None):
            raise HandlerError(f"{self}: comm must be what puzzle.distributed.world() returns, got {comm!r}")
        self._precision = precisionFor(self, mixedPrecision, trains=True)
        if optimizer.nodeinfo is not None and (comm is not None or isinstance(self._precision, MixedPrecision)):
            raise HandlerError(f"{self}: with comm or mixedPrecision, give the optimizer no nodeinfo; comm replaces it")
        self._comm, self._gradients = comm or ALONE, replicas.Gradients()
        self.cost = cost
        self.optimizer = optimizer
        self._uncheckedTargets: Any = None
        self._pending: list[Pending] = []
        self._computed: list[int] = []  # The sizes of this rank's parts of them, where it had any.

    @property
    def comm(self) -> Communicator:
        """The ranks that train together; by default, this process alone."""
        return self._comm

    @property
    def lossScale(self) -> float:
        """The factor on the gradients of the next step; 1 unless `mixedPrecision` is float16."""
        return self._precision.lossScale()

    @property
    def skippedSteps(self) -> int:
        """How many steps have overflowed under `mixedPrecision`."""
        return self._precision.skippedSteps()

    def train(self, data: Any, target: Any = None, random: bool = True) -> None:
        """Train for one epoch, with the samples shuffled if `random`.

        Without `target`, the data is an `ImageFolder`, a data set of (data, target) items, or an iterable of such
        batches, which are taken as they come. The last two are checked batch by batch.
        """
        with self._comm._together():
            self.handle(pair := self._begin(data, target), random=random)
            self._endEpoch(pair)

    def fit(
        self,
        data: Any,
        labels: Any = None,
        epochs: int = 1,
        validation: Any = None,
        *,
        metrics: Iterable[str | Measure] | Mapping[str, str | Measure] | None = None,
        schedule: str | Callable[[int], float] | None = None,
        accumulate: int = 1,
        monitor: str | None = None,
        higherIsBetter: bool | None = None,
        patience: int | None = None,
        keepBest: bool | str | os.PathLike[str] = False,
        callbacks: Callback | Iterable[Callback] = (),
        logDir: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        stopOnNaN: bool = True,
        random: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpointEvery: int | None = None,
    ) -> History:
        """Call `train` for some epochs, measure each, and return the `History`. The net is left in eval mode.

        - `validation`: (data, labels), a data set, or an iterable of batches; it is measured after each epoch. A share
          such as 0.2 is held out of the data: drawn from all over it, and the same in every run.
        - `metrics`: "accuracy", "top5" or another k, "precision", "recall", "f1", "auc", "iou", "perplexity", "r2",
          "mae", or objects from `puzzle.metrics`; all are over the whole set. A plain function of a batch's
          (predictions, labels) as NumPy arrays is averaged, unless it is wrapped in `WholeSet`.
          By default a classifier gets "accuracy".
        - `schedule`: a function from the steps of this call to a factor on the rate; or "cosine", which warms up over
          the first twentieth of the steps and then falls to zero.
        - `accumulate`: how many batches make one step, which takes the mean gradient of all that counts in them.
        - `monitor`: the column that tells the best epoch; "valLoss", or without validation "loss". For a function of
          your own, give `higherIsBetter` too.
        - `patience`: stop after so many epochs with no new best.
        - `keepBest`: end with the best epoch's weights. Given a path, also save the net there at each new best.
        - `callbacks`: called with the trainer after each epoch. They may read its `history`, and call its `stop`.
        - `logDir`: write each epoch's figures there for TensorBoard.
        - `progress`: show a bar; by default only on a terminal.
        - `stopOnNaN`: if a batch's loss is NaN or infinite, take no step on it, and raise a `DivergenceError` that
          names the first layer to produce such a value.
        - `checkpoint`: save the whole state to this file after each epoch, and on Ctrl-C or SIGTERM. If the file
          exists, go on from it; `epochs` counts those that it has behind it.
        - `checkpointEvery`: also save after every so many steps. An iterable of batches is saved between epochs only.
        """
        with self._comm._together():
            fitting = Fitting(self, data, labels, epochs, accumulate, random)
            fitting.measureBy(metrics, validation, stopOnNaN)
            fitting.judgeBy(monitor, higherIsBetter, patience, keepBest)
            fitting.keepIn(checkpoint, checkpointEvery)
            return fitting.run(schedule, callbacks, logDir, progress)

    def stop(self) -> None:
        """From a callback: end the current `fit` or `train` after this step."""
        self._isStopping = True

    def trainFromHost(
        self,
        data: Any,
        target: Any,
        macroBatchSize: int = 10000,
        onMacroBatchFinish: Callback | None = None,
        random: bool = True,
    ) -> None:
        """As `train`, but data on disk, such as an HDF5 dataset, is read one macro-batch at a time."""
        with self._comm._together():
            self.handleFromHost(pair := self._begin(data, target), None, macroBatchSize, onMacroBatchFinish, random)
            self._endEpoch(pair)

    def handleBatch(self, batch: Any, idx: int, state: Any) -> None:
        try:
            with self._precision.passes(self.module):
                if self._part is None:
                    self._findGradients(*batch)
                else:
                    means = Means(self.cost, {}) if self._epochMonitor is None else self._epochMonitor.means
                    with replicas.pooled(self._comm, self._part, means):
                        self._findGradients(*batch)
        except BaseException:
            self._pending, self._computed = [], []
            self.module._undoForward()
            raise
        vars(self)["_part"] = None
        if len(self._pending) >= self._batchesPerStep:
            self._step()

    def _handleBatches(self, batches: Iterator[tuple[Any, Part | None]], count: int, state: Any) -> None:
        try:
            super()._handleBatches(self._countedAhead(batches) if self._countsAhead() else batches, count, state)
        finally:
            self._countsOfStep = None

    def _countsAhead(self) -> bool:
        """Code of the user's could change what counts in a batch."""
        hasTerms = self._batchesPerStep > 1 and len(self.cost._countsOfTerms(1)) > 1
        isStock = getattr(self.handleBatch, "__func__", None) is Trainer.handleBatch
        return hasTerms and isStock and all(x._builtIn or not isinstance(x, WEIGHING) for x in self.cost._walk())

    def _countedAhead(self, batches: Iterator[tuple[Any, Part | None]]) -> Iterator[tuple[Any, Part | None]]:
        """A term's share of a batch goes into the backward pass, so all of the step's labels are counted before it."""
        while step := list(itertools.islice(batches, self._batchesPerStep)):
            counted = [(self.cost._countsIn(batch[1]), part) for batch, part in step]
            table = [counts if part is None else replicas.summed(self._comm, part, counts) for counts, part in counted]
            self._countsOfStep = None if replicas.areInProportion(table) else np.sum(table, axis=0).tolist()
            yield from step

    def _beforeBatches(self) -> None:
        if self._epochMonitor is not None:
            self._epochMonitor.onStart()

    def _afterBatch(self) -> bool:
        if self._part is not None:
            raise HandlerError(
                f"{self}: with comm, a handleBatch of your own must call Trainer's, which shares the step"
            )
        if self._epochMonitor is not None and not self._pending:
            self._epochMonitor.onStep()
        return not self._pending

    def _findGradients(self, data: Any, target: Any) -> None:
        precision, monitor, cost = self._precision, self._epochMonitor, self.cost
        given, data = data, precision.forNet(data)
        if monitor is not None:
            monitor.beforeForward(data)
        trace, result = self._traceNet(data)
        size = lengthOf(target)
        if (operands := self._operandsOfCost(trace, result)) is None:
            pred = trace.valuesOf(result)
            grad = cost._gradientForNet(pred, cost(scores := precision.forCost(pred), target, queryError=False))
        else:
            pred = scores = self._runAsOne(trace, result, target, operands, size)
        counts = totals = cost._countsOfTerms(size)
        if self._part is not None:
            totals = replicas.summed(self._comm, self._part, counts, all(x._weighing is None for x in cost._walk()))
        whole = self._countsOfStep or totals
        if whole is not counts and cost._builtIn and any(counts) and not replicas.areInProportion([counts, whole]):
            grad = cost._scaledGradient(scores, replicas.corrections(counts, whole))
        if monitor is not None:
            monitor.checkLoss(given, target)
        if self._uncheckedTargets is not None:
            # It waits for the first prediction, since only that tells how many classes there are.
            targets, self._uncheckedTargets = self._uncheckedTargets, None
            if next(arraysIn(targets)).shape[0] > size or not cost._checksEachBatch():
                self._checkTargets(pred, targets)
            if self.batchsize == self._batchesPerStep == 1:
                suitability.tellOfLoneWeights(self, cost._splitTarget(target)[1])
        elif self._isStreaming and not cost._checksEachBatch():
            self._checkTargets(pred, target)
        if monitor is not None:
            monitor.afterCost(scores, target)

        self._pending.append((size if self._part is None else self._part.total, totals))
        if self._part is None or self._part.counts:
            if operands is None:
                momentum = self._prepareGradients(trace, sum(counts))
                backwardThrough(self.module, trace, result, precision.forBackward(grad), momentum)
            self._computed.append(size)

    def _operandsOfCost(self, trace: Trace, result: Any) -> list[Any] | None:
        """None unless nothing has to happen on the host from the start of the forward pass to the end of backward."""
        for x in (result,) if type(result) is Array else arraysIn(result):
            if type(x) is not Array or x.values is not None or x.dtype.kind != "f" or not x.shape or 0 in x.shape:
                return None
        if trace.hasRun or type(self._precision) is MixedPrecision or not self._zeroesAsUsual():
            return None
        # The terms of a cost that has several must wait for the other ranks' counts.
        isFit = self._part is None or (self._part.counts and len(self.cost._countsOfTerms(1)) == 1)
        return self.cost._operands() if isFit and self._countsOfStep is None else None

    def _runAsOne(self, trace: Trace, result: Any, target: Any, operands: list[Any], size: int) -> Any:
        """Both passes, with the cost between them, as one piece of work that can be replayed."""
        cost, net, isLone = self.cost, self.module, type(result) is Array
        inputs = cost._inputsFor(result, target)
        momentum = self._prepareGradients(trace, sum(cost._countsOfTerms(size)))

        def work(*inputs: GPUArray) -> list[GPUArray]:
            cost._computeFrom(mapArrays(_valuesOf, result), iter(inputs))
            backwardThrough(net, trace, result, cost.grad, momentum)
            return list(arraysIn(cost.grad))

        gradients = list(map(_gradientOf, trace.tape.learners))
        form = cost._computeBatch, momentum, result.slot if isLone else repr(mapArrays(_slotOf, result))
        grads = iter(trace.run(Sequel(form, operands + gradients, inputs, work)))
        cost._conclude(next(grads) if isLone else mapArrays(lambda _: next(grads), result), size)
        return result.values if isLone else mapArrays(_valuesOf, result)

    def _prepareGradients(self, trace: Trace, count: float) -> float:
        """For a batch in which so much counts. Returns the momentum of its backward pass."""
        earlier = self._countOfGradients if self._computed else 0.0
        vars(self)["_countOfGradients"] = count or earlier
        if self._computed:  # The sum is kept in units of the latest batch, so batches of one size need no scaling.
            self._scaleGradients(earlier / count if earlier and count else 1)
        elif trace.leavesGradients or not self._zeroesOnlyTheNet():
            self._precision.zeroGradients(self.optimizer)
        else:
            return 0.0
        return 1.0

    def _checkTargets(self, pred: Any, targets: Any) -> None:
        try:
            self.cost._checkAllTargets(shapesOf(pred), targets)
        except MissingTargetError as error:
            if self._epochMonitor is None or self._epochMonitor.stopsOnNaN:
                raise
            warnOnce(self, "missing", str(error))

    def _step(self) -> None:
        pending, computed = self._pending, self._computed
        vars(self).update(_pending=[], _computed=[])
        if not pending:
            return
        if len(pending) > 1 or self._comm.size > 1:
            self._takeMean(pending, sum(computed))
        if self._comm.size > 1:
            self._stepTogether(sum(computed) / sum(size for size, _ in pending))
        else:
            self._precision.update(self.optimizer, not self._zeroesOnlyTheNet())

    def _takeMean(self, pending: list[Pending], ownSamples: int) -> None:
        """The ranks are blended by their shares of the samples, as batch statistics need, so this allows for that."""
        sizes, counts = zip(*pending, strict=True)
        if not replicas.areInProportion(counts) and not self._countsAhead():
            fault = "the terms of its cost count different things in the batches of one step, and all of them weigh"
            warnOnce(self, "counts", f"{fault} a batch alike, by the sum of their counts; a larger batchsize is exact")
        whole = sum(map(sum, counts)) * ownSamples
        if whole and (factor := self._countOfGradients * sum(sizes) / whole) != 1:
            with self._precision.passes(self.module):
                self._scaleGradients(factor)

    def _stepTogether(self, share: float) -> None:
        arePlaced = isinstance(self.optimizer._states, GlobalStates) or isinstance(self._precision, MixedPrecision)
        optimizer = self.optimizer
        # If the schedule raises on one rank, the others hear of it before any weight has changed.
        optimizer._comingFactor = optimizer.schedule and optimizer.schedule(optimizer.t)
        try:
            with self._precision.passes(self.module):
                self._gradients.blend(self._comm, self.module, share, not arePlaced)
            self._precision.update(optimizer, not self._zeroesOnlyTheNet())
        finally:
            optimizer._comingFactor = None
        replicas.blendSelfUpdated(self._comm, self.module, share)

    def _scaleGradients(self, factor: float) -> None:
        for var in self.module.getVarTable() if factor != 1 else ():
            var._scaleGradient(factor)

    def _begin(self, data: Any, target: Any) -> Any:
        pair = streams.labelled(self, data, target, self._pairOf)
        if self.optimizer.module is None:
            raise HandlerError(f"{self}: the optimizer has no net; call optimizer.setupOn(net) first")
        other = self.optimizer.module
        if other is not self.module and self.module.getVarTable().keys().isdisjoint(other.getVarTable()):
            raise HandlerError(f"{self}: the optimizer was set up on another net, {other}")

        self.optimizer._checkRates()
        isStreaming = not isinstance(pair, list)
        vars(self).update(_isStreaming=isStreaming, _uncheckedTargets=None if isStreaming else pair[1])
        if self._comm.size > 1:
            facts = {"batchsize": self.batchsize, "count of steps": self.optimizer.t}
            replicas.align(self, self._comm, self.module, pair, facts)
        vars(self).update(_pending=[], _computed=[], _part=None, _isStopping=False)
        self.cost.resetAccumulator()
        self._setMode(train=True)
        return pair

    def _inspectNet(self) -> None:
        tellOfLooseState(self.module)
        tellOfEvalMode(self.module)
        variables = self.optimizer._net().getVarTable()
        if not any(var._learns or (var.hasUpdater and not var.frozen) for var in variables):
            warnOnce(self, "idle", "no step will change anything, as the optimizer's net has no variable that learns")

    def _endEpoch(self, pair: Any) -> None:
        self._step()
        # `fit` has its own check, and a GPU is not waited for.
        if self._epochMonitor is None and currentDevice() is CPU:
            isHalf = isinstance(self._precision, MixedPrecision)
            tellOfDivergence(self, self.cost, pair, np.float16 if isHalf else self.module.calctype)

    def _isArgument(self, name: str) -> bool:
        return super()._isArgument(name) or name in signatureOf(Trainer.fit).parameters or hasattr(self.optimizer, name)

    def _zeroesOnlyTheNet(self) -> bool:
        return self.optimizer.module is self.module and self._zeroesAsUsual()

    def _zeroesAsUsual(self) -> bool:
        optimizer = self.optimizer
        ofOptimizer, ofNet = optimizer.zeroGradParams, getattr(optimizer.module, "zeroGradParams", None)
        isUsual = getattr(ofOptimizer, "__func__", None) is Optimizer.zeroGradParams
        return isUsual and getattr(ofNet, "__func__", None) is Module.zeroGradParams
