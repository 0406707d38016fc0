"""Bindings of src/columns.cu that several operations share. A channels-last array has a column for each map."""

from puzzle.backends.cuda.launch import THREADS, blocksFor, kernel
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.dispatch import DOUBLE
from puzzle.kernels.layout import contiguous

MOST_ACROSS = 32
SUMMING_BLOCKS = 1024  # Enough to fill a GPU. More would only lengthen the second stage.
FEWEST_TERMS = 8  # For each thread.


def finishRows(y: GPUArray, bias: GPUArray | None, relu: bool) -> None:
    if bias is not None or relu:
        kernel("columns", "finishRows").overPacks(y.size, y.shape[1], y, dense(bias), relu)


def sumChunks(
    a: GPUArray, b: GPUArray | None = None, aShift: GPUArray | None = None, bShift: GPUArray | None = None
) -> GPUArray:
    """(chunks, 2, columns): the partial sums of a - aShift, and of its product with b - bShift."""
    summer, columns = kernel("columns", "sumChunks"), a.shape[1]
    width = summer.widthFor(columns, (a, b, aShift, bShift))
    across = min(columns // width, MOST_ACROSS)
    tiles = blocksFor(columns // width, across)
    chunks = chunksFor(a.size // columns // (THREADS // across), tiles)
    parts = allocate((chunks, 2, columns), DOUBLE)
    summer((tiles, chunks), a.size // width, columns // width, a, b, aShift, bShift, parts, across, width=width)
    return parts


def chunksFor(terms: int, blocks: int) -> int:
    """Into how many parts to cut a sum, when `blocks` work on each. It depends on shapes alone, so results repeat."""
    return max(1, min(terms // FEWEST_TERMS, SUMMING_BLOCKS // blocks))


def blendSums(out: GPUArray, matrix: GPUArray, scale: float, momentum: float) -> None:
    parts = sumChunks(matrix)
    kernel("columns", "blendSums").byWarp(out.size, parts, len(parts), out, scale, momentum)


def dense(array: GPUArray | None) -> GPUArray | None:
    return None if array is None else contiguous(array)
