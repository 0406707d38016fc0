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
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.indexing import gather, positions
from puzzle.ops.algebra.recipe import GIVEN
from puzzle.ops.arrange import LookUp, Reshape
from puzzle.ops.op import Op, currentTrace
from puzzle.plan.notes import Role

if TYPE_CHECKING:
    from puzzle.plan.trace import Trace

LARGEST_ON_HOST = 1 << 20  # Elements. A wait costs less than work on more.


class UnknownError(Exception):
    """Only the GPU can work a value out."""


def asLookUp(trace: Trace, op: Op, operands: Sequence[Any]) -> Any:
    """The result, if the op is a gather whose indices the host can find, and they are in range; else None."""
    if type(op) is not Expression or op.recipe[-1][0] is not gather or set(op.recipe[:-1]) != {GIVEN}:
        return None
    x, *parts = (operands[place] for place in op.recipe[-1][2])
    sizes, rest = x.shape[: len(parts)], x.shape[len(parts) :]
    if any(part.dtype.kind not in "iu" or 0 in part.shape for part in parts) or 0 in x.shape:
        return None
    try:
        indices = list(map(HostValues(trace).of, parts))
    except UnknownError:
        return None
    if any(int(part.min()) < -size or int(part.max()) >= size for part, size in zip(indices, sizes, strict=True)):
        return None  # The gather says what is wrong.

    places = np.asarray(np.ravel_multi_index([part.astype(np.int64) for part in indices], sizes, mode="wrap"))
    table = trace.apply(Reshape((-1, math.prod(rest))), [x])
    rows, shape = trace.apply(LookUp(), [places.ravel(), table]), (*places.shape, *rest)
    return trace.apply(Reshape(shape and (-1, *shape[1:])), [rows])


class HostValues:
    """Runs pending ops of a trace on the CPU, as far as they only compute with its inputs."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._given = trace, trace.givenValues()
        self._makers = {results[0]: (op, operands) for op, operands, results, _ in trace.noted if results}
        self._state = {slot for note in trace._notes for slot, role in note.given if role is Role.STATE}
        self._found: dict[int, np.ndarray] = {}

    def of(self, operand: Any) -> np.ndarray:
        if isinstance(operand, np.ndarray):
            return operand
        if isinstance(operand, GPUArray):
            return hostValues(operand)
        isPending = operand.trace is self._trace and operand.values is None
        return self._ofSlot(operand.slot) if isPending else self.of(operand.read())

    def _ofSlot(self, slot: int) -> np.ndarray:
        if slot not in self._found:
            shape, dtype = self._trace.specs[slot]
            if math.prod(shape) > LARGEST_ON_HOST or (slot in self._state and dtype.kind == "f"):
                raise UnknownError
            if slot in self._given:
                given = self._given[slot]
                self._found[slot] = hostValues(given) if isinstance(given, GPUArray) else np.asarray(given, float)
            else:
                self._found[slot] = self._computed(slot)
        return self._found[slot]

    def _computed(self, slot: int) -> np.ndarray:
        op, operands = self._makers.get(slot, (None, ()))
        if not isinstance(op, Expression | Reshape | LookUp):
            raise UnknownError
        if type(op) is Expression and op.recipe[-1][0] is positions:  # Its operand only lends a shape.
            return np.arange(*self._trace.specs[slot][0])
        values, token = list(map(self._ofSlot, operands)), currentTrace.set(None)
        try:
            with CPU, portableKernels():
                result: np.ndarray = op.forward(*map(to_gpu, values))[0].get()
        finally:
            currentTrace.reset(token)
        return result
