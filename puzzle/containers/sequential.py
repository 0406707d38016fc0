from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from puzzle.containers.ordered import OrderedContainer
from puzzle.containers.wired import Run
from puzzle.core import settings
from puzzle.errors import ContainerError
from puzzle.modules.module import Module


class Sequential(OrderedContainer):
    """Runs its children in order, each on the output of the one before. With none it is the identity.

    `graph` lists them. Index it by name, by position, or by a slice, which gives a new Sequential over
    the same modules. In place of the name, the constructor takes the first children, as in `Sequential([a, b])`.
    """

    @property
    def inplace(self) -> bool:  # type: ignore[override]
        return next((child.inplace for child in self.graph if not child.movesData), False)

    @property
    def gradUsesOutData(self) -> bool:  # type: ignore[override]
        return next((child.gradUsesOutData for child in reversed(self.graph) if not child.movesData), False)

    @property
    def movesData(self) -> bool:  # type: ignore[override]
        return all(child.movesData for child in self.graph)

    def __getitem__(self, item: str | int | slice) -> Any:
        if isinstance(item, slice) and item.step not in (None, 1):
            raise ContainerError(f"{self}: a slice must have step 1, got {item.step}")
        return super().__getitem__(item)

    def insert(self, mod: Module, index: int) -> None:
        self._insert(mod, index, acquire=True)

    def insertAfter(self, mod: Module, name: str) -> None:
        self.insert(mod, self.getModuleIndex(name) + 1)

    def removeModule(self, mod: Module) -> None:
        index = self.getModuleIndex(self._nameOf(mod))
        self._checkOverwrite(self.graph[:index], [], self.graph[index + 1 :])
        super().removeModule(mod)

    def _forwardWith(self, x: Any, run: Run) -> Any:
        for child in self.graph:
            x = run(child, x)
        return x

    def _firstChildren(self) -> Module | None:
        return self.graph[0] if self.graph else None

    def _insert(self, mod: Module, index: int, acquire: bool) -> None:
        if isinstance(mod, Module):
            try:
                self._checkOverwrite(self.graph[:index], [mod], self.graph[index:])
            except RecursionError:
                raise self._tooDeep(mod) from None
        super()._insert(mod, index, acquire)

    def _checkOverwrite(self, before: list[Module], added: list[Module], after: list[Module]) -> None:
        def nearest(modules: Iterable[Module]) -> list[Module]:
            return list(itertools.islice((child for child in modules if not child.movesData), 1))

        for first, second in itertools.pairwise(nearest(reversed(before)) + nearest(added) + nearest(after)):
            if first.gradUsesOutData and second.inplace and not settings.disableModuleCompatChecks:
                raise ContainerError(f"{self}: {second} works in place, but {first} needs its output for backward")
