from typing import Any

from puzzle.arguments import integer, wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.kernels.indexing import topK, topKBackward
from puzzle.kernels.rearrange import withSize
from puzzle.modules.layer import Layer
from puzzle.modules.transient import Transient


class KMaxPool(Layer):
    """The `topk` largest values along an axis, in ascending order. `indices` holds where they were."""

    indices: Any = Transient()
    _unreadByBackward = ("inData", "data")

    def __init__(self, topk: int, axis: int, name: str | None = None) -> None:
        super().__init__(name)
        self.topk, self.axis = wholeNumber(self, "topk", topk), integer(self, "axis", axis)

    def updateData(self, data: GPUArray) -> None:
        self.data, self.indices = topK(data, self.topk, self.axis)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = topKBackward(grad, self.indices, self._inShapes, self.axis)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        with self._blamed():
            result = withSize(shape, self.axis, self.topk)
        self._expect(shape[self.axis] >= self.topk, f"{result} or more along axis {self.axis}", shape)
        return result
