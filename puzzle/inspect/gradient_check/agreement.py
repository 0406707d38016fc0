"""Holding a fast way to compute outputs and gradients to a plain one, which finite differences have checked.

Rounding may put the two on different sides of a kink, so outputs near one get no weight. It may also be amplified, as
in a deep net; the plain way shows how far, when all its operands are nudged, and when it runs in float32 itself. A
disagreement counts only if it is well above both, and comes again on other numbers.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.inspect.gradient_check.differences import KINK_BEND, ROUNDING_ULPS
from puzzle.inspect.gradient_check.subjects import (
    ModuleSubject,
    Move,
    Opener,
    Subject,
    asOutputs,
    copyOf,
    rootMeanSquare,
    withFloatsAs,
)
from puzzle.kernels.dispatch import portableKernels
from puzzle.modules import Module
from puzzle.modules.passes import backwardThrough, capture
from puzzle.modules.sandbox import Sandbox
from puzzle.plan.fuse import Slots
from puzzle.plan.notes import NUMBER, Noted
from puzzle.plan.reverse import Record
from puzzle.plan.trace import Array, Plan, Trace
from puzzle.variable import Variable

STALE = 1.0  # Stands for the last step's gradient, which this one must replace.
KINK_REACH = 1e-4  # Relative to a tensor's scale, as is the next.
NUDGE = 1e-5  # Above the rounding of the least exact kernels, Winograd's.
MARGIN = 5  # Of a disagreement over what a nudge does.
NEGLIGIBLE = 1e-2  # Gradients that move the outputs by less than this share are measured against it instead.
CHAOS = 0.1  # Noise above this bounds nothing.
ATTEMPTS = 4
OUTPUT = "output"

Errors = dict[str, float]  # Relative, by the name of the tensor.


class PlannedModule(ModuleSubject):
    """As a Trainer runs it. Unless it `isInner` its input needs no gradient, which may change the first kernel."""

    def __init__(self, sandbox: Sandbox, dtype: np.dtype, module: Module, data: Any, isInner: bool) -> None:
        super().__init__(sandbox, dtype, module, data)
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


class FusedStep(Module):
    """The ops that a plan has run as one, as a module whose `inputs` are those operands that get a gradient."""

    _takesLists = True

    def __init__(self, members: list[Noted], record: Record, operands: dict[int, Any], tracked: list[int]) -> None:
        super().__init__()
        self.owners, self.inputs = record.owners, [operands.pop(slot) for slot in tracked]
        self._members, self._others, self._tracked, self._results = members, operands, tracked, record.results

    def forward(self, inputs: list[Array]) -> list[Array]:
        given: dict[int, Any] = dict(zip(self._tracked, inputs, strict=True))
        for slot, x in self._others.items():
            given[slot] = copyOf(withFloatsAs(np.dtype(self.calctype), x)) if isinstance(x, GPUArray) else x
        for op, operands, slots, _ in self._members:
            given.update(zip(slots, arraysIn(op(*map(given.get, operands))), strict=True))
        return [given[slot] for slot in self._results]


class StepFinder(Trace):
    """It keeps the fused steps that a gradient will pass through."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[FusedStep] = []
        self._members: dict[Slots, list[Noted]] = {}

    def _planFor(self, noted: tuple[Noted, ...], live: Iterable[int]) -> Plan:
        steps = super()._planFor(noted, live)
        self._members = {step.results: [noted[place] for place in step.members] for step, _ in steps}
        return steps

    def _forward(self, record: Record, operands: list[Any]) -> list[GPUArray]:
        members, values = self._members[record.results], dict(zip(record.operands, operands, strict=True))
        if len(members) > 1 and (tracked := [slot for slot in values if slot in self.tape.tracked]):
            values |= {slot: float(x) for slot, x in values.items() if self.specs[slot] is NUMBER}
            self.found.append(FusedStep(members, record, values, tracked))
        return super()._forward(record, operands)


class Expectation:
    """What the plain way gives at one point, for one set of weights on the outputs."""

    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        subject.jitter(rng)
        self._inputs = [tensor.array.get() for tensor in subject.inputs]
        move = Move(subject.tensors(), rng)

        def outputsAt(step: float) -> np.ndarray:
            move.go(step)
            return subject.forward()

        ahead, behind, self.outputs = map(outputsAt, (KINK_REACH, -KINK_REACH, 0))
        bend, rounding = np.abs(ahead - 2 * self.outputs + behind), np.finfo(subject.dtype).eps * np.abs(ahead)
        kinked = bend > KINK_BEND * KINK_REACH * rootMeanSquare(ahead - behind) + ROUNDING_ULPS * rounding
        self.weights = rng.standard_normal(self.outputs.shape) * (~kinked | (2 * kinked.sum() > kinked.size))
        subject.backward(self.weights)
        self._gradients = {tensor.name: tensor.gradient().copy() for tensor in subject.tensors()}

        move.go(NUDGE)
        self.noise = self._errorsOf(subject)

    def errorsAtStart(self, openSubject: Opener, dtype: np.dtype) -> Errors:
        with openSubject(dtype) as subject:
            for tensor, values in zip(subject.inputs, self._inputs, strict=True):
                tensor.array.set(values)
            return self._errorsOf(subject)

    def _errorsOf(self, subject: Subject) -> Errors:
        outputs = subject.forward()
        errors = {OUTPUT: rootMeanSquare(outputs - self.outputs) / (rootMeanSquare(self.outputs) or 1)}
        subject.backward(self.weights)
        floor = NEGLIGIBLE * np.linalg.norm(self.weights * self.outputs)
        for tensor in subject.tensors():
            expected = self._gradients[tensor.name]
            size = np.linalg.norm(expected) + floor / tensor.scale()
            errors[tensor.name] = float(np.linalg.norm(tensor.gradient() - expected) / (size or 1))
        return errors


def disagreements(
    openPlain: Opener, exact: np.dtype, openFast: Opener, dtype: np.dtype, tolerance: float, rng: np.random.Generator
) -> Errors:
    """The errors that every attempt has found, of the fast way in `dtype` against the plain one in `exact`."""
    lasting: Errors = {}
    for attempt in range(ATTEMPTS):
        with portableKernels(), openPlain(exact) as plain:
            expected = Expectation(plain, rng)
        found = _beyond(expected.errorsAtStart(openFast, dtype), tolerance, expected.noise)
        if found and dtype != exact:  # Terms that cancel leave a rounding error that no nudge shows.
            with portableKernels():
                found = _beyond(found, tolerance, expected.errorsAtStart(openPlain, dtype))
        lasting = {name: min(x, lasting.get(name, x)) for name, x in found.items() if name in lasting or not attempt}
        if not lasting:
            break
    return lasting


def _beyond(errors: Errors, tolerance: float, noise: Errors) -> Errors:
    return {
        name: error
        for name, error in errors.items()
        if max(noise[name], noise[OUTPUT]) < CHAOS and not error <= tolerance + MARGIN * noise[name]
    }
