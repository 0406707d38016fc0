from typing import Any, Self

from puzzle.core.array import Shape, basicIndex
from puzzle.errors import ModuleError
from puzzle.modules.layer import SingleOpLayer
from puzzle.ops.arrange import TakePart
from puzzle.ops.pointwise import spanOf


class Slice(SingleOpLayer):
    """A copy of x[slc], for integers and slices. `Slice()[:, 1:-1]` sets `slc` and returns the module."""

    __iter__ = None  # Or Python would iterate by `__getitem__`, for ever.

    def __init__(self, slc: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self.slc = None if slc is None else self._checked(slc)

    def __getitem__(self, slc: Any) -> Self:
        self.slc = self._checked(slc)
        return self

    def dataShapeFrom(self, shape: Shape) -> Shape:
        try:
            return tuple(super().dataShapeFrom(shape))
        except (IndexError, TypeError, ValueError) as error:
            raise ModuleError(f"{self}: expected data that has the part {self.slc}, got {shape}: {error}") from None

    def _op(self, shape: Shape) -> TakePart:
        if self.slc is None:
            raise ModuleError(f"{self}: it has no slice yet; give it one as in Slice()[:, 1:-1]")
        return TakePart(tuple(spanOf(part) if isinstance(part, slice) else part for part in basicIndex(self.slc)))

    def _checked(self, slc: Any) -> tuple[Any, ...]:
        parts = tuple(slc) if isinstance(slc, tuple | list) else (slc,)
        with self._blamed():
            basicIndex(parts)
        return parts
