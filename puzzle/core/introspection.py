"""Looking into the user's own code."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any


def usersFrame() -> Any:
    """The nearest caller that is not in this package."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("puzzle."):
        frame = frame.f_back
    return frame


def namedBy(function: Any) -> Iterator[Any]:
    """The values of the globals and the enclosed variables that a function names."""
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not set yet.
            yield cell.cell_contents
