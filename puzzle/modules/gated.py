"""Activations that multiply x by a smooth gate. Their derivatives need the input, not the output."""

from typing import ClassVar

from puzzle.modules.pointwise import PointwiseModule
from puzzle.ops.activation import Activate
from puzzle.plan.trace import Array


class GatedActivation(PointwiseModule):
    _rereadsInput = False
    _gate: ClassVar[str]

    def __init__(self, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return Activate(self._gate)(x)


class Gelu(GatedActivation):
    """y = x * P(Z < x) for a standard normal Z: the exact form, with erf. In place, it keeps a copy of x."""

    _gate = "gelu"


class SiLU(GatedActivation):
    """y = x * sigmoid(x). In place, it keeps a copy of x."""

    _gate = "silu"
