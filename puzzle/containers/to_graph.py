"""Flattening nested containers into one graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from puzzle.containers.graph import Graph
from puzzle.containers.parallel import Parallel
from puzzle.containers.sequential import Sequential
from puzzle.errors import ContainerError
from puzzle.modules import RNN, Cast, Glue, Identity, Module, Replicate, Select, Split, ToList
from puzzle.node import Node

MAY_GIVE_LISTS = (Identity, Replicate, RNN, Select, Split, ToList)


class Slot(NamedTuple):
    node: Node
    position: int


# A node's whole output, a slot of one, or a list of these.
Value = Any


def toGraph(module: Module, unsafe: bool = False, nodesOnly: bool = False, assumeUniqueNames: bool = False) -> Graph:
    """One `Graph` over the same modules, which takes and returns what `module` does.

    Identity, Replicate and ToList become edges. A node is named by its module's path joined with "_", or
    with `assumeUniqueNames` by the module's own name. A subclass of a container stays one node. The graph
    gets the containers' attributes, those of nested ones named by path too.
    """
    if not isinstance(module, Module):
        raise ContainerError(f"toGraph: expected a module, got {module!r}")
    module.getVarTable()  # Refuses a faulty net.
    converter, sources = Converter(assumeUniqueNames), [Identity().node()]
    result = converter.convert(module, sources[0], ())
    if (count := converter.lengths.get(sources[0], 1)) > 1:  # It takes a list, so each item gets an input.
        converter, sources = Converter(assumeUniqueNames), [Identity().node() for _ in range(count)]
        result = converter.convert(module, sources, ())

    outputs = list(map(converter.whole, result if isinstance(result, list) and len(result) > 1 else [result]))
    outputs = [Identity().node(node) if node.fwds or outputs.count(node) > 1 else node for node in outputs]
    graph = Graph(list(map(_inputFor, sources)), outputs, unsafe, nodesOnly, module.name)
    graph._trainedColumns = module._knownColumns()
    for name, attr in converter.attrs.items():
        graph.setAttr(name, attr)
    _setModes(graph, [node for node in graph.nodes.values() if node not in converter.originals], module)
    return graph


class Converter:
    def __init__(self, uniqueNames: bool) -> None:
        self._uniqueNames = uniqueNames
        self._names: set[str] = set()
        self._selections: dict[Slot, Node] = {}
        self.lengths: dict[Node, int] = {}  # Of the outputs that have turned out to be lists.
        self.originals: set[Node] = set()  # The nodes of the net's own modules.
        self.attrs: dict[str, Any] = {}

    def convert(self, module: Any, value: Value, path: tuple[str, ...]) -> Value:
        if isinstance(module, Glue):
            raise ContainerError(f"toGraph: {module} may depend on the containers around it, so it cannot be moved")
        keys = {id(child): key for key, child in (module._children() or {}).items()}

        def inside(child: Module, given: Value) -> Value:
            return self.convert(child, given, (*path, keys.get(id(child), child.name or "")))

        kind = type(module)
        for key, attr in module.attrs.items() if kind in (Sequential, Parallel, Graph) else ():
            self.attrs.setdefault("_".join((*path, key.removeprefix(module._attrKey("")))), attr)
        if kind is Sequential:
            return module._forwardWith(value, inside)
        if kind is Parallel:
            return module._forwardWith(self._items(module, value, len(module.graph)), inside)
        if kind is Graph:
            count = len(module.inputs)
            return module._forwardWith(self._items(module, value, count) if count > 1 else value, inside, self._item)
        if kind is Identity:
            return value
        if kind is Replicate:
            return [value] * module.times
        if kind is ToList and (flat := _flattened(value)) is not None:
            return flat
        self.originals.add(node := Node(module, self._parents(value), self._nameFor(path)))
        return node

    def whole(self, value: Value) -> Node:
        """A node whose whole output is the value."""
        if isinstance(value, Slot):
            if value not in self._selections:
                self._selections[value] = Select(0).node(tuple(value))
            return self._selections[value]
        return value if isinstance(value, Node) else Identity().node(*self._parents(value))

    def _items(self, owner: Module, value: Value, count: int) -> list[Value]:
        if isinstance(value, list) and len(value) != count:
            raise ContainerError(f"toGraph: {owner} takes a list of {count}, but is given one of {len(value)}")
        if not isinstance(value, list):
            self.lengths[self.whole(value)] = count
        return [self._item(value, position) for position in range(count)]

    def _item(self, value: Value, position: int) -> Value:
        return value[position] if isinstance(value, list) else Slot(self.whole(value), position)

    def _parents(self, value: Value) -> list[Any]:
        """Those that give a module this value as its input."""
        if not isinstance(value, list):
            return [self.whole(value)]
        parents = [tuple(item) if isinstance(item, Slot) else self.whole(item) for item in value]
        if len(parents) > 1 or not isinstance(lone := parents[0], Node):
            return parents
        # A lone parent's output comes bare, and a slot's in a list. Replicate takes only arrays.
        return [Replicate(1).node(lone)] if _flattened(lone) else [(Identity().node(lone, lone), 0)]

    def _nameFor(self, path: tuple[str, ...]) -> str | None:
        name = "_".join(path)
        if self._uniqueNames or not name or name in self._names:
            return None
        self._names.add(name)
        return name


def _flattened(value: Value) -> list[Value] | None:
    """The arrays in a value, or None where only a forward pass would tell."""
    if isinstance(value, list):
        parts = list(map(_flattened, value))
        return None if None in parts else [item for part in parts for item in part or ()]
    if isinstance(value, Slot):
        return [value] if isinstance(value.node.module, Split | RNN) else None
    return [value] if value.module._builtIn and not isinstance(value.module, MAY_GIVE_LISTS) else None


def _setModes(graph: Graph, added: list[Node], original: Module) -> None:
    """The added nodes, which are in running order, convert host arrays to the type of their neighbours."""
    for module in (graph, *(node.module for node in added)):
        vars(module).update(train=original.train, frozen=original.frozen, calctype=original.calctype)
    for node in reversed(added):
        if node.fwds:
            node.module.calctype = node.fwds[0][0].module.calctype
    for node in added:
        if node.bwds:
            parent = node.bwds[0][0].module
            node.module.calctype = np.dtype(parent.outtype).type if isinstance(parent, Cast) else parent.calctype


def _inputFor(source: Node) -> Node:
    """An input's stand-in, or the one node that takes it and nothing else."""
    if len(source.fwds) != 1 or (consumer := source.fwds[0][0]).bwds != [(source, None)]:
        return source
    consumer.bwds = []
    return consumer
