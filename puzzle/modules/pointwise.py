"""What modules that map each element to one element share."""

import logging

from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.fused import Argument, ElementwiseKernel
from puzzle.modules.module import Module


class SameShapeModule(Module):
    def dataShapeFrom(self, shape: Shape) -> Shape:
        return shape

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return shape

    def _setInplace(self, inplace: bool) -> None:
        self.inplace = inplace
        if inplace:
            logging.getLogger("puzzle").warning("%s works in place, so it overwrites the arrays that it is given", self)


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
        if self.inplace:
            array.set(result)
        return array if self.inplace else result
