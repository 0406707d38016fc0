"""The geometry of a window that slides over an image."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from puzzle.core.array import Shape
from puzzle.errors import ArrayError

Pair = tuple[int, int]

LARGEST_EXTENT = 1 << 20  # Keeps every offset that native code derives from a geometry far from overflow.


@dataclass(frozen=True)
class Window:
    """Each field is (along the height, along the width)."""

    size: Pair
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("stride", 1), ("pad", 0), ("dilation", 1)):
            pair = getattr(self, name)
            if len(pair) != 2 or not all(isinstance(x, int) and least <= x <= LARGEST_EXTENT for x in pair):
                raise ArrayError(f"{name} must be two integers from {least} to {LARGEST_EXTENT}, got {pair}")

    @functools.cached_property
    def span(self) -> Pair:
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    def outputSize(self, height: int, width: int) -> Pair:
        spanH, spanW = self.span
        roomH, roomW = height + 2 * self.pad[0] - spanH, width + 2 * self.pad[1] - spanW
        if min(roomH, roomW) < 0 or min(height, width) < 1:
            least = f"{max(1, height - roomH)}x{max(1, width - roomW)}"
            raise ArrayError(
                f"expected maps of at least {least}, to fit a {spanH}x{spanW} window, got {height}x{width}"
            )
        return roomH // self.stride[0] + 1, roomW // self.stride[1] + 1

    def padded(self, images: np.ndarray, value: float = 0) -> np.ndarray:
        """A padded copy of an array whose last two axes are height and width."""
        *leading, height, width = images.shape
        shape = (*leading, height + 2 * self.pad[0], width + 2 * self.pad[1])
        result = np.full_like(images, value, shape=shape, order="C")
        self.unpadded(result)[...] = images
        return result

    def unpadded(self, padded: np.ndarray) -> np.ndarray:
        (padH, padW), (height, width) = self.pad, padded.shape[-2:]
        return padded[..., padH : height - padH, padW : width - padW]

    def taps(self, padded: np.ndarray) -> Iterator[np.ndarray]:
        """For each place in the window, in row-major order, a view of what every window holds there."""
        (spanH, spanW), (height, width) = self.span, padded.shape[-2:]
        for top, left in itertools.product(range(0, spanH, self.dilation[0]), range(0, spanW, self.dilation[1])):
            rows = slice(top, top + height - spanH + 1, self.stride[0])
            yield padded[..., rows, left : left + width - spanW + 1 : self.stride[1]]


@dataclass(frozen=True)
class WindowND:
    """A window over one, two or three axes, as a `plane` over the last two and a `depth` over the first of three."""

    size: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @functools.cached_property
    def plane(self) -> Window:
        return Window(*((neutral, *field)[-2:] for field, neutral in self._withNeutrals()))  # type: ignore[arg-type]

    @functools.cached_property
    def depth(self) -> Window | None:
        return Window(*((field[0], neutral) for field, neutral in self._withNeutrals())) if len(self.size) > 2 else None

    def outputSize(self, sizes: Shape) -> Shape:
        return self._outputSize(tuple(sizes))

    @functools.lru_cache(maxsize=1024)  # noqa: B019  Windows are values, and every pass asks.
    def _outputSize(self, sizes: Shape) -> Shape:
        least = [max(1, size) for size in self.inputSize((1,) * len(sizes))]
        if any(size < needed for size, needed in zip(sizes, least, strict=True)):
            wanted, span, got = ("x".join(map(str, values)) for values in (least, self._span(), sizes))
            raise ArrayError(f"expected maps of at least {wanted}, to fit a {span} window, got {got}")
        axes = zip(sizes, self._span(), self.stride, self.pad, strict=True)
        return tuple((size + 2 * pad - span) // stride + 1 for size, span, stride, pad in axes)

    def inputSize(self, sizes: Shape) -> Shape:
        """The smallest input that gives this output."""
        axes = zip(sizes, self._span(), self.stride, self.pad, strict=True)
        return tuple((size - 1) * stride + span - 2 * pad for size, span, stride, pad in axes)

    def _span(self) -> Shape:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    def _withNeutrals(self) -> Iterator[tuple[Shape, int]]:
        return zip((self.size, self.stride, self.pad, self.dilation), (1, 1, 0, 1), strict=True)


@functools.lru_cache(maxsize=1024)
def windowOver(rank: int, size: Shape, stride: Shape, pad: Shape, dilation: Shape = (1, 1, 1)) -> WindowND:
    """The window of a module's attributes, which for one axis are pairs that start with a neutral value."""
    return WindowND(size[-rank:], stride[-rank:], pad[-rank:], dilation[-rank:])
