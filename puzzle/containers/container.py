"""What every container does with its children, whatever their wiring."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from puzzle.errors import ContainerError, ModuleError
from puzzle.modules.module import Module
from puzzle.variable import Variable

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

M = TypeVar("M", bound=Module)


class Container(Module):
    """Named children in `modules`. Variables are found by dotted paths of those names, as in "block.conv.W"."""

    # Any container may be part of others, so an edit to one makes them all check their children again.
    _lastEdit: ClassVar[object] = object()

    def __init__(self, name: str | None = None) -> None:
        self.modules: dict[str, Module] = {}
        self._checkedAt: object = None
        super().__init__(name)
        self._scheme = {"name": name}

    def __str__(self) -> str:
        return f"Container {type(self).__name__} (name: {self.name})"

    def __getitem__(self, name: str) -> Any:
        if name not in self.modules:
            raise ContainerError(f"{self}: no child named {name!r} among {list(self.modules)}")
        return self.modules[name]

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
        del self.modules[self._nameOf(mod)]

    def getByName(self, name: str) -> Module | None:
        """The module of that name, here or in a nested container; own children come first."""
        if name in self.modules:
            return self.modules[name]
        nested = (child.getByName(name) for child in self.modules.values() if isinstance(child, Container))
        return next((found for found in nested if found is not None), None)

    def getAllByType(self, cls: type[M]) -> list[M]:
        """The modules of that class at any depth, but not those inside another of them."""
        found: list[M] = []
        for child in self.modules.values():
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
        self._checkChildren()
        return super().getVarTable()

    def setAttr(self, name: str, attr: Any) -> None:
        """Keep a host value with the net."""
        self.attrs[self._attrKey(name)] = attr

    def getAttr(self, name: str) -> Any:
        if not self.hasAttr(name):
            raise ContainerError(f"{self}: no attribute {name!r} was set")
        return self.attrs[self._attrKey(name)]

    def hasAttr(self, name: str) -> bool:
        return self._attrKey(name) in self.attrs

    def getBlueprint(self) -> dict[str, Any]:
        children = {name: child.getBlueprint() for name, child in self.modules.items()}
        return {**super().getBlueprint(), "modules": children}

    def trainMode(self) -> None:
        self.train = True
        for child in self.modules.values():
            child.trainMode()
        Module.reset(self)

    def evalMode(self) -> None:
        self.train = False
        for child in self.modules.values():
            child.evalMode()
        Module.reset(self)

    def calcMode(self, T: DTypeLike) -> None:
        self._convertVariables(T)
        for child in self.modules.values():
            child.calcMode(T)
        Module.reset(self)

    def reset(self) -> None:
        super().reset()
        for child in self.modules.values():
            child.reset()

    def checkDataType(self, dtype: Any) -> None:
        """The children check their own."""

    def checkGradType(self, dtype: Any) -> None:
        """The children check their own."""

    def _adopt(self, mod: Module, acquire: bool) -> None:
        if not isinstance(mod, Module):
            raise ContainerError(f"{self}: expected a module, got {mod!r}")
        if mod._adopted and any(child is mod for child in self.modules.values()):
            raise self._usedTwice(mod)
        if any(inner is self for _, inner in mod._walk()):
            raise ContainerError(f"{self}: it cannot contain itself")
        name = mod.name
        if name in self.modules and not acquire:
            raise ContainerError(f"{self}: it already has a child named {name!r}")

        if name is None or name in self.modules:
            name = next(str(n) for n in itertools.count(len(self.modules)) if str(n) not in self.modules)
        if not mod._adopted:  # Otherwise it keeps the name that its first container knows it by.
            mod.name, mod._adopted = name, True
        self.modules[name] = mod
        self._outShapes = None
        Container._lastEdit = object()

    def _admit(self, data: Any) -> Any:
        self._checkChildren()
        return super()._admit(data)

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

    def _usedTwice(self, mod: Module) -> ContainerError:
        return ContainerError(
            f"{self}: {mod} appears twice, but a module remembers only one input. Make a second module, "
            "and tie their variables if they should share them: second.setVar('W', first.getVar('W'))"
        )

    def _refuseList(self, data: Any) -> None:
        """The children decide what they take."""

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        yield path, self
        for name, child in self.modules.items():
            yield from child._walk(f"{path}.{name}" if path else name)

    def _undoForward(self) -> None:
        for child in self.modules.values():
            child._undoForward()

    def _nameOf(self, mod: Module) -> str:
        for name, child in self.modules.items():
            if child is mod:
                return name
        raise ContainerError(f"{self}: {mod} is not one of its children")

    def _route(self, path: str) -> tuple[Module, str]:
        """The child that a path starts with, and the rest of the path. Names may contain dots themselves."""
        dot = len(path)
        while (dot := path.rfind(".", 0, dot)) >= 0:
            if path[:dot] in self.modules:
                return self.modules[path[:dot]], path[dot + 1 :]
        raise ContainerError(f"{self}: the path {path!r} starts with none of its children {list(self.modules)}")

    def _attrKey(self, name: str) -> str:
        return f"{self.name or ''}.{name}"

    def _failure(self, index: int, child: Module, error: Exception) -> ModuleError:
        """A child's exception, restated to say where in the net it happened."""
        if isinstance(error, ModuleError):
            kind = ContainerError if isinstance(error, ContainerError) else ModuleError
            return kind(
                f"{self}, child {index}: {error}"
                if str(child) in str(error)
                else f"{self}, child {index}, {child}: {error}"
            )
        return ContainerError(f"{self}, child {index}, {child}: {type(error).__name__}: {error}")
