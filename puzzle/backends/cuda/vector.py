"""Binding of sumSquares in src/columns.cu."""

from puzzle.backends.cuda.columns import FEWEST_TERMS
from puzzle.backends.cuda.launch import THREADS, blocksFor, kernel
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.dispatch import DOUBLE
from puzzle.kernels.layout import contiguous


def partialSquares(array: GPUArray) -> GPUArray:
    summer, array = kernel("columns", "sumSquares"), contiguous(array)
    width = summer.widthFor(array.size, [array])
    packs = array.size // width
    parts = allocate((blocksFor(packs, THREADS * FEWEST_TERMS),), DOUBLE)
    summer(parts.shape, packs, packs, array, parts, width=width)
    return parts
