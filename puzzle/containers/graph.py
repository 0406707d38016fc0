from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from puzzle.containers.wired import MisfitError, Run, Wire, WiredContainer
from puzzle.core.array import GPUArray
from puzzle.core.configurable import parametersOf
from puzzle.core.nesting import pin
from puzzle.errors import ContainerError
from puzzle.modules.module import Module
from puzzle.node import Node, Slots

_moduleOf = operator.attrgetter("node.module")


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


class Graph(WiredContainer):
    """Runs modules that `module.node(*parents)` has wired together, from its `inputs` to its `outputs`.

    Each of those is a node or a list of them; with several, data and gradients are lists. The gradients
    from an output's consumers are summed, and an output that has none gets zeros. `nodes` holds them by name.

    `unsafe` admits an in-place module beside a fork or a join, where it then works on a copy. With
    `nodesOnly` the modules do not become children, so their modes and variables are left to another container.
    """

    _fixedNames = ("inputs", "outputs", "nodes")
    _agreedChildren: dict[str, Module] | None = None  # `modules`, when it last agreed with the nodes.

    def __init__(
        self,
        inputs: Node | Sequence[Node],
        outputs: Node | Sequence[Node],
        unsafe: bool = False,
        nodesOnly: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.inputs, self.outputs = _asNodes(self, "inputs", inputs), _asNodes(self, "outputs", outputs)
        self.unsafe = unsafe
        self._steps = _stepsBetween(self, self.inputs, self.outputs)
        self._order: list[Module] = [step.node.module for step in self._steps]
        positions = {step.node: position for position, step in enumerate(self._steps)}
        self._firsts, self._lasts = ([positions[node] for node in ends] for ends in (self.inputs, self.outputs))

        self._refuseRepeats()
        if not unsafe:
            _checkInPlace(self, self._steps)
        self.nodes: dict[str, Node] = {}
        ownNames = {node._ownName for node in positions}
        for node in positions:
            key = node.module.name if nodesOnly else self._adopt(node.module, acquire=True)
            names = itertools.chain([key] if key else [], map(str, itertools.count(len(self.nodes))))
            node.name = node._ownName or next(x for x in names if x not in self.nodes and x not in ownNames)
            self.nodes[node.name] = node
        self._agreedChildren = dict(self.modules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's nodes come without their edges."""
        super().__setstate__(state)
        for node, parents in self._steps:
            if not node.bwds:
                node.addBackwards([(self._steps[parent].node, slots) for parent, slots in parents])

    def append(self, mod: Module, acquire: bool = True) -> Self:
        raise ContainerError(f"{self}: its wiring is fixed; build a new Graph with a node for {mod}")

    def removeModule(self, mod: Module) -> None:
        raise ContainerError(f"{self}: its wiring is fixed; build a new Graph without {mod}")

    def getNodeByName(self, name: str) -> Node:
        if name not in self.nodes:
            raise ContainerError(f"{self}: no node named {name!r} among {list(self.nodes)}")
        return self.nodes[name]

    def _forwardWith(self, x: Any, run: Run, pick: Callable[[Any, int], Any] | None = None) -> Any:
        """pick(output, slot), if it is given, takes the place of indexing."""
        given = dict(zip(self._firsts, x if len(self._firsts) > 1 else [x], strict=not isinstance(x, Wire)))
        results: list[Any] = []
        for position, (node, sources, takesWhole, spent, fansOut) in enumerate(self._routes):
            items = []
            for parent, slot in sources:
                if slot is not None and pick is None:
                    self._checkSlot(node, results[parent], slot)
                items.append(results[parent] if slot is None else (pick or operator.getitem)(results[parent], slot))
            for parent in spent:  # A value that Python holds can be neither fused away nor freed.
                results[parent] = None
            whole = items[0] if takesWhole else items
            results.append(run(node.module, whole if sources else given[position]))
            if fansOut and isinstance(results[position], GPUArray):
                pin(results[position])
        return _unwrapped([results[position] for position in self._lasts])

    def _firstChildren(self) -> Any:
        return _unwrapped([node.module for node in self.inputs])

    @functools.cached_property
    def _routes(self) -> list[tuple[Node, list[tuple[int, int | None]], bool, list[int], bool]]:
        """All that a forward pass asks of each step, worked out once."""
        uses = collections.Counter(parent for step in self._steps for parent, _ in step.sources)
        lastReaders = {parent: position for position, step in enumerate(self._steps) for parent, _ in step.parents}
        routes = []
        for position, step in enumerate(self._steps):
            spent = [parent for parent, _ in step.parents if lastReaders[parent] == position]
            routes.append((step.node, step.sources, step.takesWhole, spent, uses[position] > 1))
        return routes

    def _checkSlot(self, node: Node, output: Any, slot: int) -> None:
        isList = isinstance(output, list | tuple) and not all(map(np.isscalar, output))  # A shape is none.
        count = len(output) if isList else 0
        if not (isinstance(output, Wire) or -count <= slot < count):
            gives = f"a list of {count}" if count else "one array"
            raise MisfitError(f"{self}: {node} takes slot {slot}, but its parent gives {gives}")

    def _isOption(self, name: str) -> bool:
        """A blueprint has the wiring in a form of its own."""
        return name not in parametersOf(Graph) and super()._isOption(name)

    def _children(self) -> Mapping[str, Module]:
        named = self._agreedChildren
        if named is not None and (self.modules != named or list(map(_moduleOf, self._steps)) != self._order):
            self._followEdits(named)
        return self.modules

    def _followEdits(self, named: dict[str, Module]) -> None:
        """The program has replaced a module by hand, in a node or in `modules`, and the other must follow."""
        if self.modules.keys() != named.keys():
            vars(self)["modules"] = dict(named)
            fault = "its wiring is fixed, so its children's names are as they were"
            raise ContainerError(f"{self}: {fault}; build a new Graph")
        keys = {id(module): key for key, module in named.items()}
        order = [
            self.modules.get(keys.get(id(old), ""), old) if step.node.module is old else step.node.module
            for step, old in zip(self._steps, self._order, strict=True)
        ]
        self._checkReplacements(order)
        for step, old, new in zip(self._steps, self._order, order, strict=True):
            step.node.module = new
            if id(old) in keys:
                self.modules[keys[id(old)]] = new
        self._order, self._agreedChildren = order, dict(self.modules)
        self._noteReplacements(named.values())

    def _refuseRepeats(self) -> None:
        """Before any module is adopted, so that a refusal renames none."""
        seen: set[int | str] = set()
        for node, _ in self._steps:
            if id(node.module) in seen:
                raise self._usedTwice(node.module)
            if node._ownName in seen:
                raise ContainerError(f"{self}: two nodes are named {node._ownName!r}")
            self._checkAdoptable(node.module)
            seen |= {id(node.module), node._ownName or id(node)}

    def _arguments(self) -> dict[str, Any] | None:
        arguments = super()._arguments()
        if not self.modules:
            return None
        return {"name": arguments["name"]} if arguments and self._takesNodes() else arguments

    def _parts(self) -> list[tuple[str, Module]]:
        self._children()
        return list(zip(self.nodes, self._order, strict=True))

    def _links(self) -> dict[str, str]:
        def ends(word: str, positions: list[int]) -> dict[int, str]:
            return {at: f"{word} {index}" if len(positions) > 1 else word for index, at in enumerate(positions)}

        names, links = list(self.nodes), {}
        inputs, outputs = ends("input", self._firsts), ends(" -> output", self._lasts)
        for at, step in enumerate(self._steps):
            sources = ", ".join(names[j] if slot is None else f"{names[j]}[{slot}]" for j, slot in step.sources)
            links[names[at]] = f" <- {sources or inputs[at]}{outputs.get(at, '')}"
        return links

    def _wiring(self) -> dict[str, Any]:
        names = list(self.nodes)
        wiring: dict[str, Any] = {
            "graph": {names[i]: [[names[j], slots] for j, slots in step.parents] for i, step in enumerate(self._steps)},
            "inputs": [names[position] for position in self._firsts],
            "outputs": [names[position] for position in self._lasts],
        }
        if renamed := {name: key for name, key in zip(names, self.modules, strict=False) if name != key}:
            wiring["nodeModules"] = renamed
        return wiring

    @classmethod
    def _takesNodes(cls) -> bool:
        return cls.__init__ is Graph.__init__

    @classmethod
    def _nodeArguments(cls, blueprint: Mapping[str, Any], children: Mapping[str, Module]) -> dict[str, Any]:
        """Consumers are wired in the order of `children`, which makes the steps come in that order again."""
        keys = {name: blueprint.get("nodeModules", {}).get(name, name) for name in blueprint["graph"]}
        names = {key: name for name, key in keys.items()}
        nodes = {names[key]: Node(child, name=names[key]) for key, child in children.items()}
        for name, node in nodes.items():
            node.addBackwards([(nodes[parent], slots) for parent, slots in blueprint["graph"][name]])
        ends = {side: [nodes[name] for name in blueprint[side]] for side in ("inputs", "outputs")}
        return {**ends, "unsafe": True}


def _unwrapped(items: list[Any]) -> Any:
    return items if len(items) > 1 else items[0]


def _asNodes(owner: object, name: str, given: Any) -> list[Node]:
    nodes = list(given) if isinstance(given, list | tuple) else [given]
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise ContainerError(f"{owner}: {name} must be a node or a list of them, from module.node(); got {given!r}")
    if len(set(nodes)) != len(nodes):
        raise ContainerError(f"{owner}: a node is among the {name} twice; give it an Identity for each use")
    return nodes


def _stepsBetween(owner: object, inputs: list[Node], outputs: list[Node]) -> list[Step]:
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


def _checkInPlace(owner: object, steps: Sequence[Step]) -> None:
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


def _whyUnreached(node: Node, reached: dict[Node, int]) -> str:
    seen = set()
    while node.bwds and node not in seen:
        seen.add(node)
        node = next(parent for parent, _ in node.bwds if parent not in reached)
    return f"{node} depends on itself" if node.bwds else f"{node} is not among the inputs"
