"""Writing for people, in a process whose streams may be absent, closed, broken or not UTF-8."""

import contextlib
import sys
import warnings
from typing import Any

STREAM_FAILURES = (AttributeError, OSError, ValueError)  # Of None, of a broken pipe, and of a closed file.


class Outlet:
    """A text stream that never fails. What it cannot encode is spelt out, and what nobody can read is dropped."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        with contextlib.suppress(*STREAM_FAILURES):
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))

    def flush(self) -> None:
        with contextlib.suppress(*STREAM_FAILURES):
            self._stream.flush()

    def isatty(self) -> bool:
        with contextlib.suppress(*STREAM_FAILURES):
            return bool(self._stream.isatty())
        return False

    def fileno(self) -> int:
        return int(self._stream.fileno())


def say(text: object) -> None:
    Outlet(sys.stdout).write(f"{text}\n")


def sayAside(text: object) -> None:
    """On stderr. If there is none, `print` would take stdout instead."""
    (outlet := Outlet(sys.stderr)).write(f"{text}\n")
    outlet.flush()


def warnOfSlowness(message: str) -> None:
    with contextlib.suppress(*STREAM_FAILURES):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
