"""Activations that multiply x by a gate or a slope. Their derivatives need the input, not the output."""

import math
from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels.broadcast import slopeBelowZero, slopeGradient
from puzzle.kernels.formula import Value, erf, exp
from puzzle.kernels.fused import elementwise
from puzzle.ops.op import Op, Target


def normalCdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@elementwise
def geluForward(x: Value) -> Value:
    return x * normalCdf(x)


@elementwise
def geluBackward(g: Value, x: Value) -> Value:
    return g * (normalCdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


@elementwise
def siluForward(x: Value) -> Value:
    return x / (1 + exp(-x))


@elementwise
def siluBackward(g: Value, x: Value) -> Value:
    gate = 1 / (1 + exp(-x))
    return g * gate * (1 + x * (1 - gate))


GATES = {"gelu": (geluForward, geluBackward), "silu": (siluForward, siluBackward)}


class InputSaved(NamedTuple):
    x: GPUArray


class Gate(Op):
    """One of the `GATES`."""

    kind: str

    def forward(self, x: GPUArray) -> tuple[GPUArray, InputSaved]:
        return GATES[self.kind][0](x), InputSaved(x)

    def backward(self, saved: InputSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(GATES[self.kind][1](dy, saved.x))


class SlopeBelowZero(Op):
    """y = x where x > 0, and elsewhere x times the slope of its map, or the one slope of all."""

    def forward(self, x: GPUArray, slopes: GPUArray) -> tuple[GPUArray, tuple[GPUArray, GPUArray]]:
        return slopeBelowZero(x, x, slopes), (x, slopes)

    def backward(
        self, saved: tuple[GPUArray, GPUArray], dy: GPUArray, dx: Target | None, dslopes: Target | None
    ) -> None:
        x, slopes = saved
        if dx is not None:
            dx.put(slopeBelowZero(dy, x, slopes))
        if dslopes is not None:
            dslopes.put(slopeGradient(dy, x, slopes.size == 1).reshape(slopes.shape))
