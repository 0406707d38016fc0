"""The geometry of a window that slides over an image."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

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

    def inputSize(self, height: int, width: int) -> Pair:
        """The smallest input that gives this output."""
        spanH, spanW = self.span
        return (
            (height - 1) * self.stride[0] + spanH - 2 * self.pad[0],
            (width - 1) * self.stride[1] + spanW - 2 * self.pad[1],
        )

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


@functools.lru_cache(maxsize=1024)
def windowOf(size: Pair, stride: Pair, pad: Pair, dilation: Pair = (1, 1)) -> Window:
    """A `Window` that is checked only once, for callers that need it on every pass."""
    return Window(size, stride, pad, dilation)
