"""What containers whose children form a list share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

from puzzle.containers.container import freeName
from puzzle.containers.wired import WiredContainer
from puzzle.core.notices import warnOnce
from puzzle.errors import ContainerError
from puzzle.modules.module import Module


class OrderedContainer(WiredContainer):
    """`graph` lists the children. Index by name, by position, or by a slice, which shares the modules."""

    _childHolders = ("modules", "graph")
    _agreedChildren: tuple[list[Module], dict[str, Module]] = ([], {})  # `graph` and `modules`, when they last agreed.

    def __init__(self, name: str | Module | Iterable[Module] | None = None) -> None:
        isChildren = isinstance(name, Module | Iterable) and not isinstance(name, str | bytes)
        super().__init__(None if isChildren else name)  # type: ignore[arg-type]
        self.graph: list[Module] = []
        if isChildren:
            if type(self).__init__ is OrderedContainer.__init__:
                self._call = {"name": None}  # A blueprint lists the children apart.
            self.extend([name] if isinstance(name, Module) else name)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Module]:
        self._children()
        return iter(self.graph)

    def __getitem__(self, item: str | int | slice) -> Any:
        if isinstance(item, str):
            return super().__getitem__(item)
        if not isinstance(item, slice):
            return self.getByIndex(item)

        part = cast(OrderedContainer, self._builtInBase())
        modules = dict(zip(self._namesInOrder()[item], self.graph[item], strict=True))
        vars(part).update(graph=self.graph[item], modules=modules, train=self.train, _isSlice=True)
        part._formerName = self._formerName
        part._noteAgreement()
        if _ids(part.graph[:1]) == _ids(self.graph[:1]):  # It takes the same data.
            for name in filter(self.hasAttr, ("mean", "std")):
                part.setAttr(name, self.getAttr(name))
        return part

    def getByIndex(self, index: int) -> Module:
        self._children()
        if not -len(self.graph) <= index < len(self.graph):
            raise ContainerError(f"{self}: index {index} is out of range for {len(self.graph)} children")
        return self.graph[index]

    def getModuleIndex(self, name: str) -> int:
        child = self[name]
        return _ids(self.graph).index(id(child))  # By identity, since a user's modules may compare equal.

    def append(self, mod: Module, acquire: bool = True) -> Self:
        self._children()
        self._insert(mod, len(self.graph), acquire)
        return self

    def extend(self, modules: Iterable[Module], acquire: bool = True) -> None:
        """Append each of some modules, or each child of a container; or, if one is refused, none."""
        self._children()
        count, modules = len(self.graph), list(modules)
        names = [mod.name for mod in modules if isinstance(mod, Module)]
        try:
            for mod in modules:
                self.append(mod, acquire)
        except ContainerError:
            while len(self.graph) > count:
                self.pop()._rename(names[len(self.graph) - count])  # type: ignore[arg-type]
            raise

    def pop(self) -> Module:
        last = self.getByIndex(-1)
        self.removeModule(last)
        return last

    def removeModule(self, mod: Module) -> None:
        super().removeModule(mod)
        self.graph[:] = [child for child in self.graph if child is not mod]
        self._noteAgreement()

    def _children(self) -> Mapping[str, Module]:
        if (self.graph, self.modules) != self._agreedChildren:
            self._followEdits()
        return self.modules

    def _noteAgreement(self) -> None:
        self._agreedChildren = list(self.graph), dict(self.modules)

    def _followEdits(self) -> None:
        """The program has changed `graph`, `modules` or both by hand, and each must follow the other."""
        ranBefore, namedBefore = self._agreedChildren
        graph, modules = list(self.graph), dict(self.modules)
        self._checkReplacements([*graph, *modules.values()])
        if _ids(graph) == _ids(ranBefore):
            successors = {id(mod): modules[name] for name, mod in namedBefore.items() if name in modules}
            successors |= {id(mod): mod for mod in modules.values()}  # It may just have another key.
            graph = [successors[id(mod)] for mod in graph if id(mod) in successors]
        else:
            gone = set(_ids(ranBefore)) - set(_ids(graph))
            vacated = {id(mod): name for name, mod in modules.items() if id(mod) in gone}
            modules = {name: mod for name, mod in modules.items() if id(mod) not in gone}
            for mod, replaced in itertools.zip_longest(graph, ranBefore[: len(graph)]):
                if id(mod) not in _ids(modules.values()):
                    modules[freeName(modules, mod.name, vacated.get(id(replaced)))] = mod
        if len(set(_ids(graph))) < len(graph):
            fault = "a module is in its graph twice, but remembers only one input, so backward is wrong"
            warnOnce(self, "twice", fault)

        self.modules.clear()
        self.modules.update(modules)
        vars(self)["graph"] = self.graph if isinstance(self.graph, list) else []
        self.graph[:] = graph
        self._noteAgreement()
        self._noteReplacements(namedBefore.values())

    def _checkGradient(self, grad: Any) -> Any:
        if self._isSlice and self.graph:
            shapes = [child._outShapes for child in self.graph]
            self._outShapes = None if None in shapes else self._forwardWith(shapes, lambda child, _: child._outShapes)
        return super()._checkGradient(grad)

    def _insert(self, mod: Module, index: int, acquire: bool) -> None:
        self._adopt(mod, acquire)
        self.graph.insert(index, mod)
        self._noteAgreement()

    def _restoreChild(self, mod: Module) -> None:
        OrderedContainer._insert(self, mod, len(self.graph), acquire=False)

    def _parts(self) -> list[tuple[str, Module]]:
        return list(zip(self._namesInOrder(), self.graph, strict=True))

    def _wiring(self) -> dict[str, Any]:
        return {"graph": self._namesInOrder()}

    def _namesInOrder(self) -> list[str]:
        names = {id(child): name for name, child in self._children().items()}
        return [names[id(child)] for child in self.graph]


def _ids(modules: Iterable[Module]) -> list[int]:
    return list(map(id, modules))
