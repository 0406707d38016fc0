"""Small operations on whole arrays."""

from collections.abc import Sequence

import numpy as np

from puzzle.core.access import checkPlaced, copyInto, isContiguous, readable, writable
from puzzle.core.array import SMALLEST_POOLED, GPUArray, allocate, to_gpu, wrap
from puzzle.core.devices import CPU
from puzzle.core.host_copy import derive
from puzzle.core.storage import Storage
from puzzle.kernels.checks import checkPositions
from puzzle.kernels.dispatch import Tunable, repeatable
from puzzle.kernels.formula import Value, where
from puzzle.kernels.fused import elementwise

MOST_IN_ORDER = 16


@elementwise
def addScaled(y: Value, x: Value, factor: Value) -> Value:
    return y + factor * x


@elementwise
def weightedAdd(a: Value, alpha: Value, b: Value, beta: Value) -> Value:
    return alpha * a + beta * b


@elementwise
def add(x: Value, y: Value) -> Value:
    return x + y


@elementwise
def multiply(x: Value, y: Value) -> Value:
    return x * y


@elementwise
def affine(x: Value, factor: Value, offset: Value) -> Value:
    return factor * x + offset


@elementwise
def wherePositive(gradient: Value, output: Value) -> Value:
    return where(output > 0, gradient, 0)


@elementwise
def keepBelow(x: Value, rands: Value, partition: Value, gain: Value) -> Value:
    return x * (rands < partition) * gain


def blendInto(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    """out = momentum * out + scale * fresh. With no momentum `out` is not read, as it may hold NaN."""
    if scale == 1 and not momentum and isinstance(fresh, GPUArray) and fresh.dtype == out.dtype:
        checkPlaced(out)
        checkPlaced(fresh)
        copyInto(out, fresh.reshape(out.shape))
    else:
        _blend(out, fresh, scale, momentum)


@repeatable
def _blend(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    update, values = (readable(fresh) if isinstance(fresh, GPUArray) else fresh).reshape(out.shape), writable(out)
    values[...] = momentum * values + scale * update if momentum else scale * update


def addAll(arrays: Sequence[GPUArray]) -> GPUArray:
    """A new array with the sum, rounded to the type after each term. Many are added by halves, or they would drift."""
    if len(arrays) > MOST_IN_ORDER:
        return addAll([addAll(arrays[: len(arrays) // 2]), addAll(arrays[len(arrays) // 2 :])])
    if len(arrays) == 1 or arrays[0].dtype.kind != "f":
        return sum(arrays[1:], arrays[0].copy())
    result: GPUArray = add(arrays[0], arrays[1])
    for array in arrays[2:]:
        add(result, array, out=result)
    return result


def sumOfSquares(arrays: Sequence[GPUArray]) -> GPUArray:
    """Over all elements of all arrays, as a float64 array of no dimensions. It is finite if they all are."""
    parts = [readable(partialSquares(array)) for array in arrays if array.size]
    return to_gpu(np.concatenate(parts).sum() if parts else 0.0)


@Tunable
def partialSquares(array: GPUArray) -> GPUArray:
    """A float64 vector that adds up to the sum of the squares."""
    values = readable(array).ravel()
    if array.device is CPU:  # CuPy's einsum would make the float64 copies that NumPy's avoids.
        return to_gpu([np.einsum("i,i->", values, values, dtype=np.float64)])
    return to_gpu(np.square(values, dtype=np.float64).sum(keepdims=True))


@np.errstate(all="ignore")
def total(array: GPUArray) -> GPUArray:
    """The sum of all elements, as a float64 array of no dimensions."""
    return to_gpu(readable(array).sum(dtype=np.float64))


@Tunable
def addUpLosses(losses: GPUArray, divisor: int, error: GPUArray, accumulated: GPUArray) -> None:
    """error = the sum of the losses / divisor; accumulated += error. Both are float64, of no dimensions."""
    writable(error)[...] = readable(losses).sum(dtype=np.float64) / divisor
    writable(accumulated)[...] += readable(error)


def bestClasses(scores: GPUArray) -> GPUArray:
    """The int32 position of the first maximum along axis 1."""
    checkPositions("bestClasses", scores.shape[1])
    return to_gpu(readable(scores).argmax(axis=1).astype(np.int32))


def findMistakes(scores: GPUArray, chosen: GPUArray, labels: GPUArray) -> GPUArray:
    """Where one of the `bestClasses` differs from its label, or was chosen among scores with a NaN, which then wins."""
    best = np.take_along_axis(readable(scores), readable(chosen)[:, None], axis=1)[:, 0]
    return to_gpu((readable(chosen) != readable(labels)) | np.isnan(best))


@repeatable
def labelSigns(labels: GPUArray, classes: int) -> GPUArray:
    """For labels (N, *spatial), float32 (N, classes, *spatial) with 1 at each label and -1 elsewhere."""
    picks = readable(labels)[:, None]
    numbers = np.arange(classes, like=picks).reshape(-1, *[1] * (labels.ndim - 1))
    return to_gpu(np.where(picks == numbers, np.float32(1), np.float32(-1)))


def takeRows(array: GPUArray, rows: np.ndarray) -> GPUArray:
    """A copy of array[rows], for rows that are in range."""
    isPlain = array.device is CPU and isContiguous(array)
    if isPlain and array.nbytes * len(rows) < SMALLEST_POOLED * len(array):
        return wrap(readable(array).take(rows, axis=0), Storage(CPU))
    out = allocate((len(rows), *array.shape[1:]), array.dtype)
    if isPlain:
        readable(array).take(rows, axis=0, out=writable(out), mode="clip")  # The default mode copies twice.
    else:
        writable(out)[...] = readable(array)[readable(to_gpu(rows))]  # take() would first copy all of the array.
    if array.device is not CPU:
        kept = rows.copy()  # The rule runs later, when the caller may have changed its own.
        derive(out, array, lambda values: values[kept])
    return out
