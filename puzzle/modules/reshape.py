"""New shapes for the same elements in logical order. The result is a view wherever the layout allows."""

import math
from collections.abc import Sequence

from puzzle.arguments import integers
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.modules.layer import Layer
from puzzle.notices import warnOnce


class Reshaping(Layer):
    movesData = True
    movesGrad = True
    _unreadByBackward = ("inData", "data")

    def updateData(self, data: GPUArray) -> None:
        self.data = contiguous(data).reshape(self.dataShapeFrom(data.shape))

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = contiguous(grad).reshape(self._inShapes)


class Flatten(Reshaping):
    """(N, ...) -> (N, the rest)."""

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expect(len(shape) > 0, "(N, ...)", shape)
        return shape[0], math.prod(shape[1:])


class Reshape(Reshaping):
    """To a `shape` that includes the batch axis. A 0 copies that axis of the input, and one -1 takes the rest.

    With `showWarnings` it logs, once, if the batch axis changes.
    """

    def __init__(self, shape: Sequence[int], showWarnings: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.shape = integers(self, "shape", shape)
        if min(self.shape, default=0) < -1 or self.shape.count(-1) > 1:
            raise ModuleError(f"{self}: a shape has at most one -1 and no other negative size, got {shape}")
        self.showWarnings = showWarnings

    def updateData(self, data: GPUArray) -> None:
        super().updateData(data)
        if self.showWarnings and self.data.shape[:1] != data.shape[:1]:
            warnOnce(self, "batch", f"it changes the batch axis: {data.shape} becomes {self.data.shape}")

    def dataShapeFrom(self, shape: Shape) -> Shape:
        copied = [axis for axis, size in enumerate(self.shape) if size == 0]
        if max(copied, default=-1) < len(shape):
            rest = math.prod(size for axis, size in enumerate(shape) if axis not in copied)
            inferred, remainder = divmod(rest, math.prod(size for size in self.shape if size > 0))
            if not remainder and (inferred == 1 or -1 in self.shape):
                return tuple(inferred if size < 0 else size or shape[axis] for axis, size in enumerate(self.shape))
        raise ModuleError(f"{self}: expected data that can take the shape {self.shape}, got {shape}")
