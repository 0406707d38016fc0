"""Rows of the op table, and the nodes that applying them makes.

A node is computed as it is made, unless one of its inputs is `lazy`; then a `Program` computes it later. The
rules of derivatives are written with the same rows, so they too compute or extend a graph, and higher orders follow.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate, readable, wrap
from puzzle.core.devices import Device, currentDevice
from puzzle.errors import AutodiffError, NoGradientFuncError
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.operators import Arithmetic
from puzzle.ops.algebra.statistics import Statistics

Number = bool | int | float
Form = tuple[Shape, np.dtype]
# Given a node, its gradient and the positions of some inputs: their gradients, where None is zero.
Vjp = Callable[["Node", "Node", list[int]], Iterable["Node | None"]]

BOOL, INTEGER = np.dtype(bool), np.dtype(np.int64)
SCALARS = (bool, int, float, np.bool, np.number)
TABLE: dict[str, Row] = {}
MOST_PENDING = 32  # Bounds the work that may be done twice.

_serials = itertools.count()


class Tape:
    """One differentiation in progress. While it is `active`, what is computed from its nodes keeps its inputs.

    Elementwise work on large arrays is put off, so that `compute` can do a stretch of it at once. So is any one
    number made of such work: that is often the loss, which nobody may read. A write to what it reads ends the wait.

    A tape with `twins` follows objects that the program holds, each by its id and through a node of its own.
    Its gradient may never be wanted, so it refuses nothing.
    """

    __slots__ = ("_token", "active", "compute", "deferred", "departures", "holders", "labels", "twins")

    def __init__(self, compute: Callable[[Node], None], departures: list[Node]) -> None:
        self.compute, self.active = compute, False
        self.twins: dict[int, Node] = {}
        self.departures = departures  # Those whose values were taken where no gradient follows.
        self.labels: list[Any] = []  # The axes of the pandas objects that it has met.
        self.deferred: list[Node] = []
        self.holders: list[weakref.ref[Any]] = []  # The users' arrays whose nodes were pending.

    def __enter__(self) -> None:
        self.active, self._token = True, _activeTapes.set((*_activeTapes.get(), self))

    def __exit__(self, *_: object) -> None:
        """What outlives it, such as a logged loss, must not depend on arrays that may be written to later."""
        _activeTapes.reset(self._token)
        holders, self.active, self.deferred, self.holders = self.holders, False, [], []
        self.twins, self.departures = {}, []  # Nodes refer to their tapes, so these would be cycles.
        for reference in holders:
            if (holder := reference()) is not None:
                with contextlib.suppress(AutodiffError):  # It is too late for that one, as its reader will be told.
                    settle([holder._node])


_activeTapes = ContextVar[tuple[Tape, ...]]("activeTapes", default=())


def twinOf(holder: object, node: Node) -> Node:
    """The node under which a tape follows the holder, or else its own."""
    for tape in _activeTapes.get():
        if (twin := tape.twins.get(id(holder))) is not None and not twin.isStale:
            node = twin
    return node


def labelsSoFar() -> list[Any]:
    return tapes[0].labels if (tapes := _activeTapes.get()) else []


def departs(*nodes: Node) -> bool:
    """Note that their values go where no gradient follows, and return whether one is sure to be missed."""
    for node in nodes:
        for tape in node.tapes:
            if tape.active:
                tape.departures.append(node)
    return any(node.isGuarded for node in nodes)


def beforeWriting() -> None:
    """What has been put off must see the arrays as they are now."""
    for tape in _activeTapes.get():
        settle(tape.deferred)
        tape.deferred.clear()


def settle(nodes: Iterable[Node]) -> None:
    """Compute those that are pending. In the order in which they were made, none is computed twice."""
    for node in nodes:
        if node.pending:
            node.tapes[0].compute(node)


def areWatchable(inputs: Sequence[Node], kinds: str = "fbiu") -> bool:
    """Another library's writes go unnoticed, and an array from another device must be refused at once."""
    device = currentDevice()
    for x in inputs:
        if x.version is not None and (
            x.dtype.kind not in kinds or x.value.device is not device or x.value._storage.exported
        ):
            return False
    return True


class Node(Arithmetic):
    """`value` is a GPUArray; or a number that stands for every element; or None until it is computed.

    A `weak` number came from Python, and takes the type of the arrays that it meets. `version` is that of
    the array when the node was made: after a write the node no longer is what it was. A `pending` node is
    still to be computed, by that many operations, and until then its array is a placeholder.
    """

    __slots__ = [
        "attrs",
        "dtype",
        "inputs",
        "lazy",
        "ndim",
        "op",
        "pending",
        "serial",
        "shape",
        "size",
        "tapes",
        "value",
        "version",
        "weak",
    ]

    def __init__(
        self, shape: Shape, dtype: np.dtype, value: Any = None, lazy: bool = False, weak: bool = False
    ) -> None:
        self.shape, self.dtype, self.value, self.lazy = shape, dtype, value, lazy
        self.ndim, self.size = len(shape), math.prod(shape)
        self.version = value._storage.version if isinstance(value, GPUArray) else None
        self.serial = next(_serials)  # Inputs come before what is made of them.
        self.op: Row | None = None
        self.inputs: Sequence[Node] = ()
        self.attrs: dict[str, Any] = {}
        self.tapes: tuple[Tape, ...] = ()
        self.weak, self.pending = weak, 0

    @property
    def isNumber(self) -> bool:
        return self.version is None and not self.lazy

    @property
    def isTraced(self) -> bool:
        return bool(self.tapes) and (self.tapes[0].active or any(tape.active for tape in self.tapes))

    @property
    def isGuarded(self) -> bool:
        """Whether it is made of an argument of a differentiation in progress."""
        return any(tape.active and not tape.twins for tape in self.tapes)

    @property
    def isStale(self) -> bool:
        return self.version is not None and self.version != self.value._storage.version

    def current(self) -> Any:
        """The value, which must be as it was."""
        if self.pending:
            settle([self])
        if self.version is not None and self.version != self.value._storage.version:  # `isStale`, without a call.
            raise AutodiffError(
                f"an array of shape {self.shape} was written to after it was used, but the gradient needs its "
                "earlier values; write to a copy instead"
            )
        return self.value

    def array(self) -> GPUArray:
        return filled(self.current(), self.shape, self.dtype)

    def _operate(self, name: str, *operands: Any) -> Node:
        return TABLE[name](*operands)


@dataclass(eq=False)
class Row:
    """`infer` gives the result's shape and type from the input nodes, and `kernel` its values from their arrays.
    `shortcut` may give the result in other terms. All three also get the attributes, by name.
    """

    name: str
    infer: Callable[..., Form]
    kernel: Callable[..., Any]
    vjp: Vjp
    shortcut: Callable[..., Node | None] | None = None

    def __call__(self, *operands: Node | Number, **attrs: Any) -> Node:
        inputs = [x if isinstance(x, Node) else number(x) for x in operands]
        if self.shortcut is not None and (simpler := self.shortcut(*inputs, **attrs)) is not None:
            return simpler
        try:
            shape, dtype = self.infer(*inputs, **attrs)
        except ValueError as error:
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise AutodiffError(f"{self.name} cannot take {shapes}: {error}") from None

        for x in inputs:
            if x.lazy:
                node = Node(shape, dtype, lazy=True)
                node.op, node.inputs, node.attrs = self, inputs, attrs
                return node
        if _activeTapes.get() and self.canWait(inputs, shape, dtype) and any(x.isTraced for x in inputs):
            return self._deferred(inputs, attrs, shape, dtype)
        node = Node(shape, dtype, self.compute(inputs, [x.current() for x in inputs], attrs, shape, dtype))
        return recorded(node, self, inputs, attrs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The table's own are copied and pickled by name."""
        return (_rowNamed, (self.name,)) if TABLE.get(self.name) is self else super().__reduce_ex__(protocol)

    def canWait(self, inputs: Sequence[Node], shape: Shape, dtype: np.dtype) -> bool:
        """Whether it is worth fusing with its neighbours, or may never be needed."""
        return dtype == SINGLE and math.prod(shape) == 1 and any(x.pending for x in inputs) and areWatchable(inputs)

    def _deferred(self, inputs: Sequence[Node], attrs: dict[str, Any], shape: Shape, dtype: np.dtype) -> Node:
        node = recorded(Node(shape, dtype, _placeholder(shape, dtype, currentDevice())), self, inputs, attrs)
        for x in inputs:
            if x.version is not None:
                x.value._storage.beforeChange = beforeWriting
        if node.size != 1:
            Statistics.count(self.name)
            settle([x for x in inputs if x.pending and x.size == 1])  # Or each pass would sum it up anew.
        node.pending = 1 + sum([x.pending for x in inputs])
        if node.pending > MOST_PENDING:
            settle([node])
        else:
            node.tapes[0].deferred.append(node)
        return node

    def compute(
        self, inputs: Sequence[Node], values: list[Any], attrs: dict[str, Any], shape: Shape, dtype: np.dtype
    ) -> Any:
        Statistics.count(self.name)
        return self.kernel(
            *(filled(x, node.shape, node.dtype) for x, node in zip(values, inputs, strict=True)), **attrs
        )


@functools.lru_cache(maxsize=256)
def _placeholder(shape: Shape, dtype: np.dtype, device: Device) -> GPUArray:
    """It has a pending node's form, and takes no memory."""
    nothing = allocate((), dtype).fill(np.nan)
    return wrap(np.broadcast_to(readable(nothing), shape), nothing._storage)


def recorded(node: Node, op: Row, inputs: Sequence[Node], attrs: dict[str, Any]) -> Node:
    """The node, which keeps where it came from only if a gradient may be asked through it."""
    if node.dtype.kind == "f":
        tapes = [tape for x in inputs for tape in x.tapes if tape.active]
        if tapes:
            node.tapes = tuple(tapes) if len(tapes) == 1 else tuple(dict.fromkeys(tapes))
            node.op, node.inputs, node.attrs = op, inputs, attrs
    return node


def define(name: str, infer: Any, kernel: Any, vjp: Vjp, shortcut: Any = None) -> Row:
    TABLE[name] = Row(name, infer, kernel, vjp, shortcut)
    return TABLE[name]


def _rowNamed(name: str) -> Row:
    return TABLE[name]


def rules(*perInput: Callable[..., Node | None] | None) -> Vjp:
    """One rule(gradient, result, *inputs, **attrs) for each input. Where there is none, the gradient is zero."""

    def vjp(node: Node, gradient: Node, wanted: list[int]) -> list[Node | None]:
        chosen = (perInput[position] if position < len(perInput) else None for position in wanted)
        return [None if rule is None else rule(gradient, node, *node.inputs, **node.attrs) for rule in chosen]

    return vjp


def externalNode(name: str, value: GPUArray, inputs: Sequence[Node], vjp: Vjp) -> Node:
    """A node for a value that was computed by other means than the table."""
    return recorded(leaf(value), Row(name, NotImplemented, NotImplemented, vjp), inputs, {})


def undifferentiable(name: str, value: GPUArray, inputs: Sequence[Node], cure: str) -> Node:
    def refuse(*_: Any) -> NoReturn:
        raise NoGradientFuncError(f"{name} has no derivative, but the gradient passes through it; {cure}")

    return externalNode(name, value, inputs, refuse)


def leaf(array: GPUArray, lazy: bool = False) -> Node:
    return Node(array.shape, array.dtype, array, lazy)


def number(value: Number | np.generic) -> Node:
    plain: Any = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value
    if not isinstance(plain, Number):
        cure = "; divide it by a unit, such as np.timedelta64(1, 's')" * isinstance(plain, np.timedelta64)
        raise AutodiffError(f"expected an array or a real number, got {type(plain).__name__}{cure}")
    dtype = SINGLE if isinstance(plain, float) else BOOL if isinstance(plain, bool) else INTEGER
    return Node((), dtype, plain, weak=True)


def constant(value: Number, like: Node) -> Node:
    return Node(like.shape, like.dtype, value)


def filled(value: Any, shape: Shape, dtype: np.dtype) -> GPUArray:
    return value if isinstance(value, GPUArray) else allocate(shape, dtype).fill(value)


def promoted(*inputs: Node) -> np.dtype:
    """As in NumPy, except that integers never widen floats, and give float32 where a float is needed."""
    strong = [x.dtype for x in inputs if not x.weak]
    if floats := [dtype for dtype in strong if dtype.kind == "f"]:
        return max(floats)
    if any(x.dtype.kind == "f" for x in inputs):
        return SINGLE
    widest = np.result_type(*strong or [BOOL])
    return INTEGER if widest == BOOL and any(x.dtype != BOOL for x in inputs) else widest


def asFloat(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else SINGLE


def inOrder(ends: Iterable[Node], follow: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """These nodes and all that they are made of, inputs first. There is no recursion, so depth is no limit."""
    pending = [node for node in dict.fromkeys(ends) if follow(node)]
    seen = set(pending)
    for node in pending:
        for x in node.inputs:
            if x not in seen and follow(x):
                seen.add(x)
                pending.append(x)
    return sorted(pending, key=lambda node: node.serial)
