"""Fusing the work of a tape over large arrays. Each program is kept for the next graph of the same form."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from puzzle.device.array import GPUArray
from puzzle.device.devices import Device, currentDevice
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.elementwise import FEWEST_FOR_A_KERNEL
from puzzle.ops.algebra.graph import TABLE, Node, Tape, beforeWriting, inOrder, isLone
from puzzle.ops.algebra.program import Program
from puzzle.ops.algebra.reverse import gradients

LONGEST_TAPE = 500

# For each node: its shape and type; its op, attributes and inputs' places; whether it is pending; and if it is a
# number, that and whether it is weak.
Form = tuple[tuple[Any, ...], ...]
Feeds = list[tuple[int, Node]]  # What a program must be fed, by places in the form.


def computePending(node: Node) -> None:
    """An array takes one kernel. What it is made of stays pending, as the reverse pass can work that out again."""
    with node.value.device as device:
        if isLone(node) and node.op is not None:
            operands = [x.current() for x in node.inputs]
            node.value = node.op.compute(node.inputs, operands, node.attrs, node.shape, node.dtype)
        else:
            form, places = _formOf(inOrder([node], lambda x: x.pending > 0), [])
            (program, feeds), nodes = _forwardProgram(form, device), list(places)
            (node.value,) = program.run({stand: nodes[place].current() for place, stand in feeds})
    node.pending, node.version = 0, node.value._storage.version
    node.value._storage.beforeChange = beforeWriting  # Other pending nodes may read it.


def replayed(
    outputs: Sequence[Node], seeds: Sequence[Node | None], sources: Sequence[Node], tape: Tape
) -> list[GPUArray] | None:
    """As `gradients`; or None where fusing would not pay, or an outer tape needs each step."""
    taped, ends = inOrder(outputs, lambda node: tape in node.tapes), set(sources)
    steps = [node for node in taped if node not in ends]
    if len(steps) > LONGEST_TAPE or not any(map(_isWorthFusing, steps)):
        return None
    if any(node.op is None or TABLE.get(node.op.name) is not node.op for node in steps):
        return None
    form, places = _formOf(steps, [*sources, *outputs, *(seed for seed in seeds if seed is not None)])
    if any(node.isTraced for node in places):
        return None
    key = form, *(tuple(map(places.get, nodes)) for nodes in (outputs, seeds, sources)), currentDevice()  # type: ignore[arg-type]
    try:
        hash(key)
    except TypeError:  # An index has slices or arrays.
        return None
    (program, feeds), nodes = _reverseProgram(*key), list(places)
    return program.run({stand: nodes[place].current() for place, stand in feeds})


def _isWorthFusing(node: Node) -> bool:
    return node.dtype == SINGLE and math.prod(node.shape) >= FEWEST_FOR_A_KERNEL


def _formOf(steps: list[Node], others: list[Node]) -> tuple[Form, dict[Node, int]]:
    inside = set(steps)
    given = dict.fromkeys(x for x in (*others, *(x for node in steps for x in node.inputs)) if x not in inside)
    places = {node: place for place, node in enumerate([*given, *steps])}
    form = [(x.shape, x.dtype, None, (), (), False, x.isNumber and (repr(x.value), x.value, x.weak)) for x in given]
    for y in steps:
        form.append((y.shape, y.dtype, y.op, (*y.attrs.items(),), (*map(places.get, y.inputs),), y.pending > 0, False))  # type: ignore[arg-type]
    return tuple(form), places


def _standIns(form: Form) -> list[Node]:
    stands: list[Node] = []
    for shape, dtype, op, attrs, inputs, _, number in form:
        stands.append(node := Node(shape, dtype, number[1] if number else None, lazy=not number))
        node.op, node.attrs, node.inputs = op, dict(attrs), [stands[place] for place in inputs]
        node.weak = bool(number and number[2])
    return stands


def _planned(results: list[Node], stands: list[Node], form: Form) -> tuple[Program, Feeds]:
    for node, (*_, isPending, _) in zip(stands, form, strict=True):
        if not isPending:  # Its values are there already.
            node.op, node.inputs = None, ()
    read = set(inOrder(results))
    return Program(results), [(place, x) for place, x in enumerate(stands) if x.lazy and x.op is None and x in read]


@functools.lru_cache(maxsize=256)
def _forwardProgram(form: Form, device: Device) -> tuple[Program, Feeds]:
    stands = _standIns(form)
    return _planned(stands[-1:], stands, form)


@functools.lru_cache(maxsize=64)
def _reverseProgram(
    form: Form, outputs: Sequence[int], seeds: Sequence[int | None], sources: Sequence[int], device: Device
) -> tuple[Program, Feeds]:
    stands = _standIns(form)
    given = [None if place is None else stands[place] for place in seeds]
    return _planned(gradients([stands[n] for n in outputs], given, [stands[n] for n in sources]), stands, form)
