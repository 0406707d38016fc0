from collections.abc import Iterable
from typing import Any

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.indexing import unpool, unpoolBackward
from puzzle.modules.layer import Layer
from puzzle.modules.module import Module
from puzzle.modules.pool import MaxPool2D
from puzzle.modules.transient import Transient


class MaxUnpool2D(Layer):
    """Puts each value where a `MaxPool2D` last found its maximum, among zeros of the shape of that pool's input.

    Where overlapping windows found the same maximum, one of their values takes the place, and its gradient.
    """

    _places: Any = Transient()
    _unreadByBackward = ("inData", "data")

    def __init__(self, maxpool2d: MaxPool2D, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(maxpool2d, MaxPool2D):
            raise ModuleError(f"{self}: expected the MaxPool2D to reverse, got {maxpool2d!r}")
        self.maxpool2d = maxpool2d
        maxpool2d.withMask = True

    def updateData(self, data: GPUArray) -> None:
        self.data, self._places = unpool(data, self.maxpool2d.mask, self.maxpool2d._inShapes)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = unpoolBackward(grad, self._places)

    def checkDataShape(self, shape: Shape) -> None:
        if (mask := self.maxpool2d.mask) is None:
            raise ModuleError(f"{self}: {self.maxpool2d} must run before it")
        self._expect(shape == mask.shape, f"{mask.shape}, like the output of {self.maxpool2d}", shape)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expectMaps(shape, 2)
        return self.maxpool2d.gradShapeFrom(shape)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return self.maxpool2d.dataShapeFrom(shape)

    def _modulesRead(self) -> Iterable[Module]:
        return [self.maxpool2d]
