"""Where arrays live, and which device is current."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from puzzle.errors import DeviceError


class Device:
    """The CPU, or one GPU. Within `with device:`, this thread makes its arrays and computes there."""

    kind = "cpu"  # Also names the folder of its tuned kernels.
    _hasSiblings = False

    def __str__(self) -> str:
        return "cpu"

    def __repr__(self) -> str:
        return f"<Device {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return deviceNamed, (str(self),)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        self._activate()
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(entered := _entered.get()[:-1])
        if outer := entered[-1] if entered else _default:
            outer._activate()

    def synchronize(self) -> None:
        """Wait for the work that has been queued. On the CPU, work is done when its call returns."""

    def _activate(self) -> None:
        """Make it the device that CUDA's libraries use in this thread."""

    def _model(self) -> str:
        return platform.processor() or platform.machine()

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return np.empty(shape, dtype)

    def _send(self, values: np.ndarray) -> Any:
        """Host values as the device's own kind of array."""
        return values

    def _fetch(self, data: Any) -> np.ndarray:
        """The reverse of `_send`."""
        return data  # type: ignore[no-any-return]

    def _address(self, data: Any) -> int:
        if data.flags.carray and data.size:  # Four times as quick, and every new array needs it.
            return ctypes.addressof(ctypes.c_char.from_buffer(data))
        return int(data.ctypes.data)

    def _overlap(self, first: Any, second: Any) -> bool:
        """Whether the ranges of bytes that two of its own arrays span meet."""
        return np.may_share_memory(first, second)

    def _apart(self, source: Any, target: Any) -> Any:
        """The source, or a copy if writing to the target could spoil it before it is read. NumPy sees to that."""
        return source

    def _seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over some work."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def _freeHeld(self) -> None:
        """Give back the idle memory of a pool of the device's own."""


CPU = Device()
LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID")

_entered = ContextVar[tuple[Device, ...]]("entered", default=())
_default: Device | None = None
opened: dict[int, Device] = {}  # The GPUs that have been asked for.


def cpu() -> Device:
    """The CPU, for `with puzzle.cpu():`."""
    return CPU


def gpu(index: int = 0) -> Device:
    """An NVIDIA GPU, for `with puzzle.gpu(1):`. It is an error if there is none of that number."""
    if isinstance(index, bool) or not isinstance(index, int | np.integer) or index < 0:
        raise DeviceError(f"a GPU's number is an integer from 0, got {index!r}")
    if index not in opened:
        count, obstacle = visibleGpus()
        if index >= count:
            reason = obstacle or f"CUDA shows only {', '.join(f'cuda:{number}' for number in range(count))}"
            raise DeviceError(f"there is no cuda:{index}: {reason}")

        from puzzle.core.cuda import CudaDevice

        opened.setdefault(int(index), CudaDevice(int(index), hasSiblings=count > 1))
    return opened[index]


def currentDevice() -> Device:
    """The device of the innermost `with`; else that of PUZZLE_DEVICE; else the first GPU, if any; else the CPU."""
    entered = _entered.get()
    device = entered[-1] if entered else _default or chooseDefault(_initialDefault())
    if device._hasSiblings:
        device._activate()  # A new thread starts on GPU 0, and another library may have switched.
    return device


def chooseDefault(device: Device) -> Device:
    global _default
    _default = device
    return device


def deviceNamed(name: str) -> Device:
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name.strip().lower())):
        raise DeviceError(f"expected cpu, cuda or cuda:N, got {name!r}")
    return CPU if match[0] == "cpu" else gpu(int(match[1] or 0))


@functools.cache
def visibleGpus() -> tuple[int, str | None]:
    """How many there are, and the reason if there are none."""
    try:
        import cupy
    except ImportError as error:
        missing = error.name == "cupy"
        return 0, "the extra `cuda` is not installed" if missing else f"CuPy cannot be imported ({error})"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return 0, f"CUDA finds no usable GPU or driver ({error})"
    return count, None if count else "CUDA finds no GPU"


def _initialDefault() -> Device:
    """The ranks of a host take its GPUs in turn. The launcher tells which this is, before MPI could."""
    setting = os.environ.get("PUZZLE_DEVICE") or ""
    if setting.strip().lower() in ("", "cuda") and (count := visibleGpus()[0]):
        place = next((os.environ[name] for name in LOCAL_RANK_VARIABLES if name in os.environ), "")
        return gpu(int(place) % count if place.isdecimal() else 0)
    if not setting:
        return CPU
    try:
        return deviceNamed(setting)
    except DeviceError as error:
        raise DeviceError(f"PUZZLE_DEVICE: {error}") from None
