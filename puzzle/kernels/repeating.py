"""Replaying a kernel that is written in Python, as one call."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.recording import currentRecording, spoil
from puzzle.errors import ArrayError, ModuleError

P = ParamSpec("P")
R = TypeVar("R")


def repeatable(kernel: Callable[P, R]) -> Callable[P, R]:
    """For a function that reads and writes only its arguments, and returns nothing but arrays of fixed shapes.

    It may use them on the host. A replay calls it again, and copies its results to where the first ones lay.
    """
    kernel = np.errstate(all="ignore")(kernel)  # As in the tuned kernels, NaN speaks for itself.

    @functools.wraps(kernel)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if (recording := currentRecording.get()) is None:
            return kernel(*args, **kwargs)
        token = currentRecording.set(None)
        try:
            result = kernel(*args, **kwargs)
        finally:
            currentRecording.reset(token)

        results = [item for item in leaves([result]) if item is not None]
        arguments = leaves((args, *kwargs.values()))
        if any(isinstance(x, np.ndarray) for x in arguments) or not all(isinstance(x, GPUArray) for x in results):
            spoil()
            return result
        given = {item._storage for item in arguments if isinstance(item, GPUArray)}
        for storage in given:
            recording.touch(storage)
        recording.known.update(array._storage for array in results)
        call = functools.partial(kernel, *args, **kwargs)
        places = [None if array._storage in given else array for array in results]
        recording.calls.append(functools.partial(_again, call, places, recording.owner))
        recording.nbytes += sum(array.nbytes for array in places if array is not None)
        return result

    return run


def _again(call: Callable[[], Any], places: list[GPUArray | None], owner: object) -> None:
    try:
        result = call()
    except ArrayError as error:
        raise error if owner is None else ModuleError(f"{owner}: {error}") from error
    if places:
        for place, array in zip(places, (item for item in leaves([result]) if item is not None), strict=True):
            if place is not None:
                place._data[...] = array._data


def leaves(items: Iterable[Any]) -> list[Any]:
    """The items, with the contents of lists and tuples in their place."""
    found = []
    for item in items:
        found += leaves(item) if isinstance(item, (list, tuple)) else [item]
    return found
