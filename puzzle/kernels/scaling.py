"""Dynamic loss scaling. All of its state stays on the device, so that no step waits to learn of an overflow."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from puzzle.core.array import GPUArray, to_gpu, upload
from puzzle.core.devices import CPU, currentDevice
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.formula import Value, maximum, minimum, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import emptyLike
from puzzle.kernels.vector import multiply, sumOfSquares

FIRST_SCALE = 2.0**15
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 2.0**40
STEPS_TO_DOUBLE = 1000

# During backward, the factor that gradients carry: a module that adds a term of its own must apply it too.
lossScale = ContextVar[GPUArray | float]("lossScale", default=1.0)
# During an update, 0 if it must change nothing.
stepCounts = ContextVar[GPUArray | None]("stepCounts", default=None)


@elementwise
def isFinite(x: Value) -> Value:
    return abs(x) < math.inf


@elementwise
def unscaled(gradient: Value, scale: Value, finite: Value) -> Value:
    return where(finite, gradient / scale, 0)


@elementwise
def plusUnscaled(earlier: Value, gradient: Value, scale: Value, finite: Value) -> Value:
    return earlier + where(finite, gradient / scale, 0)


@elementwise
def adapted(scale: Value, streak: Value, skipped: Value, finite: Value) -> tuple[Value, Value, Value]:
    streak = where(finite, streak + 1, 0)
    grows = streak >= STEPS_TO_DOUBLE
    scale = scale * where(finite, where(grows, 2, 1), 0.5)
    return minimum(maximum(scale, SMALLEST_SCALE), LARGEST_SCALE), where(grows, 0, streak), skipped + 1 - finite


class LossScaler:
    """The scale halves after each step whose gradients overflow, and doubles after a long run without one."""

    def __init__(self) -> None:
        starts = FIRST_SCALE, 0, 0  # They stay on the host until a step shows which device is meant.
        self.scale, self._streak, self.skipped = (upload(np.array(start), SINGLE, device=CPU) for start in starts)

    @property
    def state(self) -> tuple[GPUArray, ...]:
        return self.scale, self._streak, self.skipped

    def scaled(self, gradient: GPUArray, dtype: np.dtype) -> GPUArray:
        return multiply(gradient, self.scale, out=emptyLike(gradient, dtype))

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        if self.scale.device is not currentDevice():
            self.scale, self._streak, self.skipped = map(to_gpu, self.state)
        token = lossScale.set(self.scale)
        try:
            yield
        finally:
            lossScale.reset(token)

    @contextlib.contextmanager
    def update(self, scaled: Sequence[GPUArray], gradients: Sequence[GPUArray], accumulates: bool) -> Iterator[None]:
        """Set or add the true gradients. After an overflow they are zeros, and the built-in rules change nothing."""
        finite = isFinite(sumOfSquares(scaled)).astype(np.float32)
        for source, gradient in zip(scaled, gradients, strict=True):
            if accumulates:
                plusUnscaled(gradient, source, self.scale, finite, out=gradient)
            else:
                unscaled(source, self.scale, finite, out=gradient)
        adapted(*self.state, finite, out=self.state)

        token = stepCounts.set(finite)
        try:
            yield
        finally:
            stepCounts.reset(token)
