"""From a net to a file."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.core.nesting import leaves
from puzzle.errors import ExportError
from puzzle.modules import Module
from puzzle.modules.tracing import untouched
from puzzle.onnx.builder import TYPES, Builder, Tensor, asText
from puzzle.onnx.inputs import numbered, tracesFor
from puzzle.onnx.model import assemble
from puzzle.onnx.trace import OPERAND_TYPES, RULES, ExportTrace, advice, mergedOp, refusals
from puzzle.onnx.varying import CannotFollowError
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.op import Op

MOST_LISTED = 5


def export(
    net: Module,
    inputShape: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    fixedBatch: bool = False,
    metadata: Mapping[str, str] | None = None,
    inputTypes: Any = None,
) -> None:
    """Write the net's forward pass in eval mode to `path`, atomically, as a float32 ONNX model of opset 17.

    `inputShape` is a shape with its batch axis, or lists of shapes nested as the net's input is. A name or None marks a
    free axis, as in ("n", 3, "h", "w"), and axes of one name have one size. With no mark the batch is free, unless
    `fixedBatch` is set: it is the first axis, or the second of time-major data for an `RNN`.

    The inputs and outputs are "input" and "output", or "input0", "input1", ... depth first. An `Embedder`'s indices are
    int64, an attention mask is bool and the rest are float32, unless `inputTypes` lists int, float or bool for each.
    `metadata` is text to keep in the file, such as the names of the classes.

    The net is neither run nor changed. A `Lambda` and your own `forward` are exported too. A module that reads values,
    applies an op of yours, has its own `updateData` or cannot follow a free axis is an `ExportError` that names it.
    """
    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"export expected the path of a file to write, got {type(path).__name__}")
    entries = _checkedMetadata({} if metadata is None else metadata)
    model = modelOf(net, inputShape, fixedBatch, inputTypes)
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=value)
    writeModel(model, Path(path))


def modelOf(net: Module, inputShape: Any, fixedBatch: bool, inputTypes: Any = None) -> Any:
    onnx = importExtra("onnx", "puzzle.onnx.export")
    _checkExportable(net)
    with untouched(net):
        graph, outputs = _translated(tracesFor(net, inputShape, fixedBatch, inputTypes))
    named = dict(zip(numbered("output", len(outputs)), outputs, strict=True))
    return assemble(onnx, graph, asText(str(net.name or type(net).__name__)), named)


def writeModel(model: Any, path: Path) -> None:
    content = model.SerializeToString()
    try:
        writeAtomically(path, content)
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot write {str(path)!r}: {getattr(error, 'strerror', None) or error}") from error


def _checkedMetadata(metadata: Any) -> dict[bytes, bytes]:
    try:
        return {str.encode(key): str.encode(value) for key, value in metadata.items()}
    except (AttributeError, TypeError, UnicodeError):
        raise ExportError(
            f"metadata must map text to text, which json.dumps can make of a list; got {metadata!r:.80}"
        ) from None


def _checkExportable(net: Module) -> None:
    if not isinstance(net, Module):
        hint = "; puzzle.load reads one from a checkpoint" if isinstance(net, str | os.PathLike) else ""
        raise ExportError(f"export expected a module, got {type(net).__name__}{hint}")
    if reasons := list(refusals(net)):
        rest = [f"and {len(reasons) - MOST_LISTED} more"] * (len(reasons) > MOST_LISTED)
        raise ExportError(f"cannot export the net: {'; '.join(reasons[:MOST_LISTED] + rest)}")
    net.getVarTable()  # Refuses a net that could not run, as one that holds a module twice.


def _translated(traces: list[ExportTrace]) -> tuple[Builder, list[Tensor]]:
    """The graph, and its outputs."""
    trace = traces[0]
    labels = {id(var.data): name for module in trace.modules for name, var in module.vars.items()}
    labels |= {id(attr): name for module in trace.modules for name, attr in module.attrs.items()}

    def typeAt(slot: int) -> type:
        return TYPES[trace.specs[slot][1].kind]

    def tensorAt(slot: int, name: str) -> Tensor:
        shapes = tuple(x.specs[slot][0] for x in traces)
        values = tuple(x.values[slot] for x in traces if slot in x.values)
        return Tensor(name, shapes, typeAt(slot), values)

    inputs = list(map(tensorAt, trace.inputSlots, numbered("input", len(trace.inputSlots))))
    graph = Builder(inputs, {axis: tuple(x.sizes[axis] for x in traces) for axis in trace.sizes})
    tensors = dict(zip(trace.inputSlots, inputs, strict=True))
    for slot, value in trace.values.items():
        if value is not None and trace.specs[slot] is not None:  # Rules get None for a cache.
            tensors[slot] = tensorAt(slot, asText(labels.get(id(value), "constant")))

    for owner, *alike in zip(trace.owners, *(x.noted for x in traces), strict=True):
        op, slots, results, _ = alike[0]
        graph.scope = f"{asText(trace.pathOf(owner))}." if trace.pathOf(owner) else ""
        graph.offerSizes([tensors[slot] for slot in slots if slot in tensors])
        operands: list[Tensor | None]
        with _blaming(owner, traces):
            if isinstance(op, Expression):
                operands = [tensorAt(results[0], ""), *(tensors[slot] for slot in slots)]
            else:
                operands = [_converted(graph, op, place, tensors.get(slot)) for place, slot in enumerate(slots)]
            made = RULES[type(op)](graph, mergedOp([noted[0] for noted in alike]), *operands)
            names = list(map(graph.nameOf, leaves(made)))
        if (dtype := trace.specs[results[0]][1]).kind in "iu" and dtype.itemsize < 8:  # It wraps around as in the net.
            names = [graph.op("Cast", graph.op("Cast", name, to=dtype.type), to=np.int64) for name in names]
        tensors.update(zip(results, map(tensorAt, results, names), strict=True))
    outputs = [tensors[array.slot] for array in trace.outputs]
    with _blaming(trace.modules[0], traces):
        return graph, [Tensor(graph.nameOf(x), x.shapes, x.dtype) for x in outputs]


@contextlib.contextmanager
def _blaming(module: Module, traces: list[ExportTrace]) -> Iterator[None]:
    try:
        yield
    except CannotFollowError as error:
        changed = [x.sizes for x, value in zip(traces, error.values, strict=True) if value != error.values[0]]
        changes = [[axis for axis, size in traces[0].sizes.items() if sizes[axis] != size] for sizes in changed]
        axes = list({axis: None for names in changes if len(names) == min(map(len, changes)) for axis in names})
        cause = f"it cannot follow the axis {' or '.join(map(repr, axes))}, as {error}; {advice(axes)}"
        raise traces[0].refusal(module, cause if axes else error) from None
    except ExportError as error:
        raise traces[0].refusal(module, error) from None


def _converted(graph: Builder, op: Op, place: int, x: Tensor | None) -> Tensor | None:
    """An operand, in the type that the rule wants."""
    dtype = OPERAND_TYPES.get((type(op), place), np.float32)
    if x is None or x.dtype is dtype:
        return x
    if dtype is np.int64:
        raise ExportError(
            "its indices must be an input of the net, or integers that a forward computes; layers give floats"
        )
    isMask = dtype is np.bool_ and x.dtype is np.float32
    return Tensor(graph.op("Greater", x, 0.5), x.shapes, dtype) if isMask else graph.cast(x, dtype)
