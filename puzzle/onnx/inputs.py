"""A model's inputs: their shapes as the user gave them, and the types and batch axes that the net implies."""

from typing import Any

import numpy as np

from puzzle.core.nesting import leaves, mapLeaves
from puzzle.errors import ExportError
from puzzle.modules import Module
from puzzle.onnx.trace import ExportTrace, tracesOf
from puzzle.ops.arrange import LookUp, Permute
from puzzle.ops.attention import Attend
from puzzle.ops.dense import GroupDense
from puzzle.ops.recurrent import Recur

# A net is traced at each of these batch sizes. The last is a prime beyond the bounds of any likely slice.
PROBES = (2, 1, 3, 1_000_003)

# By an op and the place of its operand. All other operands are floats.
OPERAND_TYPES: dict[tuple[type, int], type] = {(LookUp, 0): np.int64, (Attend, 3): np.bool_}


def tracesFor(net: Module, inputShape: Any, fixedBatch: bool) -> list[ExportTrace]:
    shapes = _checked(inputShape)
    if any(None in shape for shape in leaves(shapes)):
        if fixedBatch:
            raise ExportError(f"a fixed batch needs a number for every size, got the shape {shapes}")
        return tracesOf(net, shapes, PROBES)
    traces = tracesOf(net, shapes, [1])
    if fixedBatch:
        return traces
    shapes, given = _withBatchMarked(shapes, _timeMajor(traces[0]))
    return tracesOf(net, shapes, list(dict.fromkeys([given, *PROBES])))


def inputTypes(trace: ExportTrace) -> list[type]:
    """Where ops differ, the type that the others can be made from."""
    wanted: dict[int, set[type]] = {slot: set() for slot in trace.inputSlots}
    for op, operands, *_ in trace.noted:
        for place, slot in enumerate(operands):
            if slot in wanted:
                wanted[slot].add(OPERAND_TYPES.get((type(op), place), np.float32))
    order = (np.int64, np.float32, np.bool_)
    return [min(types, key=order.index, default=np.float32) for types in wanted.values()]


def _timeMajor(trace: ExportTrace) -> list[bool]:
    """For each input, whether its first two axes reach an op that has the batch second."""
    found: set[int] = set()
    leading = {slot: {slot} for slot in trace.inputSlots}  # The inputs whose first two axes a value still has.
    for op, operands, results, _ in trace.noted:
        if not (given := [slot for slot in operands if slot in leading]):
            continue
        sources, before = set().union(*map(leading.__getitem__, given)), trace.specs[given[0]][0]
        if isinstance(op, Recur) or (isinstance(op, GroupDense) and op.groupsFirst):
            found |= sources
        swaps = isinstance(op, Permute) and op.order[:2] != (0, 1)  # Sizes cannot tell, as the two may be equal.
        for slot in results:
            keepsAxes = len(before) > 1 and before[:2] == trace.specs[slot][0][:2] and not swaps
            leading[slot] = sources if keepsAxes else set()
    return [slot in found for slot in trace.inputSlots]


def _withBatchMarked(shapes: Any, timeMajor: list[bool]) -> tuple[Any, int]:
    """The shapes with None for the batch, and the size that it had."""
    flat = leaves(shapes)
    placed = [(shape, int(isSecond and len(shape) > 1)) for shape, isSecond in zip(flat, timeMajor, strict=True)]
    sizes = {shape[axis] for shape, axis in placed}
    if len(sizes - {1}) > 1:  # Beside a larger batch, one of 1 is for all the samples to share, as a mask may be.
        raise ExportError(
            f"the shapes {flat} differ in their batch size; "
            "write None (N on the command line) for the batch in those that have one"
        )
    batch = max(sizes)
    marked = ((*shape[:axis], None, *shape[axis + 1 :]) if shape[axis] == batch else shape for shape, axis in placed)
    return mapLeaves(lambda _: next(marked), shapes), batch


def _checked(shape: Any) -> Any:
    """A tuple for one array, and lists above that."""
    if isinstance(shape, list | tuple) and shape:
        if all(isinstance(item, list | tuple) for item in shape):
            return [_checked(item) for item in shape]
        sizes = [size for size in shape if size is not None]
        areWhole = all(isinstance(size, int | np.integer) and not isinstance(size, bool) for size in sizes)
        if areWhole and all(0 < size < 2**31 for size in sizes) and len(shape) - len(sizes) <= 1:
            return tuple(None if size is None else int(size) for size in shape)
    got = f"an array of shape {shape.shape}" if hasattr(shape, "shape") else repr(shape)
    raise ExportError(
        "an input shape is positive whole numbers, of which the batch may be None, as in (None, 3, 224, 224), "
        f"or a list of such shapes; got {got}"
    )
