"""What is checked, and in which order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.containers import Container
from puzzle.core.arguments import realNumber
from puzzle.core.nesting import mapArrays
from puzzle.core.tolerance import tolerating
from puzzle.cost import Cost
from puzzle.errors import PuzzleError
from puzzle.inspect.gradient_check.agreement import OUTPUT, FusedStep, PlannedModule, StepFinder, disagreements
from puzzle.inspect.gradient_check.differences import COARSE_TOLERANCE, GROSS_ERROR, coarseLadder, judge
from puzzle.inspect.gradient_check.report import GradientReport, ReportRow, Verdict
from puzzle.inspect.gradient_check.subjects import CostSubject, ModuleSubject, Opener, copyOf, described, within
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
    with Sandbox([*within(mod), cost]), np.errstate(all="ignore"):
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
        self._modules, self._rng = within(net), np.random.default_rng(0)
        self._labels = {id(x): f"{path or x.name or 'net'} ({type(x).__name__})" for path, x in net._walk()}
        self._inputs, self._pred = _runOnce(net, data, target, cost)
        self._reached = [module for module in _childrenFirst(net) if id(module) in self._inputs]
        self.rows: list[ReportRow] = []

    def checkModules(self) -> None:
        for module in self._reached:
            if self._hasPassed(module):
                opener = ModuleSubject.opener(within(module), self._modules, module, self._inputs[id(module)])
                self._judge(opener, module, self._bestType(module) == DOUBLE)

    def checkCost(self) -> None:
        self._judge(CostSubject.opener([self._cost], self._modules, self._cost, self._pred, self._target), None, True)

    def checkPlan(self) -> None:
        """Each layer on the tuned kernels; then each fused step; then the user's containers, and the whole."""
        for module in self._reached:
            if not isinstance(module, Container):
                self._hold(module, self._inputs[id(module)])
        finder = StepFinder()
        with tolerating(), Sandbox(self._modules):  # The check of the whole will tell of an error.
            finder.valuesOf(capture(self._net, mapArrays(copyOf, self._inputs[id(self._net)]), finder))
        for step in finder.found:
            if all(map(self._hasPassed, step.owners)):
                self._hold(step, step.inputs)
        for module in self._reached:
            isDue = module is self._net or (isinstance(module, Container) and not module._hasStockWiring())
            if isDue and self._hasPassed(module):
                self._hold(module, self._inputs[id(module)], isInner=module is not self._net)

    def _judge(self, openSubject: Opener, module: Module | None, tryDouble: bool) -> None:
        # In float32 a whole net has kinks within any step, and only our own wiring is left to be wrong.
        proof = GROSS_ERROR if module is not None and module._hasStockWiring() else COARSE_TOLERANCE
        dtype, outcomes = judge(openSubject, coarseLadder(self._h, proof), tryDouble, self._rng)
        label = f"cost ({type(self._cost).__name__})" if module is None else self._labelOf(module)
        for name, (verdict, error, note) in outcomes.items():
            self.rows.append(ReportRow(module, label, name, dtype.name, error, verdict, note))

    def _hold(self, module: Module, data: Any, isInner: bool = True) -> None:
        """Hold its planned passes to its plain ones. Only a disagreement gets a row, or an error as a remark."""
        blamed, how = module, "as a Trainer runs it, on the tuned kernels"
        if isinstance(module, FusedStep):
            blamed = module.owners[0]
            others = ", ".join(self._labelOf(x) for x in module.owners if x is not blamed)
            how = f"as a Trainer runs it, fused with {others or 'its next op'}"
        arguments = within(module), self._modules, module, data
        plain, fast = ModuleSubject.opener(*arguments), PlannedModule.opener(*arguments, isInner)
        dtype = DOUBLE if blamed.calctype == np.float64 else SINGLE
        tolerance = GROSS_ERROR if isinstance(module, Container) else COARSE_TOLERANCE
        row = functools.partial(ReportRow, blamed, self._labelOf(blamed))
        with tolerating() as caught:
            errors = disagreements(plain, self._bestType(module), fast, dtype, tolerance, self._rng)
        if caught:  # A Trainer would raise it at once.
            self.rows.append(
                row("all", dtype.name, math.nan, Verdict.ok, f"but {how}, it raises {described(caught[0])}")
            )
            return
        if OUTPUT in errors:
            errors, how = {"all": errors[OUTPUT]}, f"its output differs {how}"
        elif errors and blamed is not module:
            errors = {"operands": max(errors.values())}
        self.rows += [row(name, dtype.name, error, Verdict.wrong, how) for name, error in errors.items()]

    def _labelOf(self, module: Module) -> str:
        return self._labels.get(id(module), str(module))

    def _rowsOf(self, module: Module) -> list[ReportRow]:
        inside = set(map(id, within(module)))
        return [row for row in self.rows if id(row.module) in inside]

    def _hasPassed(self, module: Module) -> bool:
        return all(row.passed for row in self._rowsOf(module))

    def _bestType(self, module: Module) -> np.dtype:
        return DOUBLE if all(row.precision == "float64" for row in self._rowsOf(module)) else SINGLE


def _childrenFirst(net: Module) -> list[Module]:
    modules = within(net)
    return [x for x in modules if not isinstance(x, Container)] + [x for x in modules[::-1] if isinstance(x, Container)]


def _runOnce(net: Module, data: Any, target: Any, cost: Cost) -> tuple[dict[int, Any], Any]:
    """Run the net and the cost, forward and back. Returns each module's input by its id, and the prediction."""
    inputs: dict[int, Any] = {}

    def record(module: Module, updateData: Callable[[Any], None], given: Any) -> None:
        inputs[id(module)] = mapArrays(copyOf, given)
        updateData(given)

    net.trainMode()
    with intercepting(within(net), "updateData", record):
        pred = mapArrays(copyOf, net(mapArrays(copyOf, data)))

    _, descent = cost(mapArrays(copyOf, pred), target)
    with tolerating():  # The checks will find out whose fault it is.
        net.backward(cost._gradientForNet(pred, descent))
    return {id(net): data} | inputs, pred
