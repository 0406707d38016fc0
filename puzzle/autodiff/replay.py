"""A tape's reverse pass as a fused program, kept for the next tape of the same form."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from puzzle.autodiff.graph import TABLE, Node, Tape, inOrder
from puzzle.autodiff.ops.elementwise import FEWEST_FOR_A_KERNEL
from puzzle.autodiff.program import Program
from puzzle.autodiff.reverse import gradients
from puzzle.device.array import GPUArray
from puzzle.device.devices import Device, currentDevice
from puzzle.kernels.dispatch import SINGLE

LONGEST_TAPE = 500

# For each node: its shape and type; its op, attributes and inputs' places if it is on the tape; and if it is a
# number, that and whether it is weak.
Form = tuple[tuple[Any, ...], ...]


def replayed(outputs: Sequence[Node], sources: Sequence[Node], tape: Tape) -> list[GPUArray] | None:
    """The gradients of the outputs' sum; or None where fusing would not pay, or an outer tape needs each step."""
    taped = inOrder(outputs, lambda node: tape in node.tapes)
    if len(taped) > LONGEST_TAPE or not any(map(_isWorthFusing, taped)):
        return None
    ends = set(sources)
    steps = dict.fromkeys(node for node in taped if node not in ends)
    if any(node.op is None or TABLE.get(node.op.name) is not node.op for node in steps):
        return None
    given = dict.fromkeys(
        x for x in (*sources, *outputs, *(x for node in steps for x in node.inputs)) if x not in steps
    )
    if any(node.isTraced for node in given):
        return None

    places = {node: place for place, node in enumerate([*given, *steps])}
    form = (
        *((x.shape, x.dtype, None, (), (), (repr(x.value), x.value, x.weak) if x.isNumber else None) for x in given),
        *((y.shape, y.dtype, y.op, tuple(y.attrs.items()), tuple(map(places.get, y.inputs)), None) for y in steps),
    )
    key = form, tuple(map(places.get, outputs)), tuple(map(places.get, sources)), currentDevice()
    try:
        hash(key)
    except TypeError:  # An index has slices or arrays.
        return None
    program, needed = _programFor(*key)
    nodes = list(places)
    return program.run({stand: nodes[place].current() for place, stand in needed})


def _isWorthFusing(node: Node) -> bool:
    return node.dtype == SINGLE and math.prod(node.shape) >= FEWEST_FOR_A_KERNEL


@functools.lru_cache(maxsize=64)
def _programFor(
    form: Form, outputs: Sequence[int], sources: Sequence[int], device: Device
) -> tuple[Program, list[tuple[int, Node]]]:
    """Also returns the nodes that it must be fed, with their places."""
    stands: list[Node] = []
    for shape, dtype, op, attrs, inputs, number in form:
        stands.append(node := Node(shape, dtype, number and number[1], lazy=number is None))
        node.op, node.attrs, node.inputs = op, dict(attrs), [stands[place] for place in inputs]
        node.weak = bool(number and number[2])
    found = gradients([stands[n] for n in outputs], [None] * len(outputs), [stands[n] for n in sources])

    for node in stands:  # The tape has their values already.
        node.op, node.inputs = None, ()
    read = set(inOrder(found))
    return Program(found), [(place, node) for place, node in enumerate(stands) if node.lazy and node in read]
