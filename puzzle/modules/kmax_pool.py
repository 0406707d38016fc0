from typing import Any

from puzzle.core.arguments import integer, wholeNumber
from puzzle.core.array import Shape
from puzzle.modules.layer import SingleOpLayer
from puzzle.modules.transient import Transient
from puzzle.ops.arrange import TopK


class KMaxPool(SingleOpLayer):
    """The `topk` largest values along an axis, in ascending order. `indices` holds where they were."""

    indices: Any = Transient()

    def __init__(self, topk: int, axis: int, name: str | None = None) -> None:
        super().__init__(name)
        self.topk, self.axis = wholeNumber(self, "topk", topk), integer(self, "axis", axis)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        result: Shape = super().dataShapeFrom(shape)
        self._expect(shape[self.axis] >= self.topk, f"{result} or more along axis {self.axis}", shape)
        return result

    def _op(self, shape: Shape) -> TopK:
        return TopK(self.topk, self.axis)
