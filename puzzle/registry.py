"""The classes and functions that a checkpoint may name. Loading looks them up here, and imports nothing else."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

from puzzle.errors import BlueprintError, PuzzleError

__all__ = ["register"]

T = TypeVar("T", bound=Callable[..., Any])

LATE_PACKAGES = ("puzzle.models", "puzzle.onnx")  # They define Models, but `import puzzle` leaves them out.

_builtIn: dict[str, type] = {}
_users: dict[str, dict[str, type]] = {}  # By name, and then by origin.
_registered: dict[str, Callable[..., Any]] = {}


@overload
def register(item: T, name: str | None = None) -> T: ...
@overload
def register(item: str | None = None, name: str | None = None) -> Callable[[T], T]: ...
def register(item: Any = None, name: str | None = None) -> Any:
    """Give a function a name by which checkpoints can store it: `@register`, `@register("name")` or a plain call.

    Classes of modules are known by their own names as soon as they are defined. Register one to keep
    its files loading after you rename it.
    """
    if item is None or isinstance(item, str):
        return lambda decorated: register(decorated, item or name)
    name = name or getattr(item, "__name__", "")
    if not callable(item) or not isinstance(name, str) or name in ("", "<lambda>"):
        raise PuzzleError(f"register: expected a function or class with a name, as in register(f, 'f'); got {item!r}")
    if name in _registered and originOf(_registered[name]) != originOf(item):
        raise PuzzleError(f"register: the name {name!r} already belongs to {originOf(_registered[name])}")
    _registered[name] = item
    return item


def enrol(cls: type, builtIn: bool) -> None:
    """Note a class of modules. One that is defined again, as in a notebook, replaces its earlier self."""
    if builtIn:
        _builtIn[cls.__name__] = cls
    else:
        _users.setdefault(cls.__name__, {})[originOf(cls)] = cls


def originOf(item: Any) -> str:
    named = item if hasattr(item, "__qualname__") else type(item)
    return f"{named.__module__}.{named.__qualname__}"


def registeredName(item: Callable[..., Any]) -> str | None:
    return next((name for name, known in _registered.items() if known == item), None)


def functionNamed(name: str) -> Callable[..., Any]:
    if name not in _registered:
        raise BlueprintError(f"no function is registered as {name!r}; call puzzle.register on it before loading")
    return _registered[name]


def classNamed(name: str, origin: str | None) -> Any:
    """`origin` is where a user's class was defined when it was saved. It only settles between namesakes."""
    if origin is None and name in _builtIn:
        return _builtIn[name]
    for package in LATE_PACKAGES:
        if str(origin).startswith(f"{package}."):
            importlib.import_module(package)
    candidates = _users.get(name, {})
    if origin in candidates:
        return candidates[origin]
    candidates = {place: cls for place, cls in candidates.items() if not place.startswith(LATE_PACKAGES)}
    if isinstance(chosen := _registered.get(name), type) and hasattr(chosen, "_builtIn"):
        return chosen
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    if candidates:
        raise BlueprintError(f"{name} could be any of {', '.join(candidates)}; call puzzle.register on the right one")
    was = f" (it was {origin})" if origin else ""
    raise BlueprintError(f"no module class is named {name!r}{was}; import or define it before loading")
