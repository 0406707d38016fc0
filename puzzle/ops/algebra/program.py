"""Computing lazy nodes, with each stretch of elementwise operations as one fused kernel."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from puzzle.core.access import copyInto, isContiguous
from puzzle.core.array import GPUArray
from puzzle.core.devices import Device, currentDevice
from puzzle.core.recording import currentRecording
from puzzle.kernels.dispatch import SINGLE, repeatable
from puzzle.kernels.layout import broadcast, contiguous, emptyLike, isDense
from puzzle.kernels.portable import asType
from puzzle.ops.algebra.elementwise import kernelOf
from puzzle.ops.algebra.graph import BOOL, Node, filled, inOrder
from puzzle.ops.algebra.recipe import Forms, Recipe, lazyNodes, recipeOf
from puzzle.ops.algebra.reverse import gradients
from puzzle.ops.algebra.statistics import Statistics
from puzzle.ops.algebra.structure import astype, broadcastTo
from puzzle.ops.schedule import spentAfter, stretchesOf

GradientPlaces = tuple[tuple[int, ...], ...]  # Where the outputs, seeds and sources of `gradients` are in a recipe.


class Step(NamedTuple):
    node: Node
    inputs: Sequence[Node]
    stretch: Recipe | None  # For a fused stretch that ends in the node.


class Program:
    """The steps that compute some nodes. A lazy leaf has the values that its array holds at the time, or is fed."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        order = inOrder(outputs, lambda node: node.lazy and node.op is not None)
        fusable, inputsOf = set(filter(_isFusable, order)), operator.attrgetter("inputs")
        stretches = stretchesOf(order, inputsOf, set(outputs), lambda x, y: {x, y} <= fusable and x.shape == y.shape)
        self._outputs, self._steps = outputs, [_stepOf(members, members[-1] in fusable) for members in stretches]
        uses, made = list(map(inputsOf, self._steps)), set(order)
        self._spent = spentAfter(uses, set(outputs))
        self.leaves = {x: x.value for x in itertools.chain(outputs, *uses) if x not in made}

    def run(
        self, feeds: Mapping[Node, GPUArray] = {}, out: GPUArray | None = None, keepsLayouts: bool = False
    ) -> list[GPUArray]:
        """New arrays, which share no memory. `out` takes the place of a lone output's, and may also be a leaf's."""
        values = {**self.leaves, **feeds}
        for (node, inputs, stretch), spent in zip(self._steps, self._spent, strict=True):
            operands = list(map(values.__getitem__, inputs))
            if stretch is not None:
                values[node] = _runFused(node, stretch, inputs, operands, out if node is self._outputs[0] else None)
            elif node.op is not None:
                compute = repeatable(node.op.compute) if currentRecording.get() else node.op.compute
                values[node] = compute(node, operands)
            for x in spent:
                del values[x]

        results = [filled(values[node], node) for node in self._outputs]
        if out is None:
            return unaliased(results, [*self.leaves.values(), *feeds.values()], keepsLayouts)
        if results[0] is not out:
            out.set(results[0])
        return [out]


def assign(out: GPUArray, node: Node) -> None:
    with out.device:
        Program([broadcastTo(node, shape=out.shape)]).run(out=out)


def evaluated(
    recipe: Recipe, known: Mapping[int, Node], asked: GradientPlaces = (), keepsLayouts: bool = False
) -> list[GPUArray]:
    """The last node, or some gradients. What is not `known`, by its place, is worked out within the fused loops."""
    forms = tuple([(place, x.shape, x.dtype, x.weak) for place, x in known.items()])
    program, feeds = _programOf(recipe, forms, asked, currentDevice())
    return program.run({node: known[place].current() for node, place in feeds.items()}, None, keepsLayouts)


def unaliased(arrays: list[GPUArray], others: Iterable[Any], keepsLayouts: bool = False) -> list[GPUArray]:
    """The arrays, with copies of those that are strided or share memory with an earlier one or with `others`.

    If it `keepsLayouts`, as between layers, one that is channels-last stays so.
    """
    taken, results = {x._storage for x in others if isinstance(x, GPUArray)}, []
    for array in arrays:
        if not (isDense(array) and keepsLayouts):
            array = contiguous(array)
        results.append(_copied(array) if array._storage in taken else array)
        taken.add(array._storage)
    return results


def _copied(array: GPUArray) -> GPUArray:
    return array.copy() if isContiguous(array) else copyInto(emptyLike(array, array.dtype), array)


@functools.lru_cache(maxsize=512)
def _programOf(recipe: Recipe, forms: Forms, asked: GradientPlaces, device: Device) -> tuple[Program, dict[Node, int]]:
    """And the places of the nodes that it must be fed."""
    nodes = lazyNodes(recipe, forms)
    results = gradients(*[[nodes[n] for n in places] for places in asked]) if asked else nodes[-1:]
    for place, *_ in forms:
        nodes[place].op, nodes[place].inputs = None, ()
    program = Program(results)
    return program, {nodes[place]: place for place, *_ in forms if nodes[place] in program.leaves}


def _isFusable(node: Node) -> bool:
    if node.op is None or node.op.formula is None or (node.op is astype and node.inputs[0].dtype != BOOL):
        return False
    operandsFit = all(x.weak or x.dtype.kind in "fb" for x in node.inputs)
    logical = node.dtype == BOOL and any(x.dtype.kind == "f" for x in node.inputs)
    return operandsFit and (node.dtype.kind == "f" or logical) and node.size > 0


def _stepOf(members: list[Node], isFused: bool) -> Step:
    if not isFused:
        return Step(members[-1], members[-1].inputs, None)
    stretch, places = recipeOf(members, isFixed=lambda x: False)  # A new number needs no new kernel.
    return Step(members[-1], list(places)[: -len(members)], stretch)


def _runFused(
    node: Node, stretch: Recipe, inputs: Sequence[Node], operands: list[Any], out: GPUArray | None
) -> GPUArray:
    Statistics.count("fused")
    pairs = zip(operands, inputs, strict=True)  # A trace gives a number as float64, which must not widen the loop.
    arguments = [value if x.weak and x.lazy else _asArgument(value, node) for value, x in pairs]
    if not any(isinstance(x, GPUArray) and x.shape == node.shape for x in arguments):
        arguments[0] = _asArgument(filled(arguments[0], Node((), node.dtype)), node, whole=True)
    if out is not None and out.dtype.kind == "f":
        return kernelOf(stretch)(*arguments, out=out)
    like = max((x for x in arguments if isinstance(x, GPUArray) and x.shape == node.shape), key=isDense)
    out = emptyLike(like, SINGLE if node.dtype == BOOL else node.dtype)
    return asType(kernelOf(stretch)(*arguments, out=out), node.dtype)


def _asArgument(value: Any, node: Node, whole: bool = False) -> Any:
    """A kernel takes numbers, arrays of no dimensions in their place, and arrays of the result's shape."""
    if not isinstance(value, GPUArray):
        return float(value)
    if value.shape == node.shape:
        return value
    if value.size == 1 and not whole and value.dtype.itemsize <= SINGLE.itemsize:
        return value.reshape(())
    return broadcast(value, node.shape)
