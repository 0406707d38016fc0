"""The arguments that would build a module again, which follow the options that are assigned to it later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from puzzle.core.configurable import parametersOf, signatureOf
from puzzle.core.notices import warn
from puzzle.errors import ModuleError
from puzzle.variable import weightsAboutToBeLoaded

if TYPE_CHECKING:
    from puzzle.modules.module import Module

NOT_OPTIONS = ("name", "rng")


class ConflictError(ModuleError):
    """Two options do not go together, though each would do with another value of the other."""


def registered(module: Module, args: Mapping[str, Any], exclude: Iterable[str]) -> None:
    """Replace the noted call by a constructor's own account of it; a base class's does not count."""
    names, excluded = parametersOf(type(module)), set(exclude)
    caller = args.get("__class__", type(module))
    if caller.__init__ is type(module).__init__ and args.keys() >= set(names):
        module._call = {name: None if name in excluded else args[name] for name in names}


def argumentsOf(module: Module) -> dict[str, Any] | None:
    if module._call is None:
        return None
    if isinstance(module._call, tuple):
        bound = signatureOf(type(module).__init__).bind(module, *module._call[0], **module._call[1])
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
    else:
        arguments = dict(module._call)
    for name in module._changedOptions if _ourClassOf(module) else ():
        arguments[module._parameterFor(name)] = module._asArgument(name, getattr(module, name))
    return arguments


def isOption(module: Module, name: str) -> bool:
    """Whether the attribute holds an argument of its class's constructor, or of a base's."""
    parameter, classes = module._parameterFor(name), type(module).__mro__
    isPlain = name in vars(module) and name not in (*NOT_OPTIONS, *module._transients, *module._addedAttributes)
    return (
        isPlain
        and not name.startswith("_")
        and any(parameter in parametersOf(cls) for cls in classes if "__init__" in vars(cls))
    )


def changeOption(module: Module, name: str, value: Any) -> None:
    """A second layer is built with the new value, so the constructor alone knows what is allowed, and what follows."""
    cls, changes = _ourClassOf(module), {name: value}
    arguments, parameter = module._arguments() or {}, module._parameterFor(name)
    if cls is None or module._children() is not None:
        pass
    elif parameter not in arguments:  # Only a base class takes it.
        return module._refuseDerived(name, value)
    else:
        whole = {"empty": False} if name in module._sizeOptions else {}
        try:
            twin = _twin(cls, arguments, {parameter: module._asArgument(name, value)} | whole)
            if name in module._sizeOptions and not _formOf(twin).items() <= _formOf(module).items():
                warn(module, f"{name}={value!r} does not fit its arrays, which must be replaced too before it runs")
        except ConflictError as error:  # Two options can only be changed one after the other.
            warn(module, f"{str(error).partition('): ')[2]}; change the other option too before you use it")
        else:
            if (
                name not in module._sizeOptions
                and _formOf(twin)
                and _formOf(twin) != _formOf(_twin(cls, arguments, {}))
            ):
                raise ModuleError(f"{module}: {name}={value!r} does not fit its weights; build a new layer instead")
            changes = {key: getattr(twin, key) for key in (name, *module._derivedAttributes)}
    for key, item in changes.items():
        object.__setattr__(module, key, item)
    module._changedOptions = tuple(dict.fromkeys((*module._changedOptions, name)))
    return None


def _ourClassOf(module: Module) -> type[Module] | None:
    """The built-in class whose constructor built it, unless that was one of the user's."""
    with contextlib.suppress(StopIteration):
        cls = next(cls for cls in type(module).__mro__ if vars(cls).get("_builtIn"))
        return cls if cls.__init__ is type(module).__init__ else None  # type: ignore[misc]
    return None


def _twin(cls: type[Module], arguments: dict[str, Any], changes: dict[str, Any]) -> Module:
    """It draws no random numbers, has no weights unless it must, and does not warn again of working in place."""
    frugal: dict[str, Any] = {
        key: value for key, value in {"empty": True, "inplace": False}.items() if key in arguments
    }
    with weightsAboutToBeLoaded():
        return cls(**arguments | frugal | changes)


def _formOf(module: Module) -> dict[str, Any]:
    return {name: getattr(module, name).shape for name in (*module.vars, *module.attrs)}
