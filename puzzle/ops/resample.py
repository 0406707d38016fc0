"""Reading maps on another grid."""

import functools
import math

from puzzle.core.array import GPUArray, Shape, permuted
from puzzle.errors import ArrayError
from puzzle.kernels import resample
from puzzle.kernels.layout import copyStrided, emptyChannelsLast
from puzzle.kernels.resample import Taps, tapsOf
from puzzle.ops.op import Op, Spec, Target, putEach
from puzzle.ops.pointwise import Pair


class Resample(Op):
    """To maps of a `size`, or `scale` times as large, or as large as those of a second operand, which is not read.

    Both fields have a value for each axis. The `mode` and the `coordinates` are those of `tapsOf`.
    """

    mode: str
    coordinates: str = "asymmetric"
    size: tuple[int | None, ...] = ()
    scale: tuple[float, ...] = ()

    def infer(self, x: Spec | GPUArray, like: Spec | GPUArray | None = None) -> Spec:
        sizes = x.shape[2:]
        if like is not None:
            outSizes = like.shape[2:]
        elif self.scale:
            outSizes = tuple(math.floor(size * scale) for size, scale in zip(sizes, self.scale, strict=True))
        else:
            outSizes = tuple(wanted or size for size, wanted in zip(sizes, self.size, strict=True))
        if any((size == 0) != (outSize == 0) for size, outSize in zip(sizes, outSizes, strict=True)):
            raise ArrayError(f"cannot turn maps of {sizes} into maps of {outSizes}, as one of them is empty")
        return Spec((*x.shape[:2], *outSizes), x.dtype)

    def forward(self, x: GPUArray, like: GPUArray | None = None) -> tuple[GPUArray, tuple[Taps, ...]]:
        taps, sizes = functools.partial(tapsOf, self.mode, self.coordinates), x.shape[2:]
        axes = tuple(map(taps, sizes, self.infer(x, like).shape[2:], self.scale or [None] * len(sizes)))
        return resample.resample(x, axes), axes

    def backward(self, axes: tuple[Taps, ...], dy: GPUArray, dx: Target | None, *others: Target | None) -> None:
        if dx is not None:
            dx.put(resample.resample(dy, [taps.adjoint for taps in axes]))


class Shuffle(Op):
    """Spreads each run of scale ** rank maps over a block of one map, in row-major order; or `gathers` them back."""

    scale: int
    gathers: bool

    def infer(self, x: Spec | GPUArray) -> Spec:
        count, maps, *sizes = x.shape
        block = self.scale ** len(sizes)
        if self.gathers and any(size % self.scale for size in sizes):
            raise ArrayError(f"expected maps whose sizes divide by {self.scale}, got shape {x.shape}")
        if self.gathers:
            return Spec((count, maps * block, *(size // self.scale for size in sizes)), x.dtype)
        if maps % block:
            raise ArrayError(f"expected a number of maps that divides by {block}, got shape {x.shape}")
        return Spec((count, maps // block, *(size * self.scale for size in sizes)), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, None]:
        y = emptyChannelsLast(self.infer(x).shape, x.dtype)
        fine, coarse = (x, y) if self.gathers else (y, x)
        sizes, rank = coarse.shape[2:], x.ndim - 2
        # Splitting an axis gives a view in any layout.
        blocks = fine.reshape(*fine.shape[:2], *(part for size in sizes for part in (size, self.scale)))
        runs = permuted(coarse.reshape(*fine.shape[:2], *[self.scale] * rank, *sizes), self.order(rank))
        copyStrided(runs, blocks) if self.gathers else copyStrided(blocks, runs)
        return y, None

    def backward(self, saved: None, dy: GPUArray, dx: Target) -> None:
        dx.put(Shuffle(self.scale, not self.gathers)(dy))

    @staticmethod
    def order(rank: int) -> Shape:
        """It takes the axes (N, C, *block, *maps) to (N, C), and then each of the maps' before the block's."""
        return 0, 1, *(first + axis for axis in range(rank) for first in (2 + rank, 2))


class Warp(Op):
    """Samples images at theta times (u, v, 1), over a grid of `size`, or of their own."""

    size: Shape | None

    def infer(self, images: Spec, theta: Spec) -> Spec:
        return Spec((*images.shape[:2], *(self.size or images.shape[2:])), images.dtype)

    def forward(self, images: GPUArray, theta: GPUArray) -> tuple[GPUArray, Pair]:
        return resample.warp(images, theta, self.size or images.shape[2:]), (images, theta)

    def backward(self, saved: Pair, dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, resample.warpBackward(*saved, dy))
