"""Data is an array, or a list of such data. A list of plain numbers counts as one array."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.errors import ArrayError

T = TypeVar("T")
Nest: TypeAlias = T | list["Nest[T]"]

LISTS = (list, tuple)
PLAIN_TYPES = frozenset([GPUArray, np.ndarray])
MOST_DEPTH = 256
TOO_DEEP = f"lists of data may be nested at most {MOST_DEPTH} deep, and cannot contain themselves"


def isNest(data: Any) -> bool:
    if not isinstance(data, LISTS):
        return False
    for _ in range(MOST_DEPTH):
        data = data[0] if data else None
        if not isinstance(data, LISTS):
            return hasattr(data, "shape") and not isinstance(data, np.generic)
    raise ArrayError(TOO_DEEP)


def mapArrays(function: Callable[[Any], Any], data: Any, depth: int = 0) -> Any:
    if not (isinstance(data, LISTS) and isNest(data)):  # The first test saves most calls.
        return function(data)
    if depth == MOST_DEPTH:
        raise ArrayError(TOO_DEEP)
    return [mapArrays(function, item, depth + 1) for item in data]


def arraysIn(data: Any) -> Iterator[Any]:
    if not isinstance(data, LISTS):
        return iter((data,))
    if data and PLAIN_TYPES.issuperset(map(type, data)):  # As nearly every batch is.
        return iter(data)
    arrays: list[Any] = []
    mapArrays(arrays.append, data)
    return iter(arrays)


def lengthOf(data: Any) -> int:
    """That of the first array."""
    return len(next(arraysIn(data)))


def shapesOf(data: Any) -> Any:
    return data.shape if isinstance(data, (GPUArray, np.ndarray)) else mapArrays(np.shape, data)


def zerosLike(array: GPUArray) -> GPUArray:
    return GPUArray(array.shape, array.dtype).fill(0)


def pin(data: Any) -> None:
    """Mark arrays as needed by more than the module that gets them next."""
    for array in (data,) if isinstance(data, GPUArray) else arraysIn(data):
        if isinstance(array, GPUArray):
            array._storage.pinned = True


def unpinned(data: Any) -> Any:
    """`data` as it may be overwritten: with copies in place of the pinned arrays."""
    return mapArrays(
        lambda array: array.copy() if isinstance(array, GPUArray) and array._storage.pinned else array, data
    )


def leaves(nest: Any) -> list[Any]:
    """Of lists that hold what is no array, such as shapes."""
    return [leaf for item in nest for leaf in leaves(item)] if isinstance(nest, list) else [nest]


def mapLeaves(function: Callable[[Any], Any], nest: Any) -> Any:
    return [mapLeaves(function, item) for item in nest] if isinstance(nest, list) else function(nest)
