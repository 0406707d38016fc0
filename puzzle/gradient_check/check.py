"""What is checked, and in which order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puzzle.arguments import realNumber
from puzzle.containers import Container, Graph, Parallel, Sequential
from puzzle.cost import Cost
from puzzle.errors import PuzzleError
from puzzle.gradient_check.judge import COARSE_TOLERANCE, GROSS_ERROR, Opener, coarseLadder, judge
from puzzle.gradient_check.report import GradientReport, ReportRow
from puzzle.gradient_check.sandbox import Sandbox
from puzzle.gradient_check.subjects import CostSubject, ModuleSubject, Subject, copyOf
from puzzle.modules import Module
from puzzle.nesting import mapArrays
from puzzle.tolerance import tolerating


def gradientCheck(mod: Module, data: Any, target: Any, cost: Cost, h: float = 1e-3) -> GradientReport:
    """Check the gradients of a net's inputs and variables, and of the cost, against finite differences.

    Each module is checked alone, in train mode, near the input that it gets from `data`; then each
    container as a whole. The work is in float64, or in float32 for a module that runs in nothing else,
    where `h` is the relative step. Frozen variables are skipped. The net, the cost and the random
    generators are left as they were.

    The report is true if all is well, prints as a table, and names the faulty module as its `culprit`.
    """
    if not isinstance(mod, Module) or not isinstance(cost, Cost):
        raise PuzzleError(f"gradientCheck: expected a module and a cost, got {mod!r} and {cost!r}")
    if not realNumber("gradientCheck", "h", h, below=0.1, error=PuzzleError):
        raise PuzzleError("gradientCheck: h must be above 0")
    modules, rng = _within(mod), np.random.default_rng(0)
    rows: list[ReportRow] = []

    @contextlib.contextmanager
    def openModule(module: Module, dtype: np.dtype) -> Iterator[Subject]:
        with Sandbox(_within(module), shared=modules) as sandbox:
            yield ModuleSubject(sandbox, module, inputs[id(module)], dtype)

    @contextlib.contextmanager
    def openCost(dtype: np.dtype) -> Iterator[Subject]:
        with Sandbox([cost], shared=modules) as sandbox:
            yield CostSubject(sandbox, cost, pred, target, dtype)

    def check(openSubject: Opener, module: Module | None, label: str, tryDouble: bool = True) -> None:
        # In float32 a whole net has kinks within any step, and only our own wiring is left to be wrong.
        proof = GROSS_ERROR if _hasStockWiring(module) else COARSE_TOLERANCE
        dtype, outcomes = judge(openSubject, coarseLadder(h, proof), tryDouble, rng)
        for name, (verdict, error, note) in outcomes.items():
            rows.append(ReportRow(module, label, name, dtype.name, error, verdict, note))

    # The arrays of one whole pass stay in place throughout, for the modules that read those of others.
    with Sandbox([*modules, cost]), np.errstate(all="ignore"):
        inputs, pred = _runOnce(mod, data, target, cost)
        for path, module in _childrenFirst(mod):
            inside = set(map(id, _within(module)))
            below = [row for row in rows if id(row.module) in inside]
            if id(module) in inputs and all(row.passed for row in below):
                label = f"{path or module.name or 'net'} ({type(module).__name__})"
                allDouble = all(row.precision == "float64" for row in below)
                check(functools.partial(openModule, module), module, label, allDouble)
        check(openCost, None, f"cost ({type(cost).__name__})")
    return GradientReport(tuple(rows))


def _within(module: Module) -> list[Module]:
    return [inner for _, inner in module._walk()]


def _childrenFirst(net: Module) -> list[tuple[str, Module]]:
    modules = list(net._walk())
    containers = [entry for entry in reversed(modules) if isinstance(entry[1], Container)]
    return [entry for entry in modules if not isinstance(entry[1], Container)] + containers


def _hasStockWiring(module: Module | None) -> bool:
    cls = type(module)
    return any(
        issubclass(cls, stock) and (cls.updateData, cls.backward) == (stock.updateData, stock.backward)
        for stock in (Graph, Parallel, Sequential)
    )


def _runOnce(net: Module, data: Any, target: Any, cost: Cost) -> tuple[dict[int, Any], Any]:
    """Run the net and the cost, forward and back. Returns each module's input by its id, and the prediction."""
    inputs: dict[int, Any] = {}
    recording = True

    def record(module: Module, updateData: Callable[[Any], None], given: Any) -> None:
        if recording:
            inputs[id(module)] = mapArrays(copyOf, given)
        updateData(given)

    net.trainMode()
    for module in _within(net):
        vars(module)["updateData"] = functools.partial(record, module, module.updateData)
    pred = mapArrays(copyOf, net(mapArrays(copyOf, data)))
    recording = False

    _, descent = cost(mapArrays(copyOf, pred), target)
    with tolerating():  # The checks will find out whose fault it is.
        net.backward(cost._gradientForNet(pred, descent))
    return {id(net): data} | inputs, pred
