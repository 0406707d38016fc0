"""Checking labels, indices and masks on the host, without making it wait for a GPU.

The host keeps what it sent, if that was small, and what it has read back once. A batch knows which rows
of which array it is. Any write makes these stale, and the values are then read from the GPU again.
"""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from puzzle.core.access import addressOf, cacheHostCopy, isContiguous
from puzzle.core.array import GPUArray
from puzzle.core.devices import CPU
from puzzle.core.recording import spoil


def hostValues(array: GPUArray) -> np.ndarray:
    """The array's values on the host, not to be written to."""
    if array.device is CPU:
        return array._forReading()
    spoil()
    known = array._storage.hostCopy
    if known is not None and known.version == array.version and (whole := known.read()) is not None:
        with contextlib.suppress(ValueError):  # The view reaches beyond the part that is known.
            return np.ndarray(array.shape, array.dtype, whole, addressOf(array) - known.address, array.strides)
    values = array.get()
    cacheHostCopy(array, lambda: values)
    return values


def derive(array: GPUArray, parent: GPUArray, rule: Callable[[np.ndarray], np.ndarray]) -> None:
    """Note that `array` holds rule(parent). Nothing is worked out unless its values are asked for."""
    version = parent.version
    if array.device is not CPU and version is not None and isContiguous(parent):

        @functools.cache
        def read() -> np.ndarray | None:
            return np.ascontiguousarray(rule(hostValues(parent))) if parent.version == version else None

        cacheHostCopy(array, read)
