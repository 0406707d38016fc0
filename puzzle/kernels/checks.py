"""The checks that stand between a caller and native code."""

import numpy as np

from puzzle.core.access import checkPlaced, countWrite, isContiguous, overlap
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ArrayError


def checkPositions(operation: str, size: int) -> None:
    if size > 1 << 31:
        raise ArrayError(f"{operation}: positions are int32, so the axis may be at most 2**31 long, got {size}")


def floatType(operation: str, array: GPUArray, ndim: int | None = None) -> np.dtype:
    """The type of the array that sets an operation's type."""
    if not isinstance(array, GPUArray):
        raise ArrayError(f"{operation}: expected a GPUArray, got {type(array).__name__}; use to_gpu()")
    if array.dtype.kind != "f":
        raise ArrayError(f"{operation}: expected a float array, got {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        raise ArrayError(f"{operation}: expected an array of {ndim} dimensions, got shape {array.shape}")
    return array.dtype


def expect(operation: str, name: str, array: GPUArray | None, shape: Shape, dtype: np.dtype) -> None:
    if not isinstance(array, GPUArray):
        raise ArrayError(f"{operation}: {name} must be a GPUArray, got {type(array).__name__}")
    if array._data.shape != shape or array._data.dtype != dtype:
        raise ArrayError(f"{operation}: {name} must be {dtype} of shape {shape}, got {array.dtype} of {array.shape}")


def expectPerMap(operation: str, name: str, array: GPUArray | None, maps: int, dtype: np.dtype) -> None:
    """One value for each map, as (maps,) or with axes of one around it."""
    fits = isinstance(array, GPUArray) and array.size == maps == max(array.shape, default=1)
    expect(operation, name, array, array.shape if array is not None and fits else (maps,), dtype)


def expectOutput(operation: str, name: str, array: GPUArray, *inputs: GPUArray | None) -> None:
    if not isContiguous(array):
        raise ArrayError(f"{operation}: {name} must be C-contiguous, got strides {array.strides}")
    for other in inputs:
        if other is not None and overlap(array, other):
            raise ArrayError(f"{operation}: {name} shares memory with another argument")
    checkPlaced(array)
    countWrite(array)
