"""What every container does with its children, whatever their wiring."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from puzzle.core.array import GPUArray, numbersIn
from puzzle.core.notices import warnOnce
from puzzle.errors import ContainerError, ModuleError
from puzzle.modules.module import Module
from puzzle.variable import Variable

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

M = TypeVar("M", bound=Module)


class Container(Module):
    """Named children in `modules`. Variables are found by dotted paths of those names, as in "block.conv.W".

    The built-in containers never let an in-place child overwrite the caller's arrays, or any that another needs.
    """

    _takesLists = _isContainer = True
    _holdsNotes = True
    _childHolders: ClassVar[tuple[str, ...]] = ("modules",)
    _refusal = ContainerError
    _isSlice = False  # Its children, and their last pass, are another container's.

    # Any container may be part of others, so an edit to one makes them all check their children again.
    _lastEdit: ClassVar[object] = object()

    def __init__(self, name: str | None = None) -> None:
        self.modules: dict[str, Module] = {}
        self._checkedAt: object = None
        super().__init__(name)

    def __str__(self) -> str:
        return f"Container {type(self).__name__} (name: {self.name})"

    def __getitem__(self, name: str) -> Any:
        if name not in (children := self._children()):
            raise ContainerError(f"{self}: no child named {name!r} among {list(children)}")
        return children[name]

    def __contains__(self, item: object) -> bool:
        """Whether it has this child, or one of this name."""
        children = self._children()
        return item in children if isinstance(item, str) else any(item is child for child in children.values())

    def backward(
        self, grad: Any, updParamGrads: bool = True, updGrad: bool = True, scale: float = 1.0, momentum: float = 1.0
    ) -> None:
        """As for a module, but parameter gradients accumulate by default: zero them first."""
        super().backward(grad, updParamGrads, updGrad, scale, momentum)

    def append(self, mod: Module, acquire: bool = True) -> Self:
        """Add a child. Without a name, or with one that is taken and `acquire`, it gets the next free number."""
        self._adopt(mod, acquire)
        return self

    def removeModule(self, mod: Module) -> None:
        name = self._nameOf(mod)
        del self.modules[name]
        mod._adoptions -= not self._isSlice

    def getByName(self, name: str) -> Module | None:
        """The module of that name, here or in a nested container; own children come first."""
        if name in (children := self._children()):
            return children[name]
        nested = (child.getByName(name) for child in children.values() if isinstance(child, Container))
        return next((found for found in nested if found is not None), None)

    def getAllByType(self, cls: type[M]) -> list[M]:
        """The modules of that class at any depth, but not those inside another of them."""
        found: list[M] = []
        for child in self._children().values():
            if isinstance(child, cls):
                found.append(child)
            elif isinstance(child, Container):
                found += child.getAllByType(cls)
        return found

    def getVar(self, name: str) -> Variable:
        if name in self.vars:
            return self.vars[name]
        child, rest = self._route(name)
        return child.getVar(rest)

    def setVar(self, name: str, var: Variable) -> None:
        """Replace a variable by its path. A subclass may also own variables, whose names have no dot."""
        if "." in name or self._builtIn:
            child, rest = self._route(name)
            child.setVar(rest, var)
        else:
            super().setVar(name, var)

    def getVarTable(self) -> dict[Variable, list[str]]:
        table = super().getVarTable()
        self._checkChildren()
        return table

    def setAttr(self, name: str, attr: Any) -> None:
        """Keep a host value with the net."""
        self.attrs[self._attrKey(name)] = attr

    def getAttr(self, name: str) -> Any:
        if not self.hasAttr(name):
            raise ContainerError(f"{self}: no attribute {name!r} was set")
        return self.attrs[self._attrKey(name)]

    def hasAttr(self, name: str) -> bool:
        return self._attrKey(name) in self.attrs

    def trainMode(self) -> None:
        object.__setattr__(self, "train", True)  # Assigning it would come here again.
        for child in self._children().values():
            child.trainMode()
        Module.reset(self)

    def evalMode(self) -> None:
        object.__setattr__(self, "train", False)
        for child in self._children().values():
            child.evalMode()
        Module.reset(self)

    def calcMode(self, T: DTypeLike) -> None:
        self._convertVariables(T)
        for child in self._children().values():
            child.calcMode(T)
        Module.reset(self)

    def reset(self) -> None:
        super().reset()
        for child in self._children().values():
            if child._builtIn and type(child).reset is Module.reset and "reset" not in (state := vars(child)):
                state.update(child._afterReset)  # Every step does this for every layer.
            else:
                child.reset()

    def checkDataType(self, dtype: Any) -> None:
        """The children check their own."""

    def checkGradType(self, dtype: Any) -> None:
        """The children check their own."""

    def _checkAdoptable(self, mod: Module) -> None:
        if not isinstance(mod, Module):
            raise ContainerError(f"{self}: expected a module, got {mod!r}")
        if not isinstance(mod.name, str | None):
            raise ContainerError(f"{self}: a child's name must be a string or None, got {mod.name!r}")
        if mod._adoptions and Container.__contains__(self, mod):
            raise self._usedTwice(mod)
        self._refuseCycle(mod)

    def _refuseCycle(self, mod: Module) -> None:
        try:
            containsSelf = mod is self or any(inner is self for _, inner in mod._walk())
        except RecursionError:
            raise self._tooDeep(mod) from None
        if containsSelf:
            raise ContainerError(f"{self}: it cannot contain itself")

    def _adopt(self, mod: Module, acquire: bool) -> str:
        """Returns the child's key in `modules`."""
        self._checkAdoptable(mod)
        if mod.name in self._children() and not acquire:
            raise ContainerError(f"{self}: it already has a child named {mod.name!r}")
        name = freeName(self.modules, mod.name)
        if not mod._adoptions:  # Otherwise it keeps the name that its first container knows it by.
            mod._rename(name)
        mod._adoptions += 1
        self.modules[name] = mod
        self._outShapes = None
        Container._lastEdit = object()
        return name

    def _checkReplacements(self, added: Iterable[Module]) -> None:
        """Of modules that the program has put into its list, its dict or its nodes by hand."""
        for mod in added:
            if not isinstance(mod, Module):
                raise ContainerError(f"{self}: expected a module, but {mod!r:.80} was put among its children")
            self._refuseCycle(mod)

    def _noteReplacements(self, earlier: Iterable[Module]) -> None:
        """Bring up to date all that follows from `modules`, whose children were those before."""
        for name, mod in self.modules.items():
            if not mod._adoptions:
                mod._rename(name)
            mod._adoptions += not self._isSlice
        for mod in earlier:
            mod._adoptions -= not self._isSlice
        self._outShapes = None
        Container._lastEdit = object()

    def _restoreChild(self, mod: Module) -> None:
        """Add a child that was saved with this container, and so needs no judging."""
        self.append(mod, acquire=False)

    def _rename(self, name: str) -> None:
        attrs = {key.removeprefix(self._attrKey("")): attr for key, attr in self.attrs.items()}
        super()._rename(name)
        self.attrs = {self._attrKey(key): attr for key, attr in attrs.items()}

    def _changeAttribute(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(value, Module) and isinstance(old, Module) and old in self and value not in self:
            cure = f"if it should be a child, assign it to modules[{self._nameOf(old)!r}] too"
            warnOnce(self, name, f"the module that {name!r} was stays its child, and the new one is none; {cure}")
        if name == "train" and (self._builtIn or self._isModel):
            self.trainMode() if value else self.evalMode()
        else:
            super()._changeAttribute(name, value)
        if name == "modules":
            Container._lastEdit = object()

    def _checkNewName(self, name: str, value: Any) -> None:
        if self._builtIn and isinstance(value, Module) and self.modules.get(name, value) is not value:
            raise ContainerError(f"{self}: to replace its child {name!r}, assign to net.modules[{name!r}]")
        super()._checkNewName(name, value)

    def _children(self) -> Mapping[str, Module]:
        return self.modules

    def _onDevice(self, array: Any) -> Any:
        """A child converts host arrays, as only it knows which type it wants."""
        if self._builtIn and not isinstance(array, GPUArray) and (self.modules or self._parts()):
            return numbersIn(self, array, ModuleError)
        return super()._onDevice(array)

    def _checkInput(self, data: Any) -> Any:
        self._children()  # Follows any edits made by hand.
        self._checkChildren()
        return super()._checkInput(data)

    def _checkChildren(self) -> None:
        edit = Container._lastEdit
        if self._checkedAt is not edit:
            seen: set[int | str] = set()
            for path, module in self._walk():
                if id(module) in seen:
                    raise self._usedTwice(module)
                if module.vars and path in seen:
                    raise ContainerError(f"{self}: two modules have the path {path!r}; rename the one with a dot")
                seen |= {id(module), path} if module.vars else {id(module)}
            self._checkedAt = edit

    def _tooDeep(self, mod: Module) -> ContainerError:
        return ContainerError(f"{self}: {mod} is nested deeper than Python's recursion limit allows")

    def _usedTwice(self, mod: Module) -> ContainerError:
        return ContainerError(
            f"{self}: {mod} appears twice, but a module remembers only one input. Make a second module, "
            "and tie their variables if they should share them: second.setVar('W', first.getVar('W')); or use a Model"
        )

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        found: list[tuple[str, Module]] = [(path, self)]
        for name, child in self._children().items():
            inner = f"{path}.{name}" if path else name
            found += [(inner, child)] if type(child)._walk is Module._walk else child._walk(inner)
        return iter(found)

    def _undoForward(self) -> None:
        for _, child in reversed(self._parts()):  # Batch norms may share their statistics.
            child._undoForward()

    def _nameOf(self, mod: Module) -> str:
        for name, child in self._children().items():
            if child is mod:
                return name
        raise ContainerError(f"{self}: {mod} is not one of its children")

    def _route(self, path: str) -> tuple[Module, str]:
        """The child that a path starts with, and the rest of the path. Names may contain dots themselves."""
        children, dot = self._children(), len(path)
        while (dot := path.rfind(".", 0, dot)) >= 0:
            if path[:dot] in children:
                return children[path[:dot]], path[dot + 1 :]
        raise ContainerError(f"{self}: the path {path!r} starts with none of its children {list(children)}")

    def _attrKey(self, name: str) -> str:
        return f"{self.name or ''}.{name}"

    def _blame(self, culprit: Module, error: Exception) -> Exception:
        for index, (_, child) in enumerate(self._parts() if culprit is not self else ()):
            if any(inner is culprit for _, inner in child._walk()):
                return self._failure(index, child, child._blame(culprit, error))
        return error

    def _failure(self, index: int, child: Module, error: Exception) -> Exception:
        """A child's exception, restated to say where in the net it happened."""
        where = f"{self}, child {index}"
        if isinstance(error, MemoryError):  # A program may catch it, to try a smaller batch.
            return MemoryError(f"{where}, {child}: {str(error) or 'out of memory'}")
        if not isinstance(error, ModuleError):
            return ContainerError(f"{where}, {child}: {type(error).__name__}: {error}")
        kind = ContainerError if isinstance(error, ContainerError) else ModuleError
        return kind(f"{where}: {error}" if str(child) in str(error) else f"{where}, {child}: {error}")


def freeName(taken: Collection[str], *wishes: str | None) -> str:
    """The first of the wishes that is free, or else the next free number."""
    choices = itertools.chain(wishes, map(str, itertools.count(len(taken))))
    return next(name for name in choices if name and name not in taken)
