"""Noting the ops that a net's Python applies, and running them from a cached plan when a value is needed."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape, to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import mapArrays
from puzzle.core.recording import currentRecording
from puzzle.errors import ArrayError, ModuleError
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.stand_in import StandIn
from puzzle.ops.op import Op, Spec, currentTrace
from puzzle.ops.schedule import spentAfter
from puzzle.plan.chains import chained
from puzzle.plan.fuse import NOTHING, Aim, Slots, Step, fused
from puzzle.plan.replay import Replays, Task, placed
from puzzle.plan.reverse import Record, Tape
from puzzle.variable import Variable

NUMBERS = (float, int, np.number)
NUMBER = Spec((), np.dtype(np.float64))

Noted = tuple[Op, Slots, Slots, np.dtype | None]  # An op, its operands, its results, and the first one's type.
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

    __slots__ = ("__weakref__", "dtype", "shape", "slot", "spec", "trace", "values")

    def __init__(self, trace: Trace, spec: Spec, values: Any = None) -> None:
        self.trace, self.slot, self.spec, self.values = trace, len(trace.specs), spec, values
        self.shape: Shape = spec[0]
        self.dtype: np.dtype = spec[1]
        trace.specs.append(spec)

    def __repr__(self) -> str:
        return repr(self.read())

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def get(self) -> np.ndarray:
        """Its values as a NumPy array, through which no gradient passes."""
        return np.asarray(self)

    def replace(self, values: Any) -> None:
        """Stand for the same values in another form."""
        self.spec = self.trace.specs[self.slot] = _specOf(values)
        self.values, (self.shape, self.dtype) = values, self.spec

    def read(self) -> Any:
        if self.values is None:
            self.trace.run()
        return self.values


class Trace:
    """Each value has a numbered slot. The Python that fills the trace runs at every step, so nothing can go stale.

    `weights` has, by the id of its array, each variable that learns in the module that is running, its `owner`.
    """

    def __init__(self, forBackward: bool = True, fuses: bool = True, replays: Replays | None = None) -> None:
        self.forBackward, self.fuses, self.replays = forBackward, fuses, replays
        self.isReplayable = True
        self._hasCaches = False  # Among the operands. What they hold depends on the versions of the weights.
        self.tape = Tape()
        self.specs = self.tape.specs
        self.owner: Any = None
        self.weights: dict[int, Variable] = {}
        self.hasRun = False
        self.watched: set[int] = set()  # The ids of the modules that must keep their arrays.
        self.modules: list[Any] = []  # All that have been called.
        self.leavesGradients = False  # Some of the net's variables are not written exactly as backward is told.

        # Of what has not run yet:
        self.noted: list[Noted] = []
        self.owners: list[Any] = []
        self.values: dict[int, Any] = {NOTHING: None}
        self.inputs: list[int] = []  # The slots of arrays that are others at each step,
        self.numbers: list[int] = []  # of numbers,
        self.state: list[Any] = []  # and the operands that stay where they are.
        self._results: list[weakref.ref[Array]] = []

    def input(self, array: Any, isTracked: bool = False) -> Array:
        """A stand-in for an array that exists. Its gradient can be had if it `isTracked`."""
        stand = Array(self, _specOf(array), array)
        if isTracked:
            self.tape.tracked.add(stand.slot)
        return stand

    def weight(self, array: GPUArray) -> Array:
        """A stand-in for a variable's array, which is the same one at each step."""
        stand = self.input(array, isTracked=id(array) in self.weights)
        self.values[stand.slot] = array
        _runBeforeWrite(array)
        self.state.append(array)
        if id(array) in self.weights:
            self.tape.variables[stand.slot] = self.weights[id(array)]
        return stand

    def variablesRead(self, outputs: Iterable[Array]) -> set[Variable]:
        """By an op or a module so far, or as one of these outputs."""
        operands = [*(noted[1] for noted in self.noted), *(record.operands for record in self.tape.records)]
        slots = {array.slot for array in outputs}.union(*operands)
        return {var for slot, var in self.tape.variables.items() if slot in slots}

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        specs, values = self.specs, self.values
        slots: list[int] = []
        for operand in operands:
            if type(operand) is Array and operand.trace is self:
                slot = operand.slot
                if operand.values is not None and slot not in values:
                    values[slot] = operand.values
                    self.inputs.append(slot)
                    self.isReplayable &= type(operand.values) is GPUArray
            elif operand is None:
                slot = NOTHING
            elif isinstance(operand, GPUArray):
                values[slot := len(specs)] = operand
                specs.append((operand.shape, operand.dtype))
                self.state.append(operand)
                if self.owner is not None and self.owner._hasUsersForward:
                    _runBeforeWrite(operand)
                if id(operand) in self.weights:
                    self.tape.variables[slot] = self.weights[id(operand)]
                    self.tape.tracked.add(slot)
            elif isinstance(operand, NUMBERS):
                values[slot := len(specs)] = operand
                specs.append(NUMBER)
                self.numbers.append(slot)
            else:
                slot = self._constant(operand)
            slots.append(slot)

        inferred = _inferred(op, *map(specs.__getitem__, slots))
        first, isList = len(specs), type(inferred) is list
        results = list(map(Array, [self] * len(inferred), inferred)) if isList else [Array(self, inferred)]
        self._results += map(weakref.ref, results)
        self.noted.append((op, tuple(slots), tuple(range(first, len(specs))), results[0].dtype if results else None))
        self.owners.append(self.owner)
        self.isReplayable &= op.replayable
        return results if isList else results[0]

    def valuesOf(self, data: Any) -> Any:
        """Run what is pending, and give the same nest with arrays in place of the stand-ins."""
        self.run()
        return data.values if type(data) is Array else mapArrays(_valuesOf, data)

    def plan(self) -> tuple[Plan, dict[int, Array]]:
        """The pending steps, and the values that Python still holds."""
        live = {}
        for reference in self._results:
            if (array := reference()) is not None:
                live[array.slot] = array
        aim = Aim(self.forBackward, currentDevice() is CPU) if self.fuses else None
        return planOf(tuple(self.noted), frozenset(live), aim), live

    def run(self, sequel: Sequel = NO_SEQUEL) -> Sequence[GPUArray]:
        """Compute all that has been noted. A `sequel` follows as a part of the same work, and gives the result."""
        if not self.noted:
            return ()
        (steps, live), noted, values, owners = self.plan(), tuple(self.noted), self.values, self.owners
        inputSlots, numberSlots, state = tuple(self.inputs), tuple(self.numbers), self.state
        self.noted, self.owners, self._results, self.values, self.hasRun = [], [], [], {NOTHING: None}, True
        self.inputs, self.numbers, self.state = [], [], []
        given, numbers = [*map(values.pop, inputSlots), *sequel.inputs], list(map(values.pop, numberSlots))

        def work(inputs: Sequence[GPUArray], numbers: Sequence[Any]) -> Sequence[GPUArray]:
            areOurs = all(op._builtIn for op, *_ in noted)  # On a GPU they take plain numbers, which saves an upload.
            numbers = numbers if areOurs and currentDevice() is not CPU else placed(numbers)
            values.update(zip((*numberSlots, *inputSlots), (*numbers, *inputs), strict=False))
            forSequel = inputs[len(inputSlots) :]
            given.clear()  # So that each dies with its last reader.
            self._execute(steps, values, owners, live, self.forBackward and self.fuses and sequel is NO_SEQUEL)
            return [*(array.values for array in live.values()), *sequel.work(*forSequel)]

        token = currentTrace.set(None)
        try:
            if self.replays is None or not self.isReplayable or (self.forBackward and sequel is NO_SEQUEL):
                return work(given, numbers)[len(live) :]
            form = noted, tuple(live), inputSlots, numberSlots, tuple(self.tape.variables), sequel.form
            versions = self._hasCaches and tuple(item.version for item in state if isinstance(item, GPUArray))
            outputs = self.replays.run(Task(form, [*state, *sequel.state], given, numbers, versions), work)
        finally:
            currentTrace.reset(token)
        for array, output in zip(live.values(), outputs, strict=False):
            array.values = output
        return outputs[len(live) :]

    def _execute(
        self, steps: Plan, values: dict[int, Any], owners: list[Any], live: dict[int, Array], shows: bool
    ) -> None:
        """It `shows` the modules their arrays if code of the user's may run before backward."""
        tape, recording, opCounts = self.tape, currentRecording.get(), collections.Counter(map(id, owners))
        for step, spent in steps:
            members = [owners[place] for place in step.members]
            record = Record(step.op, step.operands, step.results, members)
            if recording is not None:
                recording.owner = members[0]
            values.update(zip(step.results, self._forward(record, [values[x] for x in step.operands]), strict=True))
            if self.forBackward:
                tape.add(record)
            if shows and len(members) == 1 and tape.records and tape.records[-1] is record:
                record.show(values[step.operands[0]], values[step.results[0]], opCounts[id(members[0])] == 1)
            for slot in live.keys() & step.results:
                live[slot].values = values[slot]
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
        op = record.op
        try:
            result, record.saved = op.forward(*operands)
            record.givesList = isinstance(result, list)
            results = result if record.givesList else [result]
            return results if op._builtIn else self._checked(record, results)
        except ArrayError as error:
            raise ModuleError(f"{record.owners[0]}: {error}") from error

    def _checked(self, record: Record, results: list[Any]) -> list[GPUArray]:
        """A user's op may give NumPy arrays, and may disagree with its `infer`."""
        specs = [self.specs[slot] for slot in record.results]
        if [np.shape(result) for result in results] != [spec[0] for spec in specs]:
            got, promised = [np.shape(result) for result in results], [spec[0] for spec in specs]
            raise ArrayError(f"{type(record.op).__name__}.forward gave the shapes {got}, but its infer says {promised}")
        return [self.tape.onDevice(result, slot) for result, slot in zip(results, record.results, strict=True)]

    def _constant(self, operand: Any) -> int:
        """A host array, a value of an earlier trace, or an object such as a cache."""
        slot = len(self.specs)
        if isinstance(operand, Array | np.ndarray):
            self.values[slot] = self.input(operand.read() if isinstance(operand, Array) else to_gpu(operand)).values
            self.inputs.append(slot)
        else:
            self.values[slot] = operand
            self.specs.append(None)
            self.state.append(operand)
            self._hasCaches = True
        return slot


@functools.lru_cache(maxsize=16384)
def _inferred(op: Op, *specs: Any) -> Any:
    return op.infer(*(spec and Spec(*spec) for spec in specs))


@functools.lru_cache(maxsize=1024)
def planOf(noted: tuple[Noted, ...], live: frozenset[int], aim: Aim | None) -> Plan:
    """The key has no sizes and no numbers, so data of changing lengths finds the same plan."""
    steps = [Step(*item, (place,)) for place, item in enumerate(noted)]
    steps = steps if aim is None else chained(fused(steps, live, aim), live)
    spent = spentAfter([(*step.operands, *step.results) for step in steps], {NOTHING})
    return list(zip(steps, map(tuple, spent), strict=True))


def _runBeforeWrite(array: GPUArray) -> None:
    """A user's `forward` may go on to write to an operand of an op that has only been noted."""
    storage = array._storage
    if storage.beforeChange is not _runPending:
        storage.announceChange()
        storage.beforeChange = _runPending


def _runPending() -> None:
    """Arithmetic gets copies, which its backward pass may need. Other ops may mean to write to their operands."""
    if (trace := currentTrace.get()) is not None and trace.noted:
        for op, slots, *_ in trace.noted:
            for slot in slots if type(op) is Expression else ():
                if isinstance(array := trace.values.get(slot), GPUArray) and slot not in trace.inputs:
                    trace.values[slot] = array.copy()
        trace.isReplayable = False
        trace.run()


def _specOf(array: Any) -> Spec:
    """What a user's module has given need not be a device array, and then has no type yet."""
    return Spec(array.shape, array.dtype) if isinstance(array, GPUArray) else Spec(np.shape(array), None)  # type: ignore[arg-type]


def _valuesOf(item: Any) -> Any:
    return item.values if type(item) is Array else item
