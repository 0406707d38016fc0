"""`portable`: operations that have one version, written on the device's own arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.core.access import isContiguous, readable
from puzzle.core.array import GPUArray, upload, wrap
from puzzle.core.storage import Storage
from puzzle.kernels.dispatch import HALF, SINGLE, repeatable
from puzzle.kernels.layout import isChannelsLast


def portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of NumPy or CuPy arrays, which writes to none of them, into one of `GPUArray`s.

    It returns an array or a tuple of them, and each becomes a new array. If the first argument is
    float16 the function sees float32, and its results are rounded once.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        values = [_widened(readable(arg)) if isinstance(arg, GPUArray) else arg for arg in args]

        def adopt(result: np.ndarray) -> GPUArray:
            result = np.asarray(result) if np.isscalar(result) else result
            dtype = HALF if args[0].dtype == HALF and result.dtype == SINGLE else result.dtype
            array = wrap(result, Storage(args[0].device))
            isNew = result.base is None and not any(result is value for value in values)
            if isNew and dtype == result.dtype and (isContiguous(array) or isChannelsLast(array)):
                return array
            return upload(result, dtype)

        results = function(*values)
        return tuple(map(adopt, results)) if isinstance(results, tuple) else adopt(results)

    return repeatable(run)


def widened(array: GPUArray) -> GPUArray:
    """The array itself, or a float32 copy of a float16 one."""
    return array.astype(SINGLE) if array.dtype == HALF else array


def asType(array: GPUArray, dtype: np.dtype) -> GPUArray:
    """The array itself if it has this type, else a copy that has."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == dtype.kind == "i":  # As labels are, at every step. NumPy has no warning for them.
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(SINGLE) if values.dtype == HALF else values
