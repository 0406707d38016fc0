"""Warnings about a program's use of autodiff."""

import functools
import gc
import inspect
from collections.abc import Iterable
from typing import Any

from puzzle.core.configurable import Configurable
from puzzle.core.introspection import namedBy, usersFrame
from puzzle.core.notices import warn
from puzzle.errors import AutodiffError

MATRIX = (
    "an np.matrix is taken as a plain array, so * and ** work on each element; "
    "convert it with np.asarray, and write @ for the product"
)
MOST_VISITED = 2000


class Settings(Configurable):
    _refusal = AutodiffError


def warnCaller(message: str, function: Any = None) -> None:
    """Once for each line of the user's, and each `function` there. Arrays and gradient functions die too soon."""
    frame = usersFrame()
    code = getattr(inspect.unwrap(function), "__code__", None)
    _warnAt(f"{frame.f_code.co_filename}:{frame.f_lineno}", message, code)


@functools.cache
def _warnAt(place: str, message: str, code: object) -> None:
    warn(place, message)


def isLabelled(data: Any) -> bool:
    return hasattr(data, "iloc")


def checkLabels(data: Any, seen: list[Any]) -> None:
    """Warn if pandas would pair its elements otherwise with those of the data before it, whose axes are `seen`."""
    if isLabelled(data):
        fresh = [axis for axis in data.axes if not any(map(axis.equals, seen))]
        if any(len(axis) == len(other) < 2 * axis.isin(other).sum() for axis in fresh for other in seen):
            warnCaller(
                "two pandas objects have their labels in different places, but are paired by position; "
                "align them with reindex, or use to_numpy() if positions are meant"
            )
        seen += fresh


def reaches(function: Any, targets: Iterable[object]) -> bool:
    """Whether it can get at one through its closure, the globals that it names, its `self`, and what those hold."""
    wanted, found, seen = set(map(id, targets)), [function], {id(function)}
    for holder in found if wanted else ():
        for item in _heldBy(holder):
            if id(item) in wanted:
                return True
            if id(item) not in seen and len(seen) <= MOST_VISITED:
                seen.add(id(item))
                found.append(item)
    return False


def _heldBy(holder: Any) -> Iterable[Any]:
    if not inspect.isfunction(holder):
        isScope = inspect.ismodule(holder) or inspect.isclass(holder) or inspect.isframe(holder)
        return [] if isScope else gc.get_referents(holder)
    if holder.__globals__.get("__name__", "").startswith("puzzle."):
        return []  # Ours hold what earlier calls were given.
    return [*namedBy(holder), holder.__defaults__]
