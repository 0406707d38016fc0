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

from puzzle.gradient_check.report import Verdict
from puzzle.gradient_check.subjects import Subject, Tensor, rootMeanSquare

KINK_BEND = 30  # A smooth output bends by about the step, relative to its change; one at a kink by about 1.
NOISY_BEND = 0.3


class Ladder(NamedTuple):
    """Steps to try in turn, relative to each tensor's scale."""

    steps: tuple[float, ...]
    tolerance: float
    agreement: float  # How closely the errors at two steps must match to count.
    negligible: float  # Derivatives below this share of the output are lost in its rounding.
    resolvesZero: bool  # Whether outputs that do not move at all show that the derivative is zero.


class Outcome(NamedTuple):
    verdict: Verdict
    error: float


def compare(subject: Subject, tensors: list[Tensor], ladders: list[Ladder], rng: np.random.Generator) -> Outcome:
    """Try directions until two give the same verdict, so that one unlucky direction decides nothing."""
    outcomes: list[Outcome] = []
    while True:
        outcome = Direction(subject, tensors, rng).judge(ladders)
        for earlier in outcomes:
            if earlier.verdict == outcome.verdict:
                return max(earlier, outcome)
        outcomes.append(outcome)


class Direction:
    def __init__(self, subject: Subject, tensors: list[Tensor], rng: np.random.Generator) -> None:
        self._subject, self._tensors = subject, tensors
        self._starts = [tensor.array.get() for tensor in tensors]
        self._moves = [tensor.scale() * rng.standard_normal(tensor.array.shape, np.float32) for tensor in tensors]
        self._middle = subject.forward()
        self._weights = rng.standard_normal(self._middle.shape)

    def judge(self, ladders: list[Ladder]) -> Outcome:
        smallest = math.inf
        for ladder in ladders:
            previous = None
            for step in ladder.steps:
                errors, telling = self._errors(step, ladder)
                worst = float(np.abs(errors).max())
                if math.isnan(worst):
                    return Outcome(Verdict.wrong, worst)
                if worst <= ladder.tolerance:
                    return Outcome(Verdict.ok, worst)
                smallest = min(smallest, worst)
                if telling and previous is not None:
                    steady = np.abs(errors - previous) <= ladder.agreement * np.abs(errors)
                    if np.any(steady & (np.minimum(np.abs(errors), np.abs(previous)) > ladder.tolerance)):
                        return Outcome(Verdict.wrong, worst)
                previous = errors if telling else previous
        return Outcome(Verdict.unresolved, smallest)

    def _errors(self, step: float, ladder: Ladder) -> tuple[np.ndarray, bool]:
        """The signed relative errors under two sets of weights, and whether they stand out from the noise."""
        (ahead, upper), (behind, lower) = self._outputsAt(step), self._outputsAt(-step)
        deltas = [(high - low) / 2 for high, low in zip(upper, lower, strict=True)]
        change, bend = (ahead - behind) / 2, np.abs(ahead - 2 * self._middle + behind) / 2

        usable = np.isfinite(bend)
        if not usable.any():
            return np.full(2, math.inf), False
        change, bend = np.where(usable, change, 0), np.where(usable, bend, 0)
        kinked = bend > KINK_BEND * step * rootMeanSquare(change)
        if 2 * np.sum(change[kinked] ** 2) < np.sum(change**2):  # Leaving out most of the signal would hide faults.
            usable &= ~kinked
        change, bend = change * usable, bend * usable
        size = rootMeanSquare(change)
        telling = rootMeanSquare(bend) < NOISY_BEND * size if size else ladder.resolvesZero

        # Random weights see a fault in a few elements. Weights along the change add its terms up with
        # one sign, so they see a wrong factor far below the noise of a single output.
        errors = []
        for weights, order in ((self._weights * usable, 2), (change / (size or 1), 1)):
            self._subject.backward(weights)
            terms = [
                tensor.gradient().ravel() * delta.ravel() for tensor, delta in zip(self._tensors, deltas, strict=True)
            ]
            analytic = sum(float(term.sum(dtype=np.float64)) for term in terms)
            spread = math.hypot(*(rootMeanSquare(term) * math.sqrt(term.size) for term in terms))
            floor = ladder.negligible * step * np.linalg.norm(weights * self._middle, order)
            scale = max(float(np.linalg.norm(weights * change, order)), spread) + floor
            errors.append((analytic - weights @ change) / (scale or 1))
        return np.array(errors), telling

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
