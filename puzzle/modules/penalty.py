from enum import StrEnum

from puzzle.core.arguments import oneOf, realNumber
from puzzle.core.array import Shape
from puzzle.kernels.scaling import lossScale
from puzzle.modules.pointwise import SameShapeModule
from puzzle.ops.pointwise import Penalize
from puzzle.plan.trace import Array


class PenaltyMode(StrEnum):
    """What `Penalty` charges for: the sum of |x|, or half the sum of x^2."""

    l1 = "l1"
    l2 = "l2"


class Penalty(SameShapeModule):
    """y = x, with a gradient as if the error also had weight / N times the sum of |x|, or of x^2 / 2.

    The reported error does not include that term, so `gradientCheck` leaves it out.
    """

    gradUsesOutData = True
    movesData = True
    _readsOutput = True
    _rereadsInput = False

    def __init__(self, mode: PenaltyMode | str = "l1", weight: float = 1e-2, name: str | None = None) -> None:
        super().__init__(name)
        self.mode = oneOf(self, "mode", mode, PenaltyMode)
        self.weight = realNumber(self, "weight", weight)

    def forward(self, x: Array) -> Array:
        return Penalize(self.mode != PenaltyMode.l1)(x, -self.weight / max(len(x), 1), lossScale.get())

    def _checkShape(self, shape: Shape) -> None:
        self._expect(len(shape) > 0, "(N, ...)", shape)
