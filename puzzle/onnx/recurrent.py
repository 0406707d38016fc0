"""The rule for `RNN`: one of ONNX's recurrent operators for each layer."""

import functools
from typing import Any

import numpy as np

from puzzle.modules import RNN, RNNMode
from puzzle.onnx.builder import Builder, Tensor, Value, asFloat32

# The operator, and our gates in its order.
CELLS = {
    RNNMode.relu: ("RNN", "i"),
    RNNMode.tanh: ("RNN", "i"),
    RNNMode.lstm: ("LSTM", "iofc"),
    RNNMode.gru: ("GRU", "irh"),
}
OPERANDS = {"W": ("w",), "R": ("r",), "B": ("bw", "br")}


def rnn(graph: Builder, module: RNN, x: Tensor) -> Value | list[str]:
    (kind, gates), layout = CELLS[module.mode], module.descRnn
    directions, views = layout.directions, layout.byGate(module.W)

    attributes: dict[str, Any] = {"direction": "bidirectional" if directions > 1 else "forward"}
    if kind == "RNN":
        attributes["activations"] = [module.mode.capitalize()] * directions
    elif kind == "GRU":
        attributes["linear_before_reset"] = 1

    def stacked(layer: int, label: str) -> np.ndarray:
        keys = [prefix + gate for prefix in OPERANDS[label] for gate in gates]
        own = views[layer * directions : (layer + 1) * directions]
        return np.stack([np.concatenate([asFloat32(view[key]) for key in keys]) for view in own])

    sequence: Value = x
    for layer in range(layout.layers):
        weights = [
            graph.stored((id(module.W), layout, layer, label), label, functools.partial(stacked, layer, label))
            for label in OPERANDS
        ]
        states, last = graph.opWithOutputs(kind, 2, sequence, *weights, hidden_size=module.hsize, **attributes)
        if directions == 1:  # The states are (T, directions, N, hsize).
            sequence = graph.op("Squeeze", states, graph.integers([1]))
        else:
            sequence = graph.reshape(graph.op("Transpose", states, perm=[0, 2, 1, 3]), [0, 0, 2 * module.hsize])

    if module.getSequences:
        return sequence
    ends = [graph.op("Gather", last, graph.integers(direction)) for direction in range(directions)]
    return ends if directions > 1 else ends[0]
