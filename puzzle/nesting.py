"""Data is an array, or a list of such data. A list of plain numbers counts as one array."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puzzle.device.array import GPUArray, overlap

__all__: list[str] = []


def isNest(data: Any) -> bool:
    if not isinstance(data, (list, tuple)):
        return False
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return hasattr(data, "shape") and not isinstance(data, np.generic)


def mapArrays(function: Callable[[Any], Any], data: Any) -> Any:
    return [mapArrays(function, item) for item in data] if isNest(data) else function(data)


def arraysIn(data: Any) -> Iterator[Any]:
    if isNest(data):
        for item in data:
            yield from arraysIn(item)
    else:
        yield data


def shapesOf(data: Any) -> Any:
    return data.shape if isinstance(data, GPUArray) else mapArrays(np.shape, data)


def apartFrom(data: Any, protected: Any) -> Any:
    """`data`, with copies in place of the arrays that share memory with any in `protected`."""
    others = [array for array in arraysIn(protected) if isinstance(array, GPUArray)]

    def detach(array: Any) -> Any:
        return array.copy() if isinstance(array, GPUArray) and any(overlap(array, x) for x in others) else array

    return mapArrays(detach, data)
