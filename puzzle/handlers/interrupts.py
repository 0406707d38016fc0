"""Holding Ctrl-C and SIGTERM back until the state is whole and has been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

HELD = (signal.SIGINT, signal.SIGTERM)
SAME_REQUEST_SECONDS = 1.0  # A launcher may pass on a signal that the process got from the terminal as well.


class Interrupts:
    """`pending` is the signal that is being held, or 0."""

    def __init__(self) -> None:
        self.pending, self._since = 0, 0.0
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            heeded = [number for number in HELD if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._note) for number in heeded}
        try:
            yield
            if self.pending:
                self.release(self.pending)
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def release(self, number: int, frame: FrameType | None = None) -> NoReturn:
        """Run the program's own handler, if it has one, and stop in the way that lets `finally` blocks run."""
        if callable(handler := self._handlers.get(number)):
            handler(number, frame)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.pending:
            self.pending, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > SAME_REQUEST_SECONDS:
            self.release(number, frame)  # The user insists. The last checkpoint stands.
