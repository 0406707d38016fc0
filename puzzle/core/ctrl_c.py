"""Keeping a library from losing a Ctrl-C, or crashing on one."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


@contextlib.contextmanager
def heedingCtrlC() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that lands in a finaliser, of which h5py runs many. This raises it again."""
    if _handler() is not signal.default_int_handler:
        yield
        return
    raised: list[KeyboardInterrupt] = []

    def interrupt(*_: object) -> None:
        raised.append(KeyboardInterrupt())
        raise raised[-1]

    try:
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if raised:
            raise raised.pop()


@contextlib.contextmanager
def holdingCtrlC() -> Iterator[None]:
    """It takes effect as the block ends. This is for short calls into C that call Python back."""
    if not callable(handler := _handler()):
        yield
        return
    arrivals: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *arrival: arrivals.append(arrival))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(*arrivals[0])


def awaited(future: "Future[T]") -> "Future[T]":
    """The future, once it is done. On Windows a Ctrl-C ends no wait for a lock, so this one wakes now and then."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(timeout=0.1)
    return future


def _handler() -> Any:
    """Only the main thread gets signals."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
