"""Comparing a backward pass with central differences along random directions.

Moving some tensors by +-delta changes the outputs by +-change. For any weights r on the outputs,
r . change must equal backward(r) . delta. Since r is chosen afterwards, outputs that crossed a kink can be
given no weight. A disagreement counts only if it stays the same at another step: rounding, curvature and
kinks all vary with the step, and a wrong gradient does not.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from puzzle.core.tolerance import tolerating
from puzzle.inspect.gradient_check.report import Verdict
from puzzle.inspect.gradient_check.subjects import (
    BackwardFailure,
    Move,
    Opener,
    Subject,
    Tensor,
    described,
    rootMeanSquare,
)
from puzzle.kernels.dispatch import DOUBLE, SINGLE

COARSE_TOLERANCE = 2e-3
GROSS_ERROR = 5e-2
KINK_BEND = 30  # A smooth output bends by about the step, relative to its change; one at a kink by about 1.
NOISY_BEND = 0.3
ROUNDING_ULPS = 4


class Ladder(NamedTuple):
    """Steps to try in turn, relative to each tensor's scale."""

    steps: tuple[float, ...]
    tolerance: float  # An error up to this passes,
    proof: float  # and one above this fails,
    agreement: float  # if the errors at two steps match this closely.
    negligible: float  # Derivatives below this share of the output are lost in its rounding.
    resolvesZero: bool  # Whether outputs that do not move at all show that the derivative is zero.


class Outcome(NamedTuple):
    verdict: Verdict
    error: float
    note: str = ""


Outcomes = dict[str, Outcome]  # By the name of the tensors.
FINE = Ladder((1e-6, 1e-7, 1e-8), tolerance=1e-5, proof=1e-5, agreement=0.02, negligible=1e-8, resolvesZero=False)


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

    with tolerating() as caught, openSubject(SINGLE) as subject:
        single = _judgeGroups(subject, [coarse], rng)
    if caught:
        single = {"all": Outcome(Verdict.uncheckable, math.nan, f"alone it raises {described(caught[0])}")}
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

    subject.jitter(rng)
    outcomes = {}
    for name, tensors in subject.groups.items() if outputs.size else ():
        try:
            outcome = _compare(subject, tensors, ladders, rng)
            outcomes[name] = outcome._replace(note=subject.remarkOn(name)) if outcome.verdict.passes else outcome
        except BackwardFailure as failure:
            outcomes[name] = Outcome(Verdict.wrong, math.nan, str(failure))
    return outcomes


def _compare(subject: Subject, tensors: list[Tensor], ladders: list[Ladder], rng: np.random.Generator) -> Outcome:
    """Try directions until two give the same verdict, so that one unlucky direction decides nothing."""
    outcomes: list[Outcome] = []
    while True:
        outcome = Direction(subject, tensors, rng, proportional=False).judge(ladders)
        if outcome.verdict in (Verdict.unresolved, Verdict.uncheckable):
            second = Direction(subject, tensors, rng, proportional=True).judge(ladders)
            outcome = second if second.verdict == Verdict.wrong or second.error < outcome.error else outcome
        for earlier in outcomes:
            if earlier.verdict == outcome.verdict:
                return max(earlier, outcome)
        outcomes.append(outcome)


class Direction:
    def __init__(self, subject: Subject, tensors: list[Tensor], rng: np.random.Generator, proportional: bool) -> None:
        self._subject, self._tensors, self._move = subject, tensors, Move(tensors, rng, proportional)
        self._middle = subject.forward()
        self._weights = rng.standard_normal(self._middle.shape)

        # A small output, such as the loss of a confident net, is often the difference of larger numbers.
        intermediate = min(1.0, max(tensor.scale() for tensor in tensors))
        self._rounding = ROUNDING_ULPS * np.finfo(subject.dtype).eps * np.maximum(np.abs(self._middle), intermediate)

    def judge(self, ladders: list[Ladder]) -> Outcome:
        smallest = math.inf
        for ladder in ladders:
            previous = np.full(2, np.nan)
            for step in ladder.steps:
                errors, telling = self._errors(step, ladder)
                worst = float(np.abs(errors).max())
                if math.isnan(worst):
                    return Outcome(Verdict.wrong, worst)
                if worst <= ladder.tolerance:
                    return Outcome(Verdict.ok, worst)
                smallest = min(smallest, worst)
                steady = telling & (np.abs(errors - previous) <= ladder.agreement * np.abs(errors))
                if np.any(steady & (np.minimum(np.abs(errors), np.abs(previous)) > ladder.proof)):
                    return Outcome(Verdict.wrong, worst)
                previous = np.where(telling, errors, previous)
        if smallest == math.inf:
            return Outcome(Verdict.uncheckable, smallest, "its output is not finite at any step")
        return Outcome(Verdict.unresolved, smallest)

    def _errors(self, step: float, ladder: Ladder) -> tuple[np.ndarray, np.ndarray]:
        """The signed relative errors under two sets of weights, and whether each stands out from the noise."""
        (ahead, upper), (behind, lower) = self._outputsAt(step), self._outputsAt(-step)
        deltas = [(high - low) / 2 for high, low in zip(upper, lower, strict=True)]
        change, bend = (ahead - behind) / 2, np.abs(ahead - 2 * self._middle + behind) / 2

        usable = np.isfinite(bend)
        if not usable.any():
            return np.full(2, math.inf), np.full(2, False)
        change, bend = np.where(usable, change, 0), np.where(usable, bend, 0)
        kinked = bend > KINK_BEND * step * rootMeanSquare(change)
        if 2 * np.sum(change[kinked] ** 2) < np.sum(change**2):  # Leaving out most of the signal would hide faults.
            usable &= ~kinked
        change, bend = change * usable, bend * usable
        size = rootMeanSquare(change)
        smooth = rootMeanSquare(bend) < NOISY_BEND * size if size else ladder.resolvesZero

        # Random weights see a fault in a few elements. Weights along the change add its terms up with
        # one sign, so they see a wrong factor far below the noise of a single output.
        errors, telling = [], []
        for weights, order in ((self._weights * usable, 2), (change / (size or 1), 1)):
            self._subject.backward(weights)
            terms = [
                tensor.gradient().ravel() * delta.ravel() for tensor, delta in zip(self._tensors, deltas, strict=True)
            ]
            analytic = sum(float(term.sum(dtype=np.float64)) for term in terms)
            spread = math.hypot(*(rootMeanSquare(term) * math.sqrt(term.size) for term in terms))
            floor = ladder.negligible * step * np.linalg.norm(weights * self._middle, order)
            scale = max(float(np.linalg.norm(weights * change, order)), spread) + floor
            mismatch = analytic - weights @ change
            errors.append(mismatch / (scale or 1))
            telling.append(smooth and abs(mismatch) > np.linalg.norm(weights * self._rounding))
        return np.array(errors), np.array(telling)

    def _outputsAt(self, step: float) -> tuple[np.ndarray, list[np.ndarray]]:
        """Also returns where the tensors went."""
        places = self._move.go(step)
        try:
            return self._subject.forward(), places
        finally:
            self._move.go(0)
