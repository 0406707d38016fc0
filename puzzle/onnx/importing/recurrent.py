"""Rules for RNN, LSTM and GRU."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.kernels.recurrent import RnnLayout
from puzzle.modules.layer import valuesToCheck
from puzzle.onnx.importing.elementwise import activated
from puzzle.onnx.importing.values import Rules, Value, filled, require, traced
from puzzle.ops.recurrent import Recur

GATES = {"RNN": (0,), "LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2)}  # For each of our gates, its place among ONNX's.
MODES = {
    ("RNN", ()): "tanh",
    ("RNN", ("Tanh",)): "tanh",
    ("RNN", ("Relu",)): "relu",
    ("LSTM", ()): "lstm",
    ("LSTM", ("Sigmoid", "Tanh", "Tanh")): "lstm",
    ("GRU", ()): "gru",
    ("GRU", ("Sigmoid", "Tanh")): "gru",
}


def packed(cell: str, w: Value, r: Value, b: Value = None) -> Value:
    """The one flat array of an `RnnLayout`."""
    (directions, rows, hsize), gates = r.shape, GATES[cell]
    b = filled((directions, 2 * rows), 0, w.dtype) if b is None else b
    fits = rows == len(gates) * hsize and w.shape[:-1] == (directions, rows) and b.shape == (directions, 2 * rows)
    require(fits, f"weights of shapes {w.shape}, {r.shape} and {b.shape} do not go together")
    parts = [x[n] for n in range(directions) for x in (w, r)] + list(b.reshape(2 * directions, rows))
    return np.concatenate([np.take(x.reshape(len(gates), -1), list(gates), 0).reshape(-1) for x in parts])


def recur(
    cell: str,
    x: Value,
    w: Value,
    r: Value = None,
    b: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Value = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    activations: Sequence[str] = (),
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> Value:
    """Without r, the weights were `packed` into w as the file was read."""
    directions, hsize = {"forward": 1, "reverse": 1, "bidirectional": 2}[direction], hidden_size or r.shape[2]
    own = tuple(activations[: len(activations) // directions])
    require((cell, own) in MODES and own * directions == tuple(activations), f"{activations} are not supported")
    require(peepholes is None and not input_forget, "peepholes and input_forget are not supported")
    x, h, c = (y if y is None or not layout else y.transpose(1, 0, 2) for y in map(traced, (x, h, c)))
    steps, samples, insize = x.shape
    rule, w = (
        RnnLayout(insize, hsize, 1, directions, MODES[cell, own]),
        traced(w if r is None else packed(cell, w, r, b)),
    )
    require(w.shape == (rule.size,) and steps, f"its weights cannot take data of shape {x.shape}")

    shape = directions, samples, hsize
    require(all(y is None or y.shape == shape for y in (h, c)), f"expected initial states of shape {shape}")
    if cell == "LSTM" and (h is None) != (c is None):
        h, c = (traced(filled(shape, 0, x.dtype)) if y is None else y for y in (h, c))
    isStepwise = cell == "GRU" and not linear_before_reset
    if lengths is not None:
        require(direction != "reverse" and not isStepwise, "sequence_lens is not supported with these attributes")
        ends = valuesToCheck(lengths := traced(lengths))
        fits = lengths.shape == (samples,) and ((ends >= 0) & (ends <= steps)).all()
        require(fits, f"expected {samples} lengths from 0 to {steps}")

    x = x[::-1] if direction == "reverse" else x
    y, *finals = _resetFirst(rule, x, w, h) if isStepwise else Recur(rule, True, givesState=True)(x, w, lengths, h, c)
    y = (y[::-1] if direction == "reverse" else y).reshape(steps, samples, directions, hsize)
    if layout:
        return y.transpose(1, 0, 2, 3), *(state.transpose(1, 0, 2) for state in finals)
    return y.transpose(0, 2, 1, 3), *finals


def _resetFirst(rule: RnnLayout, x: Value, flat: Value, initial: Value) -> Any:
    """A GRU whose reset gate comes before its product, which the tuned op lacks."""
    size, directions = rule.hsize, rule.directions
    matrices = flat[: -6 * size * directions].reshape(directions, -1)
    biases = flat[-6 * size * directions :].reshape(directions, 2, 3 * size).sum(1)
    sequences, finals = [], []
    for n, order in enumerate([1, -1][:directions]):
        w, r = (part.reshape(3 * size, -1) for part in np.split(matrices[n], [3 * size * rule.insize]))
        h = traced(filled((x.shape[1], size), 0, x.dtype)) if initial is None else initial[n]
        states = []
        for terms in (x @ w.T + biases[n])[::order]:
            reset, update = np.split(activated("sigmoid", terms[:, : 2 * size] + h @ r[: 2 * size].T), 2, 1)
            fresh = np.tanh(terms[:, 2 * size :] + (reset * h) @ r[2 * size :].T)
            states.append(h := fresh + update * (h - fresh))
        sequences.append(np.stack(states[::order]))
        finals.append(h)
    return np.concatenate(sequences, 2), np.stack(finals)


RULES: Rules = {cell: functools.partial(recur, cell) for cell in GATES}
