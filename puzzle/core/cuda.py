"""An NVIDIA GPU, through CuPy. This is imported only once one is asked for."""

import gc
import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from puzzle.core.devices import Device

LARGEST_STAGED = 512 << 20  # Above any batch. CuPy rounds a pinned buffer up to a power of two, and keeps it.


class CudaDevice(Device):
    kind = "cuda"

    def __init__(self, index: int, hasSiblings: bool) -> None:
        self.index, self._hasSiblings = index, hasSiblings
        self._cuda = cupy.cuda.Device(index)

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def _activate(self) -> None:
        if self._hasSiblings:
            self._cuda.use()

    def _model(self) -> str:
        return str(cupy.cuda.runtime.getDeviceProperties(self.index)["name"].decode())

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return self._allocating(math.prod(shape) * dtype.itemsize, lambda: cupy.empty(shape, dtype))

    def _send(self, values: np.ndarray) -> Any:
        if values.nbytes > LARGEST_STAGED:
            data = self._empty(values.shape, values.dtype.newbyteorder("="))
            data.set(values.astype(data.dtype, copy=False))
            self.synchronize()  # If the values are pinned, set() returns before it has read them.
            return data
        self._activate()
        if cupy.cuda.pinned_memory.is_memory_pinned(values.ctypes.data):
            values = values.copy()  # CuPy would read them in place, when the caller may have refilled them.
        # Unlike set(), this goes through a pinned buffer, so the host does not wait for the device.
        return self._allocating(values.nbytes, lambda: cupy.asarray(values, order="C"))

    def _fetch(self, data: Any) -> np.ndarray:
        self._activate()
        values: np.ndarray = data.get()
        return values

    def _address(self, data: Any) -> int:
        return int(data.data.ptr)

    def _overlap(self, first: Any, second: Any) -> bool:
        # CuPy's may_share_memory takes arrays that were imported separately to be apart.
        (start, end), (otherStart, otherEnd) = _bounds(first), _bounds(second)
        return bool(first.size and second.size) and start < otherEnd and otherStart < end

    def _apart(self, source: Any, target: Any) -> Any:
        if not isinstance(source, cupy.ndarray) or not self._overlap(source, target):
            return source
        one, other = ((x.data.ptr, x.shape, x.strides, x.dtype) for x in (source, target))
        return source if one == other else self._allocating(source.nbytes, source.copy)

    def _seconds(self, work: Callable[[], object]) -> float:
        self._activate()
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        work()
        self._activate()
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def _freeHeld(self) -> None:
        with self._cuda:
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _allocating(self, nbytes: int, allocate: Callable[[], Any]) -> Any:
        self._activate()
        try:
            return allocate()
        except cupy.cuda.memory.OutOfMemoryError:
            gc.collect()  # Arrays in reference cycles hold memory too.
            self._freeHeld()
        try:
            return allocate()
        except cupy.cuda.memory.OutOfMemoryError:
            free, whole = (size / 2**20 for size in cupy.cuda.runtime.memGetInfo())
            raise MemoryError(
                f"{self} has no room for {nbytes:,} bytes more: {free:,.0f} of its {whole:,.0f} MiB are free. "
                "A smaller batch needs less"
            ) from None


def _bounds(data: Any) -> tuple[int, int]:
    """The address of the lowest byte, and that after the highest."""
    start, reaches = data.data.ptr, [(size - 1) * step for size, step in zip(data.shape, data.strides, strict=True)]
    return start + sum(x for x in reaches if x < 0), start + sum(x for x in reaches if x > 0) + data.dtype.itemsize


def borrow(source: Any) -> tuple[Any, int]:
    """Another library's GPU array as a CuPy one on the same memory, and the number of its GPU."""
    # DLPack orders the two libraries' streams, where the older interface would wait for the producer's.
    if not isinstance(source, cupy.ndarray):
        source = cupy.from_dlpack(source) if hasattr(source, "__dlpack__") else cupy.asarray(source)
    return source, source.device.id
