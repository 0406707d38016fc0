"""Bindings of src/matmul.c and src/columns.c."""

from typing import Any

from puzzle.backends.cpu.library import native, runWithWorkspace, source, structure, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray
from puzzle.kernels.layout import contiguous

Matmul = structure("matrices rows columns depth aTransposed bTransposed relu threads", "a b bias c", "alpha beta")
Columns = structure("rows columns threads", "a y passed out", "scale momentum")

MOST_DEPTH = 1 << 20  # The kernel adds up its blocks as floats, which would drift over more.


def multiplyInto(
    out: GPUArray,
    a: GPUArray,
    b: GPUArray,
    transposeA: bool,
    transposeB: bool,
    alpha: float,
    beta: float,
    bias: GPUArray | None,
    relu: bool,
) -> Any:
    if (depth := a.shape[-2 if transposeA else -1]) > MOST_DEPTH:
        return NotImplemented
    a, b, bias = contiguous(a), contiguous(b), None if bias is None else contiguous(bias)
    shape = out.shape if out.ndim == 3 else (1, *out.shape)
    sizes = (*shape, depth, transposeA, transposeB, relu, threadCount())
    runWithWorkspace(native().matmul, Matmul(*sizes, source(a), source(b), source(bias), target(out), alpha, beta))
    return None


def sumColumnsInto(out: GPUArray, matrix: GPUArray, alpha: float, beta: float) -> None:
    matrix = contiguous(matrix)
    arguments = Columns(*matrix.shape, threadCount(), source(matrix), None, None, target(out), alpha, beta)
    runWithWorkspace(native().blendColumnSums, arguments)
