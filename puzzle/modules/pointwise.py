"""What modules that keep their input's shape share."""

from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.fused import Argument, ElementwiseKernel
from puzzle.modules.layer import Layer
from puzzle.notices import warn


class SameShapeModule(Layer):
    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._checkShape(shape)
        return shape

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return shape

    def _checkShape(self, shape: Shape) -> None:
        """Raise for a shape that the module can never take."""

    def _setInplace(self, inplace: bool) -> None:
        self.inplace = inplace
        if inplace:
            warn(self, "it works in place, so it overwrites the arrays that it is given")

    def _delivered(self, result: GPUArray, given: GPUArray) -> GPUArray:
        """A result that was computed apart, moved over the given array if the module is in place."""
        if self.inplace:
            given.set(result)
        return given if self.inplace else result


class PointwiseModule(SameShapeModule):
    def _checkSlice(self, name: str, part: slice | None) -> slice | None:
        if part is not None and not isinstance(part, slice):
            raise ModuleError(f"{self}: {name} must be a slice or None, got {part!r}")
        return part

    def _apply(self, kernel: ElementwiseKernel, part: slice | None, array: GPUArray, *others: Argument) -> GPUArray:
        """kernel(array, *others), confined to a slice of the flattened array and in place if the module is."""
        if part is None:
            result: GPUArray = kernel(array, *others, out=array if self.inplace else None)
            return result

        result = array.copy()
        operands = [x.ravel()[part] if isinstance(x, GPUArray) else x for x in (result, *others)]
        kernel(*operands, out=result.ravel()[part])
        return self._delivered(result, array)
