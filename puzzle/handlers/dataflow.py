"""A net as a flat list of modules that read and fill numbered slots, with its own containers opened."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from puzzle.containers import Container, Graph, Parallel, Sequential
from puzzle.modules import (
    Activation,
    Add,
    BatchNorm,
    BatchNorm1D,
    BatchNorm2D,
    BatchNorm3D,
    Conv2D,
    Identity,
    Linear,
    MaxPool2D,
    Module,
    Replicate,
)

METHODS = ("__call__", "updateData", "updateGrad", "accGradParams", "backward", "checkDataShape", "checkGradShape")
methodsOf = operator.attrgetter(*METHODS)
BATCH_NORMS = (BatchNorm, BatchNorm1D, BatchNorm2D, BatchNorm3D)
BYPASSED = (Activation, Add, Conv2D, Graph, Identity, Linear, MaxPool2D, Parallel, Replicate, Sequential, *BATCH_NORMS)
STOCK_METHODS = {cls: methodsOf(cls) for cls in BYPASSED}

INPUT = 0

Source = Any  # A slot, or a list of sources.
Trail = tuple[tuple[Container, int, Module], ...]


class Place(NamedTuple):
    module: Module
    trail: Trail  # Each container on the way to it, innermost first, with the child that leads there.
    isOurs: bool  # Whether it may be fused, and its arrays freed.
    source: Source
    slot: int


class Dataflow:
    """`places` are in the order in which the containers would run them, and `result` is the net's output.

    Only our own classes are opened or fused, and only as they came: a subclass, or a module with a method replaced,
    runs as it is and keeps its arrays. So does a module that a Glue or a MaxUnpool2D looks at.
    """

    def __init__(self, net: Module, opens: bool) -> None:
        watched = (inner for _, module in net._walk() for other in module._watches() for _, inner in other._walk())
        self.watched = set(map(id, watched))
        self.places: list[Place] = []
        self.containers: list[Module] = []
        self._forks: set[int] = set()
        if opens and isinstance(net, Container):
            net._checkChildren()
        self.result = self._add(net, INPUT, ()) if opens else self._place(net, INPUT, (), isOurs=False)

    def _add(self, module: Any, source: Source, trail: Trail) -> Source:
        def child(index: int, inner: Module, source: Source) -> Source:
            return self._add(inner, source, ((module, index, inner), *trail))

        isOurs = isStock(module) and id(module) not in self.watched
        kind = type(module) if isOurs else None
        if kind is Sequential and module.graph:
            for index, inner in enumerate(module.graph):
                source = child(index, inner, source)
        elif kind is Parallel and isinstance(source, list) and len(source) == len(module.graph):
            source = [child(index, inner, source[index]) for index, inner in enumerate(module.graph)]
        elif kind is Graph and _isPlain(module):
            results: list[Source] = []
            for index, step in enumerate(module._steps):
                items = [results[parent] for parent, _ in step.parents] or [source]
                results.append(child(index, step.node.module, items if len(items) > 1 else items[0]))
            source = results[module._lasts[0]]
        elif kind is Replicate:  # Its slot holds the one array.
            self._forks.add(slot := self._place(module, source, trail, isOurs))
            return [slot] * module.times
        elif kind is not Identity or isinstance(source, list) or source not in self._forks:
            return self._place(module, source, trail, isOurs)
        self.containers.append(module)
        return source

    def _place(self, module: Module, source: Source, trail: Trail, isOurs: bool) -> int:
        self.places.append(Place(module, trail, isOurs, source, len(self.places) + 1))
        return len(self.places)


def isStock(module: Module) -> bool:
    cls = type(module)
    patched = cls in STOCK_METHODS and methodsOf(cls) != STOCK_METHODS[cls]
    return module._builtIn and not patched and vars(module).keys().isdisjoint(METHODS)


def slotsIn(source: Source) -> Iterator[int]:
    if isinstance(source, list):
        for item in source:
            yield from slotsIn(item)
    else:
        yield source


def _isPlain(graph: Graph) -> bool:
    """One way in and one way out, which every node lies on, and no node takes part of another's output."""
    edges = [edge for step in graph._steps for edge in step.parents]
    allLeadOut = len({parent for parent, _ in edges}) == len(graph._steps) - 1
    return bool(graph.modules) and len(graph.inputs) == 1 and allLeadOut and all(slots is None for _, slots in edges)
