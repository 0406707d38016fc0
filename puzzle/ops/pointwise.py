"""Arithmetic on each element."""

import functools
from typing import NamedTuple

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.kernels.formula import Value, sign, where
from puzzle.kernels.fused import Argument, ElementwiseKernel, elementwise
from puzzle.kernels.portable import asType
from puzzle.kernels.vector import addAll, affine, multiply, wherePositive
from puzzle.ops.op import Op, Spec, Target, mayOverwrite
from puzzle.ops.ranges import keepingRange

Span = tuple[int | None, int | None, int | None] | None  # A slice, in a form that can be an op's field.
Pair = tuple[GPUArray, GPUArray]


class Saved(NamedTuple):
    """In a named tuple, a layer can show the array as its `inData` or `data`, and put another in its place."""

    array: GPUArray


def spanOf(part: slice) -> Span:
    return part.start, part.stop, part.step


def confined(kernel: ElementwiseKernel, span: Span, array: GPUArray, *others: Argument) -> GPUArray:
    """kernel(array, *others) on a span of the flattened arrays. The other elements pass through."""
    if span is None:
        whole: GPUArray = kernel(array, *others)
        return whole
    result, part = array.copy(), slice(*span)
    operands = [x.ravel()[part] if isinstance(x, GPUArray) and x.shape == array.shape else x for x in (result, *others)]
    kernel(*operands, out=result.ravel()[part])
    return result


@elementwise
def rectifiedSum(x: Value, y: Value) -> Value:
    return where(x + y < 0, 0, x + y)


class AddAll(Op):
    """The sum of arrays of one shape; of two, perhaps with a ReLU."""

    relu: bool = False

    def forward(self, *terms: GPUArray) -> tuple[GPUArray, Saved | None]:
        y = rectifiedSum(*terms) if self.relu else addAll(terms)
        return y, Saved(y) if self.relu else None

    def backward(self, saved: Saved | None, dy: GPUArray, *targets: Target | None) -> None:
        if saved is not None:
            dy = wherePositive(dy, saved.array, out=dy if mayOverwrite(dy) else None)
        for target in filter(None, targets):
            target.put(dy)


class MultiplyAll(Op):
    """The product of arrays of one shape."""

    def forward(self, *factors: GPUArray) -> tuple[GPUArray, tuple[GPUArray, ...]]:
        return functools.reduce(multiply, factors), factors

    def backward(self, factors: tuple[GPUArray, ...], dy: GPUArray, *targets: Target | None) -> None:
        for place, target in enumerate(targets):
            if target is not None:
                target.put(functools.reduce(multiply, factors[:place] + factors[place + 1 :], dy))


class Affine(Op):
    """y = a * x + b, for two numbers."""

    def forward(self, x: GPUArray, a: Argument, b: Argument) -> tuple[GPUArray, Argument]:
        return _inTypeOfFirst(affine, x, a, b), a

    def backward(self, a: Argument, dy: GPUArray, dx: Target, *numbers: None) -> None:
        dx.put(_inTypeOfFirst(multiply, dy, a))


def _inTypeOfFirst(kernel: ElementwiseKernel, array: GPUArray, *numbers: Argument) -> GPUArray:
    """Numbers arrive as float64 arrays of no dimensions, which would widen another such array."""
    result: GPUArray = kernel(array, *numbers)
    return result if array.ndim else asType(result, array.dtype)


class Convert(Op):
    """To another float type."""

    dtype: np.dtype

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, self.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, np.dtype]:
        return keepingRange(asType(x, self.dtype), x), x.dtype

    def backward(self, dtype: np.dtype, dy: GPUArray, dx: Target) -> None:
        dx.put(asType(dy, dtype))


@elementwise
def addSign(g: Value, x: Value, factor: Value, scale: Value) -> Value:
    return g + sign(x) * factor * scale


@elementwise
def addValue(g: Value, x: Value, factor: Value, scale: Value) -> Value:
    return g + factor * scale * x


class PenaltySaved(NamedTuple):
    y: GPUArray
    factor: Argument
    scale: Argument


class Penalize(Op):
    """y = x. Its gradient gains factor * scale times x if it `squares`, and else times the sign of x."""

    squares: bool

    def forward(self, x: GPUArray, factor: Argument, scale: Argument) -> tuple[GPUArray, PenaltySaved]:
        return x, PenaltySaved(x, factor, scale)

    def backward(self, saved: PenaltySaved, dy: GPUArray, dx: Target, *numbers: None) -> None:
        dx.put((addValue if self.squares else addSign)(dy, *saved))
