"""An NVIDIA GPU, through CuPy. This is imported only once one is asked for."""

import gc
import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from puzzle.device.devices import Device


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
        # Unlike set(), this goes through a pinned buffer, so the host does not wait for the device.
        return self._allocating(values.nbytes, lambda: cupy.asarray(values, order="C"))

    def _fetch(self, data: Any) -> np.ndarray:
        self._activate()
        values: np.ndarray = data.get()
        return values

    def _address(self, data: Any) -> int:
        return int(data.data.ptr)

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


def borrow(source: Any) -> tuple[Any, int]:
    """Another library's GPU array as a CuPy one on the same memory, and the number of its GPU."""
    # DLPack orders the two libraries' streams, where the older interface would wait for the producer's.
    if not isinstance(source, cupy.ndarray):
        source = cupy.from_dlpack(source) if hasattr(source, "__dlpack__") else cupy.asarray(source)
    return source, source.device.id
