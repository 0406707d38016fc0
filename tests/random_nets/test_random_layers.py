"""Random layers cannot be compared with PyTorch's, so their draws are read from the updates and the errors."""

import itertools

import numpy as np
import pytest

import puzzle
from puzzle import cost as costs
from puzzle import modules as m
from puzzle import optimizers
from puzzle.containers import Sequential
from puzzle.handlers import Trainer


@pytest.mark.parametrize("method", ["train", "fit"])
@pytest.mark.parametrize("kind", ["Dropout", "Dropout2D"])
def test_dropout_masks_differ_from_step_to_step_and_serve_both_passes(kind, method):
    """With one sample of ones, a weight before the dropout and one after it move only where it kept the value."""
    size, steps = 256, 6
    puzzle.seed(0)
    first, dropout, last = m.Linear(1, size, useBias=False), getattr(m, kind)(0.5), m.Linear(size, 1, useBias=False)
    net = Sequential()
    net.extend([first, m.Reshape((-1, size, 1, 1)), dropout, m.Flatten(), last])
    for layer in (first, last):
        layer.W.fill(0.1)
    optimizer, history = optimizers.SGD(1e-5), []
    optimizer.setupOn(net)

    def note(_=None):
        history.append([layer.W.get().ravel() for layer in (first, last)])

    note()
    trainer = Trainer(net, costs.MSE(), optimizer, note, batchsize=1)
    for p in (0.5, 0.5, 0.9):
        dropout.p = p
        getattr(trainer, method)(np.ones((steps, 1)), np.full((steps, 1), -50.0))

    before, after = (np.diff(history, axis=0) != 0).transpose(1, 0, 2)
    assert np.array_equal(before, after), "backward used another mask than forward"
    assert abs(after[: 2 * steps].mean() - 0.5) < 0.05
    assert abs(after[2 * steps :].mean() - 0.1) < 0.05, "a new p was not followed"
    assert min((a != b).mean() for a, b in itertools.combinations(after[: 2 * steps], 2)) > 0.3
    assert len({mask.tobytes() for mask in after}) == 3 * steps


@pytest.mark.parametrize("kind", ["Dropout", "NoiseInjector", "attention", "RNN"])
def test_random_layers_draw_anew_in_each_step_and_repeat_under_a_seed(kind):
    """Nothing learns and the batch is the same, so only the draws can change the error."""
    data = np.random.default_rng(0).standard_normal((4, 6, 8), np.float32)

    def errors():
        puzzle.seed(1)
        middle = {
            "Dropout": lambda: [m.Dropout(0.5)],
            "NoiseInjector": lambda: [m.NoiseInjector()],
            "attention": lambda: [m.MultiHeadAttention(8, 2, dropout=0.5)],
            "RNN": lambda: [m.SwapAxes(0, 1), m.RNN(8, 8, 2, "lstm", dropout=0.5, getSequences=True), m.SwapAxes(0, 1)],
        }[kind]()
        net, cost, optimizer, seen = Sequential(), costs.MSE(), optimizers.SGD(0.0), []
        net.extend([m.Linear(8, 8), *middle, m.Linear(8, 8)])
        optimizer.setupOn(net)
        trainer = Trainer(net, cost, optimizer, lambda _: seen.append(cost.getError()))
        for _ in range(2):
            trainer.train(iter([(data, data)] * 5))
        return seen

    assert len(set(errors())) == 10
    assert errors() == errors()
