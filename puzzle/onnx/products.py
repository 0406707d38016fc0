"""Rules for fully connected layers, embeddings, attention and recurrence."""

import functools
from typing import Any

import numpy as np

from puzzle.onnx.builder import Builder, Rules, Tensor, Value, onHost
from puzzle.ops.arrange import LookUp
from puzzle.ops.attention import Attend, Project, Rotate
from puzzle.ops.dense import Dense, GroupDense
from puzzle.ops.recurrent import Recur

# The recurrent operator, our gates in its order, and the parts of each of its operands.
CELLS = {"relu": ("RNN", "i"), "tanh": ("RNN", "i"), "lstm": ("LSTM", "iofc"), "gru": ("GRU", "irh")}
CELL_OPERANDS = {"W": ("w",), "R": ("r",), "B": ("bw", "br")}


def dense(graph: Builder, op: Dense, x: Tensor, w: Tensor, b: Tensor | None) -> Value:
    bias = [graph.weight(b, [-1])] if b else []
    if x.ndim == 2:
        return graph.op("Gemm", x, w, *bias, transB=int(op.transpose))
    product = graph.op("MatMul", x, graph.op("Transpose", w, perm=[1, 0]) if op.transpose else w)
    return graph.op("Add", product, *bias) if b else product


def groupDense(graph: Builder, op: GroupDense, x: Tensor, w: Tensor | None, b: Tensor | None) -> Value:
    def swapped(values: Value) -> Value:
        return values if op.groupsFirst else graph.op("Transpose", values, perm=[1, 0, 2])

    result = swapped(x)
    if w:
        result = graph.op("MatMul", result, graph.op("Transpose", w, perm=[0, 2, 1]) if op.transpose else w)
    if b:
        result = graph.op("Add", result, graph.unsqueeze(b, [1]))
    if x.shape[0 if op.groupsFirst else 1] == 1 and all(part.shape[0] == 1 for part in (w, b) if part):
        result = graph.op("Expand", result, graph.integers([op.groups, 1, 1]))
    return swapped(result)


def lookUp(graph: Builder, op: LookUp, indices: Tensor, table: Tensor) -> Value:
    """Gather reads -1 as the last row. A row of zeros there would keep the table from being shared with a Linear."""
    isPadding = graph.unsqueeze(graph.op("Less", indices, graph.integers(0)), [indices.ndim])
    return graph.op("Where", isPadding, 0, graph.op("Gather", table, indices))


def attend(graph: Builder, op: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *_: None) -> Value:
    size = q.sizes[-1]
    width = size // op.heads

    def byHead(x: Tensor, order: list[int]) -> str:
        heads = graph.reshape(x, [0, 0, x.sizes[-1] // width, width])
        if (group := size // x.sizes[-1]) > 1:
            heads = graph.op("Gather", heads, graph.integers([head // group for head in range(op.heads)]), axis=2)
        return graph.op("Transpose", heads, perm=order)

    def positions(x: Tensor) -> str:
        return graph.countTo(graph.sizeOf(x, 1)) if x.shape[1] is None else graph.integers(range(x.shape[1]))

    scores = graph.op("Mul", graph.op("MatMul", byHead(q, [0, 2, 1, 3]), byHead(k, [0, 2, 3, 1])), width**-0.5)
    allowed = graph.unsqueeze(mask, range(1, 5 - mask.ndim)) if mask else None
    if op.causal:
        isEarlier = graph.op("LessOrEqual", positions(k), graph.unsqueeze(positions(q), [1]))
        allowed = graph.op("And", allowed, isEarlier) if allowed else isEarlier
    if allowed:  # Not -inf, which would make NaN of a position that sees nothing.
        scores = graph.op("Where", allowed, scores, float(np.finfo(np.float32).min))
    weights = graph.op("Softmax", scores, axis=3)
    if mask and allowed:
        weights = graph.op("Where", allowed, weights, 0)
    mixed = graph.op("Transpose", graph.op("MatMul", weights, byHead(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return graph.reshape(mixed, [0, 0, size])


def rotate(graph: Builder, op: Rotate, x: Tensor, cos: Tensor, sin: Tensor) -> Value:
    leading = [0] * (x.ndim - 1)
    halves = graph.reshape(x, [*leading, op.heads, 2, cos.sizes[-1]])
    cosines, sines = (graph.unsqueeze(part, [x.ndim - 1, x.ndim]) for part in (cos, sin))
    swapped = graph.op("Mul", graph.op("Gather", halves, graph.integers([1, 0]), axis=x.ndim), sines)
    turned = graph.op("Mul", swapped, graph.unsqueeze(graph.constant([-1, 1]), [1]))
    return graph.reshape(graph.op("Add", graph.op("Mul", halves, cosines), turned), [*leading, x.sizes[-1]])


def recur(
    graph: Builder, op: Recur, x: Tensor, w: Tensor, lengths: Tensor | None, *given: Tensor | None
) -> list[Value]:
    """One of ONNX's recurrent operators for each layer."""
    layout, flat = op.layout, w.values[0]
    (kind, gates), directions, views = CELLS[layout.mode], layout.directions, layout.byGate(flat)

    attributes: dict[str, Any] = {"direction": "bidirectional" if directions > 1 else "forward"}
    if kind == "RNN":
        attributes["activations"] = [layout.mode.capitalize()] * directions
    elif kind == "GRU":
        attributes["linear_before_reset"] = 1

    def stacked(layer: int, label: str) -> np.ndarray:
        keys = [prefix + gate for prefix in CELL_OPERANDS[label] for gate in gates]
        own = views[layer * directions : (layer + 1) * directions]
        return np.stack([np.concatenate([onHost(view[key]) for key in keys]) for view in own])

    ends, finals = graph.cast(lengths, np.int32) if lengths else "", []
    sequence: Value = x
    for layer in range(layout.layers):
        weights = [
            graph.stored((id(flat), layout, layer, label), label, functools.partial(stacked, layer, label))
            for label in CELL_OPERANDS
        ]
        bounds = [graph.integers([n * directions]) for n in (layer, layer + 1)]
        initial = [graph.op("Slice", state, *bounds, graph.integers([0])) for state in given if state]
        inputs = [sequence, *weights, *([ends, *initial] if lengths or initial else [])]
        states, *final = graph.opWithOutputs(
            kind, 1 + len(layout.states), *inputs, hidden_size=layout.hsize, **attributes
        )
        if lengths:  # ONNX does not say what the final state of an empty sequence is.
            isEmpty = graph.unsqueeze(graph.op("Equal", lengths, graph.integers(0)), [1])
            final = [graph.op("Where", isEmpty, initial[n] if initial else 0, state) for n, state in enumerate(final)]
        finals.append(final)
        if directions == 1:  # The states are (T, directions, N, hsize).
            sequence = graph.op("Squeeze", states, graph.integers([1]))
        else:
            sequence = graph.reshape(graph.op("Transpose", states, perm=[0, 2, 1, 3]), [0, 0, 2 * layout.hsize])
    results: list[Value] = (
        [sequence] if op.sequences else [graph.op("Gather", final[0], graph.integers(j)) for j in range(directions)]
    )
    return results + [graph.op("Concat", *parts, axis=0) for parts in zip(*finals, strict=True) if op.givesState]


RULES: Rules = {
    Dense: dense,
    GroupDense: groupDense,
    LookUp: lookUp,
    Attend: attend,
    Rotate: rotate,
    Recur: recur,
    Project: lambda graph, op, *operands: [dense(graph, Dense(), *part) for part in op._parts(operands)],
}
