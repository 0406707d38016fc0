"""The one place that chooses between an operation's portable version and a tuned one."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Generic, TypeVar, TypeVarTuple

import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, misplaced
from puzzle.core.devices import CPU, Device, currentDevice
from puzzle.errors import PuzzleError
from puzzle.kernels.repeating import leaves, repeatable

Args = TypeVarTuple("Args")
R = TypeVar("R")

HALF, SINGLE, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_portableOnly = ContextVar("portableOnly", default=False)
awaitingKernels = ContextVar("awaitingKernels", default=False)  # True in the first compile, before any tuned work.


@functools.cache
def backendOf(device: Device) -> ModuleType:
    """Importing it registers its twins. That is done late, to keep `import puzzle` quick."""
    if device is CPU:
        from puzzle.backends import cpu

        return cpu
    from puzzle.backends import cuda

    return cuda


@functools.cache
def tunedPathObstacle(device: Device) -> str | None:
    """Why the tuned kernels are off, or None if they are on. For the CPU, the first call may compile them."""
    setting = os.environ.get("PUZZLE_KERNELS") or "tuned"
    if setting not in ("tuned", "portable"):
        raise PuzzleError(f"PUZZLE_KERNELS must be 'tuned' or 'portable', got {setting!r}")
    if setting == "portable":
        return "PUZZLE_KERNELS is 'portable'"
    token = awaitingKernels.set(True)
    try:
        return backendOf(device).obstacle()
    finally:
        awaitingKernels.reset(token)


def tunedPathIsOn(device: Device | None = None) -> bool:
    return not _portableOnly.get() and tunedPathObstacle(device or currentDevice()) is None


def allowTF32(allowed: bool = True) -> None:
    """Let a GPU round the inputs of float32 products and convolutions to 10 bits of mantissa, for its tensor cores.

    It is off at first, holds for the whole process, and changes nothing on a CPU.
    """
    settings.tf32 = bool(allowed)


def allowGraphs(allowed: bool = True) -> None:
    """Let a GPU run the steps that recur as CUDA graphs: one launch for both passes, and one for the update.

    It is off at first, holds for the whole process, and changes nothing on a CPU.
    """
    settings.graphs = bool(allowed)


@contextlib.contextmanager
def portableKernels() -> Iterator[None]:
    """Within the block, this thread runs every operation's portable version."""
    token = _portableOnly.set(True)
    try:
        yield
    finally:
        _portableOnly.reset(token)


class Tunable(Generic[*Args, R]):
    """Marks the portable version of an operation. The back ends register its tuned twins by `onCpu` and `onCuda`.

    All take checked, positional arguments, among which arrays may lie in tuples and lists. A twin runs when no array is
    float64 or empty, and may decline by returning NotImplemented. Only those for CUDA take float16; for the others it
    is widened, and copied back if it was written to.
    """

    def __init__(self, portable: Callable[[*Args], R]) -> None:
        self.portable = repeatable(portable)
        self.twins: dict[str, Callable[[*Args], R]] = {}

    def onCpu(self, twin: Callable[[*Args], R]) -> Callable[[*Args], R]:
        self.twins["cpu"] = twin
        return twin

    def onCuda(self, twin: Callable[[*Args], R]) -> Callable[[*Args], R]:
        self.twins["cuda"] = twin
        return twin

    def __call__(self, *args: *Args) -> R:
        device, tuned, isHalf = currentDevice(), True, False
        for argument in leaves(args):
            if isinstance(argument, GPUArray):
                if argument._storage.device is not device:
                    raise misplaced(argument)
                data = argument._data
                if (dtype := data.dtype) is not SINGLE:  # Quicker than comparing, and nearly always enough.
                    isNumber = not data.ndim and argument is not args[0]
                    isHalf, tuned = isHalf or dtype == HALF, tuned and (dtype != DOUBLE or isNumber)
                if not data.size:
                    tuned = False
        if tuned and not (isHalf and device is CPU) and tunedPathIsOn(device) and device.kind in self.twins:
            result = self.twins[device.kind](*args)
            if result is not NotImplemented:
                return result
        return _inSinglePrecision(self, args) if isHalf else self.portable(*args)


@repeatable
def _inSinglePrecision(operation: Callable[..., R], args: tuple[Any, ...]) -> R:
    wide = _converted(args, HALF, SINGLE)
    copies = [(old, new, new.version) for old, new in zip(leaves(args), leaves(wide), strict=True) if new is not old]
    result = operation(*wide)
    for original, copy, version in copies:
        if copy.version != version:
            original.set(copy)
    return _converted(result, SINGLE, HALF)


def _converted(item: Any, old: np.dtype, new: np.dtype) -> Any:
    """With each array of the `old` type replaced by a copy in the `new`."""
    if isinstance(item, list | tuple):
        rebuild = getattr(item, "_make", type(item))  # A named tuple's constructor takes its fields one by one.
        return rebuild(_converted(part, old, new) for part in item)
    return item.astype(new) if isinstance(item, GPUArray) and item.dtype == old else item
