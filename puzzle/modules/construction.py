"""Remembering the arguments that a module was built with, so that a checkpoint can build it again."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., None])


def recording(init: F) -> F:
    """Wrap a constructor so that it notes its call, unless a subclass's constructor made that call."""

    @functools.wraps(init)
    def record(module: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(module).__init__ is record:
            module._call = args, kwargs
        init(module, *args, **kwargs)

    return record  # type: ignore[return-value]


def registered(module: Any, args: Mapping[str, Any], exclude: Iterable[str]) -> None:
    """Replace the noted call by a constructor's own account of it; a base class's does not count."""
    names, excluded = list(_signature(type(module).__init__).parameters)[1:], set(exclude)
    caller = args.get("__class__", type(module))
    if caller.__init__ is type(module).__init__ and args.keys() >= set(names):
        module._call = {name: None if name in excluded else args[name] for name in names}


def argumentsOf(module: Any) -> dict[str, Any] | None:
    call = getattr(module, "_call", None)
    if not isinstance(call, tuple):
        return None if call is None else dict(call)
    bound = _signature(type(module).__init__).bind(module, *call[0], **call[1])
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


@functools.lru_cache(maxsize=256)
def _signature(init: Any) -> inspect.Signature:
    return inspect.signature(init)
