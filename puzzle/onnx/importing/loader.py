"""From a file to a net."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.errors import CheckpointError, ModuleError
from puzzle.modules import Linear
from puzzle.onnx.importing.graph import Graph
from puzzle.onnx.importing.learning import weightsOf
from puzzle.onnx.importing.net import FAULTS, OnnxNet
from puzzle.onnx.importing.reading import Reader
from puzzle.onnx.importing.rewriting import rewrite
from puzzle.variable import weightsAboutToBeLoaded

LARGEST_CONSTANT = 1 << 10  # In elements. A larger one is kept on the device, and saved outside the blueprint.
NARROW_FLOATS = ["float16", "bfloat16"]
AFTER_SCORES = ("Softmax", "LogSoftmax", "Sigmoid", "Identity")
TRIAL_SIZES = (32, 64)


def load(
    path: str | os.PathLike[str], outputs: str | Sequence[str] | None = None, classes: int | None = None
) -> OnnxNet:
    """Read an ONNX file as a net in eval mode, which trains, saves and exports as any other does.

    `outputs` names the values that it gives in place of the file's own; what follows them is left out. With `classes`
    it ends in a new `Linear`, its `head`. That gets the named output, or else replaces the file's last such layer.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"puzzle.onnx.load: expected a path, got {type(path).__name__}")
    classes = None if classes is None else wholeNumber("puzzle.onnx.load", "classes", classes)
    names = [outputs] if isinstance(outputs, str) else [] if outputs is None else outputs
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ModuleError(f"puzzle.onnx.load: outputs must be a value's name or a list of them, got {outputs!r:.80}")
    try:
        graph = Reader(Path(os.path.expanduser(path))).graph(list(names))
        rewrite(graph)
        if classes and len(graph.outputs) > 1:
            raise CheckpointError(f"a new head takes one value, so name one of {graph.outputs} as `outputs`")
        width = _cutBeforeScores(graph) if classes and not outputs else None
        net = _built(graph)
        if classes:
            net.head = Linear(width or _widthOf(net), classes)
            net.head.calcMode(net.calctype)
    except (*FAULTS, OSError, RecursionError) as error:
        cause = (
            error if isinstance(error, ModuleError | OSError) else f"it is malformed ({type(error).__name__}: {error})"
        )
        raise CheckpointError(f"puzzle.onnx.load: cannot load {os.fspath(path)!r}: {cause}") from error
    net.evalMode()
    return net


def _cutBeforeScores(graph: Graph) -> int:
    """Make the input of the last fully connected layer the output, and return its width."""
    producers = graph.producers()
    node = producers.get(graph.outputs[0])
    while node is not None and node.operator in AFTER_SCORES:
        node = producers.get(node.inputs[0])
    w = graph.arrays.get(node.inputs[1]) if node is not None and node.operator in ("Gemm", "MatMul") else None
    if node is None or w is None or w.ndim != 2 or node.attributes.get("transA"):
        cure = f"name the value that the new head gets, as in outputs={graph.outputs[0]!r}"
        raise CheckpointError(f"it does not end in a fully connected layer that could be replaced; {cure}")
    graph.outputs = node.inputs[:1]
    graph.prune()
    return int(w.shape[bool(node.attributes.get("transB"))])


def _widthOf(net: OnnxNet) -> int:
    widths = set()
    for trial in TRIAL_SIZES:
        shapes = [tuple(trial if isinstance(size, str) else size for size in form[2] or ()) for form in net._inputs]
        shape = net.dataShapeFrom(shapes if len(shapes) > 1 else shapes[0])
        widths.add(shape[-1])
    if len(widths) > 1:
        raise CheckpointError(f"the last axis of {net.outputNames[0]!r} is free, so no Linear can follow it")
    return int(widths.pop())


def _floatsOf(graph: Graph) -> list[str]:
    """The types that the net computes in its own precision: the file's commonest, and float32 if that is narrower."""
    counts = collections.Counter(dtype for _, dtype, _ in graph.inputs)
    for x in graph.arrays.values():
        counts[x.dtype.name] += x.size * (x.size > 1)
    commonest = next((name for name, count in counts.most_common() if count and "float" in name), "float32")
    return [commonest, "float32"] if commonest in NARROW_FLOATS else [commonest]


def _built(graph: Graph) -> OnnxNet:
    floats = _floatsOf(graph)
    for name, x in graph.arrays.items():  # NumPy has no bfloat16.
        graph.arrays[name] = x.astype(np.float32) if x.dtype.name in {*floats} & {*NARROW_FLOATS} else x
    weights = {name: graph.arrays.pop(name) for name in weightsOf(graph, floats)}
    tables = {name: x for name, x in graph.arrays.items() if x.size > LARGEST_CONSTANT}
    with weightsAboutToBeLoaded():
        net = OnnxNet(
            [list(node) for node in graph.nodes],
            graph.inputs,
            graph.outputs,
            {name: x for name, x in graph.arrays.items() if name not in tables},
            {name: (x.shape, x.dtype.name) for name, x in tables.items()},
            {name: x.shape for name, x in weights.items()},
            [(arrays[0].size, epsilon, 1 - momentum) for arrays, epsilon, momentum in graph.norms],
            floats,
        )
    if floats == ["float64"]:
        net.calcMode(np.float64)
    for name, variable in net.variableNames.items():
        net.vars[variable].data.set(weights.pop(name))
    for table, values in zip(net.tables.attrs.values() if net.tables else (), tables.values(), strict=True):
        table.set(values)
    for norm, (arrays, *_) in zip(net.norms, graph.norms, strict=True):
        for array, values in zip((norm.scale, norm.bias, norm.mean, norm.var), arrays, strict=True):
            array.set(values.astype(array.dtype).reshape(array.shape))
    return net
