"""Holding Ctrl-C and SIGTERM back until the state is whole and has been saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from puzzle.errors import DatasetError
from puzzle.kernels.dispatch import awaitingKernels

# Windows ends a process without a signal. There it is Ctrl-Break that asks one to stop.
HELD = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGBREAK"))
SAME_REQUEST_SECONDS = 1.0  # A launcher may pass on a signal that the process got from the terminal as well.


class Interrupts:
    """`pending` is the signal that is being held, or 0. `onFirst` is called as it arrives."""

    def __init__(self, onFirst: Callable[[], object] = lambda: None) -> None:
        self.pending, self._since, self._onFirst = 0, 0.0, onFirst
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            heeded = [number for number in HELD if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._note) for number in heeded}
            _holders.append(self)
        try:
            yield
            if self.pending:
                self.release(self.pending)
        except DatasetError:
            if self.pending:  # The same signal has ended the workers that made the data.
                self.release(self.pending)
            raise
        finally:
            self._restore()

    def release(self, number: int, frame: FrameType | None = None) -> NoReturn:
        """Run the program's own handler, if it has one, and stop in the way that lets `finally` blocks run."""
        if callable(handler := self._handlers.get(number)):
            handler(number, frame)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _restore(self) -> None:
        if self in _holders:
            _holders.remove(self)
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.pending:
            self.pending, self._since = number, time.monotonic()
            self._onFirst()
            if awaitingKernels.get():  # The wait is long, and there is no work to save yet.
                self.release(number, frame)
        elif number == signal.SIGINT and time.monotonic() - self._since > SAME_REQUEST_SECONDS:
            self.release(number, frame)  # The user insists. The last checkpoint stands.


_holders: list[Interrupts] = []
_forking = threading.local()


def _beforeFork() -> None:
    """A child, such as a pool's worker, must end when it is told to. Until it has its handlers back, signals wait."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD) if _holders else None


def _afterFork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _inChild() -> None:
    for holder in _holders[::-1]:
        holder._restore()
    _afterFork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_beforeFork, after_in_parent=_afterFork, after_in_child=_inChild)
