"""New orders of the axes, as in NumPy. The results are C-contiguous copies."""

from collections.abc import Sequence
from typing import Any

from puzzle.core.arguments import integer, integers
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.rearrange import axisIndex
from puzzle.modules.construction import ConflictError
from puzzle.modules.layer import SingleOpLayer
from puzzle.ops.arrange import Permute


class Permutation(SingleOpLayer):
    def gradShapeFrom(self, shape: Shape) -> Any:
        return self._shapeAfter(self._op(shape).inverse, shape)

    def _op(self, shape: Shape) -> Permute:
        with self._blamed():
            return Permute(tuple(self._order(len(shape))))

    def _order(self, ndim: int) -> Sequence[int]:
        """For each axis of the output, the input's."""
        raise NotImplementedError


class Transpose(Permutation):
    """Axis i of the output is axis `axes[i]` of the input; None reverses them. `invaxes` is the way back."""

    _derivedAttributes = ("invaxes",)

    def __init__(self, axes: Sequence[int] | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self.axes = None if axes is None else integers(self, "axes", axes)
        self.invaxes: Sequence[int] | None = None
        if self.axes is not None:
            with self._blamed():
                order = self._order(len(self.axes))
            if len(set(order)) != len(order):
                raise ModuleError(f"{self}: axes must name each axis once, got {axes}")
            self.invaxes = list(Permute(tuple(order)).inverse.order)

    def _order(self, ndim: int) -> Sequence[int]:
        if self.axes is None:
            return range(ndim)[::-1]
        if len(self.axes) != ndim:
            raise ModuleError(f"{self}: expected data of {len(self.axes)} dimensions for axes {self.axes}, got {ndim}")
        return [axisIndex(axis, ndim) for axis in self.axes]


class SwapAxes(Permutation):
    """Exchanges two axes. `SwapAxes(0, 1)` turns batches into the time-major data of an `RNN`."""

    def __init__(self, axis1: int, axis2: int, name: str | None = None) -> None:
        super().__init__(name)
        self.axis1, self.axis2 = integer(self, "axis1", axis1), integer(self, "axis2", axis2)

    def _order(self, ndim: int) -> Sequence[int]:
        first, second = axisIndex(self.axis1, ndim), axisIndex(self.axis2, ndim)
        return [{first: second, second: first}.get(axis, axis) for axis in range(ndim)]


class MoveAxis(Permutation):
    """Moves axis `src` to the position `dst`, and keeps the order of the others."""

    def __init__(self, src: int, dst: int, name: str | None = None) -> None:
        super().__init__(name)
        self.src, self.dst = integer(self, "src", src), integer(self, "dst", dst)
        if src == dst:
            raise ConflictError(f"{self}: src and dst must differ, got {src} for both")

    def _order(self, ndim: int) -> Sequence[int]:
        order = list(range(ndim))
        order.insert(axisIndex(self.dst, ndim), order.pop(axisIndex(self.src, ndim)))
        return order
