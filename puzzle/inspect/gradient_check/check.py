"""What is checked, and in which order."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puzzle.containers import Container
from puzzle.core.arguments import realNumber
from puzzle.core.nesting import mapArrays
from puzzle.core.tolerance import tolerating
from puzzle.cost import Cost
from puzzle.errors import PuzzleError
from puzzle.inspect.gradient_check.agreement import OUTPUT, disagreements
from puzzle.inspect.gradient_check.judge import COARSE_TOLERANCE, GROSS_ERROR, Opener, coarseLadder, judge
from puzzle.inspect.gradient_check.planned import FusedStep, PlannedModule, StepFinder, StepSubject
from puzzle.inspect.gradient_check.report import GradientReport, ReportRow, Verdict
from puzzle.inspect.gradient_check.subjects import CostSubject, ModuleSubject, Subject, copyOf
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.modules import Module
from puzzle.modules.passes import capture, intercepting
from puzzle.modules.sandbox import Sandbox


def gradientCheck(mod: Module, data: Any, target: Any, cost: Cost, h: float = 1e-3) -> GradientReport:
    """Check the gradients of a net's inputs and variables, and of the cost, against finite differences.

    Each module is checked alone, in train mode, near the input that it gets from `data`; then each
    container as a whole. The work is in float64, or in float32 for a module that runs in nothing else,
    where `h` is the relative step. Then what a Trainer runs, the fused float32 plan on the tuned kernels, is held to
    those gradients: layer by layer, fused step by fused step, and as a whole. Frozen variables are skipped. The net,
    the cost and the random generators are left as they were.

    The report is true if all is well, prints as a table, and names the faulty module as its `culprit`.
    """
    if not isinstance(mod, Module) or not isinstance(cost, Cost):
        raise PuzzleError(f"gradientCheck: expected a module and a cost, got {mod!r} and {cost!r}")
    if not realNumber("gradientCheck", "h", h, below=0.1, error=PuzzleError):
        raise PuzzleError("gradientCheck: h must be above 0")
    # The arrays of one whole pass stay in place throughout, for the modules that read those of others.
    with Sandbox([*_within(mod), cost]), np.errstate(all="ignore"):
        checker = Checker(mod, data, target, cost, h)
        checker.checkModules()
        if all(row.passed for row in checker.rows):
            checker.checkPlan()
        checker.checkCost()
    return GradientReport(tuple(checker.rows))


class Checker:
    """Each check adds to `rows`. A container is checked only if all is well inside it, so the blame is exact."""

    def __init__(self, net: Module, data: Any, target: Any, cost: Cost, h: float) -> None:
        self._net, self._target, self._cost, self._h = net, target, cost, h
        self._modules, self._rng = _within(net), np.random.default_rng(0)
        self._labels = {id(x): f"{path or x.name or 'net'} ({type(x).__name__})" for path, x in net._walk()}
        self._inputs, self._pred = _runOnce(net, data, target, cost)
        self._reached = [module for module in _childrenFirst(net) if id(module) in self._inputs]
        self.rows: list[ReportRow] = []

    def checkModules(self) -> None:
        for module in self._reached:
            if all(row.passed for row in self._rowsOf(module)):
                self._judge(self._opener(module, ModuleSubject), module, self._bestType(module) == DOUBLE)

    def checkCost(self) -> None:
        @contextlib.contextmanager
        def openCost(dtype: np.dtype) -> Iterator[Subject]:
            with Sandbox([self._cost], shared=self._modules) as sandbox:
                yield CostSubject(sandbox, self._cost, self._pred, self._target, dtype)

        self._judge(openCost, None, tryDouble=True)

    def checkPlan(self) -> None:
        """Each layer on the tuned kernels; then each fused step; then the user's containers, and the whole."""
        for module in self._reached:
            if not isinstance(module, Container):
                self._holdModule(module, isInner=True)
        for step in self._fusedSteps():
            if all(row.passed for owner in step.owners for row in self._rowsOf(owner)):
                plain, fast = (self._stepOpener(step, fuses) for fuses in (False, True))
                others = ", ".join(self._labels.get(id(x), str(x)) for x in step.owners if x is not step.owners[0])
                how = f"as a Trainer runs it, fused with {others or 'its next op'}"
                self._hold(step.owners[0], plain, DOUBLE, fast, COARSE_TOLERANCE, how, "operands")
        for module in self._reached:
            isInner = module is not self._net
            isDue = not isInner or (isinstance(module, Container) and not module._hasStockWiring())
            if isDue and all(row.passed for row in self._rowsOf(module)):
                self._holdModule(module, isInner)

    def _judge(self, openSubject: Opener, module: Module | None, tryDouble: bool) -> None:
        # In float32 a whole net has kinks within any step, and only our own wiring is left to be wrong.
        proof = GROSS_ERROR if module is not None and module._hasStockWiring() else COARSE_TOLERANCE
        dtype, outcomes = judge(openSubject, coarseLadder(self._h, proof), tryDouble, self._rng)
        label = f"cost ({type(self._cost).__name__})" if module is None else self._labels[id(module)]
        for name, (verdict, error, note) in outcomes.items():
            self.rows.append(ReportRow(module, label, name, dtype.name, error, verdict, note))

    def _holdModule(self, module: Module, isInner: bool) -> None:
        plain, fast = self._opener(module, ModuleSubject), self._opener(module, PlannedModule, isInner=isInner)
        tolerance = GROSS_ERROR if isinstance(module, Container) else COARSE_TOLERANCE
        self._hold(module, plain, self._bestType(module), fast, tolerance, "as a Trainer runs it, on the tuned kernels")

    def _hold(
        self, module: Module, plain: Opener, exact: np.dtype, fast: Opener, tolerance: float, how: str, what: str = ""
    ) -> None:
        """Only a disagreement gets a row. So does an error, as a remark: a Trainer would raise it at once."""
        dtype = DOUBLE if module.calctype == np.float64 else SINGLE
        row = functools.partial(ReportRow, module, self._labels.get(id(module), str(module)))
        try:
            errors = disagreements(plain, exact, fast, dtype, tolerance, self._rng)
        except MemoryError:
            raise
        except Exception as error:
            note = f"but {how}, it raises {type(error).__name__}: {error}"
            self.rows.append(row("all", dtype.name, math.nan, Verdict.ok, note))
            return
        if OUTPUT in errors:
            errors, how = {"all": errors[OUTPUT]}, f"its output differs {how}"
        elif errors and what:
            errors = {what: max(errors.values())}
        self.rows += [row(name, dtype.name, error, Verdict.wrong, how) for name, error in errors.items()]

    def _fusedSteps(self) -> list[FusedStep]:
        finder = StepFinder()
        with tolerating(), Sandbox(self._modules):  # The check of the whole will tell of an error.
            finder.valuesOf(capture(self._net, mapArrays(copyOf, self._inputs[id(self._net)]), finder))
        return finder.found

    def _opener(self, module: Module, kind: Callable[..., Subject], **options: bool) -> Opener:
        @contextlib.contextmanager
        def openModule(dtype: np.dtype) -> Iterator[Subject]:
            with Sandbox(_within(module), shared=self._modules) as sandbox:
                yield kind(sandbox, module, self._inputs[id(module)], dtype, **options)

        return openModule

    def _stepOpener(self, step: FusedStep, fuses: bool) -> Opener:
        @contextlib.contextmanager
        def openStep(dtype: np.dtype) -> Iterator[Subject]:
            with Sandbox([]) as sandbox:
                yield StepSubject(sandbox, step, dtype, fuses)

        return openStep

    def _rowsOf(self, module: Module) -> list[ReportRow]:
        inside = set(map(id, _within(module)))
        return [row for row in self.rows if id(row.module) in inside]

    def _bestType(self, module: Module) -> np.dtype:
        return DOUBLE if all(row.precision == "float64" for row in self._rowsOf(module)) else SINGLE


def _within(module: Module) -> list[Module]:
    return [inner for _, inner in module._walk()]


def _childrenFirst(net: Module) -> list[Module]:
    modules = _within(net)
    return [x for x in modules if not isinstance(x, Container)] + [x for x in modules[::-1] if isinstance(x, Container)]


def _runOnce(net: Module, data: Any, target: Any, cost: Cost) -> tuple[dict[int, Any], Any]:
    """Run the net and the cost, forward and back. Returns each module's input by its id, and the prediction."""
    inputs: dict[int, Any] = {}

    def record(module: Module, updateData: Callable[[Any], None], given: Any) -> None:
        inputs[id(module)] = mapArrays(copyOf, given)
        updateData(given)

    net.trainMode()
    with intercepting(_within(net), "updateData", record):
        pred = mapArrays(copyOf, net(mapArrays(copyOf, data)))

    _, descent = cost(mapArrays(copyOf, pred), target)
    with tolerating():  # The checks will find out whose fault it is.
        net.backward(cost._gradientForNet(pred, descent))
    return {id(net): data} | inputs, pred
