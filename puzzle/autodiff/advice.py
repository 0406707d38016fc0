"""Warnings about a program's use of autodiff."""

import functools
import inspect
from typing import Any, ClassVar

import numpy as np

from puzzle.errors import AutodiffError
from puzzle.notices import warn, warnOnce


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


class Settings:
    """An assignment that would change nothing is answered. `_fixed` names what only the constructor can set."""

    _settings: ClassVar[tuple[str, ...]] = ()
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        if name in self._fixed and name in vars(self) and value != vars(self)[name]:
            raise AutodiffError(f"{owner}: {name} cannot be changed; make a new {owner}")
        isOurs = type(self).__module__.startswith("puzzle.")  # A subclass has attributes of its own.
        isKnown = name.startswith("_") or name in (*self._settings, *self._fixed) or hasattr(self, name)
        if isOurs and not isKnown and isinstance(value, int | float | np.generic | np.ndarray):
            choice = f"; it has {', '.join(self._settings)}" * bool(self._settings)
            warnOnce(self, name, f"it has no setting {name!r}, so assigning one changes nothing{choice}")
        super().__setattr__(name, value)
