"""Bindings of src/indexing.cu."""

import math

import numpy as np

from puzzle.backends.cuda.launch import THREADS, blocksFor, kernel
from puzzle.core.access import isContiguous, readable
from puzzle.core.array import GPUArray, allocate, wrap
from puzzle.core.storage import Storage
from puzzle.kernels import indexing
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.layout import contiguous
from puzzle.kernels.portable import asType

INDEX = np.dtype(np.int64)
CHUNK = 64  # The most terms in a row that one thread adds.


@indexing.lookUp.onCuda
def lookUp(table: GPUArray, indices: GPUArray) -> GPUArray:
    if table.dtype != SINGLE or not isContiguous(table):
        return NotImplemented
    rows = allocate((*indices.shape, table.shape[1]), SINGLE)
    kernel("indexing", "lookUp").overPacks(rows.size, table.shape[1], contiguous(asType(indices, INDEX)), table, rows)
    return rows


def addToRows(table: GPUArray, indices: GPUArray, terms: GPUArray, scale: float) -> None:
    """table[indices] += scale * terms, in a fixed order, and skipping -1. It takes float64 too."""
    picks, terms, sums = map(contiguous, (asType(indices, INDEX), terms, table))
    carries = allocate((-(-picks.size // CHUNK), table.shape[1]), DOUBLE)
    arguments = picks.size, table.shape[1], CHUNK, picks, _sortedPositions(picks), terms, carries
    kernel("indexing", "sumCarries")([blocksFor(carries.size)], *arguments)
    kernel("indexing", "addToRows")([blocksFor(terms.size)], *arguments, scale, sums)
    if sums is not table:
        table.set(sums)


def _sortedPositions(picks: GPUArray) -> GPUArray:
    count, run = picks.size, THREADS
    order, merged = allocate((count,), INDEX), allocate((count,), INDEX)
    kernel("indexing", "sortRuns")([blocksFor(count)], count, run, picks, order)
    while run < count:
        kernel("indexing", "mergeRuns")([blocksFor(count)], count, run, picks, order, merged)
        order, merged, run = merged, order, 2 * run
    return order


def sumRuns(values: np.ndarray, starts: np.ndarray, axis: int) -> np.ndarray:
    """For the portable kernels, so on CuPy's arrays, float64 too. The values are C-contiguous, and the starts int64."""
    shape = values.shape
    sums = allocate((*shape[:axis], len(starts), *shape[axis + 1 :]), values.dtype)
    if sums.size:
        operands = (wrap(array, Storage(sums.device)) for array in (values, starts))
        sizes = len(starts), shape[axis], math.prod(shape[axis + 1 :])
        kernel("indexing", "sumRuns")([blocksFor(sums.size)], sums.size, *sizes, *operands, sums)
    return readable(sums)
