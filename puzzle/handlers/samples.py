"""Cutting data along axis 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.device.array import GPUArray, adopted, misplaced
from puzzle.device.devices import currentDevice
from puzzle.errors import HandlerError
from puzzle.kernels.vector import takeRows
from puzzle.nesting import arraysIn, mapArrays


def asSamples(owner: object, data: Any) -> tuple[Any, int]:
    """Return the data as arrays, leaving those on disk where they are, and their common length."""
    data = _asArrays(owner, data)
    return data, _commonLength(owner, data)


def _asArrays(owner: object, data: Any) -> Any:
    def asArray(array: Any) -> Any:
        if isinstance(array := adopted(array), GPUArray) and array.device is not currentDevice():
            raise HandlerError(f"{owner}: {misplaced(array)}")
        try:
            return array if hasattr(array, "shape") and hasattr(array, "dtype") else np.asarray(array)
        except ValueError as error:
            raise HandlerError(f"{owner}: expected arrays, got {type(array).__name__}: {error}") from None

    return mapArrays(asArray, data)


def _commonLength(owner: object, data: Any) -> int:
    shapes = [tuple(array.shape) for array in arraysIn(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        described = " and ".join(map(str, shapes))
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


def load(data: Any, first: int, end: int) -> Any:
    """A run of samples, in memory."""
    return mapArrays(lambda array: array[first:end] if isInMemory(array) else np.asarray(array[first:end]), data)


def gather(data: Any, rows: np.ndarray) -> Any:
    """A copy of some samples of data in memory, which a net may then do with as it likes."""
    return mapArrays(lambda array: takeRows(array, rows) if isinstance(array, GPUArray) else array[rows], data)


def runs(count: int, size: int, joinsLoneSample: Callable[[], bool]) -> list[tuple[int, int]]:
    """(first, end) of each run of `size` samples; the last is shorter, or longer if it took in a lone one."""
    starts = list(range(0, count, size))
    if size > 1 and count > 1 and count % size == 1 and joinsLoneSample():
        starts.pop()
    return list(zip(starts, [*starts[1:], count], strict=True))
