"""The one place that chooses between an operation's portable version and a tuned one."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from puzzle.device.array import GPUArray
from puzzle.errors import PuzzleError

P = ParamSpec("P")
R = TypeVar("R")

HALF, SINGLE, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_portableOnly = ContextVar("portableOnly", default=False)


@functools.cache
def tunedPathObstacle() -> str | None:
    """Why the tuned kernels are off, or None if they are on. The first call may compile them."""
    setting = os.environ.get("PUZZLE_KERNELS") or "tuned"
    if setting not in ("tuned", "portable"):
        raise PuzzleError(f"PUZZLE_KERNELS must be 'tuned' or 'portable', got {setting!r}")
    if setting == "portable":
        return "PUZZLE_KERNELS is 'portable'"

    from puzzle.kernels.cpu.library import obstacle  # Late, to keep `import puzzle` quick.

    return obstacle()


def tunedPathIsOn() -> bool:
    return not _portableOnly.get() and tunedPathObstacle() is None


@contextlib.contextmanager
def portableKernels() -> Iterator[None]:
    """Within the block, this thread runs every operation's portable version."""
    token = _portableOnly.set(True)
    try:
        yield
    finally:
        _portableOnly.reset(token)


@functools.cache
def tunedVersion(family: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(importlib.import_module(f"puzzle.kernels.cpu.{family}"), name)
    return function


def tunable(portable: Callable[P, R]) -> Callable[P, R]:
    """Marks the portable version of an operation whose tuned twin has its name, in `kernels/cpu/<same file>`.

    Both take checked, positional arguments. The twin runs when no array is float64 or empty. float16
    arrays are computed as float32, and copied back if they were written to.
    """
    family, name = portable.__module__.rpartition(".")[2], portable.__name__

    @functools.wraps(portable)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        tuned = True
        for argument in args:
            if isinstance(argument, GPUArray):
                dtype = argument.dtype
                if dtype == HALF:
                    return _inSinglePrecision(run, args)
                if dtype == DOUBLE or not argument.size:
                    tuned = False
        if tuned and tunedPathIsOn():
            result: R = tunedVersion(family, name)(*args)
            return result
        with np.errstate(all="ignore"):  # Like the tuned kernels, let inf and NaN speak for themselves.
            return portable(*args, **kwargs)

    return run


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
