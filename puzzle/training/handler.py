from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray
from puzzle.core.columns import Columns, hasColumns
from puzzle.core.configurable import Configurable
from puzzle.core.nesting import arraysIn, lengthOf, mapArrays
from puzzle.core.notices import warn
from puzzle.errors import HandlerError
from puzzle.kernels.random import Part
from puzzle.modules import Module
from puzzle.modules.ownership import tellOfLooseModes
from puzzle.modules.passes import capture
from puzzle.optimizers.ranks import ALONE
from puzzle.plan.replay import Replays
from puzzle.plan.trace import Trace
from puzzle.training import replicas, samples, streams, suitability

Callback = Callable[[Any], object]

PLAIN = (GPUArray, np.ndarray)

# While a callback runs, what the handlers that it calls have found before they set their own mode.
_earlierModes = ContextVar[list[tuple[Module, bool]] | None]("earlierModes", default=None)


class Handler(Configurable):
    """Cuts data along axis 0 and calls `handleBatch` on each batch; the last one may be short.

    After each batch the net is reset, and then `onBatchFinish` is called with the handler. With `fuse`,
    neighbouring layers run as one and arrays are freed in mid-step; without it every module keeps its own.

    Data is an array, a memory map, an HDF5 dataset, a pandas frame or an `ImageFolder`; a list of those, for a net
    with several inputs; an object with `__len__` and `__getitem__`, as `Samples` describes; or an iterable of ready
    batches. Unless `prefetch` is set to False, another thread reads ahead from files and iterables.
    """

    prefetch = True
    _refusal = HandlerError
    _uncheckedNames = frozenset(["currBatch", "totalBatches"])
    _holdsNotes = True
    _runsBackward = False
    _isStopping = False
    _inspected: int | None = None  # What the net was like when it was last inspected.
    _inspectedSizes: frozenset[int] = frozenset()  # Of batches. One size may be that of another axis too.
    _comm = ALONE
    _part: Part | None = None  # Of the current batch, if the ranks share it.
    _firstBatch = 0  # A resumed epoch passes over those before it.

    def __init__(
        self, mod: Module, onBatchFinish: Callback | None = None, batchsize: int = 128, *, fuse: bool = True
    ) -> None:
        if not isinstance(mod, Module):
            raise HandlerError(f"{self}: expected a module, got {type(mod).__name__}")
        if onBatchFinish is not None and not callable(onBatchFinish):
            raise HandlerError(f"{self}: onBatchFinish must be callable, got {onBatchFinish!r}")
        self.module = mod
        self.onBatchFinish = onBatchFinish
        self.batchsize = wholeNumber(self, "batchsize", batchsize, error=HandlerError)
        self.fuse = fuse
        self.currBatch = self.totalBatches = self.currMacroBatch = self.totalMacroBatches = 0
        self._modeIsTrain: bool | None = None
        self._replays = Replays()

    def __setstate__(self, state: dict[str, Any]) -> None:
        oldCaches = ("_cachedSchedule", "_traits", "_shards")  # What 0.1.0 pickled with a handler.
        vars(self).update({name: x for name, x in state.items() if name not in oldCaches}, _replays=Replays())

    def __str__(self) -> str:
        return type(self).__name__

    def handle(self, data: Any, state: Any = None, random: bool = True) -> None:
        """Go through the data once, with the samples shuffled if `random`."""
        if streams.isStream(data):
            batches = data if isinstance(data, streams.Batches) else streams.Batches(self, data, self._samplesOf)
            self._handleBatches(map(self._partOfBatch, self._ahead(batches)), batches.count, state)
            return
        data, count = samples.asSamples(self, data)
        if (size := streams.bytesOnDisk(data)) <= streams.MOST_LOADED_BYTES:
            self._handleRows(samples.loaded(data) if size else data, _order(count, random), state)
            return
        runs = self._runs(count)
        windowed = streams.inWindows(data, runs, self._firstBatch, random, self.module.train, self._ahead)
        parts = (self._partOfRows(*pair) for pair in windowed)
        self._handleBatches(self._ahead(parts) if _isSlow(data) else parts, len(runs), state)

    def handleFromHost(
        self,
        data: Any,
        state: Any = None,
        macroBatchSize: int = 10000,
        onMacroBatchFinish: Callback | None = None,
        random: bool = True,
    ) -> None:
        """As `handle`, but data on disk is read one macro-batch at a time.

        Data in memory is shuffled as a whole. Data on disk is read in runs of neighbouring samples, so
        there the order of the macro-batches is shuffled, and the samples within each.
        """
        if streams.isStream(data):
            raise HandlerError(f"{self}: batches from an iterable are not cut into macro-batches; use the plain method")
        data, count = samples.asSamples(self, data)
        size = wholeNumber(self, "macroBatchSize", macroBatchSize, error=HandlerError)
        macroBatches = samples.runs(count, size, self._needsTwoSamples)
        inMemory = not any(map(samples.isOnDisk, arraysIn(data)))
        order = _order(count if inMemory else len(macroBatches), random)

        self.totalMacroBatches = len(macroBatches)
        for number in range(len(macroBatches)):
            self.currMacroBatch, place = number + 1, number if inMemory else int(order[number])
            self._callOwn("onMacroBatchStart", place, size, state)
            if inMemory:
                self._handleRows(data, order[slice(*macroBatches[number])], state)
            else:
                first, end = macroBatches[place]
                self._handleRows(samples.load(data, first, end), _order(end - first, random), state)
            self._callOwn("onMacroBatchFinish", place, size, state)
            self._callBack(onMacroBatchFinish)
            if self._isStopping:
                break

    def handleBatch(self, batch: Any, idx: int, state: Any) -> None:
        raise NotImplementedError(f"{self} does not define handleBatch")

    def onMacroBatchStart(self, idx: int, macroBatchSize: int, state: Any) -> None:
        """For a subclass: called before each macro-batch, with its place in the data and the requested size."""

    def onMacroBatchFinish(self, idx: int, macroBatchSize: int, state: Any) -> None:
        """For a subclass: called after each macro-batch, and before the callback of the same name."""

    def _hasOwn(self, name: str) -> bool:
        """A method of that name that takes other arguments is something else, such as the program's callback."""
        if getattr(type(self), name) is not getattr(Handler, name):
            with contextlib.suppress(TypeError):
                return bool(inspect.signature(getattr(self, name)).bind(0, 1, None))
        return False

    def _callOwn(self, name: str, *args: Any) -> None:
        if self._hasOwn(name):
            self._callBack(lambda _: getattr(self, name)(*args))

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name in ("onMacroBatchStart", "onMacroBatchFinish") and self._builtIn and value is not None:
            warn(self, f"assigning {name} changes nothing; define it in a subclass, or give a FromHost call a callback")
        object.__setattr__(self, name, value)

    def _samplesOf(self, owner: object, data: Any) -> Any:
        return samples.asSamples(owner, self._inTrainedOrder("data", data))[0]

    def _pairOf(self, owner: object, data: Any, target: Any) -> list[Any]:
        if isinstance(data, PLAIN) and isinstance(target, PLAIN):
            return samples.asPair(owner, data, target)
        suitability.tellOfRowOrder(self, [*arraysIn(data), *arraysIn(target)])
        if samples.isFolder(data) and target is data.labels:
            self._learnColumns(self.module._knownColumns().withClasses(self.module, data.classes))
        return samples.asPair(owner, self._inTrainedOrder("data", data), self._inTrainedOrder("labels", target))

    def _inTrainedOrder(self, role: str, data: Any) -> Any:
        """With its columns in the order that the net was trained on."""
        suitability.tellOfNormalisation(self.module, data)
        if hasColumns(data):
            data, columns = self.module._knownColumns().aligned(self.module, role, data)
            self._learnColumns(columns)
        return data

    def _learnColumns(self, columns: Columns) -> None:
        if self._runsBackward:
            self.module._learnColumns(columns)

    def _handleRows(self, data: Any, rows: np.ndarray, state: Any) -> None:
        runs, isSlow = self._runs(len(rows)), _isSlow(data)
        source = samples.readersOf(data, self.module.train)
        batches = (self._partOfRows(source, rows[first:end]) for first, end in runs[self._firstBatch :])
        self._handleBatches(self._ahead(batches) if isSlow else batches, len(runs), state)

    def _partOfRows(self, data: Any, rows: np.ndarray) -> tuple[Any, Part | None]:
        part = self._partOf(len(rows))
        if part is not None and samples.isRagged(data):  # Every rank pads as one process would.
            return self._partOfBatch(samples.gather(data, rows))
        return samples.gather(data, rows if part is None else rows[part.span]), part

    def _partOfBatch(self, batch: Any) -> tuple[Any, Part | None]:
        part = self._partOf(lengthOf(batch))
        return batch if part is None else mapArrays(lambda array: array[part.span], batch), part

    def _partOf(self, total: int) -> Part | None:
        return None if self._comm.size == 1 else replicas.partOf(total, self._comm, 1 + self._needsTwoSamples())

    def _runs(self, count: int) -> list[tuple[int, int]]:
        size = wholeNumber(self, "batchsize", self.batchsize, error=HandlerError)
        return samples.runs(count, size, self._needsTwoSamples)

    def _ahead(self, items: Iterable[Any]) -> Iterator[Any]:
        return streams.prefetched(items) if self.prefetch else iter(items)

    def _handleBatches(self, batches: Iterator[tuple[Any, Part | None]], count: int, state: Any) -> None:
        """By now all that an epoch draws for its order and its augmentation has been drawn."""
        own = vars(self)
        own.update(totalBatches=count, currBatch=self._firstBatch)
        self._beforeBatches()
        for index, (batch, part) in enumerate(batches, self._firstBatch):
            own.update(_part=part, currBatch=index + 1)
            try:
                self.handleBatch(batch, index, state)
            finally:
                self.module.reset()
                if (size := lengthOf(batch)) not in self._inspectedSizes:
                    self._inspectedSizes |= {size}
                    suitability.tellOfSampleAxes(self.module, size)
            self._callBack(self.onBatchFinish)
            if self._afterBatch() and self._isStopping:
                break

    def _beforeBatches(self) -> None:
        pass

    def _afterBatch(self) -> bool:
        """Whether this is a place to stop."""
        return True

    def _callBack(self, callback: Callback | None) -> None:
        if callback is not None:
            modes: list[tuple[Module, bool]] = []
            token = _earlierModes.set(modes)
            try:
                callback(self)
            finally:
                _earlierModes.reset(token)
            for module, train in reversed(modes):  # Another handler has run the net, or a part of it.
                vars(module)["train"] = train
            if self._modeIsTrain is not None and self.module.train != self._modeIsTrain:
                self._setMode(self._modeIsTrain)
        if self._comm.size > 1:
            self._agreeToStop()

    def _agreeToStop(self) -> None:
        self._isStopping = any(self._comm._allGather("the end of a callback", self._isStopping))

    def _setMode(self, train: bool) -> None:
        vars(self)["_modeIsTrain"] = train
        if (modes := _earlierModes.get()) is not None:
            modes += [(module, module.train) for _, module in self.module._walk()]
        if train:
            self.module.trainMode()
        else:
            self.module.evalMode()

    def _traceNet(self, data: Any) -> tuple[Trace, Any]:
        """Run the net's Python on a batch. Returns the trace, and stand-ins for the output."""
        trace = Trace(self._runsBackward, self._mayFuse(), self._replays)
        result = capture(self.module, data, trace)
        form = hash((*map(id, trace.modules), len(trace.tape.learners), trace.leavesGradients))
        if form != self._inspected:
            self._inspected, self._inspectedSizes = form, frozenset()
            self._inspectNet()
        return trace, result

    def _tracedOutputs(self, data: Any) -> Any:
        trace, result = self._traceNet(data)
        return trace.valuesOf(result)

    def _inspectNet(self) -> None:
        """Tell of likely mistakes. It is done when the net has changed, so that no step pays for it."""
        tellOfLooseModes(self.module)

    def _mayFuse(self) -> bool:
        return self.fuse

    def _needsTwoSamples(self) -> bool:
        return self.module.train and any(mod._usesBatchStatistics and not mod.frozen for _, mod in self.module._walk())


def _order(count: int, random: bool) -> np.ndarray:
    return np.random.permutation(count) if random else np.arange(count)


def _isSlow(data: Any) -> bool:
    return any(map(samples.isSlow, arraysIn(data)))
