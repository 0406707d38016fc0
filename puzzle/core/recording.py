"""Noting a step's calls of kernels, so that they can be made again without the Python that led to them.

That is sound only if nothing else has touched the arrays. So whatever hands the host an array's memory calls `spoil`,
and every array that a kernel gets must have been declared, or allocated since the recording began.
"""

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from puzzle.core.pool import Arena
from puzzle.core.storage import Storage


class Recording:
    """New arrays come from the `arena`. They die as usual, and so later calls use their memory again."""

    def __init__(self, arena: Arena, declared: Iterable[Storage]) -> None:
        self.arena, self.known = arena, set(declared)
        self.calls: list[Callable[[], object]] = []
        self.kept: list[object] = []  # What the calls point to.
        self.firstWrites: dict[Storage, int] = {}  # For each storage, the first call that may write to it.
        self.owner: object = None  # The module whose op is running.
        self.nbytes = 0  # Of the arrays outside the arena that the calls keep alive.
        self.cachedBytes = 0  # Of those among them that a layer holds too.
        self.isSound = True

    def touch(self, storage: Storage) -> None:
        if storage not in self.known:
            spoil()


currentRecording = ContextVar[Recording | None]("currentRecording", default=None)


def launch(function: Callable[..., Any], *args: Any) -> None:
    """Call a kernel. Its arguments must stay as they are, as it may be called on them again."""
    if (recording := currentRecording.get()) is not None:
        recording.calls.append(functools.partial(function, *args))
    function(*args)


def keep(*tables: object) -> None:
    """Host memory that a launch reaches through a pointer."""
    if (recording := currentRecording.get()) is not None:
        recording.kept += tables


def spoil() -> None:
    """Give up the recording, if there is one. The step goes on as any other."""
    if (recording := currentRecording.get()) is not None:
        recording.isSound = False
        recording.calls.clear()
        currentRecording.set(None)
