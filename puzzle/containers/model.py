"""A net that is written as plain Python."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, Self

from puzzle.checkpoint.values import encode
from puzzle.containers.container import Container
from puzzle.containers.holdings import HOLDERS, Holdings, Places, placesIn
from puzzle.containers.wired import tuningAsFused
from puzzle.core.notices import isFirstTime, warnOnce
from puzzle.errors import ContainerError, ModuleError
from puzzle.modules.forwards import hasStockChecks, usersForward
from puzzle.modules.integers import inModel
from puzzle.modules.layer import Layer
from puzzle.modules.module import Module
from puzzle.modules.tracing import checkedShapes, shapeTraceOf
from puzzle.ops.op import currentTrace
from puzzle.variable import Variable


class Model(Container):
    """A net whose layers are its attributes, and whose `forward` is plain Python. Its backward pass follows.

    A subclass sets layers as attributes, alone or in lists, tuples and dicts, and may change them at any time. Their
    paths are like "heads.0.W". `forward(self, a, b)` is called as `net([a, b])`, and returns an array or several.
    It runs at every step, so it may call a layer twice, and branch or loop on its own state or on the data.
    """

    anyLayout = _isModel = True
    _recalledInput = Layer._recalledInput
    _childHolders = ()
    _forwardSignature: ClassVar[inspect.Signature] = inspect.Signature()  # Without `self`.

    # Attributes that are named here are not searched for layers.
    _childrenByPath: Mapping[str, Module] = MappingProxyType({})
    _heldLayers: Mapping[str, Places] = MappingProxyType({})  # By attribute.
    _holdings: Holdings | None = None
    _editedHolders: frozenset[str] = frozenset()  # The attributes whose layers are no longer the constructor's.
    _checkedAt: object = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls._hasUsersForward:
            cls._forwardSignature = inspect.signature(cls.forward.__get__(cls))
            cls._ownForward = usersForward(_takingData(cls.forward, cls._forwardSignature))
            cls._checksByForm = hasStockChecks(cls)

    def __init__(self, name: str | None = None) -> None:
        Module.__init__(self, name)

    def __str__(self) -> str:
        return f"Model {type(self).__name__} (name: {vars(self).get('name')})"

    def __call__(self, data: Any, *more: Any) -> Any:
        """Run the forward pass. `net(a, b)` is `net([a, b])`, and None at the end stands for an input left out."""
        while more and more[-1] is None:
            more = more[:-1]
        return super().__call__([data, *more] if more else data)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Variable) and name not in vars(self).get("vars", ()):
            self._checkHolder(name)
            self.setVar(name, value)
            self._holdings = None
        elif name not in ("_call", "__dict__") and (name in self._heldLayers or _holdsLayers(value)):
            self._assignLayers(name, value)
        else:
            super().__setattr__(name, value)
            if isinstance(value, HOLDERS) and not _isOurs(name):  # It may get a layer later.
                self._holdings = None

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._holdings = None

    def __copy__(self) -> Self:
        self._children()
        twin = super().__copy__()
        holders = {name: copy.copy(held) for name in self._heldLayers if isinstance(held := vars(self)[name], HOLDERS)}
        vars(twin).update(holders, _holdings=None)
        return twin

    @property
    def modules(self) -> Mapping[str, Module]:  # type: ignore[override]
        """Its children by their paths, to be read. To change them, change its attributes."""
        return MappingProxyType(self._children())

    def append(self, mod: Module, acquire: bool = True) -> NoReturn:
        raise ContainerError(f"{self}: its children are its attributes; assign the layer to one, or to a list in one")

    def removeModule(self, mod: Module) -> NoReturn:
        raise ContainerError(f"{self}: its children are its attributes; take {self._nameOf(mod)} out of them")

    def gradShapeFrom(self, shape: Any) -> Any:
        """The input's shape, given the output's. It takes a forward pass to know."""
        return Layer.gradShapeFrom(self, shape)  # type: ignore[arg-type]

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        shapes = shapeTraceOf(self, shape := checkedShapes(f"{self}, optimizeForShape", shape)).shapes
        with tuningAsFused(self, shape):
            for child in self._children().values():
                if id(child) in shapes:
                    child.optimizeForShape(shapes[id(child)][0], memlimit)

    def _inputsNeeded(self) -> int:
        return sum(item.default is item.empty for item in self._forwardSignature.parameters.values())

    def _afterConstruction(self) -> None:
        if "vars" not in vars(self):
            raise ContainerError(f"{self}: its constructor must call super().__init__()")
        self._children()

    def _checkHolder(self, name: str) -> None:
        if "vars" not in vars(self):
            raise ContainerError(f"{self}: its constructor must call super().__init__() before it sets {name}")
        if _isOurs(name) or name in self.vars or inspect.isroutine(getattr(type(self), name, None)):
            raise ContainerError(f"{self}: the name {name!r} is taken by a part of the Model itself; choose another")

    def _assignLayers(self, name: str, value: Any) -> None:
        self._checkHolder(name)
        earlier = dict(vars(self))
        object.__setattr__(self, name, value)
        try:
            self._findChildren()
        except ContainerError:
            self.__dict__ = earlier
            raise

    def _children(self) -> Mapping[str, Module]:
        if self._holdings is None or not self._holdings.isCurrent():
            self._findChildren()
        return self._childrenByPath

    def _findChildren(self) -> None:
        holdings = Holdings({name: value for name, value in vars(self).items() if not _isOurs(name)})
        self._holdings = holdings  # At once, or the search for a cycle would come here again.
        old, new = self._heldLayers, holdings.places
        if changed := {name for name in {*old, *new} if _idsOf(old.get(name, [])) != _idsOf(new.get(name, []))}:
            try:
                self._replaceChildren(new)
            except ContainerError:
                self._holdings = None
                raise
            self._editedHolders = self._editedHolders if self._isBuilding else self._editedHolders | changed

    def _replaceChildren(self, places: dict[str, Places]) -> None:
        """A layer that is held twice goes by its first path."""
        layers: dict[str, Module] = {}
        earlier, seen = {id(layer): path for path, layer in self._childrenByPath.items()}, set()
        for path, layer in (place for held in places.values() for place in held):
            if id(layer) not in seen and layers.setdefault(path, layer) is not layer:
                raise ContainerError(f"{self}: two of its layers have the path {path!r}; give one another key")
            seen.add(id(layer))
        self._checkReplacements(layer for layer in layers.values() if id(layer) not in earlier)

        for layer in self._childrenByPath.values():
            layer._adoptions -= 1
        for path, layer in layers.items():
            if not layer._adoptions and layer.name in (None, earlier.get(id(layer))):
                layer._rename(path)
            layer._adoptions += 1
        vars(self).update(_childrenByPath=layers, _heldLayers=places, _outShapes=None)
        Container._lastEdit = object()

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        """Its children may share a layer, as each call is remembered apart. That layer comes once."""
        found: dict[int, tuple[str, Module]] = {}
        for place in super()._walk(path):
            found.setdefault(id(place[1]), place)
        return iter(found.values())

    def _wiring(self) -> dict[str, Any]:
        """The attributes that a rebuilt net must be given after its constructor has run."""
        paths = {id(layer): (path,) for path, layer in self._children().items()}
        moved = {id(layer) for name in self._editedHolders for _, layer in self._heldLayers.get(name, ())}
        sharing = {name for name, held in self._heldLayers.items() if any(id(layer) in moved for _, layer in held)}
        edits = {
            name: encode(vars(self).get(name), paths, exact=True) for name in sorted(self._editedHolders | sharing)
        }
        return {"edits": edits} if edits else {}

    def _restoreEdits(self, edits: dict[str, Any]) -> None:
        for name, value in edits.items():
            self._assignLayers(name, value)
        self._editedHolders = frozenset(edits)


def _takingData(forward: Callable[..., Any], inputs: inspect.Signature) -> Callable[[Any, Any], Any]:
    """A list is spread over the arguments of `forward`, unless it has only one."""
    kinds = [parameter.kind for parameter in inputs.parameters.values()]
    most = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    least = sum(parameter.default is parameter.empty for parameter in list(inputs.parameters.values())[:most])
    isOpenEnded = inspect.Parameter.VAR_POSITIONAL in kinds
    return functools.partial(_runOn, forward, inputs, least, most, isOpenEnded)


def _runOn(
    forward: Callable[..., Any],
    inputs: inspect.Signature,
    least: int,
    most: int,
    isOpenEnded: bool,
    model: Model,
    data: Any,
) -> Any:
    arguments = data if type(data) is list and (most != 1 or isOpenEnded) else [data]
    if len(arguments) < least or (len(arguments) > most and not isOpenEnded):
        got = f"a list of {len(data)}" if arguments is data else "one array"
        names = ", ".join(inputs.parameters)
        raise ContainerError(f"{model}: expected a list with the inputs of its forward, [{names}], got {got}")
    trace = currentTrace.get()
    earlier, token = len(trace.modules), inModel.set(True)
    try:
        result = forward(model, *arguments)
    except Exception as error:
        finished = trace.modules[earlier : -1 if isinstance(error, ModuleError) else None]
        for layer in reversed(finished):
            layer._undoForward()
        if type(error) in (ModuleError, ContainerError) and str(model) not in str(error):
            raise type(error)(f"{model}: {error}") from error
        raise
    finally:
        inModel.reset(token)
    if trace.forBackward and model.train and isFirstTime(model, "strangers"):
        _tellOfStrangers(model, trace.modules[earlier:])
    return result


def _tellOfStrangers(model: Model, called: list[Module]) -> None:
    own = model.getVarTable()
    for layer in called:
        if any(var._learns and var not in own for var in layer.getVarTable()):
            fault = f"its forward calls {layer}, which is no part of it, so is neither trained nor saved with it"
            cure = "keep that in an attribute, alone or in a list, a tuple or a dict; or freeze() it if it is fixed"
            warnOnce(model, "stranger", f"{fault}; {cure}")


def _isOurs(name: str) -> bool:
    return hasattr(Model, name) or name in ("name", "vars", "attrs", "train", "frozen", "calctype")


def _holdsLayers(value: Any) -> bool:
    return isinstance(value, (Module, *HOLDERS)) and any(placesIn(value, "", []))


def _idsOf(places: Places) -> list[tuple[str, int]]:
    return [(path, id(layer)) for path, layer in places]
