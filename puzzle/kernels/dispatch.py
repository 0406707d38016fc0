"""The one place that chooses between an operation's portable version and a tuned one."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, misplaced
from puzzle.core.devices import CPU, Device, currentDevice
from puzzle.errors import PuzzleError
from puzzle.kernels.repeating import repeatable

P = ParamSpec("P")
R = TypeVar("R")

HALF, SINGLE, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_portableOnly = ContextVar("portableOnly", default=False)
awaitingKernels = ContextVar("awaitingKernels", default=False)  # True in the first compile, before any tuned work.


@functools.cache
def tunedPathObstacle(device: Device) -> str | None:
    """Why the tuned kernels are off, or None if they are on. For the CPU, the first call may compile them."""
    setting = os.environ.get("PUZZLE_KERNELS") or "tuned"
    if setting not in ("tuned", "portable"):
        raise PuzzleError(f"PUZZLE_KERNELS must be 'tuned' or 'portable', got {setting!r}")
    if setting == "portable":
        return "PUZZLE_KERNELS is 'portable'"
    if device is not CPU:
        return None

    from puzzle.backends.cpu.library import obstacle  # Late, to keep `import puzzle` quick.

    token = awaitingKernels.set(True)
    try:
        return obstacle()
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


@functools.cache
def tunedVersion(kind: str, family: str, name: str) -> Any:
    """A function of `backends/<kind>/<family>.py`, or None."""
    module = f"puzzle.backends.{kind}.{family}"
    return getattr(importlib.import_module(module), name, None) if importlib.util.find_spec(module) else None


def tunable(portable: Callable[P, R]) -> Callable[P, R]:
    """Marks the portable version of an operation whose tuned twins have its name, in `backends/<device>/<same file>`.

    All take checked, positional arguments. A twin runs when no array is float64 or empty, and may decline by
    returning NotImplemented. Only those for CUDA take float16; for the others it is widened, and copied
    back if it was written to.
    """
    family, name = portable.__module__.rpartition(".")[2], portable.__name__
    quiet = repeatable(np.errstate(all="ignore")(portable))  # As in the tuned kernels, NaN speaks for itself.

    @functools.wraps(portable)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        device, tuned, isHalf = currentDevice(), True, False
        for argument in args:
            if isinstance(argument, GPUArray):
                if argument._storage.device is not device:
                    raise misplaced(argument)
                data = argument._data
                if (dtype := data.dtype) is not SINGLE:  # Quicker than comparing, and nearly always enough.
                    isNumber = not data.ndim and argument is not args[0]
                    isHalf, tuned = isHalf or dtype == HALF, tuned and (dtype != DOUBLE or isNumber)
                if not data.size:
                    tuned = False
        if tuned and not (isHalf and device is CPU) and tunedPathIsOn(device):
            twin = tunedVersion(device.kind, family, name)
            result: R = NotImplemented if twin is None else twin(*args)
            if result is not NotImplemented:
                return result
        if isHalf:
            return _inSinglePrecision(run, args)
        return quiet(*args, **kwargs)

    return run


def tunableInAnyType(portable: Callable[P, R]) -> Callable[P, R]:
    """As `tunable`, for a portable version that takes float16 as it is, going by its first argument."""
    tuned = tunable(portable)

    @functools.wraps(portable)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (portable if args[0].dtype == HALF else tuned)(*args, **kwargs)  # type: ignore[attr-defined]

    return run


@repeatable
@np.errstate(all="ignore")
def _inSinglePrecision(operation: Callable[..., R], args: tuple[Any, ...]) -> R:
    wide = [arg.astype(SINGLE) if isinstance(arg, GPUArray) and arg.dtype == HALF else arg for arg in args]
    versions = [getattr(arg, "version", None) for arg in wide]
    result: Any = operation(*wide)
    for original, copy, version in zip(args, wide, versions, strict=True):
        if copy is not original and copy.version != version:
            original.set(copy)

    def narrow(value: Any) -> Any:
        return value.astype(HALF) if isinstance(value, GPUArray) and value.dtype == SINGLE else value

    narrowed: Any = tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)
    return narrowed
