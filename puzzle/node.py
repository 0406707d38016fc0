"""A module's place in a `Graph`."""

from __future__ import annotations

from typing import Any

import numpy as np

from puzzle.errors import NodeError

__all__ = ["Node"]

Slots = list[int] | None


class Node:
    """A module and where its input comes from. `module.node(*parents)` makes one.

    A parent is a node, or `(node, slot)` or `(node, [slots])` for parts of an output that is a list; parents
    may come in lists. With no parent the node is an input of the graph. With one whole parent, its module gets that
    output as it is; otherwise a list, with an item for each whole parent and each slot.

    `bwds` and `fwds` list the parents and the consumers, each as (node, slots or None).
    """

    def __init__(self, mod: Any, parents: Any = None, name: str | None = None) -> None:
        if not hasattr(mod, "updateData") or isinstance(mod, type):
            raise NodeError(f"Node: expected a module, got {mod!r}")
        self.module = mod
        self.name: str | None = mod.name if name is None else name
        self.fwds: list[tuple[Node, Slots]] = []
        self.bwds: list[tuple[Node, Slots]] = []
        self._ownName = name
        self.addBackwards(parents)

    def __str__(self) -> str:
        return f"Node {type(self.module).__name__} (name: {self.name})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the edges to its graph, since following them would recurse as deep as the net is."""
        return {**vars(self), "fwds": [], "bwds": []}

    @property
    def data(self) -> Any:
        return self.module.data

    @property
    def grad(self) -> Any:
        return self.module.grad

    def addBackwards(self, parents: Any) -> None:
        """Add a parent, or lists of them, which may nest. None adds nothing."""
        for parent, slots in self._edges(parents):
            self.bwds.append((parent, slots))
            parent.fwds.append((self, slots))

    def _edges(self, parent: Any) -> list[tuple[Node, Slots]]:
        match parent:
            case None:
                return []
            case Node():
                return [(parent, None)]
            case (Node() as node, slots) if _isSlots(slots):
                return [(node, None if slots is None else np.ravel(slots).tolist())]
            case [*parents]:
                return [edge for item in parents for edge in self._edges(item)]
        hint = "; call its node() first" if hasattr(parent, "updateData") else ""
        raise NodeError(f"{self}: a parent is a node, (node, slot) or (node, [slots]), got {parent}{hint}")


def _isSlots(slots: Any) -> bool:
    items = slots if isinstance(slots, list | tuple | range) else [slots]
    return slots is None or (len(items) > 0 and all(isinstance(item, int | np.integer) for item in items))
