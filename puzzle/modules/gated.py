"""Activations that multiply x by a smooth gate. Their derivatives need the input, not the output."""

import math
from typing import Any, ClassVar

from puzzle.device.array import GPUArray
from puzzle.kernels.formula import Value, erf, exp
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.modules.pointwise import PointwiseModule
from puzzle.modules.transient import Transient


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


class GatedActivation(PointwiseModule):
    _input: Any = Transient()
    _unreadByBackward = ("inData", "data")
    _forward: ClassVar[ElementwiseKernel]
    _backward: ClassVar[ElementwiseKernel]

    def __init__(self, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self._setInplace(inplace)

    def updateData(self, data: GPUArray) -> None:
        self._input = data.copy() if self.inplace else data
        self.data = self._apply(self._forward, None, data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._apply(self._backward, None, grad, self._input)


class Gelu(GatedActivation):
    """y = x * P(Z < x) for a standard normal Z: the exact form, with erf. In place, it keeps a copy of x."""

    _forward, _backward = geluForward, geluBackward


class SiLU(GatedActivation):
    """y = x * sigmoid(x). In place, it keeps a copy of x."""

    _forward, _backward = siluForward, siluBackward
