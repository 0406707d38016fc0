"""From a net to a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.core.nesting import leaves
from puzzle.errors import ExportError
from puzzle.modules import Module
from puzzle.modules.tracing import untouched
from puzzle.onnx.builder import Builder, Tensor, asText
from puzzle.onnx.inputs import OPERAND_TYPES, inputTypes, tracesFor
from puzzle.onnx.model import assemble
from puzzle.onnx.trace import RULES, ExportTrace, refusals
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.op import Op

TYPES = {"f": np.float32, "b": np.bool_}  # In the model, by their kind in the net. Integers are int64.
MOST_LISTED = 5


def export(
    net: Module,
    inputShape: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    fixedBatch: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the net's forward pass in eval mode to `path`, atomically, as a float32 ONNX model of opset 17.

    `inputShape` is a shape with its batch axis, or lists of shapes nested as the net's input is. The model takes any
    batch size, unless `fixedBatch` is set. None marks the batch axis; with no None it is the first, or the second of
    time-major data for an `RNN`. The inputs and outputs are "input" and "output", or "input0", "input1", ... depth
    first. An `Embedder`'s indices are int64, and an attention mask is bool. `metadata` is text to keep in the file,
    such as the names of the classes.

    The net is neither run nor changed. Your own `forward` is exported too. One that reads values or applies an op of
    yours, or a module with its own `updateData`, is an `ExportError` that names it.
    """
    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"export expected the path of a file to write, got {type(path).__name__}")
    entries = _checkedMetadata({} if metadata is None else metadata)
    model = modelOf(net, inputShape, fixedBatch)
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=value)
    writeModel(model, Path(path))


def modelOf(net: Module, inputShape: Any, fixedBatch: bool) -> Any:
    onnx = importExtra("onnx", "puzzle.onnx.export")
    _checkExportable(net)
    with untouched(net):
        graph, outputs = _translated(tracesFor(net, inputShape, fixedBatch))
    named = dict(zip(_numbered("output", len(outputs)), outputs, strict=True))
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
        return TYPES.get(trace.specs[slot][1].kind, np.int64)

    def tensorAt(slot: int, name: str, dtype: type | None = None) -> Tensor:
        shapes = tuple(x.specs[slot][0] for x in traces)
        values = tuple(x.values[slot] for x in traces if slot in x.values)
        return Tensor(name, shapes, dtype or typeAt(slot), values)

    inputs = list(map(tensorAt, trace.inputSlots, _numbered("input", len(trace.inputSlots)), inputTypes(trace)))
    graph, tensors = Builder(inputs, [x.batch for x in traces]), dict(zip(trace.inputSlots, inputs, strict=True))
    for slot, value in trace.values.items():
        if value is not None and trace.specs[slot] is not None:  # Rules get None for a cache.
            tensors[slot] = tensorAt(slot, asText(labels.get(id(value), "constant")))

    for owner, (op, slots, results, _) in zip(trace.owners, trace.noted, strict=True):
        graph.scope = f"{asText(trace.pathOf(owner))}." if trace.pathOf(owner) else ""
        operands: list[Tensor | None]
        try:
            if isinstance(op, Expression):
                operands = [tensorAt(results[0], ""), *(graph.cast(tensors[slot], typeAt(slot)) for slot in slots)]
            else:
                operands = [_converted(graph, op, place, tensors.get(slot)) for place, slot in enumerate(slots)]
            names = list(map(graph.nameOf, leaves(RULES[type(op)](graph, op, *operands))))
        except ExportError as error:
            raise trace.refusal(owner, error) from None
        tensors.update(zip(results, map(tensorAt, results, names), strict=True))
    outputs = [tensors[array.slot] for array in trace.outputs]
    return graph, [Tensor(graph.nameOf(x), x.shapes, x.dtype) for x in outputs]


def _converted(graph: Builder, op: Op, place: int, x: Tensor | None) -> Tensor | None:
    """An operand, in the type that the rule wants."""
    dtype = OPERAND_TYPES.get((type(op), place), np.float32)
    if x is None or x.dtype is dtype:
        return x
    if dtype is np.int64:
        raise ExportError("its indices must be an input of the net, as layers give floats")
    isMask = dtype is np.bool_ and x.dtype is np.float32
    return Tensor(graph.op("Greater", x, 0.5), x.shapes, dtype) if isMask else graph.cast(x, dtype)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]
