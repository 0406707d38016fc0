"""Padded sequences and recurrent states, and the norm and activation of language models."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puzzle import modules as m
from tests.helpers import normal
from tests.pytorch.oracle import assertAgrees, functional, torch

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def packedTwin(layer):
    """PyTorch's layer on packed sequences, as a function of our inputs and our flat W."""
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(layer.mode, torch.nn.RNN)
    options = {"nonlinearity": layer.mode.value} if kind is torch.nn.RNN else {}
    directions, rnn = layer.descRnn.directions, torch.nn.utils.rnn
    network = kind(layer.insize, layer.hsize, layer.layers, bidirectional=directions > 1, **options).double()

    def swapped(tensor):
        return tensor.transpose(0, 1) if layer.batchFirst else tensor

    def run(data, W):
        x, *rest = data if isinstance(data, list) else [data]
        named = sorted(network.named_parameters(), key=lambda item: item[0].startswith("bias"))
        parts = W.split([parameter.numel() for _, parameter in named])
        weights = {name: part.view_as(like) for (name, like), part in zip(named, parts, strict=True)}
        steps, count, _ = (x := swapped(x)).shape
        packed = rnn.pack_padded_sequence(x, rest.pop(0) if layer.useLengths else [steps] * count, enforce_sorted=False)
        initial = tuple(map(swapped, rest))
        y, final = torch.func.functional_call(
            network, weights, (packed, initial[0] if len(rest) == 1 else initial or None)
        )
        final = final if isinstance(final, tuple) else [final]
        sequence = swapped(rnn.pad_packed_sequence(y, total_length=steps)[0])
        outputs = [sequence] if layer.getSequences else list(final[0][-directions:])
        return outputs + [swapped(state) for state in final if layer.getState]

    return run


def inputsFor(layer, steps, count, rng):
    x = normal(rng, *((count, steps) if layer.batchFirst else (steps, count)), layer.insize)
    rest = [rng.integers(1, steps + 1, count)] * layer.useLengths
    rest += [normal(rng, *state.shape) for state in layer.zeroState(count) if layer.useState]
    return [x, *rest] if rest else x


@pytest.mark.parametrize("mode", m.RNNMode)
@settings(max_examples=max(6, settings().max_examples // 8))
@given(generators)
def test_any_options_give_what_packed_sequences_do(mode, rng):
    steps, count, insize, hsize, layers = map(int, rng.integers(1, [7, 9, 5, 20, 4]))
    flags = {
        name: bool(rng.random() < 0.6) for name in ("getSequences", "batchFirst", "useLengths", "useState", "getState")
    }
    layer = m.RNN(insize, hsize, layers, mode, str(rng.choice(["uni", "bi"])), **flags)

    assertAgrees(layer, inputsFor(layer, steps, count, rng), packedTwin(layer), rng, 1e-4)


@pytest.mark.parametrize(("count", "hsize"), [(100, 24), (3, 130)])  # Threads share out the samples, or the units.
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_large_padded_batches(mode, count, hsize, rng):
    layer = m.RNN(3, hsize, 1, mode, "bi", getSequences=True, useLengths=True, useState=True, getState=True)

    assertAgrees(layer, inputsFor(layer, 4, count, rng), packedTwin(layer), rng, 1e-4)


@given(st.lists(st.integers(1, 19), min_size=1, max_size=3), st.integers(1, 3), generators)
def test_rms_norm(shape, axes, rng):
    size = shape[-axes:]

    def peer(x, scale):
        return functional.rms_norm(x, size, scale, 1e-2)

    assertAgrees(m.RMSNorm(size, 1e-2), (normal(rng, *shape[::-1]) + 2).T, peer, rng)


def test_the_tanh_form_of_gelu(rng):
    x = np.float32(np.linspace(-12, 12, 97))
    layer = m.Gelu(approximate="tanh")

    assertAgrees(layer, x, lambda x: functional.gelu(x, approximate="tanh"), rng, 1e-6)
    np.testing.assert_array_equal(layer(np.float32([-1e30, 1e30])).get(), np.float32([0, 1e30]))
    layer.backward(np.ones(2))
    np.testing.assert_array_equal(layer.grad.get(), [0, 1])
