"""How kernels get at an array's memory, so that every write is counted and a recording misses nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from puzzle.core.devices import currentDevice
from puzzle.core.recording import currentRecording, launch, spoil
from puzzle.core.storage import HostCopy
from puzzle.errors import ArrayError

if TYPE_CHECKING:
    from puzzle.core.array import GPUArray


def readable(array: GPUArray) -> np.ndarray:
    """The device's own array, for Python that will not write to it."""
    checkPlaced(array)
    spoil()
    return array._data


def writable(array: GPUArray) -> np.ndarray:
    """The device's own array, for Python that is about to write to it."""
    data = readable(array)
    countWrite(array)
    return data


def dataToRead(array: GPUArray) -> np.ndarray:
    """As `readable`, but only for a `launch`, which a replay can repeat."""
    if (recording := currentRecording.get()) is not None:
        recording.touch(array._storage)
        return recording.arena.unleased(array._data)
    return array._data


def dataToWrite(array: GPUArray) -> np.ndarray:
    countWrite(array)
    return dataToRead(array)


def copyInto(out: GPUArray, source: GPUArray) -> GPUArray:
    """On one device, broadcasting and converting as NumPy's assignment does. Returns `out`."""
    launch(operator.setitem, dataToWrite(out), ..., dataToRead(source))
    return out


def countWrite(array: GPUArray) -> None:
    storage = array._storage
    if storage.readOnly:
        raise ArrayError(storage.readOnly)
    if storage.beforeChange:
        storage.announceChange()
    storage.version += 1
    if (recording := currentRecording.get()) is not None:
        recording.firstWrites.setdefault(storage, len(recording.calls))


def checkPlaced(array: GPUArray) -> None:
    if array._storage.device is not currentDevice():
        raise misplaced(array)


def misplaced(array: GPUArray) -> ArrayError:
    return ArrayError(
        f"an array is on {array.device}, but the current device is {currentDevice()}; "
        "work within `with array.device:`, or copy it over with to_gpu()"
    )


def addressOf(array: GPUArray) -> int:
    if (recording := currentRecording.get()) is not None:
        recording.touch(array._storage)
    if array._address is None:
        array._address = array.device._address(array._data)
    return array._address


def isContiguous(array: GPUArray) -> bool:
    return array._data.flags.c_contiguous


def overlap(first: GPUArray, second: GPUArray) -> bool:
    one, other = first._storage, second._storage
    mayMeet = one is other or (one.exported and other.exported and one.device is other.device)
    return mayMeet and one.device._overlap(first._data, second._data)


def cacheHostCopy(array: GPUArray, read: Callable[[], np.ndarray | None]) -> None:
    if (version := array.version) is not None and isContiguous(array):
        array._storage.hostCopy = HostCopy(version, addressOf(array), read)
