from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from puzzle.containers.wired import BackwardOptions, WiredContainer
from puzzle.containers.wiring import Step, asNodes, checkInPlace, fanningOut, stepsBetween
from puzzle.core.array import GPUArray
from puzzle.core.configurable import parametersOf
from puzzle.core.nesting import isNest, mapArrays, pin, zerosLike
from puzzle.errors import ContainerError
from puzzle.modules.layer import plainShapes
from puzzle.modules.module import Module
from puzzle.modules.routing import sumGradients
from puzzle.node import Node
from puzzle.ops.op import currentTrace

Shares = list[tuple[int | None, Any]]  # What a step's consumers hand back, each for one slot or for the whole.

_moduleOf = operator.attrgetter("node.module")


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
        self.inputs, self.outputs = asNodes(self, "inputs", inputs), asNodes(self, "outputs", outputs)
        self.unsafe = unsafe
        self._steps = stepsBetween(self, self.inputs, self.outputs)
        self._order: list[Module] = [step.node.module for step in self._steps]
        self._fanningOut = fanningOut(self._steps)
        positions = {step.node: position for position, step in enumerate(self._steps)}
        self._firsts, self._lasts = ([positions[node] for node in ends] for ends in (self.inputs, self.outputs))

        self._refuseRepeats()
        if not unsafe:
            checkInPlace(self, self._steps)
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

    def forward(self, x: Any) -> Any:
        def run(position: int, given: Any) -> Any:
            result = self._forwardChild(self._order, position, given)
            if position in self._fanningOut or not isinstance(result, GPUArray):
                pin(result)
            return result

        self._children()
        self._checkChildren()
        step = run if currentTrace.get() is None else functools.partial(self._forwardChild, self._order)
        return self._forward(x, step, isNest, onFailure=self._undoBefore)

    def checkDataShape(self, shape: Any) -> None:
        if len(self.inputs) > 1:
            self._expectItems(shape, len(self.inputs), "input")

    def dataShapeFrom(self, shape: Any) -> Any:
        return self._followShapes(shape, lambda position, given: self._order[position].dataShapeFrom(given))

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        def run(position: int, given: Any) -> Any:
            self._order[position].optimizeForShape(given, memlimit)
            return self._order[position].dataShapeFrom(given) if position in parents else None

        parents = {parent for step in self._steps for parent, _ in step.parents}
        self._followShapes(shape, run)
        self._tuneFusedChildren(shape, memlimit)

    def gradShapeFrom(self, shape: Any) -> Any:
        def run(position: int, shares: Shares) -> Any:
            module, step = self._order[position], self._steps[position]
            known = {slot: item for slot, item in shares if item is not None}
            if not known and step.parents:  # An unused node tells its parents nothing.
                return None if step.takesWhole else [None] * len(step.sources)
            if None in known:
                return module.gradShapeFrom(known[None])
            slots = [] if module._inShapes is None else module.dataShapeFrom(module._inShapes)
            if not known and not slots:
                raise ContainerError(f"{self}: the shape of the unused {module} is known only after a forward pass")
            if not known:
                last = self._order[self._lasts[0]]
                return _resized(module._inShapes, last._outShapes or (), shape[0] if len(self._lasts) > 1 else shape)
            count = len(slots) or max(known) + 1  # type: ignore[type-var,operator]
            shapes = {slot % count: item for slot, item in known.items()}  # type: ignore[operator]
            if not slots and len(shapes) < count:
                raise ContainerError(f"{self}: the shape of an unused slot of {module} needs a forward pass")
            used = min(shapes)
            unused = slots and _resized(slots, slots[used], shapes[used])
            return module.gradShapeFrom([shapes[slot] if slot in shapes else unused[slot] for slot in range(count)])

        if len(self.outputs) > 1:
            self._expectItems(shape, len(self.outputs), "output")
        return self._backward(shape, run)

    def _backwardChildren(self, grad: Any, options: BackwardOptions, updGrad: bool) -> Any:
        def run(position: int, shares: Shares) -> Any:
            module, isInner = self._order[position], bool(self._steps[position].parents)
            result = self._backwardChild(position, module, _total(shares, module), options, updGrad, isInner)
            if not isinstance(result, GPUArray):
                pin(result)
            return result

        return self._backward(grad, run)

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
            raise ContainerError(
                f"{self}: its wiring is fixed, so its children's names are as they were; build a new Graph"
            )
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

    def _followShapes(self, shape: Any, run: Callable[[int, Any], Any]) -> Any:
        self._children()
        self.checkDataShape(shape)
        return self._forward(shape, run, lambda item: bool(item) and isinstance(item[0], list | tuple))

    @functools.cached_property
    def _routes(self) -> list[tuple[Step, list[tuple[int, int | None]], bool, list[int]]]:
        """Each step, with its sources, whether it takes one whole, and the parents that it is the last to read."""
        lastReaders = {parent: position for position, step in enumerate(self._steps) for parent, _ in step.parents}
        return [
            (step, step.sources, step.takesWhole, [x for x, _ in step.parents if lastReaders[x] == position])
            for position, step in enumerate(self._steps)
        ]

    def _forward(
        self,
        data: Any,
        run: Callable[[int, Any], Any],
        isList: Callable[[Any], bool],
        onFailure: Callable[[int], object] = lambda position: None,
    ) -> Any:
        """Send arrays or shapes through the steps."""
        given = dict(zip(self._firsts, data if len(self._firsts) > 1 else [data], strict=True))
        results: list[Any] = []
        for position, (step, sources, takesWhole, spent) in enumerate(self._routes):
            items = []
            for parent, slot in sources:
                count = len(results[parent]) if slot is not None and isList(results[parent]) else 0
                if slot is not None and not -count <= slot < count:
                    onFailure(position)
                    gives = f"a list of {count}" if count else "one array"
                    raise ContainerError(f"{self}: {step.node} takes slot {slot}, but its parent gives {gives}")
                items.append(results[parent] if slot is None else results[parent][slot])
            for parent in spent:  # A value that Python holds can be neither fused away nor freed.
                results[parent] = None
            results.append(run(position, given[position] if not items else items[0] if takesWhole else items))
        return _unwrapped([results[position] for position in self._lasts])

    def _backward(self, grad: Any, run: Callable[[int, Shares], Any]) -> Any:
        """Send gradients or their shapes back through the steps."""
        shares: list[Shares] = [[] for _ in self._steps]
        for position, item in zip(self._lasts, grad if len(self._lasts) > 1 else [grad], strict=True):
            shares[position].append((None, item))

        results = {}
        for position, step in reversed(list(enumerate(self._steps))):
            result = run(position, shares.pop())
            if not step.parents:
                results[position] = result
                continue
            items = [result] if step.takesWhole else result
            if len(items) != len(step.sources):
                raise ContainerError(f"{self}: {step.node} has {len(step.sources)} inputs, but {len(items)} gradients")
            for (parent, slot), item in zip(step.sources, items, strict=True):
                shares[parent].append((slot, item))
        return _unwrapped([results[position] for position in self._firsts])

    def _undoBefore(self, position: int) -> None:
        for module in reversed(self._order[:position]):
            module._undoForward()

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

    def _entrance(self) -> Module | None:
        return self.inputs[0].module if len(self.inputs) == 1 and not self._hasUsersPass() else None

    def _hasParts(self) -> bool:
        return True

    def _inputGradient(self) -> Any:
        return (
            self.grad if self._hasUsersForward else _unwrapped([node.module._inputGradient() for node in self.inputs])
        )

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


def _total(shares: Shares, module: Module) -> Any:
    """The gradient of a module's output."""
    wholes = [item for slot, item in shares if slot is None]
    if len(wholes) == len(shares):
        return _sum(wholes, module.data)
    count = len(module.data)
    return [
        _sum([whole[i] for whole in wholes] + [x for slot, x in shares if slot is not None and slot % count == i], part)
        for i, part in enumerate(module.data)
    ]


def _sum(terms: list[Any], like: Any) -> Any:
    if len(terms) < 2:
        return terms[0] if terms else mapArrays(zerosLike, like)
    if not isNest(like):
        return sumGradients(terms)
    return [_sum([term[i] for term in terms], part) for i, part in enumerate(like)]


def _resized(shapes: Any, old: Any, new: Any) -> Any:
    """Shapes of the last pass, with the sizes changed that have changed between `old` and `new`."""
    shapes, old, new = map(plainShapes, (shapes, old, new))
    if isinstance(old, list) and isinstance(new, list):
        return _resized(shapes, old[0], new[0])
    if isinstance(shapes, list):
        return [_resized(shape, old, new) for shape in shapes]
    changes = {(axis, before): after for axis, (before, after) in enumerate(zip(old, new, strict=False))}
    return tuple(changes.get((axis, size), size) for axis, size in enumerate(shapes))
