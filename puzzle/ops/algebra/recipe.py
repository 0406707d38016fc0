"""Graphs as plain data, which can be the key of a program or a kernel, and the field of an op."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from puzzle.core.array import Shape
from puzzle.ops.algebra.graph import Node, Number

# For each node: what makes it, or None if it is given; the attributes; and the places of its inputs.
Term = tuple[Callable[..., Node] | None, tuple[tuple[str, Any], ...], tuple[int, ...]]
Recipe = tuple[Term, ...]  # The given terms come first, and have no shapes.
Forms = tuple[tuple[int, Shape, np.dtype, bool], ...]  # The places of the known nodes, their forms, and if weak.

GIVEN: Term = (None, (), ())
NUMBER: Term = (None, (("weak", True),), ())  # It is given too, and takes the type of the arrays that it meets.


def recipeOf(
    steps: Sequence[Node],
    others: Iterable[Node] = (),
    isFixed: Callable[[Node], bool] = operator.attrgetter("isNumber"),
) -> tuple[Recipe, dict[Node, int]]:
    """For these nodes, after their inputs and the `others`; of which a fixed number is written out. Also each place."""
    inside = set(steps)
    outside = dict.fromkeys([x for x in (*others, *[x for node in steps for x in node.inputs]) if x not in inside])
    fixed = {x: _numberTerm(x) for x in outside if isFixed(x)}
    given = {x: NUMBER if x.weak else GIVEN for x in outside if x not in fixed}
    places = {node: place for place, node in enumerate([*given, *fixed, *steps])}
    made = [(y.op, tuple(y.attrs.items()), tuple(map(places.__getitem__, y.inputs))) for y in steps]
    return (*given.values(), *fixed.values(), *made), places


def lazyNodes(recipe: Recipe, forms: Forms) -> list[Node]:
    given = {place: Node(shape, dtype, lazy=True, weak=weak) for place, shape, dtype, weak in forms}
    nodes: list[Node] = []
    for place, (make, attrs, inputs) in enumerate(recipe):
        nodes.append(given[place] if make is None else make(*map(nodes.__getitem__, inputs), **dict(attrs)))
    return nodes


def _numberTerm(x: Node) -> Term:
    """The text tells apart numbers that compare equal, such as the two zeros."""
    return _numberNode, (("form", (x.shape, x.dtype, x.value, False, x.weak)), ("text", repr(x.value))), ()


def _numberNode(form: tuple[Shape, np.dtype, Number, bool, bool], text: str) -> Node:
    return Node(*form)
