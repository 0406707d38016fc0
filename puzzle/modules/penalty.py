from enum import StrEnum

from puzzle.arguments import oneOf, realNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.kernels.formula import Value, sign
from puzzle.kernels.fused import elementwise
from puzzle.kernels.scaling import lossScale
from puzzle.modules.pointwise import SameShapeModule


class PenaltyMode(StrEnum):
    """What `Penalty` charges for: the sum of |x|, or half the sum of x^2."""

    l1 = "l1"
    l2 = "l2"


@elementwise
def addSign(g: Value, x: Value, factor: Value, scale: Value) -> Value:
    return g + sign(x) * factor * scale


@elementwise
def addValue(g: Value, x: Value, factor: Value, scale: Value) -> Value:
    return g + factor * scale * x


class Penalty(SameShapeModule):
    """y = x, with a gradient as if the error also had weight / N times the sum of |x|, or of x^2 / 2.

    The reported error does not include that term, so `gradientCheck` leaves it out.
    """

    gradUsesOutData = True
    movesData = True
    _readsOutput = True

    def __init__(self, mode: PenaltyMode | str = "l1", weight: float = 1e-2, name: str | None = None) -> None:
        super().__init__(name)
        self.mode = oneOf(self, "mode", mode, PenaltyMode)
        self.weight = realNumber(self, "weight", weight)

    def updateData(self, data: GPUArray) -> None:
        self.data = data

    def updateGrad(self, grad: GPUArray) -> None:
        rule = addSign if self.mode == PenaltyMode.l1 else addValue
        self.grad = rule(grad, self.data, -self.weight / max(len(grad), 1), lossScale.get())

    def _checkShape(self, shape: Shape) -> None:
        self._expect(len(shape) > 0, "(N, ...)", shape)
