"""The order of the checks, and the choice of precision for each."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.arguments import realNumber
from puzzle.containers import Container
from puzzle.cost import Cost
from puzzle.errors import PuzzleError
from puzzle.gradient_check.differences import Ladder, Outcome, compare
from puzzle.gradient_check.report import GradientReport, ReportRow, Verdict
from puzzle.gradient_check.sandbox import Sandbox
from puzzle.gradient_check.subjects import BackwardFailure, CostSubject, ModuleSubject, Subject, copyOf, rootMeanSquare
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.modules import Module
from puzzle.nesting import mapArrays

FINE = Ladder((1e-6, 1e-7, 1e-8), tolerance=1e-5, agreement=0.02, negligible=1e-8, resolvesZero=False)
COARSE_TOLERANCE = 2e-3
# In float32 a whole net has kinks within any step that outlasts rounding. Faults of wiring are gross.
COARSE_CONTAINER_TOLERANCE = 5e-2
JITTER = 1e-2

Judged = tuple[str, Outcome, str]  # The tensors' name, the outcome and a note.
SubjectMaker = Callable[[Sandbox, np.dtype], Subject]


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
    inputs, pred = _recordInputs(mod, data, target, cost)
    rng = np.random.default_rng(0)

    def check(objects: list[Any], makeSubject: SubjectMaker, module: Module | None, label: str) -> list[ReportRow]:
        tolerance = COARSE_CONTAINER_TOLERANCE if isinstance(module, Container) else COARSE_TOLERANCE
        coarse = Ladder(
            (h, h / 3, 3 * h, h / 10, 10 * h), tolerance, agreement=0.25, negligible=1e-2, resolvesZero=True
        )
        with np.errstate(all="ignore"):
            dtype, results = _judgeInBestType(objects, makeSubject, coarse, rng)
        return [ReportRow(module, label, name, dtype.name, o.error, o.verdict, note) for name, o, note in results]

    rows: list[ReportRow] = []
    for path, module in _childrenFirst(mod):
        inside = [inner for _, inner in module._walk()]
        failed = {id(row.module) for row in rows if not row.passed}
        if id(module) in inputs and not any(id(inner) in failed for inner in inside):
            make = functools.partial(_moduleSubject, module, inputs[id(module)])
            rows += check(inside, make, module, f"{path or module.name or 'net'} ({type(module).__name__})")

    label = f"cost ({type(cost).__name__})"
    rows += check([cost], lambda sandbox, dtype: CostSubject(sandbox, cost, pred, target, dtype), None, label)
    return GradientReport(tuple(rows))


def _moduleSubject(module: Module, data: Any, sandbox: Sandbox, dtype: np.dtype) -> Subject:
    return ModuleSubject(sandbox, module, data, dtype)


def _childrenFirst(net: Module) -> list[tuple[str, Module]]:
    modules = list(net._walk())
    containers = [entry for entry in reversed(modules) if isinstance(entry[1], Container)]
    return [entry for entry in modules if not isinstance(entry[1], Container)] + containers


def _recordInputs(net: Module, data: Any, target: Any, cost: Cost) -> tuple[dict[int, Any], Any]:
    """Run the net and the cost once. Returns each module's input by its id, and the prediction."""
    inputs: dict[int, Any] = {}
    modules = [module for _, module in net._walk()]

    def record(module: Module, updateData: Callable[[Any], None], given: Any) -> None:
        inputs.setdefault(id(module), mapArrays(copyOf, given))
        updateData(given)

    with Sandbox([*modules, cost]):
        net.trainMode()
        for module in modules:
            vars(module)["updateData"] = functools.partial(record, module, module.updateData)
        pred = mapArrays(copyOf, net(mapArrays(copyOf, data)))
        cost(mapArrays(copyOf, pred), target)
    inputs.setdefault(id(net), data)
    return inputs, pred


def _judgeInBestType(
    objects: list[Any], makeSubject: SubjectMaker, coarse: Ladder, rng: np.random.Generator
) -> tuple[np.dtype, list[Judged]]:
    """float64 is trusted if it runs, comes out as float64, and agrees with float32 wherever that runs."""
    single = None
    with contextlib.suppress(Exception), Sandbox(objects) as sandbox:
        single = makeSubject(sandbox, SINGLE).forward()

    try:
        with Sandbox(objects) as sandbox:
            subject = makeSubject(sandbox, DOUBLE)
            double = subject.forward()
            agrees = single is None or not rootMeanSquare(double - single) > 1e-2 * rootMeanSquare(double)
            if agrees and all(dtype == DOUBLE for dtype in subject.outputTypes):
                subject.backward(np.ones_like(double))
                return DOUBLE, _judge(subject, [FINE, coarse], rng)
    except Exception:
        if single is None:
            raise

    with Sandbox(objects) as sandbox:
        return SINGLE, _judge(makeSubject(sandbox, SINGLE), [coarse], rng)


def _judge(subject: Subject, ladders: list[Ladder], rng: np.random.Generator) -> list[Judged]:
    outputs, obstacle = subject.forward(), ""
    if not np.isfinite(outputs).all():
        obstacle = "its output is not finite"
    elif not np.array_equal(outputs, subject.forward()):
        obstacle = "two runs on one input differ; draw random numbers from a generator that the module keeps"
    if obstacle:
        return [(name, Outcome(Verdict.uncheckable, math.nan), obstacle) for name in subject.groups]

    _jitter(subject, rng)
    results = []
    for name, tensors in subject.groups.items() if outputs.size else ():
        try:
            results.append((name, compare(subject, tensors, ladders, rng), ""))
        except BackwardFailure as failure:
            results.append((name, Outcome(Verdict.wrong, math.nan), str(failure)))
    return results


def _jitter(subject: Subject, rng: np.random.Generator) -> None:
    """Real inputs often sit exactly on kinks, as a blank background does. Move off them if the module allows."""
    starts = [tensor.array.get() for tensor in subject.inputs]
    for tensor, start in zip(subject.inputs, starts, strict=True):
        tensor.array.set(start + JITTER * tensor.scale() * rng.standard_normal(start.shape))
    with contextlib.suppress(Exception):
        if np.isfinite(subject.forward()).all():
            return
    for tensor, start in zip(subject.inputs, starts, strict=True):
        tensor.array.set(start)
