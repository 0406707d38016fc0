"""Holding a fast way to compute outputs and gradients to a plain one, which finite differences have checked.

Rounding may put the two on different sides of a kink, so outputs near one get no weight. It may also be amplified, as
in a deep net; the plain way shows how far, when all its operands are nudged, and when it runs in float32 itself. A
disagreement counts only if it is well above both, and comes again on other numbers.
"""

from __future__ import annotations

import numpy as np

from puzzle.inspect.gradient_check.differences import KINK_BEND, ROUNDING_ULPS
from puzzle.inspect.gradient_check.judge import Opener, jitter
from puzzle.inspect.gradient_check.subjects import Subject, rootMeanSquare
from puzzle.kernels.dispatch import portableKernels

KINK_REACH = 1e-4  # Relative to a tensor's scale, as is the next.
NUDGE = 1e-5  # Above the rounding of the least exact kernels, Winograd's.
MARGIN = 5  # Of a disagreement over what a nudge does.
NEGLIGIBLE = 1e-2  # Gradients that move the outputs by less than this share are measured against it instead.
CHAOS = 0.1  # Noise above this bounds nothing.
ATTEMPTS = 4
OUTPUT = "output"

Errors = dict[str, float]  # Relative, by the name of the tensor.


class Expectation:
    """What the plain way gives at one point, for one set of weights on the outputs."""

    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        jitter(subject, rng)
        self._tensors = tensors = subject.tensors()
        self._inputs = [tensor.array.get() for tensor in subject.inputs]
        self._starts = [tensor.array.get() for tensor in tensors]
        self._scales = [tensor.scale() for tensor in tensors]
        self._moves = [rng.standard_normal(start.shape, np.float32) for start in self._starts]

        ahead, behind, self.outputs = (self._outputsAt(subject, step) for step in (KINK_REACH, -KINK_REACH, 0))
        bend, rounding = np.abs(ahead - 2 * self.outputs + behind), np.finfo(subject.dtype).eps * np.abs(ahead)
        kinked = bend > KINK_BEND * KINK_REACH * rootMeanSquare(ahead - behind) + ROUNDING_ULPS * rounding
        self.weights = rng.standard_normal(self.outputs.shape) * (~kinked | (2 * kinked.sum() > kinked.size))
        subject.backward(self.weights)
        self._gradients = {tensor.name: tensor.gradient().copy() for tensor in tensors}

        self._outputsAt(subject, NUDGE)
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

    def _outputsAt(self, subject: Subject, step: float) -> np.ndarray:
        for tensor, start, scale, move in zip(self._tensors, self._starts, self._scales, self._moves, strict=True):
            tensor.array.set(start + start.dtype.type(step * scale) * move)
        return subject.forward()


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
