"""What containers whose children form a list share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Self

from puzzle.containers.container import Container
from puzzle.errors import ContainerError
from puzzle.modules.module import Module


class OrderedContainer(Container):
    """`graph` lists the children. Index by name, by position, or by a slice, which shares the modules."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.graph: list[Module] = []

    def __iter__(self) -> Iterator[Module]:
        return iter(self.graph)

    def __getitem__(self, item: str | int | slice) -> Any:
        if isinstance(item, str):
            return super().__getitem__(item)
        if not isinstance(item, slice):
            return self.getByIndex(item)

        part = self._emptyPart(item)
        part.graph, part.train, part._isSlice = self.graph[item], self.train, True
        part.modules = dict(zip(self._namesInOrder()[item], part.graph, strict=True))
        return part

    def getByIndex(self, index: int) -> Module:
        if not -len(self.graph) <= index < len(self.graph):
            raise ContainerError(f"{self}: index {index} is out of range for {len(self.graph)} children")
        return self.graph[index]

    def getModuleIndex(self, name: str) -> int:
        return self._indexOf(self[name])

    def append(self, mod: Module, acquire: bool = True) -> Self:
        self._insert(mod, len(self.graph), acquire)
        return self

    def extend(self, modules: Iterable[Module], acquire: bool = True) -> None:
        """Append each of some modules, or each child of a container; or, if one is refused, none."""
        count = len(self.graph)
        try:
            for mod in list(modules):
                self.append(mod, acquire)
        except ContainerError:
            while len(self.graph) > count:
                self.pop()
            raise

    def pop(self) -> Module:
        last = self.getByIndex(-1)
        self.removeModule(last)
        return last

    def removeModule(self, mod: Module) -> None:
        super().removeModule(mod)
        del self.graph[self._indexOf(mod)]

    def _indexOf(self, mod: Module) -> int:
        """By identity, since a user's modules may compare equal."""
        return [id(child) for child in self.graph].index(id(mod))

    def _emptyPart(self, part: slice) -> OrderedContainer:
        raise NotImplementedError

    def _outputFrom(self, outputs: list[Any]) -> Any:
        """Its output, given those of its children."""
        raise NotImplementedError

    def _admitGradient(self, grad: Any) -> Any:
        if self._isSlice and self.graph:
            shapes = [child._outShapes for child in self.graph]
            self._outShapes = None if None in shapes else self._outputFrom(shapes)
        return super()._admitGradient(grad)

    def _insert(self, mod: Module, index: int, acquire: bool) -> None:
        self._adopt(mod, acquire)
        self.graph.insert(index, mod)

    def _restoreChild(self, mod: Module) -> None:
        OrderedContainer._insert(self, mod, len(self.graph), acquire=False)

    def _parts(self) -> list[tuple[str, Module]]:
        return list(zip(self._namesInOrder(), self.graph, strict=True))

    def _wiring(self) -> dict[str, Any]:
        return {"graph": self._namesInOrder()}

    def _namesInOrder(self) -> list[str]:
        names = {id(child): name for name, child in self.modules.items()}
        return [names[id(child)] for child in self.graph]
