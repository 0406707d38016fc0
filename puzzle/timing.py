"""Timing a call."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from puzzle.errors import PuzzleError

__all__ = ["timeKernel"]


def timeKernel(
    func: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    looplength: int = 1000,
    log: bool = True,
    logname: str | None = None,
    normalize: bool = False,
    hotpass: bool = True,
) -> float:
    """Return the seconds that `looplength` calls of `func` take, or one call on average if `normalize`.

    With `hotpass`, an untimed call comes first. With `log`, the result is printed under `logname`.
    """
    if looplength < 1:
        raise PuzzleError(f"timeKernel: looplength must be at least 1, got {looplength}")
    kwargs = kwargs or {}
    if hotpass:
        func(*args, **kwargs)

    start = time.perf_counter()
    for _ in range(looplength):
        func(*args, **kwargs)
    seconds = (time.perf_counter() - start) / (looplength if normalize else 1)

    if log:
        name = logname or getattr(func, "__qualname__", repr(func))
        print(f"{name}: {seconds:.6f} s {'a call' if normalize else f'for {looplength} calls'}")
    return seconds
