"""Noting the ops that a net's Python applies, and running them from a cached plan when a value is needed."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress
from operator import attrgetter, call
from typing import Any, NamedTuple, NoReturn

import numpy as np

from puzzle.core.access import addressOf
from puzzle.core.array import GPUArray, Shape, hostWatcher, to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import mapArrays
from puzzle.core.recording import currentRecording
from puzzle.core.storage import serials
from puzzle.errors import ArrayError, ModuleError
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.stand_in import StandIn
from puzzle.ops.op import Op, Spec, currentTrace
from puzzle.ops.schedule import spentAfter
from puzzle.plan.chains import ADDITION, chained, withSumsAsLayers, withViews
from puzzle.plan.fuse import NOTHING, Aim, Slots, Step, fused
from puzzle.plan.gathers import HostValues, asLookUp
from puzzle.plan.notes import Note, Noted, Role, layoutOf, noteOf
from puzzle.plan.replay import Replays, Task, placed
from puzzle.plan.reverse import Record, Tape
from puzzle.variable import Variable

PENDING = Role.PENDING  # Looking up a member is slow, and every op's result needs this one.
MOST_VIEWS = 256
VERSION = attrgetter("version")

Plan = list[tuple[Step, Slots]]  # Each step, with the slots that are spent after it.


class Sequel(NamedTuple):
    """Kernels that follow a trace's ops, such as a cost and the backward pass. The fields are as in a `Task`."""

    form: Hashable
    state: list[Any]
    inputs: list[GPUArray]
    work: Callable[..., list[GPUArray]]


NO_SEQUEL = Sequel(None, [], [], list)


class Array(StandIn):
    """What a module's `forward` works on. It has a `shape` and a `dtype`, and gets its values when they are read."""

    __slots__ = ("__weakref__", "_operandForm", "dtype", "shape", "slot", "spec", "trace", "values")

    shape: Shape
    dtype: np.dtype

    def __init__(self, trace: Trace, spec: Spec, values: Any = None) -> None:
        self.trace, self.slot, self.spec, self.values = trace, len(trace.specs), spec, values
        self.shape, self.dtype = spec
        self._operandForm = self.slot, spec, PENDING
        trace.specs.append(spec)
        if values is not None:
            self._take(values)

    def __repr__(self) -> str:
        return repr(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        """A `forward` may keep one in an attribute. A copy of the net gets its values, without the trace."""
        return _valuesOf, (self.read(),)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values, watcher = np.array(self.read(), dtype), hostWatcher.get()
        return values if watcher is None else watcher.marked(self, values)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def get(self) -> np.ndarray:
        """Its values as a NumPy array, through which no gradient passes."""
        return np.array(self.read())

    def _take(self, values: Any, role: Role = Role.INPUT) -> None:
        self.values = values
        self._operandForm = self.slot, self.spec, role if type(values) is GPUArray else Role.HOST_INPUT

    def replace(self, values: Any) -> None:
        """Stand for the same values in another form."""
        self.shape, self.dtype = self.spec = self.trace.specs[self.slot] = _specOf(values)
        self._take(values)

    def read(self) -> Any:
        if self.values is None:
            self.trace.run()
        return self.values


class Trace:
    """Each value has a numbered slot. The Python that fills the trace runs at every step, so nothing can go stale.

    `weights` has, by the id of its array, each variable that learns in the module that is running, its `owner`.
    """

    isDry = False
    servesAnySize = False  # Its ops must not be chosen by the sizes of the maps.

    def __init__(self, forBackward: bool = True, fuses: bool = True, replays: Replays | None = None) -> None:
        self.forBackward, self.fuses, self.replays = forBackward, fuses, replays
        self.isReplayable, self._serial = True, next(serials)
        self._onHost = None if currentDevice() is CPU or self.isDry else HostValues()
        self.tape = Tape()
        self.specs = self.tape.specs
        self.owner: Any = None
        self.weights: dict[int, Variable] = {}
        self.hasRun = False
        self.watched: set[int] = set()  # The ids of the modules that must keep their arrays.
        self.modules: list[Any] = []  # All that have been called.
        self.leavesGradients = False  # Some of the net's variables are not written exactly as backward is told.

        # Of what has not run yet:
        self._notes: list[Note] = []
        self.owners: list[Any] = []
        self._ownersWeights: list[dict[int, Variable]] = []
        self._given: list[Any] = []  # The operands that have their values already.
        self._results: list[weakref.ref[Array]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """A stand-in's `trace` is this object, so NumPy's `x.trace()` ends up here."""
        raise ArrayError("the arrays of a module's forward have no method trace(); write np.trace(x)")

    @property
    def noted(self) -> tuple[Noted, ...]:
        return tuple(note.noted for note in self._notes)

    def givenValues(self) -> dict[int, Any]:
        """The pending ops' operands that no op computes, by their slots."""
        return dict(zip(layoutOf(tuple(self._notes)).slots, self._given, strict=True))

    def input(self, array: Any, isTracked: bool = False) -> Array:
        """A stand-in for an array that exists. Its gradient can be had if it `isTracked`."""
        stand = Array(self, _specOf(array), array)
        if isTracked:
            self.tape.tracked.add(stand.slot)
        return stand

    def weight(self, array: GPUArray) -> Array:
        """A stand-in for a variable's array, which is the same one at each step."""
        stand = self.input(array, isTracked=id(array) in self.weights)
        stand._take(array, Role.STATE)
        _runBeforeWrite(array)
        if id(array) in self.weights:
            self.tape.variables[stand.slot] = self.weights[id(array)]
        return stand

    def variablesRead(self, outputs: Iterable[Array]) -> set[Variable]:
        """By an op or a module so far, or as one of these outputs."""
        self._trackVariables(self._notes, self._ownersWeights, self.givenValues())
        operands = [*(noted[1] for noted in self.noted), *(record.operands for record in self.tape.records)]
        slots = {array.slot for array in outputs}.union(*operands)
        return {var for slot, var in self.tape.variables.items() if slot in slots}

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        """It runs for every op at every step, so all that can be is left to the cached note, or to `run`."""
        if self._onHost is not None and (picked := asLookUp(self, self._onHost, op, operands)) is not None:
            return picked
        forms: list[Any] = []
        given = []
        for operand in operands:
            if type(operand) is Array:
                if operand.trace is not self:  # A value of an earlier trace.
                    operand = self.input(operand.read())
                forms.append(operand._operandForm)
                if operand.values is not None:
                    given.append(operand.values)
            elif isinstance(operand, GPUArray):
                isUsers = self.owner is not None and self.owner._hasUsersForward
                forms.append(self._usersForm(op, operand) if isUsers else (operand._data.shape, operand._data.dtype))
                given.append(operand)
            elif isinstance(operand, np.ndarray):
                forms.append((operand := self.input(to_gpu(operand)))._operandForm)
                given.append(operand.values)
            else:
                forms.append(type(operand))
                given.append(operand)

        note = noteOf(op, len(self.specs), *forms)
        self._given += given
        self._notes.append(note)
        self.owners.append(self.owner)
        self._ownersWeights.append(self.weights)
        self.specs += note.specs
        if note.givesList:
            results = [Array(self, spec) for spec in note.results]
            self._results += map(weakref.ref, results)
            return results
        self._results.append(weakref.ref(result := Array(self, note.results[0])))
        return result

    def _usersForm(self, op: Op, array: GPUArray) -> Any:
        """A `forward` may make an array anew at each step, or cut it anew, as it does a mask. Neither ends replay."""
        _runBeforeWrite(array)
        if self.replays is not None and id(array) not in self.weights:
            if _isOlder(array, self._serial):
                _shareEarlierView(array)
            elif type(op) is Expression:  # Any other op might write to it, and a replay has copies of its inputs.
                return self.input(array)._operandForm
            else:
                self.isReplayable = False
        return array.shape, array.dtype

    def valuesOf(self, data: Any) -> Any:
        """Run what is pending, and give the same nest with arrays in place of the stand-ins."""
        self.run()
        return data.values if type(data) is Array else mapArrays(_valuesOf, data)

    def plan(self) -> list[Step]:
        """The steps that would run now."""
        return [step for step, _ in self._planFor(self.noted, self._live())]

    def run(self, sequel: Sequel = NO_SEQUEL) -> Sequence[GPUArray]:
        """Compute all that has been noted. A `sequel` follows as a part of the same work, and gives the result."""
        if not self._notes:
            return ()
        notes, owners, weights, given = tuple(self._notes), self.owners, self._ownersWeights, self._given
        layout, live = layoutOf(notes), self._live()
        self._notes, self.owners, self._ownersWeights, self._given, self._results = [], [], [], [], []
        self.hasRun = True
        inputs = [*compress(given, layout.areInputs), *sequel.inputs]
        numbers = list(compress(given, layout.areNumbers))

        def work(placedInputs: Sequence[GPUArray], numbers: Sequence[Any]) -> Sequence[GPUArray]:
            noted = tuple(note.noted for note in notes)
            if currentDevice() is CPU or not all(op._builtIn for op, *_ in noted):
                numbers = placed(numbers)  # On a GPU our own ops take plain numbers, which saves an upload.
            values = {NOTHING: None} | dict(zip(layout.slots, given, strict=True))
            self._trackVariables(notes, weights, values)
            values.update(zip(compress(layout.slots, layout.areNumbers), numbers, strict=True))
            values.update(zip(compress(layout.slots, layout.areInputs), placedInputs, strict=False))
            forSequel = placedInputs[sum(layout.areInputs) :]
            given.clear()  # So that each dies with its last reader.
            inputs.clear()
            shows = self.forBackward and self.fuses and sequel is NO_SEQUEL
            self._execute(self._planFor(noted, live), values, owners, live, shows)
            return [*(array.values for array in live.values()), *sequel.work(*forSequel)]

        isReplayed = self.isReplayable and layout.isReplayable and not (self.forBackward and sequel is NO_SEQUEL)
        token = currentTrace.set(None)
        try:
            if self.replays is None or not isReplayed:
                return work(inputs, numbers)[len(live) :]
            form = notes, tuple(live), tuple(map(len, weights)), tuple(self.tape.variables), sequel.form
            state = list(compress(given, layout.areState))
            versions = tuple(map(VERSION, compress(given, layout.areCached)))
            outputs = self.replays.run(Task(form, state + sequel.state, inputs, numbers, versions), work)
        finally:
            currentTrace.reset(token)
        for array, output in zip(live.values(), outputs, strict=False):
            array._take(output)
        return outputs[len(live) :]

    def _live(self) -> dict[int, Array]:
        """The pending values that Python still holds."""
        return {array.slot: array for array in map(call, self._results) if array is not None}

    def _planFor(self, noted: tuple[Noted, ...], live: Iterable[int]) -> Plan:
        aim, specs = Aim(self.forBackward, currentDevice() is CPU) if self.fuses else None, self.specs
        additions = [(*operands, *results) for op, operands, results, _ in noted if op is ADDITION]
        sums = [y for a, b, y in additions if specs[a] == specs[b] and specs[y][0] and specs[y][1].kind == "f"]
        return planOf(noted, frozenset(live), aim, frozenset(sums))

    def _trackVariables(self, notes: Iterable[Note], weights: list[dict[int, Variable]], given: dict[int, Any]) -> None:
        for note, learners in zip(notes, weights, strict=True):
            for slot, role in note.given:
                if role is Role.STATE and (var := learners.get(id(given[slot]))) is not None:
                    self.tape.variables[slot] = var
                    self.tape.tracked.add(slot)

    def _execute(
        self, steps: Plan, values: dict[int, Any], owners: list[Any], live: dict[int, Array], shows: bool
    ) -> None:
        """It `shows` the modules their arrays if code of the user's may run before backward."""
        tape, recording, start = self.tape, currentRecording.get(), next(serials)
        opCounts = collections.Counter(map(id, owners)) if shows else {}
        for step, spent in steps:
            members, op = [owners[place] for place in step.members], step.op
            if _isOlder(values[step.operands[0]], start):  # A later op may write to it, or the program.
                op = op._copying()
            record = Record(op, step.operands, step.results, members)
            if recording is not None:
                recording.owner = members[0]
            values.update(zip(step.results, self._forward(record, [values[x] for x in step.operands]), strict=True))
            if self.forBackward:
                tape.add(record)
            if shows and len(members) == 1 and tape.records and tape.records[-1] is record:
                record.show(values[step.operands[0]], values[step.results[0]], opCounts[id(members[0])] == 1)
            for slot in live.keys() & step.results:
                live[slot]._take(values[slot])
                tape.guard(members[-1], values[slot])
            for slot in spent:
                del values[slot]

    def runWhole(self, module: Any, data: Any) -> Any:
        token = currentTrace.set(None)
        self.hasRun = True
        try:
            return module(data)
        finally:
            currentTrace.reset(token)

    def _forward(self, record: Record, operands: list[Any]) -> list[GPUArray]:
        op, token = record.op, hostWatcher.set(None)  # What a kernel uploads has not come from the `forward`.
        try:
            result, record.saved = op.forward(*operands)
            record.givesList = isinstance(result, list)
            results = result if record.givesList else [result]
            return results if op._builtIn else self._checked(record, results)
        except ArrayError as error:
            raise ModuleError(f"{record.owners[0]}: {error}") from error
        finally:
            hostWatcher.reset(token)

    def _checked(self, record: Record, results: list[Any]) -> list[GPUArray]:
        """A user's op may give NumPy arrays, and may disagree with its `infer`."""
        specs = [self.specs[slot] for slot in record.results]
        if [np.shape(result) for result in results] != [spec[0] for spec in specs]:
            got, promised = [np.shape(result) for result in results], [spec[0] for spec in specs]
            raise ArrayError(f"{type(record.op).__name__}.forward gave the shapes {got}, but its infer says {promised}")
        return [self.tape.onDevice(result, slot) for result, slot in zip(results, record.results, strict=True)]


@functools.lru_cache(maxsize=1024)
def planOf(noted: tuple[Noted, ...], live: frozenset[int], aim: Aim | None, sums: frozenset[int]) -> Plan:
    """The key has no sizes and no numbers, so data of changing lengths finds the same plan."""
    steps = [Step(*item, (place,)) for place, item in enumerate(noted)]
    if aim is not None:
        steps = chained(fused(withSumsAsLayers(steps, live, sums) if sums else steps, live, aim), live)
        steps = withViews(steps, live)
    spent = spentAfter([(*step.operands, *step.results) for step in steps], {NOTHING})
    return list(zip(steps, map(tuple, spent), strict=True))


def _runBeforeWrite(array: GPUArray) -> None:
    """A user's `forward` may go on to write to an operand of an op that has only been noted."""
    storage = array._storage
    if storage.beforeChange is not _runPending:
        storage.announceChange()
        storage.beforeChange = _runPending


def _isOlder(array: Any, serial: int) -> bool:
    return isinstance(array, GPUArray) and array._storage.serial < serial


def _shareEarlierView(array: GPUArray) -> None:
    """A replay knows its state by the device's own arrays, so equal views of a buffer are made the same one."""
    storage = array._storage
    if storage.views is None or len(storage.views) >= MOST_VIEWS:
        storage.views = {}
    array._data = storage.views.setdefault((addressOf(array), array.shape, array.strides, array.dtype), array._data)


def _runPending() -> None:
    """Arithmetic gets copies, which its backward pass may need. Other ops may mean to write to their operands."""
    if (trace := currentTrace.get()) is not None and trace._notes:
        trace._trackVariables(trace._notes, trace._ownersWeights, trace.givenValues())  # A copy would not be known.
        given = [(slot, role, note.noted[0]) for note in trace._notes for slot, role in note.given]
        copied = {slot for slot, role, op in given if role in (Role.STATE, Role.INPUT) and type(op) is Expression}
        trace._given = [x.copy() if slot in copied else x for (slot, *_), x in zip(given, trace._given, strict=True)]
        trace.isReplayable = False
        trace.run()


def _specOf(array: Any) -> Spec:
    """What a user's module has given need not be a device array, and then has no type yet."""
    return Spec(array.shape, array.dtype) if isinstance(array, GPUArray) else Spec(np.shape(array), None)  # type: ignore[arg-type]


def _valuesOf(item: Any) -> Any:
    return item.values if type(item) is Array else item
