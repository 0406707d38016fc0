"""Containers that only hand data from child to child."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from puzzle.containers.container import Container
from puzzle.core.array import Shape
from puzzle.core.nesting import Nest, isNest, mapArrays, mapLeaves, pin, unpinned, zerosLike
from puzzle.core.tolerance import tolerating
from puzzle.errors import ContainerError
from puzzle.modules.conv import fusedOps
from puzzle.modules.layer import plainShapes
from puzzle.modules.module import Module
from puzzle.modules.passes import called
from puzzle.modules.routing import sumGradients
from puzzle.modules.tracing import dryRun
from puzzle.ops.op import Op, currentTrace
from puzzle.variable import momentumAfterTies

Run = Callable[[Module, Any], Any]  # What a child gives for its input.
Shares = list[tuple[int | None, Any]]  # What the readers of a value hand back, each for one slot or for the whole.

INPUT = -1


class MisfitError(ContainerError):
    """What a container has to hand on does not fit its wiring, which is no child's failure."""


class WiredContainer(Container):
    """A subclass says in `_forwardWith` how data goes through the children. Both passes and all shapes follow.

    Backward goes by what the children hold, since a program may run them itself, or run a slice of them backward.
    """

    _readerName = "input"  # What it calls those that take the items of a list.

    def forward(self, x: Any) -> Any:
        self._children()  # Follows any edits made by hand.
        self._checkChildren()
        trace = currentTrace.get()
        begun: list[Module] = [] if trace is None else trace.modules
        run = functools.partial(_calledPlainly, begun) if trace is None else functools.partial(called, trace)
        earlier = len(begun)
        try:
            return self._forwardWith(x, run)
        except Exception as error:
            raise self._undoFailedPass(begun[earlier:], error) from error

    def updateData(self, data: Any) -> None:
        pin(data)
        if self._hasUsersForward:
            super().updateData(data)
        else:
            self.data = WiredContainer.forward(self, data)

    def checkDataShape(self, shape: Any) -> None:
        self._checkItems(shape)

    def dataShapeFrom(self, shape: Any) -> Any:
        self._checkItems(shape)
        return self._forwardWith(shape, lambda child, given: child.dataShapeFrom(given))

    def gradShapeFrom(self, shape: Any) -> Any:
        wiring = Wiring(self)
        if isinstance(wiring.outputs, list):
            self._expectItems(shape, len(wiring.outputs), "output")
        return wiring.sendBack(shape, functools.partial(_gradShapeOf, wiring, shape))

    def optimizeForShape(self, shape: Any, memlimit: int | None = None) -> None:
        wiring = Wiring(self)
        feeding = {id(wiring.children[position]) for position in wiring.feeding}

        def optimize(child: Module, given: Any) -> Any:
            child.optimizeForShape(given, memlimit)
            return child.dataShapeFrom(given) if id(child) in feeding else None

        self._checkItems(shape)
        with tuningAsFused(self, shape) if feeding else contextlib.nullcontext():
            self._forwardWith(shape, optimize)

    def _forwardWith(self, x: Any, run: Run) -> Any:
        """Its output, if run(child, input) gives each child's. They may be arrays, stand-ins, shapes or wires."""
        raise NotImplementedError

    def _firstChildren(self) -> Module | list[Module] | None:
        """The child that takes its input, or those that take the items of that."""
        raise NotImplementedError

    def _passBack(self, grad: Any, updParamGrads: bool, updGrad: bool, scale: float, momentum: float) -> None:
        if self._hasUsersForward:
            return super()._passBack(grad, updParamGrads, updGrad, scale, momentum)
        pin(grad)
        if updParamGrads and momentum != 1.0:
            momentum = momentumAfterTies([x for _, x in self._walk() if x.train], momentum)

        def backwardChild(position: int, child: Module, shares: Shares, isInner: bool) -> Any:
            try:
                given = _totalOf(shares, child)
                given = unpinned(given) if child.inplace else given
                child.backward(given, updParamGrads, updGrad or isInner, scale, momentum)
                result = child._inputGradient() if isInner else child.grad
            except Exception as error:
                raise self._failure(position, child, error) from error
            if isinstance(result, list | tuple):  # Its items may be one array.
                pin(result)
            return result

        result = Wiring(self).sendBack(grad, backwardChild)
        self.grad = result if updGrad else None

    def _inputGradient(self) -> Any:
        """Where its `grad` has a gap, the child that left it is asked."""
        first = self._firstChildren() if _hasGap(self.grad) and not self._hasUsersForward else None
        if isinstance(first, list):
            return [child._inputGradient() for child in first]
        return self.grad if first is None else first._inputGradient()

    def _entrance(self) -> Module | None:
        first = self._firstChildren()
        return first if isinstance(first, Module) and not self._hasUsersPass() else None

    def _inputsNeeded(self) -> int:
        if isinstance(first := self._firstChildren(), list):
            return len(first)
        return 1 if first is None or self._hasUsersPass() else first._inputsNeeded()

    def _checkItems(self, shape: Nest[Shape]) -> None:
        self._children()
        if isinstance(first := self._firstChildren(), list):
            self._expectItems(shape, len(first), self._readerName)

    def _expectItems(self, shapes: Nest[Shape], count: int, each: str) -> None:
        shapes = plainShapes(shapes)
        if not isinstance(shapes, list) or len(shapes) != count:
            got = f"a list of {len(shapes)}" if isinstance(shapes, list) else f"one array of shape {shapes}"
            raise ContainerError(f"{self}: expected a list of {count}, with an item for each {each}, got {got}")

    def _undoFailedPass(self, begun: list[Module], error: Exception) -> Exception:
        """Take back what the children before the failure have changed. Returns the error, restated to say where."""
        ids = set(map(id, begun))
        reached = [(position, child) for position, (_, child) in enumerate(self._parts()) if id(child) in ids]
        isOwn = isinstance(error, MisfitError) or not reached
        failure = ContainerError(str(error)) if isOwn else self._failure(*reached.pop(), error)
        for _, child in reversed(reached):
            child._undoForward()
        return failure


@contextlib.contextmanager
def tuningAsFused(net: Module, shape: Nest[Shape]) -> Iterator[None]:
    """In the block, layers are tuned as this net will run them; or alone, if it has no rule for some shape."""
    found: dict[int, Op] = {}
    with tolerating():
        trace = dryRun(net, shape)[1]
        found = {id(trace.owners[step.members[0]]): step.op for step in trace.plan() if len(step.members) > 1}
    token = fusedOps.set(found | fusedOps.get({}))
    try:
        yield
    finally:
        fusedOps.reset(token)


def _calledPlainly(begun: list[Module], child: Module, data: Any) -> Any:
    begun.append(child)
    result = child(unpinned(data) if child.inplace else data)
    if child.gradUsesOutData or isinstance(result, list | tuple):
        pin(result)
    return result


def _hasGap(grad: Any) -> bool:
    return any(map(_hasGap, grad)) if isinstance(grad, list) else grad is None


class Wire:
    """Stands for the output of the child at the position `source`, or for the `INPUT`; or for one slot of either."""

    def __init__(self, source: int, slot: int | None = None) -> None:
        self.source, self.slot = source, slot

    def __getitem__(self, slot: int) -> Wire:
        return Wire(self.source, slot)


class Wiring:
    """The children in running order, with what each reads, found by sending wires through in place of data.

    `feeding` has the positions of those that others read.
    """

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


def _totalOf(shares: Shares, module: Module) -> Any:
    """The gradient of a module's output."""
    if len(shares) == 1 and shares[0][0] is None:
        return shares[0][1]
    wholes = [item for slot, item in shares if slot is None]
    if len(wholes) == len(shares):
        return _sum(wholes, module.data)
    count = len(module.data)
    terms = [[whole[slot] for whole in wholes] for slot in range(count)]
    for slot, item in shares:
        if slot is not None:
            terms[slot].append(item)
    return list(map(_sum, terms, module.data))


def _gradShapeOf(
    wiring: Wiring, outShape: Nest[Shape], position: int, module: Module, shares: Shares, isInner: bool
) -> Any:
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
        lastShapes = mapLeaves(lambda wire: wiring.children[wire.source]._outShapes or (), wiring.outputs)
        return _resized(module._inShapes, lastShapes, outShape)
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
