"""Judging one module or cost, in the best precision that it supports."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from puzzle.core.tolerance import tolerating
from puzzle.inspect.gradient_check.differences import Ladder, Outcome, compare
from puzzle.inspect.gradient_check.report import Verdict
from puzzle.inspect.gradient_check.subjects import BackwardFailure, Subject
from puzzle.kernels.dispatch import DOUBLE, SINGLE

FINE = Ladder((1e-6, 1e-7, 1e-8), tolerance=1e-5, proof=1e-5, agreement=0.02, negligible=1e-8, resolvesZero=False)
COARSE_TOLERANCE = 2e-3
GROSS_ERROR = 5e-2
JITTER = 1e-2

Outcomes = dict[str, Outcome]  # By the name of the tensors.
Opener = Callable[[np.dtype], AbstractContextManager[Subject]]


def coarseLadder(h: float, proof: float) -> Ladder:
    """Steps that outlast float32's rounding."""
    steps = (h, h / 3, 3 * h, h / 10, 10 * h)
    return Ladder(steps, COARSE_TOLERANCE, proof, agreement=0.25, negligible=1e-2, resolvesZero=True)


def judge(openSubject: Opener, coarse: Ladder, tryDouble: bool, rng: np.random.Generator) -> tuple[np.dtype, Outcomes]:
    """Code written for float32 alone may raise in float64, or quietly compute nonsense, as when it keeps
    views of variables that were then converted. So a gross failure in float64 must show in float32 too.
    """
    double = None
    if tryDouble:
        with tolerating(), openSubject(DOUBLE) as subject:
            subject.backward(np.ones_like(subject.forward()))
            if all(dtype == DOUBLE for dtype in subject.outputTypes):
                double = _judgeGroups(subject, [FINE, coarse], rng)
    if double is not None and all(outcome.verdict.passes or outcome.error < GROSS_ERROR for outcome in double.values()):
        return DOUBLE, double

    try:
        with openSubject(SINGLE) as subject:
            single = _judgeGroups(subject, [coarse], rng)
    except MemoryError:
        raise
    except Exception as error:
        single = {"all": Outcome(Verdict.uncheckable, math.nan, f"alone it raises {type(error).__name__}: {error}")}
    if double is None or all(outcome.verdict == Verdict.ok for outcome in single.values()):
        return SINGLE, single
    return DOUBLE, double


def _judgeGroups(subject: Subject, ladders: list[Ladder], rng: np.random.Generator) -> Outcomes:
    outputs, obstacle = subject.forward(), ""
    if not np.isfinite(outputs).all():
        obstacle = "its output is not finite"
    elif not np.array_equal(outputs, subject.forward()):
        obstacle = "two runs on one input differ; draw random numbers from a generator that the module keeps"
    if obstacle:
        return dict.fromkeys(subject.groups, Outcome(Verdict.uncheckable, math.nan, obstacle))

    jitter(subject, rng)
    outcomes = {}
    for name, tensors in subject.groups.items() if outputs.size else ():
        try:
            outcome = compare(subject, tensors, ladders, rng)
            outcomes[name] = outcome._replace(note=subject.remarkOn(name)) if outcome.verdict.passes else outcome
        except BackwardFailure as failure:
            outcomes[name] = Outcome(Verdict.wrong, math.nan, str(failure))
    return outcomes


def jitter(subject: Subject, rng: np.random.Generator) -> None:
    """Real inputs often sit exactly on kinks, as a blank background does. Move off them if the module allows."""
    starts = [tensor.array.get() for tensor in subject.inputs]
    for tensor, start in zip(subject.inputs, starts, strict=True):
        tensor.array.set(start + JITTER * tensor.scale() * rng.standard_normal(start.shape))
    with tolerating():
        if np.isfinite(subject.forward()).all():
            return
    for tensor, start in zip(subject.inputs, starts, strict=True):
        tensor.array.set(start)
