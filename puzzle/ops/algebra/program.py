"""Computing lazy nodes, with each stretch of elementwise operations as one fused kernel."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
from puzzle.ops.schedule import LONGEST_STRETCH, spentAfter, stretchesOf

MOST_JOINED_INPUTS = 8  # A loop on the CPU reads no more than these through their strides.

GradientPlaces = tuple[tuple[int, ...], ...]  # Where the outputs, seeds and sources of `gradients` are in a recipe.


class Step(NamedTuple):
    results: Sequence[Node]  # Only a fused loop has several. They are all of one shape and type.
    inputs: Sequence[Node]
    stretch: Recipe | None = None  # Of a fused loop,
    places: tuple[int, ...] = ()  # and where its results are in that.


class Program:
    """The steps that compute some nodes. A lazy leaf has the values that its array holds at the time, or is fed."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        order = inOrder(outputs, lambda node: node.lazy and node.op is not None)
        fusable, inputsOf = set(filter(_isFusable, order)), operator.attrgetter("inputs")
        stretches = stretchesOf(order, inputsOf, set(outputs), lambda x, y: {x, y} <= fusable and x.shape == y.shape)
        self._outputs, self._steps = outputs, _stepsOf(_joinedAbreast(stretches), outputs)
        uses, made = list(map(inputsOf, self._steps)), set(order)
        self._spent = spentAfter(uses, set(outputs))
        self.leaves = {x: x.value for x in itertools.chain(outputs, *uses) if x not in made}

    def run(self, feeds: Mapping[Node, GPUArray] = {}, out: GPUArray | None = None) -> list[GPUArray]:
        """New arrays, which share no memory. `out` takes the place of a lone output's, and may also be a leaf's."""
        results = self.computed(feeds, out)
        if out is None:
            return unaliased(results, [*self.leaves.values(), *feeds.values()])
        if results[0] is not out:
            out.set(results[0])
        return [out]

    def computed(self, feeds: Mapping[Node, GPUArray], out: GPUArray | None = None) -> list[GPUArray]:
        """They may be views, of one another or of what it was given."""
        values = {**self.leaves, **feeds}
        for step, spent in zip(self._steps, self._spent, strict=True):
            node, operands = step.results[0], list(map(values.__getitem__, step.inputs))
            if step.stretch is not None:
                isOutput = len(step.results) == 1 and node is self._outputs[0]
                values.update(zip(step.results, _runFused(step, operands, out if isOutput else None), strict=True))
            elif node.op is not None:
                isOneCall = currentRecording.get() is not None and not node.op.isRecordable
                values[node] = (repeatable(node.op.compute) if isOneCall else node.op.compute)(node, operands)
            for x in spent:
                del values[x]
        return [filled(values[node], node) for node in self._outputs]


def assign(out: GPUArray, node: Node) -> None:
    with out.device:
        Program([broadcastTo(node, shape=out.shape)]).run(out=out)


def evaluated(recipe: Recipe, known: Mapping[int, Node], asked: GradientPlaces = ()) -> list[GPUArray]:
    """The last node, or some gradients, as new arrays."""
    return unaliased(computed(recipe, known, asked), [node.value for node in known.values()])


def computed(recipe: Recipe, known: Mapping[int, Node], asked: GradientPlaces = ()) -> list[GPUArray]:
    """The same, but they may be views. What is not `known`, by its place, is worked out within the fused loops."""
    forms = tuple([(place, x.shape, x.dtype, x.weak) for place, x in known.items()])
    program, feeds = _programOf(recipe, forms, asked, currentDevice())
    return program.computed({node: known[place].current() for node, place in feeds.items()})


def unaliased(arrays: list[GPUArray], others: Iterable[Any]) -> list[GPUArray]:
    """The arrays, with copies of those that are strided or share memory with an earlier one or with `others`."""
    taken, results = {x._storage for x in others if isinstance(x, GPUArray)}, []
    for array in map(contiguous, arrays):
        results.append(array.copy() if array._storage in taken else array)
        taken.add(array._storage)
    return results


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


def _joinedAbreast(stretches: list[list[Node]]) -> list[list[Node]]:
    """Neighbouring loops over one shape become one, as the gradients of a formula do, which read the same arrays."""
    joined = stretches[:1]
    for members in stretches[1:]:
        both, ends = [*joined[-1], *members], (joined[-1][-1], members[-1])
        areAlike = all(_isFusable(x) and x.dtype == SINGLE for x in ends) and ends[0].shape == ends[1].shape
        inputs = {x for node in both for x in node.inputs if not x.weak}.difference(both)
        if areAlike and len(both) <= LONGEST_STRETCH and len(inputs) <= MOST_JOINED_INPUTS:
            joined[-1] = both
        else:
            joined.append(members)
    return joined


def _stepsOf(groups: list[list[Node]], outputs: Sequence[Node]) -> list[Step]:
    steps, needed = [], set(outputs)
    for members in reversed(groups):
        if _isFusable(members[-1]):
            stretch, places = recipeOf(members, isFixed=lambda x: False)  # A new number needs no new kernel.
            results = [x for x in members if x in needed]
            steps.append(Step(results, list(places)[: -len(members)], stretch, tuple(places[x] for x in results)))
        else:
            steps.append(Step(members, members[0].inputs))
        needed.update(steps[-1].inputs)
    return steps[::-1]


def _runFused(step: Step, operands: list[Any], out: GPUArray | None) -> Sequence[GPUArray]:
    Statistics.count("fused")
    node, kernel = step.results[0], kernelOf(step.stretch, step.places)
    pairs = zip(operands, step.inputs, strict=True)  # A trace gives a number as float64, which must not widen the loop.
    arguments = [value if x.weak and x.lazy else _asArgument(value, node) for value, x in pairs]
    if not any(isinstance(x, GPUArray) and x.shape == node.shape for x in arguments):
        arguments[0] = _asArgument(filled(arguments[0], Node((), node.dtype)), node, whole=True)
    if out is not None and out.dtype.kind == "f":
        return [kernel(*arguments, out=out)]
    like = max((x for x in arguments if isinstance(x, GPUArray) and x.shape == node.shape), key=_rankAsModel)
    outs = [emptyLike(like, SINGLE if node.dtype == BOOL else node.dtype) for _ in step.results]
    kernel(*arguments, out=outs)
    return [asType(array, node.dtype) for array in outs]


def _rankAsModel(array: GPUArray) -> tuple[bool, bool]:
    """For the layout of a result. A slice tells that better than a broadcast does."""
    return isDense(array), 0 not in array.strides


def _asArgument(value: Any, node: Node, whole: bool = False) -> Any:
    """A kernel takes numbers, arrays of no dimensions in their place, and arrays of the result's shape."""
    if not isinstance(value, GPUArray):
        return float(value)
    if value.shape == node.shape:
        return value
    if value.size == 1 and not whole and value.dtype.itemsize <= SINGLE.itemsize:
        return value.reshape(())
    isMask = value.dtype == BOOL and node.dtype == SINGLE  # A loop reads only floats without their being written out.
    return broadcast(asType(value, SINGLE) if isMask else value, node.shape)
