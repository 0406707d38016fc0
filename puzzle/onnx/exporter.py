"""From a net to a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.errors import ExportError
from puzzle.modules import Module
from puzzle.onnx.builder import Builder, Tensor, asText, nameOf
from puzzle.onnx.inputs import inputsOf, numbered, wantedTypes
from puzzle.onnx.model import assemble
from puzzle.onnx.rules import ruleFor
from puzzle.onnx.walk import Walk, leaves, mapLeaves, refusals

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

    The net is neither run nor changed. A module with a forward pass of your own is an `ExportError` that names it.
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
    inputs, batches = inputsOf(net, inputShape, fixedBatch)
    graph = Builder(reserved=[tensor.name for tensor in leaves(inputs)])

    def visit(module: Module, path: str, data: Any) -> Any:
        types = iter(wantedTypes(module, len(leaves(data))))
        with graph.within(path):
            graph.inputOf[id(module)] = data = mapLeaves(lambda x: _converted(graph, x, next(types)), data)
            return mapLeaves(nameOf, ruleFor(module)(graph, module, data))

    results = leaves(Walk(batches, visit).through(net, inputs))
    outputs = dict(zip(numbered("output", len(results)), results, strict=True))
    return assemble(onnx, graph, asText(str(net.name or type(net).__name__)), leaves(inputs), outputs, batches)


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


def _converted(graph: Builder, x: Tensor, dtype: type) -> Tensor:
    if x.dtype is dtype:
        return x
    isMask = dtype is np.bool_ and x.dtype is np.float32
    return Tensor(graph.op("Greater", x, 0.5) if isMask else graph.op("Cast", x, to=dtype), x.shapes, dtype)
