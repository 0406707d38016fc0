"""Bindings of src/matmul.c and src/columns.c."""

import ctypes

import numpy as np

from puzzle.device.array import GPUArray
from puzzle.kernels.cpu.library import native, runWithWorkspace, source, structure, target
from puzzle.kernels.cpu.threads import threadCount
from puzzle.kernels.layout import contiguous

Matmul = structure("matrices rows columns depth aTransposed bTransposed relu threads", "a b bias c", "alpha beta")
Columns = structure("rows columns threads", "a b aShift bShift aGain bGain offset out sums", "scale momentum")

ELEMENTS_PER_THREAD = 1 << 16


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
) -> None:
    a, b, bias = contiguous(a), contiguous(b), None if bias is None else contiguous(bias)
    shape = out.shape if out.ndim == 3 else (1, *out.shape)
    sizes = (*shape, a.shape[-2 if transposeA else -1], transposeA, transposeB, relu, threadCount())
    runWithWorkspace(native().matmul, Matmul(*sizes, source(a), source(b), source(bias), target(out), alpha, beta))


def sumColumnsInto(out: GPUArray, matrix: GPUArray, alpha: float, beta: float) -> None:
    matrix = contiguous(matrix)
    runWithWorkspace(native().blendColumnSums, columnsOf(matrix, out=target(out), scale=alpha, momentum=beta))


def columnsOf(array: GPUArray, **fields: float | None) -> ctypes.Structure:
    """A channels-last array as a matrix with a column for each map."""
    threads = min(threadCount(), array.size // ELEMENTS_PER_THREAD + 1)
    arguments: ctypes.Structure = Columns(
        array.size // array.shape[1], array.shape[1], threads, source(array), **fields
    )
    return arguments


def columnSums(
    a: GPUArray, b: GPUArray | None = None, aShift: GPUArray | None = None, bShift: GPUArray | None = None
) -> np.ndarray:
    """For each map of channels-last arrays, the sums of a - aShift and of its product with b - bShift."""
    arguments = columnsOf(a, b=source(b), aShift=source(aShift), bShift=source(bShift))
    parts = np.empty((arguments.threads, 2, a.shape[1]), np.float64)
    arguments.sums = parts.ctypes.data
    native().sumColumns(ctypes.byref(arguments))
    sums: np.ndarray = parts.sum(axis=0)
    return sums
