"""The reverse pass: each step's backward in turn, with shared gradients summed and unwanted ones skipped."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, allocate, numbersIn, upload
from puzzle.core.nesting import pin, unpinned
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.portable import asType
from puzzle.kernels.rearrange import Piece, assembled
from puzzle.kernels.sums import LONGEST_RUN
from puzzle.kernels.vector import add, addAll
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.op import Target, currentTrace, mayOverwrite
from puzzle.plan.fuse import Slots
from puzzle.variable import Variable


class Record:
    """A step that has run. Its `op` is an `Op`; or None for a module that ran as a whole, whose call is `saved`."""

    __slots__ = ("givesList", "op", "operands", "owners", "results", "saved", "shown")

    def __init__(self, op: Any, operands: Slots, results: Slots, owners: list[Any], saved: Any = None) -> None:
        self.op, self.operands, self.results, self.owners, self.saved = op, operands, results, owners, saved
        self.givesList = op is None
        self.shown: dict[str, Any] = {}

    def show(self, operand: Any, result: Any, isOnlyOp: bool) -> None:
        """Until its backward pass, give the layer those of its attributes that are kept for that anyway."""
        owner, kept = self.owners[0], self.saved._asdict() if hasattr(self.saved, "_asdict") else {}
        if owner is not None and not owner._hasUsersForward:
            ends = {"inData": operand, "data": result} if isOnlyOp else {}
            self.shown = {name: x for name, x in ends.items() if any(x is item for item in kept.values())}
            self.shown |= {name: x for name, x in kept.items() if name in owner._transients}
            vars(owner).update(self.shown)


class Tape:
    """All that backward needs of a forward pass. A gradient can flow to the `tracked` slots."""

    def __init__(self) -> None:
        self.specs: list[Any] = [None]
        self.records: list[Record] = []
        self.tracked: set[int] = set()
        self.variables: dict[int, Variable] = {}
        self.learners: list[Variable] = []  # Also those that no op has read.
        self._guarded: list[tuple[Any, GPUArray, int | None]] = []

    def add(self, record: Record) -> None:
        isWhole = record.op is None
        if isWhole or (record.op._passesGradient and not self.tracked.isdisjoint(record.operands)):
            results = [slot for slot in record.results if isWhole or self.specs[slot][1].kind == "f"]
            self.tracked.update(results)
            self.records += [record] * bool(results or isWhole)

    def guard(self, owner: Any, output: GPUArray) -> None:
        """Code outside the plan gets this output, which backward may need intact."""
        if owner is not None and owner._readsOutput:
            self._guarded.append((owner, output, output.version))

    def checkGuarded(self) -> None:
        while self._guarded:
            owner, output, version = self._guarded.pop()
            owner._checkIntact(output, version)

    def onDevice(self, values: Any, slot: int) -> GPUArray:
        """What a user's code has given for a slot, in its type."""
        dtype = self.specs[slot][1] or np.dtype(np.float32)
        if isinstance(values, GPUArray):
            return asType(values, dtype)
        return upload(numbersIn("a pass", values, ArrayError), dtype)


class Reverse:
    """One pass over a tape. If it `learns`, each variable's gradient becomes momentum * old + scale * new, once.

    The gradients of the `wanted` inputs are left for `gradientOf`. If it `spends` the tape, it frees arrays as it goes.
    """

    def __init__(
        self, tape: Tape, wanted: Iterable[int], learns: bool, scale: float, momentum: float, spends: bool = False
    ) -> None:
        self._tape, self._learns, self._scale, self._momentum, self._spends = tape, learns, scale, momentum, spends
        self._variables = {slot: var for slot, var in tape.variables.items() if learns and _hasGradient(var)}
        self._wanted = {*wanted, *self._variables}
        self._terms: dict[int, list[Any]] = {}
        self._written: set[Variable] = set()
        self.fresh: dict[Variable, GPUArray] = {}  # The latest term of each variable's gradient, where an op gave one.
        self.owner: Any = None  # The module whose step is running, or has failed.
        self.around: Callable[[Record, Callable[[], None]], None] | None = None  # To time each step.

    def seed(self, slot: int, gradient: Any) -> None:
        pin(gradient)
        self._terms.setdefault(slot, []).append(gradient)

    def run(self) -> None:
        steps, wanted = [], self._wanted
        for record in self._tape.records:
            if not wanted.isdisjoint(record.operands) or record.op is None:
                wanted.update(self._tape.tracked.intersection(record.results))
                steps.append(record)
        if self._spends:
            self._tape.records = []

        token = currentTrace.set(None)
        try:
            while steps:
                record = steps.pop()
                self.owner = record.owners[0]
                step = self._throughModule if record.op is None else self._throughOp
                step(record) if self.around is None else self.around(record, lambda: step(record))  # noqa: B023
        finally:
            currentTrace.reset(token)

        for slot in self._variables.keys() & self._terms.keys():  # A variable that is itself an output, say.
            var = self._variables[slot]
            Target(var.grad, self._scale, self._momentumFor([var])).put(self.gradientOf(slot))
        for var in self._tape.learners if self._learns and self._momentum != 1 else ():
            if var not in self._written and _hasGradient(var):
                self._written.add(var)
                var._scaleGradient(self._momentum)

    def hasGradient(self, slot: int) -> bool:
        return slot in self._terms

    def gradientOf(self, slot: int) -> Any:
        """The sum of its terms, which it takes away; zeros if it has none."""
        terms, (shape, dtype) = self._terms.pop(slot, []), self._tape.specs[slot]
        if Piece in map(type, terms):
            terms = _withPiecesAssembled(terms, dtype)
        if len(terms) < 2:
            return terms[0] if terms else allocate(shape, dtype or np.dtype(np.float32)).fill(0)
        arrays = [x if isinstance(x, GPUArray) else self._tape.onDevice(x, slot) for x in terms]
        arrays = [x for x in arrays if x.dtype.kind == "f"] or arrays  # Others are zeros that stand in, for indices.
        spare = next(filter(mayOverwrite, arrays), None)
        if spare is not None and len(arrays) == 2 and arrays[0].dtype == arrays[1].dtype and spare.dtype.kind == "f":
            return add(*arrays, out=spare)
        return addAll(arrays)

    def _throughOp(self, record: Record) -> None:
        op, owner = record.op, record.owners[0]
        isIdle = type(op) is Expression and self._terms.keys().isdisjoint(record.results)
        if isIdle and self._variables.keys().isdisjoint(record.operands):  # It has only served an argmax, say.
            return
        dy = [self._admitted(record, slot) for slot in record.results]
        dy = dy if op._builtIn else unpinned(dy)  # A user's code may write to what others share.
        targets = self._targetsOf(record)
        try:
            op.backward(record.saved, dy if record.givesList else dy[0], *targets)
        except ArrayError as error:
            raise ModuleError(f"{owner}: {error}") from error

        for name in record.shown:
            vars(owner).pop(name, None)

        seen = set()
        for place, (slot, target) in enumerate(zip(record.operands, targets, strict=True)):
            if target is None:
                continue
            if slot in self._variables and target.array is self._variables[slot].grad:
                if target.gradient is not None:
                    self.fresh[self._variables[slot]] = target.gradient
                elif place not in op.blendsInto:
                    raise ModuleError(f"{owner}: {type(op).__name__}.backward has put no gradient for operand {place}")
                continue
            gradient = target.gradient if target.array is None else target.array
            if not op._builtIn:
                gradient = self._checked(record, place, gradient)
            if gradient is not None:
                array = gradient.values if type(gradient) is Piece else gradient
                if array._storage in seen or not op._builtIn:
                    pin(array)
                seen.add(array._storage)
                self._terms.setdefault(slot, []).append(gradient)

    def _targetsOf(self, record: Record) -> list[Target | None]:
        """A variable's gradient is blended where it lies, unless the op does so for a computed operand too."""
        slots, blended = record.operands, record.op.blendsInto
        isDirect = all(slots[n] in self._variables or slots[n] not in self._wanted for n in blended)
        direct = {
            x: self._variables[x]
            for n, x in enumerate(slots)
            if x in self._variables and (isDirect or n not in blended)
        }
        momentum = self._momentumFor([direct[x] for x in slots if x in direct])  # One may be there twice.
        targets: list[Target | None] = []
        for place, slot in enumerate(slots):
            if slot in direct:
                targets.append(Target(direct[slot].grad, self._scale, momentum))
            elif slot in self._wanted:
                targets.append(Target(allocate(*self._tape.specs[slot]) if place in blended else None))
            else:
                targets.append(None)
        return targets

    def _throughModule(self, record: Record) -> None:
        call = record.saved
        gradients = [self.gradientOf(slot) for slot in record.results]
        updGrad = call.needsUpdGrad or not self._wanted.isdisjoint(record.operands)
        momentum = self._momentumFor(filter(_hasGradient, call.variables())) if self._learns else 1.0
        found = call.backward(gradients, updGrad, self._learns, self._scale, momentum)
        for slot, gradient in zip(record.operands, found, strict=False):
            if slot in self._wanted:
                self._terms.setdefault(slot, []).append(gradient)

    def _momentumFor(self, variables: Iterable[Variable]) -> float:
        """One for all the variables of a step. If any has had its own already, the others get theirs now."""
        variables = list(variables)
        untouched = set(variables) - self._written
        self._written |= untouched
        if len(untouched) == len(variables) or self._momentum == 1:
            return self._momentum
        for var in untouched:
            var._scaleGradient(self._momentum)
        return 1.0

    def _admitted(self, record: Record, slot: int) -> GPUArray:
        """A user's module or cost may give a gradient of any kind."""
        gradient, (shape, dtype) = self.gradientOf(slot), self._tape.specs[slot]
        if (
            isinstance(gradient, GPUArray)
            and gradient.shape == shape
            and (gradient.dtype == dtype or dtype.kind != "f")
        ):
            return gradient
        owner = record.owners[-1]
        owner._outShapes = shape
        admitted: GPUArray = owner._checkGradient(gradient)
        return admitted

    def _checked(self, record: Record, place: int, gradient: Any) -> GPUArray:
        slot = record.operands[place]
        shape = self._tape.specs[slot][0]
        if gradient is None or np.shape(gradient) != shape:
            got = None if gradient is None else np.shape(gradient)
            duty = f"{type(record.op).__name__}.backward must put a gradient of shape {shape} for operand {place}"
            raise ModuleError(f"{record.owners[0]}: {duty}, got {got}")
        return self._tape.onDevice(gradient, slot)


def _withPiecesAssembled(terms: list[Any], dtype: np.dtype) -> list[Any]:
    """They go onto a whole term, if one may be written to. So many are added at most as do not drift."""
    pieces, wholes = [x for x in terms if type(x) is Piece], [x for x in terms if type(x) is not Piece]
    first, *others = (pieces[start : start + LONGEST_RUN] for start in range(0, len(pieces), LONGEST_RUN))
    spare = next((x for x in wholes if isinstance(x, GPUArray) and x.dtype == dtype and mayOverwrite(x)), None)
    return [*(x for x in wholes if x is not spare), assembled(first, spare), *map(assembled, others)]


def _hasGradient(var: Variable) -> bool:
    return var.grad is not None and not var.frozen
