"""Rows of the op table, and the nodes that applying them makes.

A node is computed as it is made, unless one of its inputs is `lazy`; then a `Program` computes it later. The
rules of derivatives are written with the same rows, so they too compute or extend a graph, and higher orders follow.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate, upload, valuesOf
from puzzle.core.devices import Device
from puzzle.core.foreign import numericType
from puzzle.errors import AutodiffError, NoGradientFuncError
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.statistics import Statistics

if TYPE_CHECKING:
    from puzzle.ops.algebra.tape import Tape

Number = bool | int | float
Form = tuple[Shape, np.dtype]
Rule = Callable[..., "Node"] | None  # One input's gradient, from (gradient, result, *inputs, **attrs). None is zero.
Vjp = Callable[["Node", "Node", list[int]], Iterable["Node | None"]]  # From (result, gradient, wanted positions).

BOOL, INTEGER = np.dtype(bool), np.dtype(np.int64)
SCALARS = (bool, int, float, np.bool, np.number)
TABLE: dict[str, Row] = {}

_serials = itertools.count()


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """The methods for a row of two operands: with the object on the left, and on the right."""
    return (
        lambda self, other: self._apply(TABLE[name], self, other),
        lambda self, other: self._apply(TABLE[name], other, self),
    )


class Arithmetic:
    """Python's operators, for every kind of value that stands for an array."""

    __slots__ = ()

    _apply: Callable[..., Any]  # Applies a function of nodes to operands of the subclass's kind.

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")

    def __neg__(self) -> Any:
        return self._apply(TABLE["negative"], self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._apply(TABLE["abs"], self)


class ElementwiseEquality(Arithmetic):
    __slots__ = ()

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, str | None) else self._apply(TABLE["equal"], self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, str | None) else self._apply(TABLE["not_equal"], self, other)

    __hash__ = object.__hash__


class Node(Arithmetic):
    """`value` is a GPUArray; or a number that stands for every element; or None until it is computed.

    A `weak` number came from Python, and takes the type of the arrays that it meets. `version` is that of
    the array when the node was made: after a write the node no longer is what it was.
    """

    op: Row | None = None  # Kept, with its inputs, only if the node is lazy or a gradient may be asked through it.
    inputs: Sequence[Node] = ()
    attrs: Mapping[str, Any] = {}
    tapes: tuple[Tape, ...] = ()
    pending = 0  # The operations that a tape has put off for it. Until they are done, its array is a placeholder.

    _apply: Callable[..., Node] = operator.call  # A builtin, so it is not bound.

    def __init__(
        self, shape: Shape, dtype: np.dtype, value: Any = None, lazy: bool = False, weak: bool = False
    ) -> None:
        self.shape, self.dtype, self.value, self.lazy, self.weak = shape, dtype, value, lazy, weak
        self.ndim, self.size = len(shape), math.prod(shape)
        self.version = value._storage.version if isinstance(value, GPUArray) else None
        self.serial = next(_serials)  # Inputs come before what is made of them.

    @property
    def isNumber(self) -> bool:
        return self.version is None and not self.lazy

    @property
    def isTraced(self) -> bool:
        return bool(self.tapes) and (self.tapes[0].active or any(tape.active for tape in self.tapes))

    @property
    def needsGradient(self) -> bool:
        """Whether it is made of an argument of a differentiation in progress."""
        return any(tape.active and not tape.followed for tape in self.tapes)

    @property
    def isStale(self) -> bool:
        return self.version is not None and self.version != self.value._storage.version

    def hold(self, value: GPUArray | Number) -> None:
        self.value, self.version = value, value._storage.version if isinstance(value, GPUArray) else None

    def current(self) -> Any:
        """The value, which must be as it was."""
        if self.pending:
            self.tapes[0].compute(self)
        if self.version is not None and self.version != self.value._storage.version:  # `isStale`, without a call.
            raise AutodiffError(
                f"an array of shape {self.shape} was written to after it was used, but the gradient needs its "
                "earlier values; write to a copy instead"
            )
        return self.value

    def array(self) -> GPUArray:
        return filled(self.current(), self)


@dataclass(eq=False)
class Row:
    """`infer` gives the result's shape and type from the input nodes, and `kernel` its values from their arrays.
    If `infer` takes them, `shortcut` may give the result in other terms. All three also get the attributes, by name.
    """

    name: str
    infer: Callable[..., Form]
    kernel: Callable[..., Any]
    vjp: Vjp
    shortcut: Callable[..., Node | None] | None = None
    formula: Callable[..., Any] | None = None  # Of one element, if it can be part of a fused loop.
    isRecordable: bool = False  # Its kernel only makes views and calls other kernels, so a replay can skip it.

    def __call__(self, *operands: Node | Number, **attrs: Any) -> Node:
        inputs = [x if isinstance(x, Node) else number(x) for x in operands]
        try:
            form = self.infer(*inputs, **attrs)
        except ValueError as error:
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise AutodiffError(f"{self.name} cannot take {shapes}: {error}") from None
        if self.shortcut is not None and (simpler := self.shortcut(*inputs, **attrs)) is not None:
            return simpler

        node = Node(*form)
        node.op, node.inputs, node.attrs = self, inputs, attrs
        for x in inputs:
            if x.lazy:
                node.lazy = True
                return node
        node.tapes = _tapesFor(node, inputs)
        if not (node.tapes and node.tapes[0].putOff(node)):
            node.hold(self.compute(node, [x.current() for x in inputs]))
        if not node.tapes:
            node.op, node.inputs, node.attrs = None, (), {}
        return node

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The table's own are copied and pickled by name."""
        return (_rowNamed, (self.name,)) if TABLE.get(self.name) is self else super().__reduce_ex__(protocol)

    def compute(self, node: Node, values: list[Any]) -> Any:
        """The node's value, given those of its inputs."""
        Statistics.count(self.name)
        return self.kernel(*map(filled, values, node.inputs), **node.attrs)


def define(
    name: str, infer: Callable[..., Form], kernel: Callable[..., Any], *rules: Rule, shortcut: Any = None
) -> Row:
    """Add a row to the table, with a rule for each input up to the last that has a gradient."""
    TABLE[name] = Row(name, infer, kernel, vjpOf(rules), shortcut)
    return TABLE[name]


def recordable(*rows: Row) -> None:
    for row in rows:
        row.isRecordable = True


def _rowNamed(name: str) -> Row:
    return TABLE[name]


def vjpOf(rules: Sequence[Rule]) -> Vjp:
    ruleAt = dict(enumerate(rules)).get
    return lambda y, g, wanted: [rule(g, y, *y.inputs, **y.attrs) if rule else None for rule in map(ruleAt, wanted)]


def _tapesFor(node: Node, inputs: Sequence[Node]) -> tuple[Tape, ...]:
    return tuple({tape: None for x in inputs for tape in x.tapes if tape.active}) if node.dtype.kind == "f" else ()


def recorded(value: GPUArray, op: Row, inputs: Sequence[Node]) -> Node:
    """A node for a value that has been computed already."""
    node = leaf(value)
    if tapes := _tapesFor(node, inputs):
        node.op, node.inputs, node.tapes = op, inputs, tapes
    return node


def externalNode(name: str, value: GPUArray, inputs: Sequence[Node], vjp: Vjp) -> Node:
    """A node for a value that was computed by other means than the table."""
    return recorded(value, Row(name, NotImplemented, NotImplemented, vjp), inputs)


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


def filled(value: Any, like: Node) -> GPUArray:
    return value if isinstance(value, GPUArray) else allocate(like.shape, like.dtype).fill(value)


def fromHost(data: Any, floats: np.dtype | None, device: Device | None = None) -> GPUArray:
    """Floats take the type `floats`, if there is one."""
    values = valuesOf(data)
    return upload(values, floats if floats and values.dtype.kind == "f" else numericType(values.dtype), device=device)


def widestFloat(arrays: Iterable[Any]) -> np.dtype:
    return max([x.dtype for x in arrays if x.dtype.kind == "f"], default=SINGLE)


def promoted(*inputs: Node) -> np.dtype:
    """As in NumPy, except that integers never widen floats, and give float32 where a float is needed."""
    strong = [x for x in inputs if not x.weak]
    if "f" in [x.dtype.kind for x in inputs]:
        return widestFloat(strong)
    widest = np.result_type(BOOL, *[x.dtype for x in strong])
    return INTEGER if widest == BOOL and any(x.dtype != BOOL for x in inputs) else widest


def asFloat(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else SINGLE


def inOrder(ends: Iterable[Node], follow: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """These nodes and all that they are made of, inputs first. There is no recursion, so depth is no limit."""
    found = [node for node in dict.fromkeys(ends) if follow(node)]
    seen = set(found)
    for node in found:
        for x in node.inputs:
            if x not in seen and follow(x):
                seen.add(x)
                found.append(x)
    return sorted(found, key=operator.attrgetter("serial"))
