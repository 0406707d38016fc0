"""Moving elements without arithmetic."""

import math

from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ArrayError
from puzzle.kernels.layout import contiguous
from puzzle.kernels.rearrange import concatenate, joinedShape, split
from puzzle.ops.op import Op, Spec, Target


class Reshape(Op):
    """The same elements in logical order. In `shape`, a 0 copies that axis of the input, and one -1 takes the rest."""

    shape: Shape

    def infer(self, x: Spec | GPUArray) -> Spec:
        return Spec(self.shapeFrom(x.shape), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, Shape]:
        return contiguous(x).reshape(self.shapeFrom(x.shape)), x.shape

    def backward(self, shape: Shape, dy: GPUArray, dx: Target) -> None:
        dx.put(contiguous(dy).reshape(shape))

    def shapeFrom(self, shape: Shape) -> Shape:
        copied = [axis for axis, size in enumerate(self.shape) if size == 0]
        if max(copied, default=-1) < len(shape):
            rest = math.prod(size for axis, size in enumerate(shape) if axis not in copied)
            inferred, remainder = divmod(rest, math.prod(size for size in self.shape if size > 0))
            if not remainder and (inferred == 1 or -1 in self.shape):
                return tuple(inferred if size < 0 else size or shape[axis] for axis, size in enumerate(self.shape))
        raise ArrayError(f"expected data that can take the shape {self.shape}, got {shape}")


class Join(Op):
    axis: int

    def infer(self, *parts: Spec) -> Spec:
        return Spec(joinedShape([part.shape for part in parts], self.axis), parts[0].dtype)

    def forward(self, *parts: GPUArray) -> tuple[GPUArray, list[int]]:
        return concatenate(parts, self.axis), [part.shape[self.axis] for part in parts]

    def backward(self, sizes: list[int], dy: GPUArray, *targets: Target | None) -> None:
        for target, part in zip(targets, split(dy, sizes, self.axis), strict=True):
            if target is not None:
                target.put(part)
