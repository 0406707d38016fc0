"""The geometry of a window that slides over lines, images or volumes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from puzzle.core.array import Shape
from puzzle.errors import ArrayError

LARGEST_EXTENT = 1 << 20  # Keeps every offset that native code derives from a geometry far from overflow.
LEAST = {"size": 1, "stride": 1, "pad": 0, "dilation": 1}  # Along an axis with these, a window changes nothing.


@dataclass(frozen=True)
class Window:
    """Each field has a value for each of one, two or three axes."""

    size: Shape
    stride: Shape = (1, 1)
    pad: Shape = (0, 0)
    dilation: Shape = (1, 1)

    def __post_init__(self) -> None:
        for name, least in LEAST.items():
            values, rank = getattr(self, name), len(self.size)
            if len(values) != rank or not all(isinstance(x, int) and least <= x <= LARGEST_EXTENT for x in values):
                raise ArrayError(f"{name} must be {rank} integers from {least} to {LARGEST_EXTENT}, got {values}")

    @functools.cached_property
    def span(self) -> Shape:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    @functools.cached_property
    def plane(self) -> "Window":
        """Over the last two axes. A line is an image of height one."""
        return Window(*((least, *getattr(self, name))[-2:] for name, least in LEAST.items()))

    @functools.cached_property
    def depth(self) -> "Window | None":
        """For volumes, over the first axis, and a second that it leaves as it is."""
        if len(self.size) < 3:
            return None
        return Window(*((getattr(self, name)[0], least) for name, least in LEAST.items()))

    def outputSize(self, sizes: Shape) -> Shape:
        return self._outputSize(tuple(sizes))

    @functools.lru_cache(maxsize=1024)  # noqa: B019  Windows are values, and every pass asks.
    def _outputSize(self, sizes: Shape) -> Shape:
        least = [max(1, size) for size in self.inputSize((1,) * len(self.size))]
        if len(sizes) != len(least) or any(size < needed for size, needed in zip(sizes, least, strict=True)):
            wanted, span, got = ("x".join(map(str, values)) for values in (least, self.span, sizes))
            raise ArrayError(f"expected maps of at least {wanted}, to fit a {span} window, got {got}")
        axes = zip(sizes, self.span, self.stride, self.pad, strict=True)
        return tuple((size + 2 * pad - span) // stride + 1 for size, span, stride, pad in axes)

    def inputSize(self, sizes: Shape) -> Shape:
        """The smallest input that gives this output."""
        axes = zip(sizes, self.span, self.stride, self.pad, strict=True)
        return tuple((size - 1) * stride + span - 2 * pad for size, span, stride, pad in axes)

    def padded(self, images: np.ndarray, value: float = 0) -> np.ndarray:
        """A padded copy of an array whose last two axes are height and width. This and the rest are for planes."""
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


WindowND = Window  # Its name in older pickles.


@functools.lru_cache(maxsize=1024)
def windowOver(rank: int, size: Shape, stride: Shape, pad: Shape, dilation: Shape = (1, 1, 1)) -> Window:
    """The window of a module's attributes, which for one axis are pairs that start with a neutral value."""
    return Window(size[-rank:], stride[-rank:], pad[-rank:], dilation[-rank:])
