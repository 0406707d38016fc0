"""What "Coming from PyTorch" says of values."""

import numpy as np
import pytest

from puzzle import cost as c
from puzzle import modules as m
from tests.helpers import normal
from tests.pytorch.oracle import assertNear, leaf, torch


def test_a_weight_is_transposed_and_its_gradient_has_the_other_sign(rng):
    layer, x, y = m.Linear(3, 2, useBias=False), normal(rng, 4, 3), normal(rng, 4, 2)
    weight = leaf(layer.W.get().T)
    (loss := torch.nn.MSELoss()(torch.nn.functional.linear(leaf(x), weight), leaf(y))).backward()
    error, grad = (2 * c.MSE())(layer(x), y)
    layer.backward(grad)

    assert error == pytest.approx(loss.item())
    assertNear(layer.getVar("W").grad, -weight.grad.T)


def test_pooling_and_resizing_are_spelt_as_the_table_has_them(rng):
    x = normal(rng, 1, 2, 7, 8)

    assertNear(m.MaxPool2D(3, 3, ceil=True)(x), torch.nn.MaxPool2d(3, ceil_mode=True)(leaf(x)))
    assertNear(m.Resize(5, mode="linear")(x), torch.nn.functional.interpolate(leaf(x), 5, mode="bilinear"))


def test_cross_entropy_is_spelt_as_the_table_has_it(rng):
    x, labels = normal(rng, 3, 4), np.array([1, -100, 3])
    expected = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(leaf(x), torch.tensor(labels))

    assert c.CrossEntropy(ignore=-100, smoothing=0.1)(x, labels)[0] == pytest.approx(expected.item())
