"""A graph's nodes as a checked list of steps."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from puzzle.errors import ContainerError
from puzzle.node import Node, Slots


class Step(NamedTuple):
    """A node, and its parents by their positions among the steps."""

    node: Node
    parents: list[tuple[int, Slots]]

    @property
    def takesWhole(self) -> bool:
        """Whether its module gets one parent's output as it is, rather than a list."""
        return len(self.parents) == 1 and self.parents[0][1] is None

    @property
    def sources(self) -> list[tuple[int, int | None]]:
        """The parent and the slot, if any, behind each item of its input."""
        return [(parent, slot) for parent, slots in self.parents for slot in slots or (None,)]


class Route(NamedTuple):
    """All that a forward pass asks of a step, worked out once."""

    node: Node
    sources: list[tuple[int, int | None]]
    takesWhole: bool
    spent: list[int]  # The parents that it is the last to read.
    fansOut: bool  # Its output goes to more than one place.


def asNodes(owner: object, name: str, given: Any) -> list[Node]:
    nodes = list(given) if isinstance(given, list | tuple) else [given]
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise ContainerError(f"{owner}: {name} must be a node or a list of them, from module.node(); got {given!r}")
    if len(set(nodes)) != len(nodes):
        raise ContainerError(f"{owner}: a node is among the {name} twice; give it an Identity for each use")
    return nodes


def stepsBetween(owner: object, inputs: list[Node], outputs: list[Node]) -> list[Step]:
    """Depth first from each input in turn, entering a node once all its parents have been."""
    for node in inputs:
        if node.bwds:
            raise ContainerError(f"{owner}: the input {node} has parents")
    positions: dict[Node, int] = {}
    pending = inputs[::-1]
    while pending:
        node = pending.pop()
        if node not in positions and all(parent in positions for parent, _ in node.bwds):
            positions[node] = len(positions)
            pending += [consumer for consumer, _ in reversed(node.fwds)]

    for node in outputs:
        if node.fwds:
            raise ContainerError(f"{owner}: the output {node} has consumers; end the graph at an Identity after it")
        if node not in positions:
            raise ContainerError(f"{owner}: the output {node} cannot be reached, as {_whyUnreached(node, positions)}")
    return [Step(node, [(positions[parent], slots) for parent, slots in node.bwds]) for node in positions]


def checkInPlace(owner: object, steps: Sequence[Step]) -> None:
    for node in (step.node for step in steps if step.node.module.inplace):
        for neighbour, edges, kind in [
            *((parent, parent.fwds, "consumers") for parent, _ in node.bwds),
            *((consumer, consumer.bwds, "parents") for consumer, _ in node.fwds),
        ]:
            if len(edges) > 1:
                raise ContainerError(
                    f"{owner}: {node} works in place, but {neighbour} has several {kind}; "
                    "turn inplace off, or pass unsafe=True to have it work on a copy there"
                )


def routesOf(steps: Sequence[Step]) -> list[Route]:
    uses = collections.Counter(parent for step in steps for parent, _ in step.sources)
    lastReaders = {parent: position for position, step in enumerate(steps) for parent, _ in step.parents}
    routes = []
    for position, step in enumerate(steps):
        spent = [parent for parent, _ in step.parents if lastReaders[parent] == position]
        routes.append(Route(step.node, step.sources, step.takesWhole, spent, uses[position] > 1))
    return routes


def _whyUnreached(node: Node, reached: dict[Node, int]) -> str:
    seen = set()
    while node.bwds and node not in seen:
        seen.add(node)
        node = next(parent for parent, _ in node.bwds if parent not in reached)
    return f"{node} depends on itself" if node.bwds else f"{node} is not among the inputs"
