"""Convolution, with the neighbours that its kernels take in, and its transpose."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from puzzle.core.array import GPUArray, Shape
from puzzle.core.devices import CPU
from puzzle.errors import ArrayError
from puzzle.kernels.conv import (
    ConvAlgo,
    ConvBackward,
    ConvForward,
    Convolution,
    addBias,
    biasGradient,
    convInputGradient,
)
from puzzle.kernels.layout import channelsLast
from puzzle.kernels.norm import foldNorm
from puzzle.kernels.rearrange import Margins, pad, unpad
from puzzle.kernels.weight_cache import WeightCache
from puzzle.ops.op import Op, Spec, Target, blendingOf
from puzzle.ops.pointwise import Pair

Algorithms = tuple[ConvAlgo | None, ConvAlgo | None, ConvAlgo | None]  # Forward, of x, and of w.


class ConvSaved(NamedTuple):
    x: GPUArray
    w: GPUArray
    winners: GPUArray | None  # Where the ReLU or the pooling let values through.


class Conv(Op):
    """Cross-correlation of lines, images or volumes with w, plus a bias. A `cache` keeps w as the kernel needs it.

    Over images, a `relu` and a 2x2 maximum (`pool`) may follow; the two commute. Where no backward pass will come,
    so may a batch norm with running statistics, which is folded into w, and then the sum with a shortcut.
    """

    geometry: Convolution
    isDepthwise: bool = False
    algorithms: Algorithms = (None, None, None)
    relu: bool = False
    pool: bool = False
    epsilon: float | None = None  # Of the batch norm.

    blendsInto = (1, 2)

    @property
    def fused(self) -> Convolution:
        return _fused(self.geometry, self.relu, self.pool)

    def infer(self, x: Spec, w: Spec, *others: Spec | None) -> Spec:
        return Spec(self.fused.outputShape(x.shape, w.shape[0]), x.dtype)

    def forward(
        self,
        x: GPUArray,
        w: GPUArray,
        b: GPUArray | None,
        cache: WeightCache | None,
        shortcut: GPUArray | None = None,
        *norm: GPUArray,
    ) -> tuple[GPUArray, ConvSaved]:
        x = channelsLast(x)  # Here, or backward would convert it again.
        if self.epsilon is not None:
            w, b = foldNorm(w, b, norm, self.epsilon, cache)
        w = _forBothPasses(w) if cache is None else w
        y, winners = ConvForward(x, w, b, self.fused, self.algorithms[0], cache, shortcut).run()
        return y, ConvSaved(x, w, winners)

    def backward(self, saved: ConvSaved, dy: GPUArray, dx: Target | None, dw: Any, db: Any, *others: None) -> None:
        x, w, winners = saved
        _, ofInput, ofFilters = self.algorithms
        together = dx is not None and dw is not None and ofInput == ofFilters
        if dw is None and db is not None and winners is None:
            biasGradient(dy, db.array, db.scale, db.momentum)
        elif dw is not None or db is not None:
            sums = dw and dw.array, db and db.array, *blendingOf(dw, db)
            gradient: Any = ConvBackward(x, w, dy, self.fused, ofFilters, winners, together, *sums).run()
        if dx is not None:
            gradient = gradient if together else ConvBackward(x, w, dy, self.fused, ofInput, winners).run()
            dx.put(gradient)

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        x, w = operands[:2]
        return math.prod((*self.geometry.outputShape(x.shape, w.shape[0]), *w.shape[1:]))


def _forBothPasses(w: GPUArray) -> GPUArray:
    """cuDNN takes filters channels-last, and each of its passes would transpose them again."""
    return w if w.device is CPU else channelsLast(w)


@functools.lru_cache(maxsize=1024)
def _fused(plain: Convolution, relu: bool, pool: bool) -> Convolution:
    return dataclasses.replace(plain, relu=relu, pool=pool)


@functools.lru_cache(maxsize=1024)
def evenlyPadded(conv: Convolution, sizes: Shape) -> tuple[tuple[tuple[int, int], ...], Convolution]:
    """The kernels pad both ends alike. Return the zeros to add to such maps first, and what then remains to do."""
    margins = tuple((0, after - before) for before, after in conv.window.margins(sizes))
    return margins, dataclasses.replace(conv, window=conv.window.plain(sizes))


class Deconv(Op):
    """The transpose of the convolution with w, plus a bias. `postpad` extends the far end of each axis of the maps."""

    geometry: Convolution
    postpad: Shape
    algorithms: Algorithms = (None, None, None)

    blendsInto = (1, 2)

    @property
    def margins(self) -> Margins:
        """A postpad of a whole stride or more makes room for windows that the input has no values for."""
        strides = self.geometry.window.stride[-len(self.postpad) :]
        return [(0, extra // stride) for extra, stride in zip(self.postpad, strides, strict=True)]

    def infer(self, x: Spec | GPUArray, w: Spec | GPUArray, b: Spec | None = None) -> Spec:
        sizes = self.geometry.window.inputSize(x.shape[2:])
        sizes = tuple(size + extra for size, extra in zip(sizes, self.postpad, strict=True))
        if min(*sizes, *x.shape[2:]) < 1:
            raise ArrayError(f"data of shape {x.shape} is too small, as its output's maps would be {sizes}")
        return Spec((x.shape[0], w.shape[1] * self.geometry.groups, *sizes), x.dtype)

    def forward(self, x: GPUArray, w: GPUArray, b: GPUArray | None) -> tuple[GPUArray, Pair]:
        w = _forBothPasses(w)
        y = convInputGradient(self._extended(x), w, self.infer(x, w).shape, self.geometry, self.algorithms[0])
        if b is not None:
            addBias(y, b)
        return y, (x, w)

    def backward(self, saved: Pair, dy: GPUArray, dx: Target | None, dw: Target | None, db: Target | None) -> None:
        (x, w), (_, ofInput, ofFilters) = saved, self.algorithms
        if dx is not None:
            gradient, _ = ConvForward(dy, w, None, self.geometry, ofInput).run()
            dx.put(gradient if gradient.shape == x.shape else unpad(gradient, self.margins))
        if dw is not None:
            call = ConvBackward(dy, w, self._extended(x), self.geometry, ofFilters, wantInput=False)
            call._replace(dw=dw.array, scale=dw.scale, momentum=dw.momentum).run()
        if db is not None:
            biasGradient(dy, db.array, db.scale, db.momentum)

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return math.prod((*operands[0].shape, *operands[1].shape[1:]))

    def _extended(self, x: GPUArray) -> GPUArray:
        return pad(x, self.margins) if any(extra for _, extra in self.margins) else x
