"""Work that recurs is recorded the second time, and from then on only its kernels are called, or on a GPU its graph."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, upload, wrap
from puzzle.core.devices import CPU, Device, currentDevice
from puzzle.core.pool import Arena, memoryPool
from puzzle.core.recording import Recording, currentRecording
from puzzle.core.storage import Storage
from puzzle.kernels.dispatch import DOUBLE, backendOf, inBfloat16, tunedPathIsOn
from puzzle.kernels.layout import emptyLike
from puzzle.kernels.random import partOfBatch

if TYPE_CHECKING:
    from puzzle.plan.graphs import GraphArena

# Given the inputs and the numbers, as arrays of no dimensions, it does all that it does by kernels.
Work = Callable[[Sequence[GPUArray], Sequence[Any]], Sequence[GPUArray]]

MOST_BYTES = 128 << 20  # Of all the recordings of one owner, on the CPU.
MOST_ALLOCATED = 32 << 20  # Work that takes more is large, and its arena is only on loan from the shared pool.
MOST_COPIED = 128 << 10  # Of inputs and outputs, for each array that large work makes. More takes longer than Python.
MOST_WASTED = 4  # Loans in a row that are called back before a replay. Then large work is no longer recorded.
MOST_RECORDINGS = 64
MOST_SIGHTINGS = 1024

layoutOf = operator.attrgetter("_data.shape", "_data.strides", "_data.dtype")
_beforeChangeOf = operator.attrgetter("beforeChange")


class Task(NamedTuple):
    """All that a piece of work depends on."""

    form: Hashable  # It stands for the code.
    state: Sequence[Any]  # The arrays, and other objects, that are the same ones each time.
    inputs: Sequence[GPUArray]
    numbers: Sequence[float]
    versions: Hashable = None  # Of the state, if the work uses what was derived from it earlier.


class Replay:
    """One recording, with the fixed places of its inputs, numbers and outputs."""

    def __init__(self, recording: Recording, task: Task) -> None:
        self._held = list(_contentsOf(task.state))  # So that nothing else can get their ids.
        self.recording, self._declared = recording, set(recording.known)
        self._inputs = [emptyLike(array, array.dtype) for array in task.inputs]
        self._numbers = wrap(currentDevice()._empty((len(task.numbers),), DOUBLE), Storage(currentDevice()))
        recording.known.add(self._numbers._storage)
        self._outputs: Sequence[GPUArray] = ()

    def record(self, work: Work, inputs: Sequence[GPUArray], numbers: Sequence[float]) -> Sequence[GPUArray]:
        recording = self.recording
        self._fill(inputs, numbers)
        self._outputs = work(self._inputs, _itemsOf(self._numbers))
        for array in self._outputs:
            recording.touch(array._storage)
        self._firstWrites = {key: call for key, call in recording.firstWrites.items() if key in self._declared}
        recording.firstWrites, recording.owner = {}, None
        return self._outputs

    def joinCalls(self) -> None:
        recording, joined = self.recording, list(backendOf(CPU).joinedCalls(self.recording.calls))
        recording.kept += recording.calls
        recording.calls = [call for call, _ in joined]
        ends = list(itertools.accumulate(count for _, count in joined))
        self._firstWrites = {key: bisect.bisect_right(ends, call) for key, call in self._firstWrites.items()}

    def capture(self, arena: GraphArena) -> None:
        for storage in self.recording.known:
            storage.hostCopy = None  # A kernel that went by one would be frozen; now it must ask the GPU, and fails.
        arena.capture(self.recording)
        self._firstWrites = dict.fromkeys(self._firstWrites, 0)

    def run(self, inputs: Sequence[GPUArray], numbers: Sequence[float]) -> list[GPUArray]:
        for storage in filter(_beforeChangeOf, self._firstWrites):
            storage.announceChange()
        self._fill(inputs, numbers)
        calls = iter(self.recording.calls)
        try:
            for call in calls:
                call()
        finally:  # Even after Ctrl-C, the versions tell what has changed.
            begun = len(self.recording.calls) - operator.length_hint(calls)
            for storage, first in self._firstWrites.items():
                storage.version += first < begun
        return list(map(_copied, self._outputs))

    def _fill(self, inputs: Sequence[GPUArray], numbers: Sequence[float]) -> None:
        for place, array in zip(self._inputs, inputs, strict=True):
            place._data[...] = array._data
        if numbers:
            device = self._numbers.device
            self._numbers._data[...] = numbers if device is CPU else device._send(np.array(numbers, DOUBLE))


class Sighting(NamedTuple):
    """The latest of some form of work."""

    identities: tuple[list[int], Hashable]  # And the versions, of its state.
    replay: Replay | None = None
    mayRecord: bool = False
    isLarge: bool = False


class Replays:
    """The recordings of one handler or optimizer. They share an arena, as none needs anything to stay there."""

    def __init__(self) -> None:
        self._sightings: dict[Hashable, Sighting] = {}
        self._device, self._arena = CPU, Arena(MOST_BYTES)
        self._lock = threading.Lock()
        self._wastedLoans = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, ()

    def run(self, task: Task, work: Work) -> Sequence[GPUArray]:
        """Do the work, or have the same effect."""
        device = currentDevice()
        isOn = settings.replay and (device is CPU or (settings.graphs and tunedPathIsOn(device)))
        if not isOn or self._lock.locked():  # Then another thread has the arena.
            return work(task.inputs, task.numbers)
        with self._lock:
            return self._run(task, work, device)

    def _run(self, task: Task, work: Work, device: Device) -> Sequence[GPUArray]:
        form, state, inputs, numbers, versions = task
        tuning = backendOf(CPU).threadCount() if device is CPU else (device, settings.tf32)
        switches = settings.winograd, inBfloat16.get(), tunedPathIsOn(device)
        key = form, tuning, switches, partOfBatch.get(), *map(layoutOf, inputs)
        identities = list(map(id, _contentsOf(state))), versions
        last = self._sightings.get(key)
        if last is None or last.identities != identities:
            if len(self._sightings) >= MOST_SIGHTINGS:
                self._sightings.clear()
            bytesBefore, arraysBefore = memoryPool._leasedSoFar, memoryPool._leasesSoFar
            outputs = work(inputs, numbers)
            isLarge = memoryPool._leasedSoFar - bytesBefore > MOST_ALLOCATED
            copied, arrays = sum(x.nbytes for x in (*inputs, *outputs)), memoryPool._leasesSoFar - arraysBefore
            mayRecord = memoryPool.limit > 0 and (not isLarge or copied <= MOST_COPIED * arrays)
            self._sightings[key] = Sighting(identities, None, mayRecord, isLarge)
            return outputs
        if last.replay is not None:
            self._wastedLoans = 0
            return last.replay.run(inputs, numbers)
        if last.mayRecord and not (last.isLarge and self._wastedLoans >= MOST_WASTED):
            replay, outputs = self._record(task, work, device, last.isLarge)
            self._sightings[key] = Sighting(identities, replay)
            if replay is not None and self._arena.isOnLoan:
                self._wastedLoans += 1
                memoryPool._lend(self._giveBack, max(MOST_ALLOCATED, self._arena.totalBytes // 8))
            return outputs
        return work(inputs, numbers)

    def _record(self, task: Task, work: Work, device: Device, isLarge: bool) -> tuple[Replay | None, list[GPUArray]]:
        recordings = [last.replay.recording for last in self._sightings.values() if last.replay is not None]
        nbytes = self._arena.leasedBytes + sum(recording.nbytes for recording in recordings)
        if len(recordings) >= MOST_RECORDINGS or nbytes > self._arena.limit // 2 or device is not self._device:
            self._startAfresh(device)

        arena: Any = self._arena
        if isLarge or arena.isOnLoan:
            memoryPool._callBack(unless=self._giveBack)
            if not arena.isOnLoan:
                memoryPool._joinIdle()  # An arena cannot trade segments that fit badly for others, as the pool does.
            arena.isOnLoan = True
        recording = Recording(arena, (item._storage for item in task.state if isinstance(item, GPUArray)))
        token, isDone = currentRecording.set(recording), False
        try:
            with contextlib.nullcontext() if device is CPU else arena.allocating():
                replay = Replay(recording, task)
                outputs = replay.record(work, task.inputs, task.numbers)
            currentRecording.set(None)
            if recording.isSound:
                replay.joinCalls() if device is CPU else replay.capture(arena)
            recording.known, isDone = set(), True
        finally:
            currentRecording.reset(token)
            if not (isDone and recording.isSound):  # Some of its arrays may live on, where a replay would write.
                self._startAfresh(device)
        return replay if recording.isSound else None, list(map(_copied, outputs))

    def _giveBack(self) -> None:
        self._startAfresh(CPU)

    def _startAfresh(self, device: Device) -> None:
        sightings = self._sightings.copy()  # Another thread may call the loan back while this one adds to them.
        self._sightings = {key: last for key, last in sightings.items() if last.replay is None}
        self._device, self._arena = device, _arenaOn(device)


def placed(numbers: Sequence[Any]) -> list[GPUArray]:
    """As arrays of no dimensions."""
    if not numbers or isinstance(numbers[0], GPUArray):
        return list(numbers)
    return _itemsOf(upload(np.array(numbers, DOUBLE), DOUBLE))


def _itemsOf(table: GPUArray) -> list[GPUArray]:
    return [wrap(table._data[place, ...], table._storage) for place in range(len(table))]


def _contentsOf(state: Sequence[Any]) -> Iterator[Any]:
    """An array's memory, which may be exchanged for other; anything else itself."""
    return map(getattr, state, itertools.repeat("_data"), state)


def _arenaOn(device: Device) -> Arena:
    if device is CPU:
        return Arena(MOST_BYTES)

    from puzzle.plan.graphs import GraphArena  # Late, as it needs CuPy.

    return GraphArena()


def _copied(array: GPUArray) -> GPUArray:
    return wrap(array._data.copy("K"), Storage(array.device))
