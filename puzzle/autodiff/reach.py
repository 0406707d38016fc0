"""Whether a function can get at an object without being given it."""

import functools
import gc
import inspect
from collections.abc import Iterable
from typing import Any

MOST_VISITED = 2000


def reaches(function: Any, targets: Iterable[object]) -> bool:
    """Through its closure, the globals that it names, its `self`, and their items and attributes."""
    wanted, found, seen = set(map(id, targets)), [function], {id(function)}
    for holder in found if wanted else ():
        for item in _heldBy(holder):
            if id(item) in wanted:
                return True
            if len(seen) > MOST_VISITED:
                return False
            if id(item) not in seen:
                seen.add(id(item))
                found.append(item)
    return False


def _heldBy(holder: Any) -> Iterable[Any]:
    if inspect.isfunction(holder):
        if holder.__globals__.get("__name__", "").startswith("puzzle."):
            return []  # Ours hold what earlier calls were given.
        named = (holder.__globals__.get(name) for name in holder.__code__.co_names)
        return [*named, *gc.get_referents(*holder.__closure__ or ()), *(holder.__defaults__ or ())]
    if inspect.ismethod(holder):
        return holder.__self__, holder.__func__
    if isinstance(holder, functools.partial):
        return holder.func, holder.args, holder.keywords
    if isinstance(holder, dict | list | tuple):
        return holder.values() if isinstance(holder, dict) else holder
    return [] if inspect.ismodule(holder) or inspect.isclass(holder) else getattr(holder, "__dict__", {}).values()
