"""The geometry of a window that slides over lines, images or volumes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from puzzle.core.array import Shape
from puzzle.errors import ArrayError

LARGEST_EXTENT = 1 << 20  # Keeps every offset that native code derives from a geometry far from overflow.
LEAST = {"size": 1, "stride": 1, "pad": 0, "dilation": 1}  # Along an axis with these, a window changes nothing.


@dataclass(frozen=True)
class Window:
    """Over one, two or three axes. Of the kernels, only those for pooling take a window that is `same` or `ceil`."""

    size: Shape
    stride: Shape = (1, 1)
    pad: Shape = (0, 0)
    dilation: Shape = (1, 1)
    same: bool = False  # In place of `pad`, as much as gives ceil(in / stride) outputs. An odd cell goes at the end.
    ceil: bool = False  # The last window may overhang the padding, if it starts before that.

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
        size, stride, pad, dilation = ((least, *getattr(self, name))[-2:] for name, least in LEAST.items())
        return Window(size, stride, pad, dilation, self.same, self.ceil)

    @functools.cached_property
    def depth(self) -> "Window | None":
        """For volumes, over the first axis, and a second that it leaves as it is."""
        if len(self.size) < 3:
            return None
        size, stride, pad, dilation = ((getattr(self, name)[0], least) for name, least in LEAST.items())
        return Window(size, stride, pad, dilation, self.same, self.ceil)

    def margins(self, sizes: Shape) -> tuple[tuple[int, int], ...]:
        """For each axis of such maps, how far windows may reach before its start and beyond its end."""
        axes = list(zip(sizes, self.span, self.stride, self.pad, strict=True))
        if self.same:
            totals = (max(0, span - 1 - (size - 1) % stride) for size, span, stride, _ in axes)
            return tuple((total // 2, total - total // 2) for total in totals)
        return tuple((pad, min(pad + stride, span) - 1 if self.ceil else pad) for _, span, stride, pad in axes)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  As below.
    def plain(self, sizes: Shape) -> "Window":
        """With the margin at the start of such maps as the `pad` of both ends."""
        return replace(self, pad=tuple(before for before, _ in self.margins(sizes)), same=False, ceil=False)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  As below.
    def simplified(self, sizes: Shape) -> "Window":
        """The plain window if it does the same to such maps, as only that one can be fused."""
        plain = self.plain(sizes)
        covered = plain.inputSize(self.outputSize(sizes))
        return plain if all(needed <= size for needed, size in zip(covered, sizes, strict=True)) else self

    def outputSize(self, sizes: Shape) -> Shape:
        return self._outputSize(tuple(sizes))

    @functools.lru_cache(maxsize=1024)  # noqa: B019  Windows are values, and every pass asks.
    def _outputSize(self, sizes: Shape) -> Shape:
        least = [max(1, size) for size in self.inputSize((1,) * len(self.size))]
        if len(sizes) != len(least) or any(size < needed for size, needed in zip(sizes, least, strict=True)):
            wanted, span, got = ("x".join(map(str, values)) for values in (least, self.span, sizes))
            raise ArrayError(f"expected maps of at least {wanted}, to fit a {span} window, got {got}")
        axes = zip(sizes, self.span, self.stride, self.margins(sizes), strict=True)
        return tuple((size + sum(margin) - span) // stride + 1 for size, span, stride, margin in axes)

    def inputSize(self, sizes: Shape) -> Shape:
        """The smallest input that gives this output."""
        axes = zip(sizes, self.span, self.stride, self.margins((1,) * len(self.size)), strict=True)
        return tuple((size - 1) * stride + span - sum(margin) for size, span, stride, margin in axes)

    def padded(self, images: np.ndarray, value: float = 0) -> np.ndarray:
        """A padded copy of an array whose last two axes are height and width. This and the rest are for planes."""
        sizes = images.shape[-2:]
        extended = (size + sum(margin) for size, margin in zip(sizes, self.margins(sizes), strict=True))
        result = np.full_like(images, value, shape=(*images.shape[:-2], *extended), order="C")
        self.unpadded(result, sizes)[...] = images
        return result

    def unpadded(self, padded: np.ndarray, sizes: Shape) -> np.ndarray:
        (top, _), (left, _) = self.margins(sizes)
        return padded[..., top : top + sizes[0], left : left + sizes[1]]

    def taps(self, padded: np.ndarray) -> Iterator[np.ndarray]:
        """For each place in the window, in row-major order, a view of what every window holds there."""
        (spanH, spanW), (height, width) = self.span, padded.shape[-2:]
        for top, left in itertools.product(range(0, spanH, self.dilation[0]), range(0, spanW, self.dilation[1])):
            rows = slice(top, top + height - spanH + 1, self.stride[0])
            yield padded[..., rows, left : left + width - spanW + 1 : self.stride[1]]


WindowND = Window  # Its name in older pickles.


@functools.lru_cache(maxsize=1024)
def windowOver(
    rank: int, size: Shape, stride: Shape, pad: Shape | str, dilation: Shape = (1, 1, 1), ceil: bool = False
) -> Window:
    """The window of a module's attributes, which for one axis are pairs that start with a neutral value."""
    if not isinstance(pad, str):
        return Window(size[-rank:], stride[-rank:], pad[-rank:], dilation[-rank:], ceil=ceil)
    window = Window(size[-rank:], stride[-rank:], (0,) * rank, dilation[-rank:], same=True)
    isAlwaysEven = max(window.stride) == 1 and all(span % 2 for span in window.span)
    return window.plain((1,) * rank) if isAlwaysEven else window
