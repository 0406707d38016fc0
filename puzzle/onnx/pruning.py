"""Leaving out the nodes that no output is made of."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def pruned(
    nodes: Sequence[T], outputs: Iterable[str], endsOf: Callable[[T], Any] = operator.attrgetter("inputs", "outputs")
) -> tuple[list[T], set[str]]:
    """The other nodes, and the names of the outputs and of all that those read. "" names a value that is left out."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        given, made = endsOf(node)
        if not needed.isdisjoint(filter(None, made)):
            kept.append(node)
            needed.update(given)
    return kept[::-1], needed
