from __future__ import annotations

from typing import Any

from puzzle.containers.ordered import OrderedContainer
from puzzle.containers.wired import Run
from puzzle.core.nesting import shapesOf
from puzzle.modules.module import Module


class Parallel(OrderedContainer):
    """Gives each child its own item of a list, and returns the list of their outputs.

    It does not broadcast: a residual block is `Replicate(2)`, a Parallel, and `Add()`. `graph` lists the
    children. Index it by name, by position, or by any slice, which gives a new Parallel over the same modules.
    In place of the name, the constructor takes the first children, as in `Parallel([a, b])`.
    """

    _readerName = "child"

    @property
    def inplace(self) -> bool:  # type: ignore[override]
        return any(child.inplace for child in self.graph)

    @property
    def gradUsesOutData(self) -> bool:  # type: ignore[override]
        return any(child.gradUsesOutData for child in self.graph)

    def _forwardWith(self, x: Any, run: Run) -> list[Any]:
        if isinstance(x, list) and len(x) != len(self.graph):  # Children have come or gone since it was checked.
            self._checkItems(shapesOf(x))
        return [run(child, x[position]) for position, child in enumerate(self.graph)]

    def _firstChildren(self) -> list[Module]:
        return self.graph
