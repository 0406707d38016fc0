"""Cutting data along axis 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.core.access import misplaced
from puzzle.core.array import USUAL_TYPES, GPUArray, wrapForeign
from puzzle.core.devices import currentDevice
from puzzle.core.foreign import hostArray, isSparse
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.row_labels import isPandas
from puzzle.errors import HandlerError
from puzzle.kernels.vector import takeRows
from puzzle.training.indexed import Samples

MOST_DESCRIBED = 8


def asSamples(owner: object, data: Any) -> tuple[Any, int]:
    """Return the data as arrays, leaving those on disk where they are, and their common length."""
    data = _asArrays(owner, data)
    return data, _commonLength(owner, data)


def _asArrays(owner: object, data: Any) -> Any:
    def asArray(array: Any) -> Any:
        if type(array) is np.ndarray and array.dtype in USUAL_TYPES:
            return array
        if isinstance(array := wrapForeign(array), GPUArray):
            if array.device is not currentDevice():
                raise HandlerError(f"{owner}: {misplaced(array)}")
            return array
        if isSparse(array):
            return DenseRows(array)
        try:
            return array if _staysWhereItIs(array) else hostArray(array)
        except (ValueError, TypeError, RuntimeError) as error:
            hint = " For different lengths, use PaddedSequences(sequences, labels)." * ("inhomogeneous" in str(error))
            raise HandlerError(f"{owner}: expected arrays, got {type(array).__name__}: {error}{hint}") from None

    return mapArrays(asArray, data)


def _staysWhereItIs(array: Any) -> bool:
    """PyTorch's tensors have types of their own, and are best taken as the NumPy arrays that they can become."""
    if isinstance(array, np.ndarray):
        return isinstance(array, np.memmap)
    if isinstance(array, Samples):
        return True
    if isPandas(array) or not (hasattr(array, "shape") and hasattr(array, "dtype")):
        return False
    return isinstance(array.dtype, np.dtype) or not hasattr(array, "__array__")


class DenseRows:
    """A sparse matrix, which is made dense a run of rows at a time, as data on disk is read."""

    def __init__(self, matrix: Any) -> None:
        self.shape, self.dtype, self._matrix = matrix.shape, matrix.dtype, matrix.tocsr()

    def __getitem__(self, rows: slice) -> Any:
        return self._matrix[rows].toarray()


def _commonLength(owner: object, data: Any) -> int:
    shapes = [tuple(array.shape) for array in arraysIn(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        described = " and ".join(map(str, shapes[:MOST_DESCRIBED]))
        if len(shapes) > MOST_DESCRIBED:
            described += (
                f" and {len(shapes) - MOST_DESCRIBED} more; a list is a net's inputs, so np.stack one of samples"
            )
        elif () in shapes[1:]:
            described += "; if that number is the epochs, name it so"
        raise HandlerError(f"{owner}: expected arrays with the same number of samples along axis 0, got {described}")
    if not shapes[0][0]:
        raise HandlerError(f"{owner}: expected at least one sample, got data of shape {shapes[0]}")
    return int(shapes[0][0])


def asPair(owner: object, data: Any, target: Any) -> list[Any]:
    """[data, target] as arrays. Each is converted alone, as either may be a plain list of numbers."""
    pair = [_asArrays(owner, data), _asArrays(owner, target)]
    _commonLength(owner, pair)
    return pair


def isInMemory(array: Any) -> bool:
    return isinstance(array, GPUArray | np.ndarray)


def isLazy(array: Any) -> bool:
    """Whether it makes any samples on demand, as an image folder does. Its `_reader(training)` takes the rows."""
    return hasattr(array, "_reader")


def isFolder(array: Any) -> bool:
    return isLazy(array) and not isinstance(array, Samples)


def isRagged(data: Any) -> bool:
    """Whether the shapes in a batch depend on which samples it has."""
    return any(getattr(array, "_isRagged", False) for array in arraysIn(data))


def isOnDisk(array: Any) -> bool:
    """Whether it is best read in runs of neighbouring samples."""
    return not (isInMemory(array) or isLazy(array) or isinstance(array, Reader))


def isSlow(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isLazy(array) and getattr(array, "_readsAhead", True))


class Reader:
    """One pass over lazy data, in which each sample is augmented alike whenever it is read."""

    def __init__(self, source: Any, training: bool) -> None:
        self.shape, self._read, self._isRagged = source.shape, source._reader(training), isRagged(source)

    def __getitem__(self, rows: np.ndarray) -> Any:
        return self._read(rows)


def readersOf(data: Any, training: bool) -> Any:
    return mapArrays(lambda array: Reader(array, training) if isLazy(array) else array, data)


def loaded(data: Any) -> Any:
    """With what was on disk now in memory."""
    return mapArrays(lambda array: np.asarray(array[: array.shape[0]]) if isOnDisk(array) else array, data)


def load(data: Any, first: int, end: int) -> Any:
    """A run of samples, in memory."""

    def run(array: Any) -> Any:
        if isinstance(array, Samples):
            return array._reader(training=False)(np.arange(len(array))[first:end])
        return array[first:end] if isInMemory(array) else np.asarray(array[first:end])

    return mapArrays(run, data)


def gather(data: Any, rows: np.ndarray) -> Any:
    """A copy of some samples, which a net may then do with as it likes."""
    if isinstance(data, list):
        return [item[rows] if type(item) is np.ndarray else gather(item, rows) for item in data]
    return takeRows(data, rows) if isinstance(data, GPUArray) else data[rows]


def runs(count: int, size: int, joinsLoneSample: Callable[[], bool]) -> list[tuple[int, int]]:
    """(first, end) of each run of `size` samples; the last is shorter, or longer if it took in a lone one."""
    starts = list(range(0, count, size))
    if size > 1 and count > 1 and count % size == 1 and joinsLoneSample():
        starts.pop()
    return list(zip(starts, [*starts[1:], count], strict=True))
