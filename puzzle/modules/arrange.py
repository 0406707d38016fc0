"""Layers that move the elements of one array, without arithmetic."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar, Self

from puzzle.core.arguments import anyNumber, integer, integers, oneOf, several
from puzzle.core.array import Shape, basicIndex
from puzzle.core.notices import warnOnce
from puzzle.errors import ModuleError
from puzzle.kernels.rearrange import Margins, axisIndex, paddedShape
from puzzle.modules.construction import ConflictError
from puzzle.modules.layer import Layer, SingleOpLayer
from puzzle.ops.arrange import Pad, Permute, TakePart
from puzzle.ops.arrange import Reshape as ReshapeOp
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array


class Reshaping(Layer):
    """The same elements in logical order. The result is a view wherever the layout allows."""

    movesData = True
    movesGrad = True


class Flatten(Reshaping):
    """(N, ...) -> (N, the rest)."""

    def forward(self, x: Array) -> Array:
        return ReshapeOp((0, -1))(x)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        self._expect(len(shape) > 0, "(N, ...)", shape)
        return self._shapeAfter(ReshapeOp((0, -1)), shape)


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

    def forward(self, x: Array) -> Array:
        y = ReshapeOp(tuple(self.shape))(x)
        if self.showWarnings and y.shape[:1] != x.shape[:1]:
            warnOnce(self, "batch", f"it changes the batch axis: {x.shape} becomes {y.shape}")
        return y

    def dataShapeFrom(self, shape: Shape) -> Shape:
        return self._shapeAfter(ReshapeOp(tuple(self.shape)), shape)


class Permutation(SingleOpLayer):
    """A new order of the axes, as in NumPy. The result is a C-contiguous copy."""

    def gradShapeFrom(self, shape: Shape) -> Shape:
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
    """Exchanges two axes. `SwapAxes(0, 1)` turns batches into the time-major data that an `RNN` takes by default."""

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
            return super().dataShapeFrom(shape)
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


class PadMode(StrEnum):
    """What a padding layer puts in the margins."""

    constant = "constant"
    reflect = "reflect"


class PadND(SingleOpLayer):
    """Adds margins of `fillValue`, or zeros; or with "reflect", a mirror image that does not repeat the edge."""

    _rank: ClassVar[int]

    def __init__(
        self,
        pad: int | Sequence[int],
        mode: PadMode | str = "constant",
        fillValue: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.pad = several(self, "pad", pad, 2 * self._rank, least=0)
        self.mode = oneOf(self, "mode", mode, PadMode)
        self.fillValue = 0.0 if fillValue is None else anyNumber(self, "fillValue", fillValue)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return paddedShape(shape, [(-before, -after) for before, after in self._margins()])

    def _op(self, shape: Shape) -> Pad:
        self._expectMaps(shape, self._rank)
        axes = zip(self._margins(), shape[2:], strict=True)
        if self.mode == PadMode.reflect and any(max(margin) >= size for margin, size in axes):
            raise ModuleError(f"{self}: expected maps larger than the pad {self.pad} that they reflect, got {shape}")
        return Pad(tuple(self._margins()), None if self.mode == PadMode.reflect else self.fillValue)

    def _margins(self) -> Margins:
        return list(zip(self.pad[::2], self.pad[1::2], strict=True))


class Pad1D(PadND):
    """Of (N, C, W), as `PadND` describes. `pad` is one size or (left, right)."""

    _rank = 1


class Pad2D(PadND):
    """Of (N, C, H, W), as `PadND` describes. `pad` is one size or (top, bottom, left, right)."""

    _rank = 2
