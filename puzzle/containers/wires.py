"""The way back through a container, which is found by sending wires through it in place of data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from puzzle.core.nesting import Nest, isNest, mapArrays, zerosLike
from puzzle.errors import ContainerError
from puzzle.modules.layer import plainShapes
from puzzle.modules.module import Module
from puzzle.modules.routing import sumGradients

if TYPE_CHECKING:
    from puzzle.containers.wired import WiredContainer

Shares = list[tuple[int | None, Any]]  # What the readers of a value hand back, each for one slot or for the whole.

INPUT = -1


class Wire:
    """Stands for the output of the child at the position `source`, or for the `INPUT`; or for one slot of either."""

    def __init__(self, source: int, slot: int | None = None) -> None:
        self.source, self.slot = source, slot

    def __getitem__(self, slot: int) -> Wire:
        return Wire(self.source, slot)


class Wiring:
    """The children in running order, with what each reads. The positions of those that others read are `feeding`."""

    def __init__(self, container: WiredContainer) -> None:
        self.container = container
        self.children: list[Module] = []
        self.feeding: set[int] = set()
        self.inputs: list[Any] = []
        container._children()
        self.outputs: Any = container._forwardWith(Wire(INPUT), self._note)

    def sendBack(self, grad: Any, run: Callable[[int, Module, Shares, bool], Any]) -> Any:
        """Of gradients or their shapes. run(position, child, shares, isInner) gives that of a child's input.

        A child `isInner` if it reads other children, which then wait for its answer.
        """
        shares: dict[int, Shares] = {source: [] for source in range(INPUT, len(self.children))}
        _share(shares, self.outputs, grad)
        positions = range(len(self.children))
        for position in reversed(positions) if self.feeding else positions:  # Branches go in their own order.
            child, given = self.children[position], self.inputs[position]
            result = run(position, child, shares.pop(position), isinstance(given, list) or given.source != INPUT)
            if isinstance(given, list) and len(result) != len(given):
                raise ContainerError(f"{self.container}: {child} has {len(given)} inputs, but {len(result)} gradients")
            _share(shares, given, result)
        slots = dict(shares[INPUT])
        return slots[None] if None in slots else [slots[slot] for slot in range(len(slots))]

    def _note(self, child: Module, given: Any) -> Wire:
        for wire in given if isinstance(given, list) else [given]:
            self.feeding |= {wire.source} - {INPUT}
        self.children.append(child)
        self.inputs.append(given)
        return Wire(len(self.children) - 1)


def totalOf(shares: Shares, module: Module) -> Any:
    """The gradient of a module's output."""
    wholes = [item for slot, item in shares if slot is None]
    if len(wholes) == len(shares):
        return _sum(wholes, module.data)
    count = len(module.data)
    terms = [[whole[slot] for whole in wholes] for slot in range(count)]
    for slot, item in shares:
        if slot is not None:
            terms[slot].append(item)
    return list(map(_sum, terms, module.data))


def gradShapeOf(wiring: Wiring, outShape: Any, position: int, module: Module, shares: Shares, isInner: bool) -> Any:
    """The shape of a child's input. What no reader tells of its output is taken from the last pass, and resized."""
    known = {slot: item for slot, item in shares if item is not None}
    if None in known:
        return module.gradShapeFrom(known[None])
    if not known and isInner:  # An unused child tells those that it reads nothing.
        given = wiring.inputs[position]
        return [None] * len(given) if isinstance(given, list) else None

    slots = [] if module._inShapes is None else module.dataShapeFrom(module._inShapes)
    count = len(slots) or max(known, default=0) + 1  # type: ignore[type-var,operator]
    shapes = {slot % count: item for slot, item in known.items()}  # type: ignore[operator]
    if not slots and len(shapes) < count:
        unused = f"an unused slot of {module}" if known else f"the unused {module}"
        raise ContainerError(f"{wiring.container}: the shape of {unused} is known only after a forward pass")
    if not known:
        wire, shape = (
            (wiring.outputs[0], outShape[0]) if isinstance(wiring.outputs, list) else (wiring.outputs, outShape)
        )
        return _resized(module._inShapes, wiring.children[wire.source]._outShapes or (), shape)
    used = min(shapes)
    guesses = slots and _resized(slots, slots[used], shapes[used])
    return module.gradShapeFrom([shapes[slot] if slot in shapes else guesses[slot] for slot in range(count)])


def _share(shares: dict[int, Shares], wires: Nest[Wire], grad: Any) -> None:
    if isinstance(wires, list):
        for place, wire in enumerate(wires):
            _share(shares, wire, grad[place])
    else:
        shares[wires.source].append((wires.slot, grad))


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
