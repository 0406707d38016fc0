"""Indexing by arrays on a GPU, without a wait.

Indices are checked on the host, so a gather would have to read them back. Most follow from a step's inputs and shapes
alone. The host works those out for itself at every step, and the GPU is left with a lookup that a graph can hold.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray, to_gpu
from puzzle.core.devices import CPU
from puzzle.core.host_copy import hostValues
from puzzle.kernels.dispatch import portableKernels
from puzzle.ops.algebra import elementwise, structure
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.indexing import gather, positions
from puzzle.ops.algebra.recipe import GIVEN
from puzzle.ops.arrange import LookUp, Reshape
from puzzle.ops.op import Op, currentTrace
from puzzle.plan.notes import Note, Noted, Role

if TYPE_CHECKING:
    from puzzle.plan.trace import Trace

LARGEST_ON_HOST = 1 << 20  # Elements. A wait costs less than work on more.
# The rows that may give floats. The GPU rounds any other in its own way, so what it derives from the same floats,
# such as the weights of an interpolation, might not suit the host's indices.
EXACT = {structure.astype, structure.broadcastTo, structure.concatenate, structure.copy, structure.pick}
EXACT |= {structure.reshape, structure.transpose, elementwise.atLeast, elementwise.atMost, elementwise.where}
EXACT |= {elementwise.ceil, elementwise.floor, elementwise.rint}


class UnknownError(Exception):
    """Only the GPU can work a value out."""


def asLookUp(trace: Trace, onHost: HostValues, op: Op, operands: Sequence[Any]) -> Any:
    """The result, if the op is a gather whose indices the host can find, and they are in range; else None."""
    if type(op) is not Expression or op.recipe[-1][0] is not gather or set(op.recipe[:-1]) != {GIVEN}:
        return None
    x, *parts = (operands[place] for place in op.recipe[-1][2])
    sizes, rest = x.shape[: len(parts)], x.shape[len(parts) :]
    if any(part.dtype.kind not in "iu" or 0 in part.shape for part in parts) or 0 in x.shape:
        return None
    if math.prod(np.broadcast_shapes(*(part.shape for part in parts))) > LARGEST_ON_HOST:
        return None
    try:
        indices = [onHost.of(trace, part) for part in parts]
    except (UnknownError, RecursionError):  # The second follows from a chain of hundreds of ops.
        return None
    if any(int(part.min()) < -size or int(part.max()) >= size for part, size in zip(indices, sizes, strict=True)):
        return None  # The gather says what is wrong.

    places = np.asarray(np.ravel_multi_index([part.astype(np.int64) for part in indices], sizes, mode="wrap"))
    table = trace.apply(Reshape((-1, math.prod(rest))), [x])
    rows, shape = trace.apply(LookUp(), [places.ravel(), table]), (*places.shape, *rest)
    return trace.apply(Reshape(shape and (-1, *shape[1:])), [rows])


class HostValues:
    """Runs pending ops of a trace on the CPU, as far as they only compute with its inputs.

    It lasts from one gather to the next, so that each op is looked at once. To hold the trace would make a cycle.
    """

    _notesSeen: int
    _givenSeen: int

    def __init__(self) -> None:
        self._start([])

    def of(self, trace: Trace, operand: Any) -> np.ndarray:
        if isinstance(operand, np.ndarray):
            return operand
        if isinstance(operand, GPUArray):
            return hostValues(operand)
        if operand.trace is not trace or operand.values is not None:
            return self.of(trace, operand.read())
        if self._notes is not trace._notes:  # It has run since.
            self._start(trace._notes)
        for note in self._notes[self._notesSeen :]:
            self._makers.update(dict.fromkeys(note.noted[2], note.noted))
            for slot, role in note.given:
                self._given[slot], self._givenSeen = (self._givenSeen, role), self._givenSeen + 1
        self._notesSeen = len(self._notes)
        return self._ofSlot(trace, operand.slot)

    def _start(self, notes: list[Note]) -> None:
        self._notes, self._notesSeen, self._givenSeen = notes, 0, 0
        self._makers: dict[int, Noted] = {}
        self._given: dict[int, tuple[int, Role]] = {}  # With each one's place among the trace's given operands.
        self._found: dict[int, np.ndarray] = {}

    def _ofSlot(self, trace: Trace, slot: int) -> np.ndarray:
        if slot not in self._found:
            (shape, dtype), (place, role) = trace.specs[slot], self._given.get(slot, (0, Role.PENDING))
            if math.prod(shape) > LARGEST_ON_HOST or (role is Role.STATE and dtype.kind == "f"):
                raise UnknownError
            if role is Role.PENDING:
                self._found[slot] = self._computed(trace, slot)
            else:
                given = trace._given[place]
                self._found[slot] = hostValues(given) if isinstance(given, GPUArray) else np.asarray(given, float)
        return self._found[slot]

    def _computed(self, trace: Trace, slot: int) -> np.ndarray:
        (op, operands, *_), (shape, dtype) = self._makers.get(slot, (None, ())), trace.specs[slot]
        if isinstance(op, Expression):
            if (row := op.recipe[-1][0]) is positions:  # Its operand only lends a shape.
                return np.arange(*shape)
            if dtype.kind == "f" and row not in EXACT:
                raise UnknownError
        elif not isinstance(op, Reshape | LookUp):
            raise UnknownError
        values, token = [self._ofSlot(trace, operand) for operand in operands], currentTrace.set(None)
        try:
            with CPU, portableKernels():
                result: np.ndarray = op.forward(*map(to_gpu, values))[0].get()
        finally:
            currentTrace.reset(token)
        return result
