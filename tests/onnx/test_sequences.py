"""Recurrent layers with lengths and states, and missing values."""

import numpy as np
import pytest

from puzzle import modules as m
from tests.helpers import normal
from tests.modules.test_sequences import Translator
from tests.onnx.runtime import assertAgrees, dimensions, exported, exportedFor, shaken


@pytest.mark.parametrize("mode", m.RNNMode)
@pytest.mark.parametrize(("direction", "batchFirst", "useState"), [("bi", False, True), ("uni", True, False)])
def test_lengths_and_states_agree_also_for_empty_samples(mode, direction, batchFirst, useState, rng):
    options = {"batchFirst": batchFirst, "useLengths": True, "useState": useState, "getState": True}
    net = shaken(m.RNN(3, 4, 2, mode, direction, getSequences=True, **options), rng)

    def batch(*lengths):
        x, states = normal(rng, 5, len(lengths), 3), net.zeroState(len(lengths)) * useState
        return [x.swapaxes(0, int(batchFirst)), np.array(lengths), *(normal(rng, *state.shape) for state in states)]

    assertAgrees(net, exportedFor(net, batch(1, 2)), batch(5, 0, 2), batch(3), batch(0, 0))


@pytest.mark.parametrize("marks", [("n", "t"), (None, None)])
@pytest.mark.parametrize("batchFirst", [False, True])
@pytest.mark.parametrize("getSequences", [False, True])
def test_lengths_and_states_follow_free_axes(marks, batchFirst, getSequences, rng):
    options = {"batchFirst": batchFirst, "useLengths": True, "useState": True, "getState": True}
    net = shaken(m.RNN(3, 4, 1, "lstm", "bi", getSequences=getSequences, **options), rng)

    def shapes(n, t):
        x, state = ((n, t, 3), (n, 2, 4)) if batchFirst else ((t, n, 3), (2, n, 4))
        return [x, (n,), state, state]

    def batch(n, t):
        return [normal(rng, *shape) if shape[1:] else rng.integers(0, t + 1, n) for shape in shapes(n, t)]

    model = exported(net, shapes(*marks))

    assert dimensions(model.graph.input[0])[not batchFirst] == (marks[0] or "batch")
    assertAgrees(net, model, batch(1, 1), batch(3, 7), batch(4, 2))


def test_an_encoder_hands_its_state_to_a_decoder(rng):
    net, data = shaken(Translator(), rng), [normal(rng, 2, 4, 3), np.array([2, 4]), normal(rng, 2, 3, 2)]

    assertAgrees(net, exportedFor(net, data), data, [array[:1] for array in data])


def test_the_scaling_fills_missing_values_and_keeps_its_digits_beside_a_large_offset(rng):
    x = rng.normal([1e5, 0], [0.5, 1e-6], (20, 2)).astype(np.float32)
    x[::3, 1] = np.nan
    net = m.Standardize.fromData(x)

    assertAgrees(net, exportedFor(net, x), x)
