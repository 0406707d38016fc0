"""A `forward` is exported, whoever wrote it."""

import numpy as np
import pytest

from puzzle import Variable
from puzzle import modules as m
from puzzle.autodiff import numpy as xp
from puzzle.containers import Sequential
from puzzle.errors import ExportError
from tests.helpers import chain, normal
from tests.onnx.runtime import assertAgrees, assertExports, exported
from tests.plan.support import BLOCKS


class OwnBackward(Sequential):
    def backward(self, grad, *args, **kwargs):
        super().backward(-grad, *args, **kwargs)

    def checkDataShape(self, shape):
        assert shape[0] > 0


@pytest.mark.parametrize(
    "build",
    [
        *map(BLOCKS.get, ("twice", "norm and dropout twice", "subclass of Sequential", "variable for an input")),
        lambda: OwnBackward([m.Linear(4, 4)]),
    ],
)
def test_a_container_that_only_calls_modules_is_exported(build):
    assertExports(Sequential([m.Linear(3, 4), build()]), (None, 3))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("branching", "Branching at '1': its forward reads values"),
        ("numpy op", "Scale at '1': it applies Gain"),
        ("subclass of Linear", "CubedLinear at '1': it applies Cube"),
    ],
)
def test_any_other_forward_is_refused_by_name(name, message):
    with pytest.raises(ExportError, match=message):
        exported(Sequential([m.Linear(3, 4), BLOCKS[name]()]), (None, 3))


def test_an_op_in_a_container_is_refused_by_name():
    block = BLOCKS["borrowing"]()
    block.modules["inner"] = m.Linear(4, 4)
    with pytest.raises(ExportError, match=r"Borrowing.*it applies Gain"):
        exported(block, (None, 4))


class Formula(m.Module):
    def __init__(self, function):
        super().__init__(name="own")
        self.function = function
        self.setVar("W", Variable(np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)))

    def forward(self, x):
        return self.function(x, self.W)


FORMULAS = {  # Of x (N, 3, 4) and w (4, 4).
    "operators": lambda x, w: (-x + 2) * w[0] / (abs(x) + 1) - x**2 + (x * x + 1) ** 1.3,
    "products": lambda x, w: [x @ w.T, x @ x.transpose(0, 2, 1), x @ w[0], xp.outer(x[:, 0, 0], x[:, 1, 1])],
    "functions": lambda x, w: [f(abs(x) + 0.1) for f in (xp.sqrt, xp.exp, xp.expm1, xp.log, xp.log1p, xp.sin, xp.cos)],
    "steps": lambda x, w: [xp.sign(x), xp.ceil(x), xp.floor(x), xp.round(x, 1), x % 0.7, x // -0.7],
    "bounds": lambda x, w: [xp.maximum(x, w[0]), xp.minimum(x, 0), xp.clip(x, -0.5, 0.5), xp.tanh(x)],
    "truth": lambda x, w: xp.where(xp.logical_or(x > 1, xp.logical_not(x >= -1)), x, (x != 0) * (x < 0.5)),
    "counts": lambda x, w: [(x > 0).sum(axis=1) * 2, xp.argmax(x, axis=2), xp.argmin(x, axis=0), (x > 0).max(axis=2)],
    "reductions": lambda x, w: [x.sum(axis=1), x.max(axis=(1, 2)), x.min(), x.std(axis=-1, keepdims=True)],
    "over the batch": lambda x, w: [x - x.mean(axis=0), x.var(), x / len(x)],
    "shapes": lambda x, w: [x.reshape(len(x), -1), x.reshape(3, -1), x[::-1, None, ..., 1:3], xp.stack([x, x], axis=1)],
    "a token for each sample": lambda x, w: xp.concatenate([xp.broadcast_to(w[None], (len(x), 4, 4)), x], axis=1),
    "constants": lambda x, w: [x * np.arange(4), x - [1.0, 2.0, 3.0, 4.0], w, x.astype(np.float16).astype(np.float32)],
    "layers": lambda x, w: m.Activation("relu")(m.Flatten()(x) * 2),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_in_a_forward_agrees_at_every_batch_size(name):
    assertExports(Formula(FORMULAS[name]), (None, 3, 4), sizes=(1, 3, 5))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x * 2 if len(x) > 1 else x + 2, "one thing with batch=2 and another with batch=1"),
        (lambda x, w: x if len(x) < 100 else -x, "one thing with batch=2 and another with batch=100"),
        (lambda x, w: xp.squeeze(x), "one thing with batch=2 and another with batch=1"),
        (lambda x, w: x * np.log(len(x)), "it works out 0.69"),
        (lambda x, w: x + np.arange(4) * len(x), "an array that is another at each size"),
    ],
)
def test_a_forward_that_depends_on_the_batch_size_exports_only_with_a_fixed_one(function, message, rng):
    net, data = chain(m.Gelu(), Formula(function)), normal(rng, 2, 3, 4)
    with pytest.raises(ExportError, match=f"Formula at 'own': .*{message}.*fixedBatch=True"):
        exported(net, data.shape)

    assertAgrees(net, exported(net, data.shape, fixedBatch=True), data)


def test_a_variable_that_a_forward_shares_with_a_layer_is_stored_once():
    layer, own = m.Linear(4, 4, useBias=False, name="fc"), Formula(lambda x, w: x @ w.T)
    own.setVar("W", layer.getVar("W"))

    assert [tensor.name for tensor in assertExports(chain(layer, own), (None, 4)).graph.initializer] == ["fc.W"]


def test_indices_may_also_be_sliced_and_compared(rng):
    class Padded(Sequential):
        def forward(self, tokens):
            return super().forward(tokens) * (tokens[..., None] > 0)

    net, tokens = Padded([m.Embedder(9, None, 4)]), rng.integers(0, 9, (3, 5))

    assertAgrees(net, exported(net, (None, 5)), tokens)
