"""The matrix product, and sums down columns."""

from typing import NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, allocate, readable, writable
from puzzle.errors import ArrayError
from puzzle.kernels.blend import blendInto
from puzzle.kernels.checks import expect, expectOutput, floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.sums import product
from puzzle.kernels.vector import wherePositive


class Product(NamedTuple):
    """The checked arguments of `matmul`, for matrices or stacks of them."""

    a: GPUArray
    b: GPUArray
    transposeA: bool
    transposeB: bool
    alpha: float
    beta: float = 0.0
    bias: GPUArray | None = None
    relu: bool = False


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
) -> GPUArray:
    """out = alpha * a @ b + beta * out + bias, then ReLU if asked. `bias` has one value for each column."""
    dtype = floatType("matmul", a, 2)
    floatType("matmul", b, 2)
    rows, depth = a.shape[::-1] if transposeA else a.shape
    columns = b.shape[0 if transposeB else 1]
    expect("matmul", "b", b, (columns, depth) if transposeB else (depth, columns), dtype)
    if bias is not None:
        expect("matmul", "bias", bias, (columns,), dtype)

    if out is None:
        if beta:
            raise ArrayError(f"matmul: beta is {beta}, but there is no `out` to add to")
        out = allocate((rows, columns), dtype)
    else:
        expect("matmul", "out", out, (rows, columns), dtype)
        expectOutput("matmul", "out", out, a, b, bias)
    multiplyInto(out, Product(a, b, bool(transposeA), bool(transposeB), alpha, beta, bias, bool(relu)))
    return out


def batchedMatmul(
    a: GPUArray, b: GPUArray, *, transposeA: bool = False, transposeB: bool = False, alpha: float = 1.0
) -> GPUArray:
    """alpha * a[i] @ b[i] for each i."""
    dtype = floatType("batchedMatmul", a, 3)
    floatType("batchedMatmul", b, 3)
    rows, depth = a.shape[:0:-1] if transposeA else a.shape[1:]
    columns = b.shape[1 if transposeB else 2]
    expect("batchedMatmul", "b", b, (len(a), columns, depth) if transposeB else (len(a), depth, columns), dtype)
    out = allocate((len(a), rows, columns), dtype)
    multiplyInto(out, Product(a, b, bool(transposeA), bool(transposeB), alpha))
    return out


def sumColumns(matrix: GPUArray, out: GPUArray | None = None, *, alpha: float = 1.0, beta: float = 0.0) -> GPUArray:
    """out[j] = alpha * (the sum over i of matrix[i, j]) + beta * out[j]."""
    dtype = floatType("sumColumns", matrix, 2)
    if out is None:
        out = allocate(matrix.shape[1:], dtype).fill(0)
    expect("sumColumns", "out", out, matrix.shape[1:], dtype)
    expectOutput("sumColumns", "out", out, matrix)
    sumColumnsInto(out, matrix, alpha, beta)
    return out


def reluAndBiasBackward(dy: GPUArray, y: GPUArray, passed: GPUArray, db: GPUArray, alpha: float, beta: float) -> None:
    """In one pass: take dy back through the ReLU that gave y, into `passed`, and `sumColumns` of that into db."""
    name, dtype = "reluAndBiasBackward", floatType("reluAndBiasBackward", dy, 2)
    expect(name, "y", y, dy.shape, dtype)
    for label, out, shape in ("passed", passed, dy.shape), ("db", db, dy.shape[1:]):
        expect(name, label, out, shape, dtype)
        expectOutput(name, label, out)
    maskAndSumInto(db, passed, dy, y, alpha, beta)


@Tunable
def multiplyInto(out: GPUArray, call: Product) -> None:
    a, b, transposeA, transposeB, alpha, beta, bias, relu = call
    left, right = readable(a), readable(b)
    blendInto(out, product(left.mT if transposeA else left, right.mT if transposeB else right), alpha, beta)
    values = writable(out)
    if bias is not None:
        values += readable(bias)
    if relu:
        np.maximum(values, 0, out=values)


@Tunable
def sumColumnsInto(out: GPUArray, matrix: GPUArray, alpha: float, beta: float) -> None:
    blendInto(out, readable(matrix).sum(axis=0, dtype=np.float64), alpha, beta)


@Tunable
def maskAndSumInto(out: GPUArray, passed: GPUArray, dy: GPUArray, y: GPUArray, alpha: float, beta: float) -> None:
    sumColumnsInto(out, wherePositive(dy, y, out=passed), alpha, beta)
