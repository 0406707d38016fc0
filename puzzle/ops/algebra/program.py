"""Computing lazy nodes, with each stretch of elementwise operations as one fused kernel."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from puzzle import kernels
from puzzle.core.array import GPUArray, allocate, isContiguous
from puzzle.core.recording import currentRecording
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.formula import keepingDenormals, withArity
from puzzle.kernels.portable import asType
from puzzle.kernels.repeating import repeatable
from puzzle.ops.algebra.elementwise import Elementwise
from puzzle.ops.algebra.graph import BOOL, Node, filled, inOrder
from puzzle.ops.algebra.statistics import Statistics
from puzzle.ops.algebra.structure import astype, broadcastTo

LONGEST_STRETCH = 100  # Bounds the time to compile one, and the number of its arguments.

_broadcast = repeatable(broadcastTo.kernel)

Item = TypeVar("Item")
Stretch = tuple[tuple[Any, tuple[int, ...]], ...]  # Each op, and its operands: the arguments, then the earlier ops.


class Step(NamedTuple):
    node: Node
    inputs: Sequence[Node]
    stretch: Stretch | None  # For a fused stretch that ends in the node.
    spent: list[Node]  # What nothing reads after it, and so goes back to the pool.


class Program:
    """The steps that compute some nodes. A lazy leaf has the values that its array holds at the time, or is fed."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._outputs = outputs
        order = inOrder(outputs, lambda node: node.lazy and node.op is not None)
        fusable = set(filter(_isFusable, order))
        stretches = stretchesOf(
            order,
            operator.attrgetter("inputs"),
            set(outputs),
            lambda x, end: {x, end} <= fusable and x.shape == end.shape,
        )
        self._steps = [_stepOf(stretches[node]) for node in order if node in stretches]

        lastReaders = {x: step for step in self._steps for x in step.inputs}
        for node in lastReaders.keys() & stretches.keys() - set(outputs):
            lastReaders[node].spent.append(node)

    def run(self, feeds: Mapping[Node, GPUArray] = {}, out: GPUArray | None = None) -> list[GPUArray]:
        """New arrays, which share no memory. `out` takes the place of a lone output's, and may also be a leaf's."""
        values: dict[Node, Any] = dict(feeds)
        for node, inputs, stretch, spent in self._steps:
            operands = [values.get(x, x.value) for x in inputs]
            if stretch is not None:
                values[node] = _runFused(node, stretch, inputs, operands, out if node is self._outputs[0] else None)
            elif node.op is not None:
                compute = repeatable(node.op.compute) if currentRecording.get() else node.op.compute
                values[node] = compute(inputs, operands, node.attrs, node.shape, node.dtype)
            for x in spent:
                del values[x]

        results = [filled(values.get(node, node.value), node.shape, node.dtype) for node in self._outputs]
        if out is not None:
            if results[0] is not out:
                out.set(results[0])
            return [out]
        leaves = [*feeds.values(), *(x.value for step in self._steps for x in step.inputs)]
        return unaliased(results, [*leaves, *(node.value for node in self._outputs)])


def assign(out: GPUArray, node: Node) -> None:
    with out.device:
        Program([broadcastTo(node, shape=out.shape)]).run(out=out)


def unaliased(arrays: list[GPUArray], others: Sequence[Any] = ()) -> list[GPUArray]:
    """The arrays, with copies of those that are strided or share memory with an earlier one or with `others`."""
    taken, results = {x._storage for x in others if isinstance(x, GPUArray)}, []
    for array in arrays:
        results.append(array.copy() if array._storage in taken or not isContiguous(array) else array)
        taken.add(array._storage)
    return results


def isPointwise(row: object) -> bool:
    return row is astype or (isinstance(row, Elementwise) and row.formula is not None)


def _isFusable(node: Node) -> bool:
    isExpressible = node.inputs[0].dtype == BOOL if node.op is astype else isPointwise(node.op)
    operandsFit = all(x.weak or x.dtype.kind in "fb" for x in node.inputs)
    logical = node.dtype == BOOL and any(x.dtype.kind == "f" for x in node.inputs)
    return isExpressible and operandsFit and (node.dtype.kind == "f" or logical) and node.size > 0


def stretchesOf(
    order: Sequence[Item],
    inputsOf: Callable[[Item], Iterable[Item]],
    kept: set[Item],
    mayJoin: Callable[[Item, Item], bool],
) -> dict[Item, list[Item]]:
    """By its last item, each group that is one step. An item joins the stretch that has all its readers."""
    readers: dict[Item, set[Item]] = {}
    stretches: dict[Item, list[Item]] = {}
    for item in reversed(order):
        end, *others = readers.get(item, [item])
        if others or item in kept or end is item or len(stretches[end]) == LONGEST_STRETCH or not mayJoin(item, end):
            end = item
        stretches.setdefault(end, []).append(item)
        for x in inputsOf(item):
            readers.setdefault(x, set()).add(end)
    return {end: members[::-1] for end, members in stretches.items()}


def _stepOf(members: list[Node]) -> Step:
    end = members[-1]
    if not _isFusable(end):
        return Step(end, end.inputs, None, [])
    inside = set(members)
    inputs = list(dict.fromkeys(x for node in members for x in node.inputs if x not in inside))
    places = {node: place for place, node in enumerate([*inputs, *members])}
    return Step(end, inputs, tuple((node.op, tuple(places[x] for x in node.inputs)) for node in members), [])


def _runFused(
    node: Node, stretch: Stretch, inputs: Sequence[Node], operands: list[Any], out: GPUArray | None
) -> GPUArray:
    Statistics.count("fused")
    pairs = zip(operands, inputs, strict=True)  # A trace gives a number as float64, which must not widen the loop.
    arguments = [value if x.weak and x.lazy else _asArgument(value, node) for value, x in pairs]
    if not any(isinstance(x, GPUArray) and x.shape == node.shape for x in arguments):
        arguments[0] = _asArgument(filled(arguments[0], (), node.dtype), node, whole=True)
    if out is None or out.dtype.kind != "f":
        out = allocate(node.shape, SINGLE if node.dtype == BOOL else node.dtype)
        return asType(_kernelOf(stretch, len(arguments))(*arguments, out=out), node.dtype)
    return _kernelOf(stretch, len(arguments))(*arguments, out=out)  # type: ignore[no-any-return]


def _asArgument(value: Any, node: Node, whole: bool = False) -> Any:
    """A kernel takes numbers, arrays of no dimensions in their place, and arrays of the result's shape."""
    if not isinstance(value, GPUArray):
        return float(value)
    if value.shape == node.shape:
        return value
    if value.size == 1 and not whole and value.dtype.itemsize <= SINGLE.itemsize:
        return value.reshape(())
    return _broadcast(value, shape=node.shape)


@functools.lru_cache(maxsize=512)
def _kernelOf(stretch: Stretch, arity: int) -> Any:
    def formula(*arguments: Any) -> Any:
        values = list(arguments)
        for op, operands in stretch:
            values.append(values[operands[0]] if op is astype else op.formula(*(values[n] for n in operands)))
        return values[-1]

    return kernels.elementwise(keepingDenormals(withArity(formula, arity)))
