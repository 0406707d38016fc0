"""A model's inputs: their shapes as the user gave them, and the types and free axes that the net implies."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.core.nesting import leaves, mapLeaves
from puzzle.errors import ExportError
from puzzle.modules import Module
from puzzle.onnx.builder import TYPES, asText
from puzzle.onnx.expressions import applicationOf
from puzzle.onnx.importing.net import OnnxNet
from puzzle.onnx.probing import Prober
from puzzle.onnx.trace import BATCH, OPERAND_TYPES, ExportTrace
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.arrange import Permute
from puzzle.ops.dense import GroupDense
from puzzle.ops.recurrent import Recur


def tracesFor(net: Module, inputShape: Any, fixedBatch: bool, inputTypes: Any) -> list[ExportTrace]:
    shapes = _checked(inputShape)
    types = _checkedTypes(_declaredTypes(net) if inputTypes is None else inputTypes, len(leaves(shapes)))
    if all(isinstance(size, int) for shape in leaves(shapes) for size in shape):
        if fixedBatch:
            return _probed(net, shapes, types)
        timeMajor = _timeMajor(_started(net, shapes, types))
        shapes, batch = _withBatchMarked(shapes, timeMajor)
        return _probed(net, _named(shapes, timeMajor), types, batch)
    if fixedBatch:
        raise ExportError(f"a fixed batch needs a number for every size, got the shape {shapes}")
    timeMajor = [False] * len(leaves(shapes))
    if any(shape[:2] == (None, None) for shape in leaves(shapes)):  # Either may be the batch.
        timeMajor = _timeMajor(_started(net, _named(shapes, timeMajor), types))
    try:
        return _probed(net, _named(shapes, timeMajor), types)
    except ExportError:
        if sum(shape.count(None) > 1 for shape in leaves(shapes)) < 2:
            raise
    return _probed(net, _named(shapes, timeMajor, isShared=True), types)


def impliedTypes(trace: ExportTrace) -> list[type]:
    """Of the inputs. Where ops differ, the type that the others can be made from."""
    wanted: dict[int, set[type]] = {}
    for op, operands, results, _ in reversed(trace.noted):
        types = [OPERAND_TYPES.get((type(op), place), np.float32) for place in range(len(operands))]
        isIndex = np.int64 in wanted.get(results[0], ()) and trace.specs[results[0]][1].kind == "f"
        if isIndex and isinstance(op, Expression):  # It can be one only if it is made of integers.
            choice = int(applicationOf(op).name == "where" and applicationOf(op).inputs[0] == 0)
            types[choice:] = [np.int64] * len(types[choice:])
        if isinstance(op, Expression) and (row := applicationOf(op)).name == "gather":
            ofTable = np.int64 if isIndex else np.float32
            types = [np.int64 if place in row.inputs[1:] else ofTable for place in range(len(operands))]
        for slot, dtype in zip(operands, types, strict=True):
            wanted.setdefault(slot, set()).add(dtype)
    order = (np.int64, np.float32, np.bool_)
    return [min(wanted.get(slot, ()), key=order.index, default=np.float32) for slot in trace.inputSlots]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def _started(net: Module, shapes: Any, types: Sequence[type], batch: int | None = None) -> ExportTrace:
    axes = list({size: None for shape in leaves(shapes) for size in shape if isinstance(size, str)})
    return Prober(functools.partial(ExportTrace, net, shapes, types=types), axes).start(batch)


def _probed(net: Module, shapes: Any, types: Sequence[type], batch: int | None = None) -> list[ExportTrace]:
    """A `batch` is the size of an axis that the user did not mark, and which therefore has to take any."""
    first = _started(net, shapes, types, batch)
    prober = Prober(functools.partial(ExportTrace, net, shapes, types=types or impliedTypes(first)), list(first.sizes))
    return prober.traces(first.sizes, needsEverySize=batch is not None)


def _named(shapes: Any, timeMajor: list[bool], isShared: bool = False) -> Any:
    """With a name for each None. A shape's first free axis is the batch, unless it is time; others may be shared."""
    inputs = zip(numbered("input", len(timeMajor)), timeMajor, strict=True)

    def named(shape: tuple[Any, ...]) -> tuple[Any, ...]:
        owner, isTimeMajor = next(inputs)
        free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if isTimeMajor and shape[:2] == (None, None):
            free[:2] = 1, 0
        names = {axis: f"free{n}" if isShared else f"{owner}_axis{axis}" for n, axis in enumerate(free)}
        return tuple(size or (BATCH if axis == free[0] else names[axis]) for axis, size in enumerate(shape))

    return mapLeaves(named, shapes)


def _declaredTypes(net: Module | None) -> list[np.dtype] | None:
    """Those of the file, if the inputs go to a net that was read from one."""
    while net is not None and not isinstance(net, OnnxNet):
        net = net._entrance()
    return None if net is None else net._inputTypes()


def _checkedTypes(types: Any, count: int) -> list[type]:
    try:
        found: list[type] = [] if types is None else [TYPES[np.dtype(dtype).kind] for dtype in leaves(types)]
        if types is None or len(found) == count:
            return found
    except (TypeError, ValueError, KeyError):
        pass
    raise ExportError(f"inputTypes must list int, float or bool for each of the {count} inputs, got {types!r:.80}")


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
        if all(map(_isSize, shape)):
            return tuple(size if size is None or isinstance(size, str) else int(size) for size in shape)
    got = f"an array of shape {shape.shape}" if hasattr(shape, "shape") else repr(shape)
    raise ExportError(
        "an input shape is positive whole numbers, with a name or None for each free axis, "
        f"as in ('n', 3, 'h', 'w'), or a list of such shapes; got {got}"
    )


def _isSize(size: Any) -> bool:
    if isinstance(size, str):
        return size == asText(size) and size[:1].isalpha()
    return size is None or (isinstance(size, int | np.integer) and not isinstance(size, bool) and 0 < int(size) < 2**31)
