"""Small operations on whole arrays."""

import numpy as np

from puzzle.device.array import GPUArray, allocate, readable, to_gpu, writable
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise


@elementwise
def addScaled(y: Value, x: Value, factor: Value) -> Value:
    return y + factor * x


def total(array: GPUArray) -> GPUArray:
    """The sum of all elements, as a float64 array of no dimensions."""
    with np.errstate(all="ignore"):
        return to_gpu(readable(array).sum(dtype=np.float64))


def bestClasses(scores: GPUArray) -> GPUArray:
    """The int32 position of the first maximum along axis 1."""
    return to_gpu(readable(scores).argmax(axis=1).astype(np.int32))


def countMistakes(scores: GPUArray, chosen: GPUArray, labels: GPUArray) -> int:
    """How many chosen classes differ from their labels, or were chosen among scores with a NaN."""
    return int(np.count_nonzero((readable(chosen) != readable(labels)) | np.isnan(readable(scores)).any(axis=1)))


def takeRows(array: GPUArray, rows: np.ndarray) -> GPUArray:
    """A copy of array[rows], for rows that are in range."""
    out = allocate((len(rows), *array.shape[1:]), array.dtype)
    if readable(array).flags.c_contiguous:
        readable(array).take(rows, axis=0, out=writable(out), mode="clip")  # The default mode copies twice.
    else:
        writable(out)[...] = readable(array)[rows]  # take() would first copy all of the array.
    return out
