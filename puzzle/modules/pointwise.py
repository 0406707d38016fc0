"""What modules that keep their input's shape share."""

from puzzle.core.array import Shape
from puzzle.core.notices import warn
from puzzle.errors import ModuleError
from puzzle.modules.layer import Layer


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


class PointwiseModule(SameShapeModule):
    def _checkSlice(self, name: str, part: slice | None) -> slice | None:
        if part is not None and not isinstance(part, slice):
            raise ModuleError(f"{self}: {name} must be a slice or None, got {part!r}")
        return part
