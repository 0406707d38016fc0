"""Graphs as plain data, by which a program is kept for the next graph of the same form."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.core.devices import Device, currentDevice
from puzzle.ops.algebra.graph import Node, Number, inOrder
from puzzle.ops.algebra.program import Program
from puzzle.ops.algebra.reverse import gradients

# For each node: what makes it, or None if it is given; the attributes; and the places of its inputs. It has no shapes.
Term = tuple[Callable[..., Node] | None, tuple[tuple[str, Any], ...], tuple[int, ...]]
Recipe = tuple[Term, ...]
Forms = tuple[tuple[int, Shape, np.dtype, bool], ...]  # The places of the known nodes, their forms, and if weak.

GIVEN: Term = (None, (), ())


class Pull(NamedTuple):
    """The places of the arguments of `gradients`."""

    outputs: tuple[int, ...]
    seeds: tuple[int | None, ...]
    sources: tuple[int, ...]


def recipeOf(steps: Sequence[Node], others: Iterable[Node] = ()) -> tuple[Recipe, dict[Node, int]]:
    """For these nodes, after their inputs and the `others`. Also the place of each."""
    inside = set(steps)
    given = dict.fromkeys([x for x in (*others, *[x for node in steps for x in node.inputs]) if x not in inside])
    places = {node: place for place, node in enumerate([*given, *steps])}
    recipe = [_numberTerm(x) if x.isNumber else GIVEN for x in given]
    recipe += [(y.op, (*y.attrs.items(),), (*map(places.__getitem__, y.inputs),)) for y in steps]
    return tuple(recipe), places


def evaluated(recipe: Recipe, known: Mapping[int, Node], pull: Pull | None = None) -> list[GPUArray]:
    """The last node, or some gradients. What is not `known`, by its place, is worked out within the fused loops."""
    forms = tuple([(place, x.shape, x.dtype, x.weak) for place, x in known.items()])
    program, feeds = _programOf(recipe, forms, pull, currentDevice())
    return program.run({stand: known[place].current() for place, stand in feeds})


def lazyNodes(recipe: Recipe, forms: Forms) -> list[Node]:
    given = {place: Node(shape, dtype, lazy=True, weak=weak) for place, shape, dtype, weak in forms}
    nodes: list[Node] = []
    for place, (make, attrs, inputs) in enumerate(recipe):
        nodes.append(given[place] if make is None else make(*map(nodes.__getitem__, inputs), **dict(attrs)))
    return nodes


@functools.lru_cache(maxsize=512)
def _programOf(
    recipe: Recipe, forms: Forms, pull: Pull | None, device: Device
) -> tuple[Program, list[tuple[int, Node]]]:
    """And the nodes that it must be fed, with their places."""
    nodes = lazyNodes(recipe, forms)
    results = nodes[-1:]
    if pull is not None:
        seeds = [None if place is None else nodes[place] for place in pull.seeds]
        results = gradients([nodes[n] for n in pull.outputs], seeds, [nodes[n] for n in pull.sources])
    for place, *_ in forms:
        nodes[place].op, nodes[place].inputs = None, ()
    read = set(inOrder(results))
    return Program(results), [(place, nodes[place]) for place, *_ in forms if nodes[place] in read]


def _numberTerm(x: Node) -> Term:
    """The text tells apart numbers that compare equal, such as the two zeros."""
    return _numberNode, (("form", (x.shape, x.dtype, x.value, False, x.weak)), ("text", repr(x.value))), ()


def _numberNode(form: tuple[Shape, np.dtype, Number, bool, bool], text: str) -> Node:
    return Node(*form)
