"""The arguments that would build a module again, which follow the options that are assigned to it later."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from puzzle.core.configurable import laterOptionsOf, parametersOf, signatureOf
from puzzle.core.notices import warn
from puzzle.errors import ModuleError
from puzzle.modules.state import Stateful
from puzzle.variable import weightsAboutToBeLoaded

if TYPE_CHECKING:
    from puzzle.modules.module import Module

NOT_OPTIONS = ("name", "frozen", "rng")
FRUGAL = {"empty": True, "inplace": False}


class ConflictError(ModuleError):
    """Two options do not go together, though each would do with another value of the other."""


class Rebuildable(Stateful):
    """The base of `Module` that has its options: the attributes that hold arguments of a constructor."""

    _builtIn = False
    _builtInBase: ClassVar[type[Module]]  # The nearest of our classes.
    _parameterNames: ClassVar[Mapping[str, str]] = {}  # For each option that its constructor knows by another name.
    _derivedAttributes: ClassVar[tuple[str, ...]] = ()  # Attributes that its constructor works out from the options.
    _unshownArguments: ClassVar[tuple[str, ...]] = ()  # Too long for its `repr`.
    _call: tuple[tuple[Any, ...], dict[str, Any]] | dict[str, Any] | None = None  # Of its constructor.
    _changedOptions: tuple[str, ...] = ()  # Since then.

    def registerBlueprint(self, args: Mapping[str, Any], exclude: Iterable[str] | None = None) -> None:
        """Amend the recorded arguments: call it in the constructor with `locals()`. Excluded ones become None."""
        names, excluded = parametersOf(type(self)), set(exclude or ())
        caller = args.get("__class__", type(self))
        if caller.__init__ is type(self).__init__ and args.keys() >= set(names):  # A base class's does not count.
            self._call = {name: None if name in excluded else args[name] for name in names}

    def _noteCall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = args, kwargs

    def _arguments(self) -> dict[str, Any] | None:
        if self._call is None:
            return None
        if isinstance(self._call, tuple):
            bound = signatureOf(type(self).__init__).bind(self, *self._call[0], **self._call[1])
            bound.apply_defaults()
            arguments = dict(list(bound.arguments.items())[1:])
        else:
            arguments = dict(self._call)
        for name in self._changedOptions if _hasOurConstructor(self) else ():
            arguments[self._parameterFor(name)] = self._asArgument(name, getattr(self, name))
        return arguments

    def _isOption(self, name: str) -> bool:
        if (name not in vars(self) and name not in laterOptionsOf(self._builtInBase)) or name.startswith("_"):
            return False
        if name in (*NOT_OPTIONS, *self._transients, *self._addedAttributes):
            return False
        return any(
            self._parameterFor(name) in parametersOf(cls) for cls in type(self).__mro__ if "__init__" in vars(cls)
        )

    def _parameterFor(self, option: str) -> str:
        return self._parameterNames.get(option, option)

    def _asArgument(self, option: str, value: Any) -> Any:
        """A value of the attribute, as the constructor takes it."""
        return value

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name not in self.vars and self._isOption(name):
            _changeOption(self, name, value)
        elif name in self._derivedAttributes:
            _refuseDerived(self, name, value)
        else:
            super()._changeAttribute(name, value)


def _hasOurConstructor(module: Rebuildable) -> bool:
    return module._builtInBase._builtIn and module._builtInBase.__init__ is type(module).__init__


def _refuseDerived(module: Rebuildable, name: str, value: Any) -> None:
    if not np.array_equal(value, getattr(module, name)):
        raise ModuleError(f"{module}: {name} follows from its other options, so change one of those instead")


def _changeOption(module: Rebuildable, name: str, value: Any) -> None:
    changes = {name: value}
    if _hasOurConstructor(module) and not module._isContainer:
        arguments = module._arguments() or {}
        if module._parameterFor(name) not in arguments:  # Only a base class takes it.
            return _refuseDerived(module, name, value)
        try:
            changes = _followingFrom(module, arguments, name, value)
        except ConflictError as error:  # Two options can only be changed one after the other.
            warn(module, f"{str(error).partition('): ')[2]}; change the other option too before you use it")
    for key, item in changes.items():
        object.__setattr__(module, key, item)
    module._changedOptions = tuple(dict.fromkeys((*module._changedOptions, name)))


def _followingFrom(module: Rebuildable, arguments: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """A second layer is built with the new value, so the constructor alone knows what is allowed, and what follows."""
    cls, change = module._builtInBase, {module._parameterFor(name): module._asArgument(name, value)}
    if name in module._sizeOptions:
        twin = _twin(cls, arguments, change | {"empty": False})
        if not _formOf(twin).items() <= _formOf(module).items():
            warn(module, f"{name}={value!r} does not fit its arrays, which must be replaced too before it runs")
    else:
        twin = _twin(cls, arguments, change)
        if _formOf(twin) and _formOf(twin) != _formOf(_twin(cls, arguments, {})):
            raise ModuleError(f"{module}: {name}={value!r} does not fit its weights; build a new layer instead")
    return {key: getattr(twin, key) for key in (name, *module._derivedAttributes)}


def _twin(cls: type[Module], arguments: dict[str, Any], changes: dict[str, Any]) -> Module:
    """It draws no random numbers, has no weights unless it must, and does not warn again of working in place."""
    frugal: dict[str, Any] = {key: value for key, value in FRUGAL.items() if key in arguments}
    with weightsAboutToBeLoaded():
        return cls(**arguments | frugal | changes)


def _formOf(module: Stateful) -> dict[str, Any]:
    return {name: getattr(module, name).shape for name in (*module.vars, *module.attrs)}
