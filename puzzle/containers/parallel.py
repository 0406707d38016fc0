from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from puzzle.containers.ordered import OrderedContainer
from puzzle.containers.wired import BackwardOptions
from puzzle.core.nesting import shapesOf
from puzzle.modules.module import Module


class Parallel(OrderedContainer):
    """Gives each child its own item of a list, and returns the list of their outputs.

    It does not broadcast: a residual block is `Replicate(2)`, a Parallel, and `Add()`. `graph` lists the
    children. Index it by name, by position, or by any slice, which gives a new Parallel over the same modules.
    In place of the name, the constructor takes the first children, as in `Parallel([a, b])`.
    """

    @property
    def inplace(self) -> bool:  # type: ignore[override]
        return any(child.inplace for child in self.graph)

    @property
    def gradUsesOutData(self) -> bool:  # type: ignore[override]
        return any(child.gradUsesOutData for child in self.graph)

    def forward(self, items: list[Any]) -> list[Any]:
        children = self._inOrder()
        self._checkChildren()
        if len(items) != len(children):  # Children have come or gone since such a list was checked.
            self.checkDataShape(shapesOf(items))
        return [self._forwardChild(children, index, item) for index, item in enumerate(items)]

    def checkDataShape(self, shape: Any) -> None:
        self._expectItems(shape, len(self.graph), "child")

    def dataShapeFrom(self, shape: Any) -> list[Any]:
        return [child.dataShapeFrom(item) for child, item in self._paired(shape)]

    def gradShapeFrom(self, shape: Any) -> list[Any]:
        return [child.gradShapeFrom(item) for child, item in self._paired(shape)]

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        for child, item in self._paired(shape):
            child.optimizeForShape(item, memlimit)

    def _backwardChildren(self, grad: Any, options: BackwardOptions, updGrad: bool) -> Any:
        return [self._backwardChild(i, child, grad[i], options, updGrad) for i, child in enumerate(self.graph)]

    def _paired(self, shapes: Any) -> Iterator[tuple[Module, Any]]:
        return zip(self._inOrder(), self._expectItems(shapes, len(self.graph), "child"), strict=True)

    def _emptyPart(self, part: slice) -> Parallel:
        return Parallel()

    def _outputFrom(self, outputs: list[Any]) -> list[Any]:
        return outputs

    def _inputGradient(self) -> Any:
        return self.grad if self._hasUsersForward else [child._inputGradient() for child in self.graph]
