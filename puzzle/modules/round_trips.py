"""Noticing values that leave a `forward` by `numpy.asarray` and come back, without their gradient.

NumPy gives no say in that conversion, and printing or plotting makes it too. So only the return is reported.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import hostWatcher
from puzzle.core.nesting import arraysIn
from puzzle.core.notices import warnOnce
from puzzle.plan.trace import Array, Trace

if TYPE_CHECKING:
    from puzzle.modules.module import Module

LOST = (
    "its forward seems to compute with values that went through plain NumPy, as by numpy.array([a, b]) or "
    "numpy.asarray(a), where their gradient is lost; use array or stack of puzzle.autodiff.numpy, or write a.get() "
    "there if no gradient is wanted"
)
SAMPLES = 4  # So many values do not recur by chance.


class RoundTrips:
    """The `hostWatcher` of one call of a `forward`."""

    __slots__ = ("_departed", "_hasEntries", "_module", "_outer", "_trace")

    def __init__(self, module: Module, trace: Trace) -> None:
        self._module, self._trace, self._outer = module, trace, hostWatcher.get()
        self._departed: list[tuple[int, np.dtype, np.ndarray]] = []  # Each slot, its mark, and samples of its values.
        self._hasEntries = False

    def marked(self, array: Array, values: np.ndarray) -> np.ndarray:
        """With a dtype object of their own, if they have a gradient. NumPy hands that on to most of its results."""
        trace = self._trace
        mayRunBackward = trace.forBackward and (trace.fuses or self._module.train)
        isTracked = array.trace is trace and array.slot in trace.tape.tracked
        if not (mayRunBackward and isTracked and values.dtype.kind == "f"):
            return values
        marks = [mark for _, mark, _ in self._departed if mark == values.dtype]
        values = values.view(marks[0] if marks else values.dtype.newbyteorder("="))
        self._departed.append((array.slot, values.dtype, _samplesOf(values)))
        return values

    def noteEntry(self, values: Any) -> None:
        """These come from the host."""
        if self._outer is not None:
            self._outer.noteEntry(values)
        if self._departed and isinstance(values, np.ndarray) and values.dtype.kind == "f":
            if self._isFlat(values):
                return
            self._hasEntries = True
            for _, mark, samples in self._departed:
                if values.dtype is mark or (len(samples) == SAMPLES and np.isin(samples, values).all()):
                    warnOnce(self._module, "round trip", LOST)

    def checkResult(self, result: Any) -> None:
        """Arithmetic may have removed all signs. Then it tells that weights lead to the host, but not to the result."""
        if self._departed:
            outputs = list(arraysIn(result))
            for array in outputs:
                self.noteEntry(array.values)
            if self._hasEntries:
                self._trace.run()
                if self._sourcesOf(slot for slot, *_ in self._departed) - self._sourcesOf(x.slot for x in outputs):
                    warnOnce(self._module, "round trip", LOST)

    def _isFlat(self, values: np.ndarray) -> bool:
        """A filled array, a mask or rounded values may have the mark too, but no slope to lose."""
        isFilled = values.size > 1 and np.all(values == values.flat[:1])
        hadFractions = any(len(samples) for *_, samples in self._departed)
        isRound = np.all(values == np.rint(values)) if hadFractions else np.all((values == 0) | (values == 1))
        return bool(isFilled or isRound)

    def _sourcesOf(self, slots: Iterable[int]) -> set[Any]:
        """The variables that their gradient would reach, and the slots of such inputs."""
        tape, reached, variables = self._trace.tape, set(slots), set[Any]()
        for record in reversed(tape.records):
            if not reached.isdisjoint(record.results):
                reached = reached.difference(record.results).union(record.operands)
                variables.update(record.saved.variables() if record.op is None else ())
        return variables | {tape.variables.get(slot, slot) for slot in reached & tape.tracked}


def _samplesOf(values: np.ndarray) -> np.ndarray:
    """Some that are not round numbers, which a constant might hold as well."""
    some = np.unique(np.nan_to_num(values.flat[:64], posinf=0, neginf=0))
    mantissas, _ = np.frexp(some)
    return some[np.flatnonzero(mantissas * 256 % 1)[:SAMPLES]]
