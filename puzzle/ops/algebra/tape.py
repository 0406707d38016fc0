"""A differentiation in progress, and the work that it puts off so as to fuse it."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from puzzle.core.access import readable
from puzzle.core.array import GPUArray, Shape, allocate, wrap
from puzzle.core.devices import Device, currentDevice
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.elementwise import FEWEST_FOR_A_KERNEL, Elementwise
from puzzle.ops.algebra.graph import TABLE, Node, inOrder, leaf
from puzzle.ops.algebra.program import evaluated, unaliased
from puzzle.ops.algebra.recipe import GIVEN, Recipe, recipeOf
from puzzle.ops.algebra.reverse import gradients
from puzzle.ops.algebra.statistics import Statistics

MOST_PENDING = 32  # Bounds the work that may be done twice.
LONGEST_FUSED = 500


class Tape:
    """While it is `active`, what is computed from its nodes keeps its inputs.

    Elementwise work on large arrays is put off, so that a stretch of it is done at once. So is any one number made
    of such work: that is often the loss, which nobody may read. A write to what it reads ends the wait.

    A tape may have `followed` objects that the program holds, each by its id and through a node of its own.
    Its gradient may then never be wanted, so it refuses nothing.
    """

    def __init__(self, dropped: list[Node]) -> None:
        self.active = False
        self.followed: dict[int, Node] = {}
        self.dropped = dropped  # Those whose values were taken where no gradient follows.
        self.labels: list[Any] = []  # The axes of the pandas objects that it has met.
        self.waiting: list[Node] = []
        self.holders: list[weakref.ref[Any]] = []  # The users' arrays whose nodes were pending.

    def __enter__(self) -> None:
        self.active, self._token = True, _activeTapes.set((*_activeTapes.get(), self))

    def __exit__(self, *_: object) -> None:
        """What outlives it, such as a logged loss, must not depend on arrays that may be written to later."""
        _activeTapes.reset(self._token)
        holders, self.active, self.waiting, self.holders = self.holders, False, [], []
        self.followed, self.dropped = {}, []  # Nodes refer to their tapes, so these would be cycles.
        for reference in holders:
            if (holder := reference()) is not None:
                with contextlib.suppress(AutodiffError):  # It is too late for that one, as its reader will be told.
                    computePending([holder._node])

    def putOff(self, node: Node) -> bool:
        """Make a new node pending, if it is worth fusing with its neighbours or may never be needed."""
        if node.dtype != SINGLE or not _isWorthWaitingFor(node):
            return False
        node.hold(_placeholder(node.shape, currentDevice()))
        for x in node.inputs:
            if x.version is not None:
                x.value._storage.beforeChange = beforeWriting
        if isinstance(node.op, Elementwise) and node.size != 1:
            Statistics.count(node.op.name)
            computePending([x for x in node.inputs if x.size == 1])  # Or each pass would sum it up anew.
        node.pending = 1 + sum([x.pending for x in node.inputs])
        if node.pending > MOST_PENDING:
            self.compute(node)
        else:
            self.waiting.append(node)
        return True

    def compute(self, node: Node) -> None:
        """A pending array takes one kernel. What it is made of stays pending, as backward can work that out again."""
        with node.value.device:
            if node.size == 1 and node.op is not None:
                node.hold(node.op.compute(node, [x.current() for x in node.inputs]))
            else:
                recipe, places = recipeOf(inOrder([node], lambda x: x.pending > 0))
                node.hold(*evaluated(recipe, _known(places, recipe)))
        node.pending = 0
        node.value._storage.beforeChange = beforeWriting  # Other pending nodes may read it.

    def gradients(self, outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
        """As `reverse.gradients`, each in memory of its own, and with a history only if an outer tape needs it."""
        history, ends = inOrder(outputs, lambda node: self in node.tapes), set(sources)
        if fused := _fusedGradients([node for node in history if node not in ends], outputs, seeds, sources):
            return list(map(leaf, fused))
        computePending(history)
        nodes = gradients(outputs, seeds, sources, history)
        values = unaliased([node.array() for node in nodes], [seed.value for seed in seeds])
        return [node if node.isTraced else leaf(value) for node, value in zip(nodes, values, strict=True)]


_activeTapes = ContextVar[tuple[Tape, ...]]("activeTapes", default=())


def followedAs(holder: object, node: Node) -> Node:
    """The node under which a tape follows the holder, or else its own."""
    for tape in _activeTapes.get():
        if (followed := tape.followed.get(id(holder))) is not None and not followed.isStale:
            node = followed
    return node


def labelsSoFar() -> list[Any]:
    return tapes[0].labels if (tapes := _activeTapes.get()) else []


def dropsGradient(*nodes: Node) -> bool:
    """Note that their values go where no gradient follows, and return whether one is sure to be missed."""
    for node in nodes:
        for tape in node.tapes:
            if tape.active:
                tape.dropped.append(node)
    return any(node.needsGradient for node in nodes)


def beforeWriting() -> None:
    """What has been put off must see the arrays as they are now."""
    for tape in _activeTapes.get():
        computePending(tape.waiting)
        tape.waiting.clear()


def computePending(nodes: Iterable[Node]) -> None:
    """In the order in which they were made, none is computed twice."""
    for node in nodes:
        if node.pending:
            node.tapes[0].compute(node)


def _isWorthWaitingFor(node: Node) -> bool:
    """Nothing waits on memory that another library may write to unnoticed, or on an array that must be refused."""
    if node.size == 1:
        pays, kinds = any(x.pending for x in node.inputs), "fbiu"
    else:
        hasFormula = isinstance(node.op, Elementwise) and node.op.formula is not None
        pays, kinds = hasFormula and node.size >= FEWEST_FOR_A_KERNEL, "fb"
    if not pays or not _activeTapes.get():
        return False
    device, arrays = currentDevice(), [x.value for x in node.inputs if x.version is not None]
    return not [x for x in arrays if x.dtype.kind not in kinds or x.device is not device or x._storage.exported]


@functools.lru_cache(maxsize=256)
def _placeholder(shape: Shape, device: Device) -> GPUArray:
    """It has a pending node's form, and takes no memory."""
    nothing = allocate((), SINGLE).fill(np.nan)
    return wrap(np.broadcast_to(readable(nothing), shape), nothing._storage)


def _fusedGradients(
    steps: Sequence[Node], outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node]
) -> list[GPUArray] | None:
    """None where fusing would not pay, or an outer tape needs each step."""
    largest = max([node.size for node in steps if node.dtype == SINGLE], default=0)
    if len(steps) > LONGEST_FUSED or largest < FEWEST_FOR_A_KERNEL or {node.op for node in steps} - {*TABLE.values()}:
        return None
    recipe, places = recipeOf(steps, [*sources, *outputs, *seeds])
    if any(node.isTraced for node in places):
        return None
    try:
        hash(recipe)
    except TypeError:  # An index has slices or arrays.
        return None
    asked = tuple([tuple(map(places.__getitem__, nodes)) for nodes in (outputs, seeds, sources)])
    return evaluated(recipe, _known(places, recipe), asked)


def _known(places: dict[Node, int], recipe: Recipe) -> dict[int, Node]:
    """Those that have arrays already, or are not made within the recipe."""
    return {n: x for x, n in places.items() if recipe[n] is GIVEN or (x.version is not None and not x.pending)}
