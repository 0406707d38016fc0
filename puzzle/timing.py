"""Timing a call."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from puzzle.core.console import say
from puzzle.core.devices import currentDevice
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
    On a GPU the time is that between two events, so it covers the queued work.
    """
    return deviceAndHostSeconds(func, args, kwargs, looplength, log, logname, normalize, hotpass)[0]


def deviceAndHostSeconds(
    func: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    looplength: int = 1000,
    log: bool = True,
    logname: str | None = None,
    normalize: bool = False,
    hotpass: bool = True,
) -> tuple[float, float]:
    if looplength < 1:
        raise PuzzleError(f"timeKernel: looplength must be at least 1, got {looplength}")
    device, calls = currentDevice(), looplength if normalize else 1

    def loop(times: int = looplength) -> None:
        for _ in range(times):
            func(*args, **kwargs or {})

    loop(bool(hotpass))
    device.synchronize()
    start = time.perf_counter()
    seconds = device._seconds(loop) / calls
    hostSeconds = (time.perf_counter() - start) / calls

    if log:
        name = logname or getattr(func, "__qualname__", repr(func))
        say(f"{name}: {seconds:.6f} s {'a call' if normalize else f'for {looplength} calls'}")
    return seconds, hostSeconds
