"""A `Lambda` is exported as a `forward` is, and integers stay exact in both."""

import numpy as np
import pytest

from puzzle import modules as m
from puzzle.autodiff import Lambda
from puzzle.autodiff import numpy as xp
from puzzle.errors import ExportError
from tests.helpers import chain, normal
from tests.onnx.runtime import answers, assertAgrees, exported, started
from tests.onnx.test_forward import Formula
from tests.onnx.test_free_axes import SEQUENCES, assertFollows


def test_its_variables_are_named_weights():
    gate = Lambda(lambda x, gain: xp.tanh(x * gain) - x.mean(axis=1, keepdims=True), "gate", gain=np.ones(4))
    model = assertFollows(chain(m.Linear(4, 4), gate), SEQUENCES)

    assert "gate.gain" in {tensor.name for tensor in model.graph.initializer}


def test_it_takes_and_gives_lists_and_its_outputs_are_floats():
    offsets = xp.arange(4)
    net = Lambda(lambda x: [offsets * x[0] + x[1], x[0] > 0, xp.zeros_like(x[1]), xp.argmax(x[0], axis=1)])
    model = assertFollows(net, [SEQUENCES, ("t", 4)])

    assert {output.type for output in started(model).get_outputs()} == {"tensor(float)"}


def test_it_may_use_plain_numpy():
    def function(x):
        steps = np.arange(x.shape[1])[:, None]
        return np.where(np.ones(4, bool) & (x > 0), np.exp(x), steps * np.maximum(x, -1)) + np.cumsum(x, 1).clip(0, 1)

    assertFollows(Lambda(lambda x: function(xp.asarray(x))), SEQUENCES)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads values"),
        (lambda x: x + np.random.default_rng().random(3), "another at each size or call"),
    ],
)
def test_a_function_that_no_one_graph_computes_is_refused(function, message):
    with pytest.raises(ExportError, match=f"Lambda at 'odd': .*{message}"):
        exported(chain(Lambda(function, "odd")), (2, 3), fixedBatch=True)


def test_indices_may_be_computed(rng):
    class Hashed(m.Embedder):
        def forward(self, tokens):
            return super().forward((tokens * 1_000_003 + 12_345) % 11)

    net = Hashed(11, None, 3)

    assertAgrees(net, exported(net, ("n", "t")), rng.integers(0, 2**30, (3, 5)))


def integerArithmetic(a, b, lib):
    results = [a + b, a - 2**40, a * b, a // b, a % b, -a, abs(a), b**5, lib.maximum(a, a + b), lib.minimum(a, b)]
    results += [a == a + b, a < a + 1, lib.where(b > 0, a, 7), a.sum(axis=1), a.max(axis=1), lib.argmin(a, axis=1)]
    return [*results, a.astype(np.int32) * 3, a @ b.T, (a > 0).sum(axis=1)]


def test_integer_arithmetic_is_exact(rng):
    net = Formula(lambda x, w: integerArithmetic(*x, xp))
    model = exported(net, [("n", "t")] * 2, inputTypes=[int, int])
    a = (2**54 + rng.integers(-(2**33), 2**33, (6, 40))) * rng.choice([-1, 1], (6, 1))
    b = rng.integers(-9, 9, a.shape)

    with np.errstate(divide="ignore"):
        for got, wanted in zip(answers(started(model), [a, b]), integerArithmetic(a, b, np), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_an_input_may_be_declared_a_mask(rng):
    net = Lambda(lambda x: xp.where(x[1], x[0], 0))
    model = exported(net, [("n", 3)] * 2, inputTypes=[float, bool])

    assert [x.type for x in started(model).get_inputs()] == ["tensor(float)", "tensor(bool)"]
    assertAgrees(net, model, [normal(rng, 2, 3), rng.random((2, 3)) < 0.5])


@pytest.mark.parametrize("types", [[int, int], ["text"], [complex], 3])
def test_malformed_types_are_explained(types):
    with pytest.raises(ExportError, match="inputTypes must list int, float or bool for each of the 1 inputs"):
        exported(m.Gelu(), ("n", 3), inputTypes=types)
