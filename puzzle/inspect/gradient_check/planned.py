"""Modules and fused steps as functions of plain arrays, run as a Trainer runs them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.nesting import mapArrays
from puzzle.inspect.gradient_check.subjects import ModuleSubject, Subject, asOutputs, copyOf, withFloatsAs
from puzzle.modules import Module
from puzzle.modules.passes import backwardThrough, capture
from puzzle.modules.sandbox import Sandbox
from puzzle.plan.fuse import Slots, Step
from puzzle.plan.reverse import Record, Reverse
from puzzle.plan.trace import NUMBER, Array, Noted, Trace
from puzzle.variable import Variable

STALE = 1.0  # Stands for the last step's gradient, which this one must replace.


class PlannedModule(ModuleSubject):
    """Unless it `isInner`, nothing wants its input's gradient, and its first layer may take another kernel."""

    def __init__(self, sandbox: Sandbox, module: Module, data: Any, dtype: np.dtype, isInner: bool) -> None:
        super().__init__(sandbox, module, data, dtype)
        self._isInner = isInner
        if not isInner:
            self.groups.pop("input", None)

    def _call(self, data: Any) -> Any:
        self._trace = trace = Trace()
        self._inputGradient = []

        def asVariable(array: Any) -> Any:
            """A Trainer's backward pass gives only the gradients of variables."""
            if not self._isInner or not isinstance(array, GPUArray) or array.dtype.kind != "f":
                self._inputGradient.append(array)
                return array
            stand = trace.input(array, isTracked=True)
            trace.tape.variables[stand.slot] = var = Variable(array, grad=array.copy().fill(0))
            self._inputGradient.append(var.grad)
            return stand

        self._result = capture(self._module, mapArrays(asVariable, data), trace)
        return trace.valuesOf(self._result)

    def _pull(self, weights: np.ndarray) -> None:
        trace = self._trace
        for var in self._module.getVarTable():
            if var._learns and var.grad is not None:
                var.grad.fill(0 if trace.leavesGradients else STALE)
        gradient = asOutputs(weights, trace.valuesOf(self._result))
        backwardThrough(self._module, trace, self._result, gradient, float(trace.leavesGradients))


class FusedStep(NamedTuple):
    """The ops that a plan has run as one, the modules that applied them, and their operands by slot."""

    members: list[Noted]
    owners: list[Module]
    operands: dict[int, Any]
    tracked: list[int]
    results: Slots


class StepFinder(Trace):
    """It keeps the fused steps that a gradient will pass through."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[FusedStep] = []
        self._members: dict[Slots, list[Noted]] = {}

    def plan(self) -> tuple[list[tuple[Step, Slots]], dict[int, Array]]:
        steps, live = super().plan()
        self._members = {step.results: [self.noted[place] for place in step.members] for step, _ in steps}
        return steps, live

    def _forward(self, record: Record, operands: list[Any]) -> list[GPUArray]:
        members, values = self._members[record.results], dict(zip(record.operands, operands, strict=True))
        if len(members) > 1 and (tracked := [slot for slot in values if slot in self.tape.tracked]):
            values |= {slot: float(x) for slot, x in values.items() if self.specs[slot] is NUMBER}
            self.found.append(FusedStep(members, record.owners, values, tracked, record.results))
        return super()._forward(record, operands)


class StepSubject(Subject):
    """A step's members, one by one or, if it `fuses`, as one."""

    def __init__(self, sandbox: Sandbox, step: FusedStep, dtype: np.dtype, fuses: bool) -> None:
        super().__init__(sandbox, [step.operands[slot] for slot in step.tracked], dtype)
        self._step, self._fuses = step, fuses

    def _run(self, data: Any) -> Any:
        self._trace = trace = Trace(fuses=self._fuses)
        trace.owner = self._step.owners[0]
        given = {slot: trace.input(x, isTracked=True) for slot, x in zip(self._step.tracked, data, strict=True)}
        self._slots = [stand.slot for stand in given.values()]
        self._results = self._apply(given)
        return trace.valuesOf(self._results)

    def _apply(self, tracked: dict[int, Array]) -> list[Array]:
        """A method of its own, so that the values between the members are gone by the time that they run."""
        given: dict[int, Any] = dict(tracked)
        for slot, operand in self._step.operands.items():
            if slot not in given:
                given[slot] = copyOf(withFloatsAs(self.dtype, operand)) if isinstance(operand, GPUArray) else operand
        for op, operands, slots, _ in self._step.members:
            result = self._trace.apply(op, [given.get(slot) for slot in operands])
            given.update(zip(slots, result if isinstance(result, list) else [result], strict=True))
        return [given[slot] for slot in self._step.results]

    def _pull(self, weights: np.ndarray) -> None:
        reverse = Reverse(self._trace.tape, self._slots, True, 1.0, 0.0)
        gradients = asOutputs(weights, self._trace.valuesOf(self._results))
        for result, gradient in zip(self._results, gradients, strict=True):
            reverse.seed(result.slot, gradient)
        reverse.run()
        self._inputGradient = list(map(reverse.gradientOf, self._slots))
