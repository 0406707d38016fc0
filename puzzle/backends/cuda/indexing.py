"""Binding of src/indexing.cu. It serves the portable kernels, so it takes CuPy's arrays, and float64 too."""

import math

import numpy as np

from puzzle.backends.cuda.launch import blocksFor, kernel
from puzzle.core.array import allocate, readable, wrap
from puzzle.core.storage import Storage


def sumRuns(values: np.ndarray, starts: np.ndarray, axis: int) -> np.ndarray:
    """The values are C-contiguous, and the starts int64."""
    shape = values.shape
    sums = allocate((*shape[:axis], len(starts), *shape[axis + 1 :]), values.dtype)
    if sums.size:
        operands = (wrap(array, Storage(sums.device)) for array in (values, starts))
        sizes = len(starts), shape[axis], math.prod(shape[axis + 1 :])
        kernel("indexing", "sumRuns")([blocksFor(sums.size)], sums.size, *sizes, *operands, sums)
    return readable(sums)
