"""Comparing a backward pass with central differences along random directions.

Moving some tensors by +-delta changes the outputs by +-change. For any weights r on the outputs,
r . change must equal backward(r) . delta. Since r is chosen afterwards, outputs that crossed a kink can be
given no weight. A disagreement counts only if it stays the same at another step: rounding, curvature and
kinks all vary with the step, and a wrong gradient does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from puzzle.inspect.gradient_check.report import Verdict
from puzzle.inspect.gradient_check.subjects import Subject, Tensor, rootMeanSquare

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


def compare(subject: Subject, tensors: list[Tensor], ladders: list[Ladder], rng: np.random.Generator) -> Outcome:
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
    """Moves all elements alike; or, if `proportional`, each by its own size, so that none changes its sign."""

    def __init__(self, subject: Subject, tensors: list[Tensor], rng: np.random.Generator, proportional: bool) -> None:
        self._subject, self._tensors = subject, tensors
        self._starts = [tensor.array.get() for tensor in tensors]
        sizes: Sequence[np.ndarray | float] = self._starts if proportional else [tensor.scale() for tensor in tensors]
        self._moves = [
            size * rng.standard_normal(start.shape, np.float32) for size, start in zip(sizes, self._starts, strict=True)
        ]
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
        """Also returns where the tensors went, which rounding may have made other than intended."""
        moved = [start + start.dtype.type(step) * move for start, move in zip(self._starts, self._moves, strict=True)]
        for tensor, values in zip(self._tensors, moved, strict=True):
            tensor.array.set(values)
        try:
            return self._subject.forward(), moved
        finally:
            for tensor, start in zip(self._tensors, self._starts, strict=True):
                tensor.array.set(start)
