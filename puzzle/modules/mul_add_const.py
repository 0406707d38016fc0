from puzzle.core.arguments import anyNumber
from puzzle.modules.pointwise import PointwiseModule
from puzzle.ops.pointwise import Affine
from puzzle.plan.trace import Array


class MulAddConst(PointwiseModule):
    """y = a * x + b, for two fixed numbers."""

    _rereadsInput = False

    def __init__(self, a: float = 1.0, b: float = 0.0, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.a, self.b = anyNumber(self, "a", a), anyNumber(self, "b", b)
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return Affine()(x, self.a, self.b)
