from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from puzzle.containers.container import Container
from puzzle.device.array import GPUArray, numbersIn
from puzzle.errors import ContainerError, ModuleError
from puzzle.modules.module import Module
from puzzle.nesting import apartFrom


class Sequential(Container):
    """Runs its children in order, each on the output of the one before. With none it is the identity.

    Index it by name, by position, or by a slice, which gives a new Sequential over the same modules.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.graph: list[Module] = []

    @property
    def inplace(self) -> bool:  # type: ignore[override]
        return next((child.inplace for child in self.graph if not child.movesData), False)

    @property
    def gradUsesOutData(self) -> bool:  # type: ignore[override]
        return next((child.gradUsesOutData for child in reversed(self.graph) if not child.movesData), False)

    @property
    def movesData(self) -> bool:  # type: ignore[override]
        return all(child.movesData for child in self.graph)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.graph)

    def __getitem__(self, item: str | int | slice) -> Any:
        if isinstance(item, str):
            return super().__getitem__(item)
        if not isinstance(item, slice):
            return self.getByIndex(item)
        if item.step not in (None, 1):
            raise ContainerError(f"{self}: a slice must have step 1, got {item.step}")

        part = Sequential()
        part.graph = self.graph[item]
        part.modules = dict(zip(self._namesInOrder()[item], part.graph, strict=True))
        return part

    def getByIndex(self, index: int) -> Module:
        if not -len(self.graph) <= index < len(self.graph):
            raise ContainerError(f"{self}: index {index} is out of range for {len(self.graph)} children")
        return self.graph[index]

    def getModuleIndex(self, name: str) -> int:
        return self.graph.index(self[name])

    def append(self, mod: Module, acquire: bool = True) -> Self:
        self._insert(mod, len(self.graph), acquire)
        return self

    def extend(self, modules: Iterable[Module], acquire: bool = True) -> None:
        """Append each of some modules, or each child of a Sequential; or, if one is refused, none."""
        count = len(self.graph)
        try:
            for mod in list(modules):
                self.append(mod, acquire)
        except ContainerError:
            while len(self.graph) > count:
                self.pop()
            raise

    def insert(self, mod: Module, index: int) -> None:
        self._insert(mod, index, acquire=True)

    def insertAfter(self, mod: Module, name: str) -> None:
        self.insert(mod, self.getModuleIndex(name) + 1)

    def pop(self) -> Module:
        last = self.getByIndex(-1)
        self.removeModule(last)
        return last

    def removeModule(self, mod: Module) -> None:
        index = self.getModuleIndex(self._nameOf(mod))
        self._checkOverwrite(self.graph[:index], [], self.graph[index + 1 :])
        super().removeModule(mod)
        del self.graph[index]

    def updateData(self, data: Any) -> None:
        current = data
        for index, child in enumerate(self.graph):
            try:
                current = child(apartFrom(current, data) if child.inplace else current)
            except Exception as error:
                for earlier in self.graph[:index]:
                    earlier._undoForward()
                raise self._failure(index, child, error) from error
        self.data = current

    def backward(
        self, grad: Any, updParamGrads: bool = True, updGrad: bool = True, scale: float = 1.0, momentum: float = 1.0
    ) -> None:
        """Run the children backward. Parameter gradients accumulate by default: zero them first."""
        current = grad = self._admitGradient(grad)
        self.grad = None
        if momentum != 1.0 and updParamGrads and self._scaleTiedGradients(momentum):
            momentum = 1.0
        for index, child in reversed(list(enumerate(self.graph))):
            try:
                current = apartFrom(current, grad) if child.inplace else current
                child.backward(current, updParamGrads, updGrad or index > 0, scale, momentum)
                current = child._inputGradient() if index else child.grad
            except Exception as error:
                raise self._failure(index, child, error) from error
        self.grad = current if updGrad else None

    def dataShapeFrom(self, shape: Any) -> Any:
        for child in self.graph:
            shape = child.dataShapeFrom(shape)
        return shape

    def gradShapeFrom(self, shape: Any) -> Any:
        for child in reversed(self.graph):
            shape = child.gradShapeFrom(shape)
        return shape

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        for child in self.graph:
            child.optimizeForShape(shape, memlimit)
            shape = child.dataShapeFrom(shape)

    def getBlueprint(self) -> dict[str, Any]:
        return {**super().getBlueprint(), "graph": self._namesInOrder()}

    def _namesInOrder(self) -> list[str]:
        names = {id(child): name for name, child in self.modules.items()}
        return [names[id(child)] for child in self.graph]

    def _insert(self, mod: Module, index: int, acquire: bool) -> None:
        if isinstance(mod, Module):
            self._checkOverwrite(self.graph[:index], [mod], self.graph[index:])
        self._adopt(mod, acquire)
        self.graph.insert(index, mod)

    def _checkOverwrite(self, before: list[Module], added: list[Module], after: list[Module]) -> None:
        def nearest(modules: Iterable[Module]) -> list[Module]:
            return list(itertools.islice((child for child in modules if not child.movesData), 1))

        for first, second in itertools.pairwise(nearest(reversed(before)) + nearest(added) + nearest(after)):
            if first.gradUsesOutData and second.inplace:
                raise ContainerError(f"{self}: {second} works in place, but {first} needs its output for backward")

    def _scaleTiedGradients(self, momentum: float) -> bool:
        """If any variable is tied, apply `momentum` now, or each of its modules would apply it in turn."""
        if all(len(paths) == 1 for paths in self.getVarTable().values()):
            return False
        for var in {var for _, module in self._walk() if module.train for var in module.vars.values()}:
            if var.grad is not None:
                var.grad.set(var.grad * momentum) if momentum else var.grad.fill(0)
        return True

    def _onDevice(self, array: Any) -> Any:
        """The first child converts host arrays, as only it knows which type it wants."""
        if self.graph and self._builtIn and not isinstance(array, GPUArray):
            return numbersIn(self, array, ModuleError)
        return super()._onDevice(array)
