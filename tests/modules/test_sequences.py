"""Recurrent layers on padded batches, and with states that pass from call to call."""

import copy
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.backends.cpu import bindings
from puzzle.containers import Model
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.optimizers import SGD
from tests.helpers import chain, flat, normal, side, stateOf


class Translator(Model):
    def __init__(self):
        super().__init__()
        self.encoder = m.RNN(3, 4, mode="lstm", batchFirst=True, useLengths=True, getState=True)
        self.decoder = m.RNN(2, 4, mode="lstm", getSequences=True, batchFirst=True, useState=True)

    def forward(self, source, lengths, prompt):
        _, *state = self.encoder([source, lengths])
        return self.decoder([prompt, *state])


class Reader(Model):
    """It keeps its state from batch to batch."""

    def __init__(self):
        super().__init__()
        self.rnn = m.RNN(3, 4, mode="gru", getSequences=True, batchFirst=True, useState=True, getState=True)
        self.state = self.rnn.zeroState(2)

    def forward(self, x):
        y, *self.state = self.rnn([x, *self.state])
        return y


def padded(**options):
    return m.RNN(3, 4, batchFirst=True, useLengths=True, **options)


def trainerOf(net):
    (optimizer := SGD(0.1)).setupOn(net)
    return Trainer(net, MSE(), optimizer)


def test_each_direction_ends_where_the_sample_does():
    layer = m.RNN(1, 1, direction="bi", batchFirst=True, useLengths=True)
    for views in layer.params.values():
        for name, value in {"wi": 1, "ri": 0.5, "bwi": 1}.items():
            views[name].fill(value)

    assert_array_equal(flat(layer([np.array([[[1], [2], [0], [0]]]), [2]])), [[[4]], [[3.5]]])


@pytest.mark.parametrize("mode", m.RNNMode)
def test_what_lies_in_the_padding_changes_nothing(mode, rng):
    layer = padded(mode=mode, layers=2, direction="bi", getSequences=True)
    x, lengths, g = normal(rng, 3, 4, 3), np.array([4, 0, 2], np.uint8), normal(rng, 3, 4, 8)
    isPadding, results = np.arange(4) >= lengths[:, None], []
    for filler in (0, np.nan):
        x[isPadding] = g[isPadding] = filler
        y = layer([x, lengths])
        layer.backward(g)
        results.append(flat([y, layer.grad[0], layer.getVar("W").grad]))

    np.testing.assert_equal(*results)
    assert not results[1][0][isPadding].any()
    assert not results[1][1][isPadding].any()


@pytest.mark.cpuOnly
@pytest.mark.parametrize("mode", m.RNNMode)
def test_lengths_and_states_stay_on_the_tuned_loop(mode, rng):
    layer = padded(mode=mode, direction="bi", getSequences=True, useState=True)
    with mock.patch.object(bindings, "RECURRENCE", wraps=bindings.RECURRENCE) as native:
        layer.backward(layer([normal(rng, 2, 5, 3), [5, 2], *layer.zeroState(2)]))

    assert native.call_count == 4 * tunedPathIsOn()  # Both passes of both directions.


def test_an_empty_sample_keeps_its_state_and_passes_its_gradient(rng):
    layer, state = padded(mode="lstm", useState=True, getState=True), list(normal(rng, 2, 2, 1, 4))

    assert_array_equal(flat(layer([normal(rng, 2, 5, 3), [0, 0], *state])[1:]), state)
    layer.backward([np.zeros((2, 4)), *state])
    assert_array_equal(flat(layer.grad[2:]), state)


def test_replayed_steps_follow_and_check_the_lengths_of_each_batch(rng):
    net = chain(side(m.Linear(3, 3), m.Identity()), padded(mode="gru"))
    twin, trainer, cost = copy.deepcopy(net), trainerOf(net), MSE()
    for _ in range(6):
        data, target = [normal(rng, 4, 5, 3), rng.integers(6, size=4)], normal(rng, 4, 4)
        trainer.train(data, target, random=False)
        twin.backward(cost(twin(data), target)[1], momentum=0.0)
        twin.updateParams(0.1)

    assert_allclose(net[1].W.get(), twin[1].W.get(), atol=1e-5)
    before = stateOf(net)
    with pytest.raises(m.ModuleError, match="lengths from 0 to the 5 steps of its data, got 6"):
        trainer.train([data[0], np.array([1, 6, 2, 3])], target)
    assert stateOf(net) == before


def test_gradients_reach_an_encoder_through_its_state(rng):
    data = [normal(rng, 2, 4, 3), np.array([2, 4]), normal(rng, 2, 3, 2)]
    report = puzzle.gradientCheck(Translator(), data, normal(rng, 2, 3, 4), MSE())

    assert report, report


def test_a_kept_state_gives_truncated_backpropagation(rng):
    net, cost = Reader(), MSE()
    twin, state, trainer = copy.deepcopy(net.rnn), net.state, trainerOf(net)
    for x, target in zip(normal(rng, 6, 2, 5, 3), normal(rng, 6, 2, 5, 4), strict=True):
        trainer.train(x, target, random=False)
        y, *state = twin([x, *state])
        twin.backward([cost(y, target)[1], *twin.zeroState(2)])
        twin.updateParams(0.1)

    assert_allclose(net.rnn.W.get(), twin.W.get(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "rest", "message"),
    [
        ({}, None, r"expected the list \[x, lengths\], got data of shape \(2, 5, 3\)"),
        ({}, [[1, -1]], "lengths from 0 to the 5 steps of its data, got -1"),
        ({}, [[1.5, 2]], "lengths of an integer type, got float"),
        ({}, [[1, 2, 3]], r"lengths of shape \(2,\), got \(3,\), as its data \(2, 5, 3\) is \(N, T, 3\)"),
        ({"useState": True}, [[1, 2], np.zeros((1, 2, 4))], r"h of shape \(2, 1, 4\)"),
        ({"useState": True, "mode": "lstm"}, [[1, 2], np.zeros((2, 1, 4))], r"the list \[x, lengths, h, c\]"),
    ],
)
def test_mistakes_are_named(options, rest, message):
    x = np.zeros((2, 5, 3))
    with pytest.raises(m.ModuleError, match=message):
        padded(**options)([x, *rest] if rest else x)


def test_a_forgotten_option_is_named(caplog):
    with pytest.raises(m.ModuleError, match="build it with useLengths=True"):
        m.RNN(3, 4)([np.zeros((2, 5, 3)), [1, 2]])
    m.Gelu("tanh")
    assert "write approximate='tanh'" in caplog.text


def test_only_options_that_are_used_are_saved():
    assert not {"batchFirst", "useLengths", "useState", "getState"} & m.RNN(3, 4).getBlueprint()["scheme"].keys()
    assert "approximate" not in m.Gelu().getBlueprint()["scheme"]
    (layer := m.Gelu()).approximate = "tanh"
    assert_allclose(puzzle.load(layer.save())([-2.7, 1, 2.7]).get(), [-0.0089, 0.8412, 2.6911], atol=5e-5)
