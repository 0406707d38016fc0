"""Arithmetic on each element."""

from typing import NamedTuple

from puzzle.device.array import GPUArray
from puzzle.kernels.formula import Value, where
from puzzle.kernels.fused import Argument, ElementwiseKernel, elementwise
from puzzle.kernels.vector import addAll, wherePositive
from puzzle.ops.op import Op, Target, mayOverwrite

Span = tuple[int | None, int | None, int | None] | None  # A slice, in a form that can be an op's field.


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


class SumSaved(NamedTuple):
    y: GPUArray | None


class AddAll(Op):
    """The sum of arrays of one shape; of two, perhaps with a ReLU."""

    relu: bool = False

    def forward(self, *terms: GPUArray) -> tuple[GPUArray, SumSaved]:
        y = rectifiedSum(*terms) if self.relu else addAll(terms)
        return y, SumSaved(y if self.relu else None)

    def backward(self, saved: SumSaved, dy: GPUArray, *targets: Target | None) -> None:
        if self.relu:
            dy = wherePositive(dy, saved.y, out=dy if mayOverwrite(dy) else None)  # type: ignore[arg-type]
        for target in filter(None, targets):
            target.put(dy)
