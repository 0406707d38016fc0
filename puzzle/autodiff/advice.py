"""Warnings about a program's use of autodiff."""

import functools
import inspect
from typing import Any

from puzzle.core.configurable import Configurable
from puzzle.core.notices import warn
from puzzle.errors import AutodiffError


def warnCaller(message: str, function: Any = None) -> None:
    """Once for each line of the user's, and each `function` there. Arrays and gradient functions die too soon."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("puzzle."):
        frame = frame.f_back
    _warnAt(
        f"{frame.f_code.co_filename}:{frame.f_lineno}", message, getattr(inspect.unwrap(function), "__code__", None)
    )


@functools.cache
def _warnAt(place: str, message: str, code: object) -> None:
    warn(place, message)


class Settings(Configurable):
    _refusal = AutodiffError
