"""The matrix product, and sums down columns."""

from typing import NamedTuple

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, expectOutput, floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.sums import product
from puzzle.kernels.vector import blendInto, wherePositive
from puzzle.kernels.weight_cache import WeightCache

# With so few rows and so many weights, a product is as fast as the weights can be read.
MOST_THIN_ROWS, FEWEST_THIN_WEIGHTS = 8, 1 << 16

Rectifier = tuple[GPUArray, GPUArray]  # A ReLU's output, and where to put a gradient that is taken back through it.


class Product(NamedTuple):
    """The arguments of `matmul`, for matrices or stacks of them."""

    a: GPUArray
    b: GPUArray
    transposeA: bool
    transposeB: bool
    alpha: float
    beta: float = 0.0
    bias: GPUArray | None = None
    relu: bool = False
    cache: WeightCache | None = None  # May keep b in a form that is quicker to read, for the next product.

    def checkedShape(self, operation: str, ndim: int) -> Shape:
        a, b = self.a, self.b
        dtype = floatType(operation, a, ndim)
        floatType(operation, b, ndim)
        stack, (rows, depth) = a.shape[:-2], a.shape[:-3:-1] if self.transposeA else a.shape[-2:]
        columns = b.shape[-2 if self.transposeB else -1]
        expect(operation, "b", b, (*stack, columns, depth) if self.transposeB else (*stack, depth, columns), dtype)
        if self.bias is not None:
            expect(operation, "bias", self.bias, (columns,), dtype)
        return *stack, rows, columns


def matmul(
    a: GPUArray,
    b: GPUArray,
    out: GPUArray | None = None,
    *,
    transposeA: bool = False,
    transposeB: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: GPUArray | None = None,
    relu: bool = False,
    cache: WeightCache | None = None,
) -> GPUArray:
    """out = alpha * a @ b + beta * out + bias, then ReLU if asked. `bias` has one value for each column."""
    call = Product(a, b, bool(transposeA), bool(transposeB), alpha, beta, bias, bool(relu), cache)
    shape = call.checkedShape("matmul", 2)
    if out is not None:
        expect("matmul", "out", out, shape, a.dtype)
        expectOutput("matmul", "out", out, a, b, bias)
    elif beta:
        raise ArrayError(f"matmul: beta is {beta}, but there is no `out` to add to")
    else:
        out = allocate(shape, a.dtype)
    multiplyInto(out, call)
    return out


def isThin(rows: int, weights: int) -> bool:
    return rows <= MOST_THIN_ROWS and weights >= FEWEST_THIN_WEIGHTS


def batchedMatmul(
    a: GPUArray, b: GPUArray, *, transposeA: bool = False, transposeB: bool = False, alpha: float = 1.0
) -> GPUArray:
    """alpha * a[i] @ b[i] for each i."""
    call = Product(a, b, bool(transposeA), bool(transposeB), alpha)
    out = allocate(call.checkedShape("batchedMatmul", 3), a.dtype)
    multiplyInto(out, call)
    return out


def sumColumns(matrix: GPUArray, out: GPUArray | None = None, *, alpha: float = 1.0, beta: float = 0.0) -> GPUArray:
    """out[j] = alpha * (the sum over i of matrix[i, j]) + beta * out[j]."""
    dtype = floatType("sumColumns", matrix, 2)
    if out is None:
        out = allocate(matrix.shape[1:], dtype).fill(0)
    expect("sumColumns", "out", out, matrix.shape[1:], dtype)
    expectOutput("sumColumns", "out", out, matrix)
    sumColumnsInto(out, matrix, alpha, beta, None)
    return out


def reluAndBiasBackward(dy: GPUArray, y: GPUArray, passed: GPUArray, db: GPUArray, alpha: float, beta: float) -> None:
    """In one pass: take dy back through the ReLU that gave y, into `passed`, and `sumColumns` of that into db."""
    name, dtype = "reluAndBiasBackward", floatType("reluAndBiasBackward", dy, 2)
    expect(name, "y", y, dy.shape, dtype)
    for label, out, shape in ("passed", passed, dy.shape), ("db", db, dy.shape[1:]):
        expect(name, label, out, shape, dtype)
        expectOutput(name, label, out)
    sumColumnsInto(db, dy, alpha, beta, (y, passed))


@Tunable
def multiplyInto(out: GPUArray, call: Product) -> None:
    a, b, transposeA, transposeB, alpha, beta, bias, relu, _ = call
    left, right = readable(a), readable(b)
    blendInto(out, product(left.mT if transposeA else left, right.mT if transposeB else right), alpha, beta)
    values = writable(out)
    if bias is not None:
        values += readable(bias)
    if relu:
        np.maximum(values, 0, out=values)


@Tunable
def sumColumnsInto(out: GPUArray, a: GPUArray, alpha: float, beta: float, relu: Rectifier | None) -> None:
    if relu is not None:
        a = wherePositive(a, relu[0], out=relu[1])
    blendInto(out, readable(a).sum(axis=0, dtype=np.float64), alpha, beta)
