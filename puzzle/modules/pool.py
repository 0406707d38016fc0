from collections.abc import Sequence
from typing import Any

from puzzle.arguments import pair
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.pool import avgPool2d, avgPool2dBackward, checkPoolWindow, maxPool2d, maxPool2dBackward, pooledShape
from puzzle.kernels.window import Window, windowOf
from puzzle.modules.module import Module
from puzzle.modules.transient import Transient

Extent = int | Sequence[int]


class Pool2D(Module):
    """Shapes: data (N, C, H, W) -> (N, C, H', W'), with H' = (H + 2 pad - size) // stride + 1."""

    gradUsesOutData = True
    _unreadByBackward = ("inData", "data")
    _inShape: Any = Transient()

    def __init__(self, size: Extent, stride: Extent, pad: Extent, name: str | None) -> None:
        super().__init__(name)
        self.size = pair(self, "size", size)
        self.stride = pair(self, "stride", stride)
        self.pad = pair(self, "pad", pad, least=0)
        try:
            checkPoolWindow(self._window())
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from None

    def checkDataShape(self, shape: Shape) -> None:
        self.dataShapeFrom(shape)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        try:
            return pooledShape(shape, self._window())
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from None

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (*shape[:2], *self._window().inputSize(*shape[2:]))

    def _window(self) -> Window:
        return windowOf(self.size, self.stride, self.pad)


class MaxPool2D(Pool2D):
    """The maximum of each window. Padding never wins, and the first of equal values takes the gradient.

    `mask` holds each maximum's h * W + w. Handlers may fuse it away unless `useMask` or `withMask` is set.
    """

    mask: Any = Transient()

    def __init__(
        self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, useMask: bool = False, name: str | None = None
    ) -> None:
        super().__init__(size, stride, pad, name)
        self.registerBlueprint(locals())
        self.withMask = useMask

    def updateData(self, data: GPUArray) -> None:
        self._inShape = data.shape
        self.data, self.mask = maxPool2d(data, self._window())

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = maxPool2dBackward(grad, self.mask, self._inShape, self._window())


class AvgPool2D(Pool2D):
    """The mean of each window. With `includePad` the zeros of the padding count."""

    def __init__(
        self, size: Extent = 2, stride: Extent = 2, pad: Extent = 0, includePad: bool = True, name: str | None = None
    ) -> None:
        super().__init__(size, stride, pad, name)
        self.registerBlueprint(locals())
        self.includePad = includePad

    def updateData(self, data: GPUArray) -> None:
        self._inShape = data.shape
        self.data = avgPool2d(data, self._window(), self.includePad)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = avgPool2dBackward(grad, self._inShape, self._window(), self.includePad)
