from collections.abc import Sequence
from enum import StrEnum
from typing import ClassVar

from puzzle.core.arguments import anyNumber, oneOf, several
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.rearrange import Margins, paddedShape
from puzzle.modules.layer import SingleOpLayer
from puzzle.ops.arrange import Pad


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
