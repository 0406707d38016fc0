import math

from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.modules.module import Module


class Flatten(Module):
    """Shapes: data (N, ...) -> (N, the rest), in logical order. A view wherever the layout allows."""

    movesData = True
    movesGrad = True
    _unreadByBackward = ("inData", "data")

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.registerBlueprint(locals())
        self._sampleShape: Shape | None = None

    def updateData(self, data: GPUArray) -> None:
        self._sampleShape = data.shape[1:]
        self.data = contiguous(data).reshape(self.dataShapeFrom(data.shape))

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = contiguous(grad).reshape(self.gradShapeFrom(grad.shape))

    def checkDataShape(self, shape: Shape) -> None:
        if not shape:
            raise ModuleError(f"{self}: expected data of shape (N, ...), got {shape}")

    def dataShapeFrom(self, shape: Shape) -> Shape:
        return shape[0], math.prod(shape[1:])

    def gradShapeFrom(self, shape: Shape) -> Shape:
        if self._sampleShape is None:
            raise ModuleError(f"{self}: its input's shape is known only after a forward pass")
        return (shape[0], *self._sampleShape)
