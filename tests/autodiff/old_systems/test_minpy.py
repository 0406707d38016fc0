"""What MinPy's programs do, with their own imports."""

import collections
import json
from pathlib import Path

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.errors import AutodiffError
from puzzle.modules import Activation, Linear, sigmoid
from puzzle.ops.algebra.statistics import Statistics
from tests.autodiff.old_systems.support import oldSystems
from tests.helpers import chain, numericGradient

with oldSystems():
    import minpy
    import minpy.dispatch.policy
    import minpy.numpy as np
    from minpy import core
    from minpy.array import Array, Number, Value, wrap
    from minpy.array_variants import ArrayType
    from minpy.context import cpu, current_context, set_context
    from minpy.core import grad, grad_and_loss
    from minpy.numpy import random
    from minpy.primitive import customop
    from minpy.utils.gradient_checker import quick_grad_check


class Classifier:
    """Logistic regression on random data, which it can learn by heart."""

    def __init__(self, scores=np.dot, shape=(50, 25)):
        self.scores, self.weights = scores, random.rand(*shape) - 0.5
        self.inputs, self.labels = random.rand(32, 50) - 0.5, random.randint(0, 25, 32)
        self.targets = np.zeros((32, 25))
        self.targets[np.arange(32), self.labels] = 1

    def predict(self, weights):
        return (1 + np.tanh(self.scores(self.inputs, weights) / 2)) * 0.5

    def loss(self, weights):
        p = self.predict(weights)
        return -np.sum(np.log(self.targets * p + (1 - self.targets) * (1 - p)))

    def train(self, steps=40):
        """Returns the number of mistakes that remain."""
        slope = grad(self.loss, [0])
        for _ in range(steps):
            self.weights -= slope(self.weights) * 0.2
        return np.count_nonzero(np.argmax(self.predict(self.weights), axis=1) - self.labels)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums_and_minima_of_integers(axis, keepdims):
    x = numpy.array([[4, 7], [7, 4], [3, 3]])
    bySum, byMin = (grad(lambda a, f=f: f(a, axis=axis, keepdims=keepdims))(x).asnumpy() for f in (np.sum, np.min))

    assert_array_equal(bySum, numpy.ones((3, 2)))
    assert_array_equal(byMin, x == x.min(axis, keepdims=True))


def test_functions_of_plain_numbers():
    assert grad(lambda x: 7)(0) == 0.0
    assert grad(lambda x: (x * 2, x)[1])(1) == 1
    assert grad_and_loss(lambda x: 2 * x**2 - x + 3)(5) == (19, 48)


def test_gradients_by_two_arguments_and_with_an_injected_factor():
    x, y = random.rand(3, 3), np.random.random((3, 3))
    byX, byY = core.grad(lambda a, b: a * b, argnum=[0, 1])(x, y)

    assert_array_equal([byX.asnumpy(), byY.asnumpy()], [y.asnumpy(), x.asnumpy()])
    assert_array_equal(core.grad(lambda a: a)(x).asnumpy(), numpy.ones((3, 3)))
    assert_array_equal(core.grad(lambda *args, **kwargs: args[0] * y)(x).asnumpy(), y.asnumpy())


def test_logistic_regression_learns_with_and_without_a_bias():
    bias = np.zeros(25)

    assert Classifier().train() == Classifier(lambda x, w: np.dot(x, w) + bias).train() == 0


def test_a_slice_of_the_weights_learns_and_the_rest_has_no_gradient():
    problem = Classifier(lambda x, w: np.dot(x, w[:, ::2]), (50, 50))
    row = Value.wrap(grad(problem.loss)(problem.weights)[0, :10]).get_data(ArrayType.NUMPY)

    assert (row != 0).tolist() == [True, False] * 5
    assert problem.train() == 0


def test_logistic_regression_learns_through_a_prebuilt_net():
    net = core.Function(chain(Linear(50, 25, transpose=True, name="fc"), Activation(sigmoid)), {"x": (32, 50)})
    problem = Classifier(shape=(25, 50))
    problem.predict = lambda weights: net(x=problem.inputs, fc_W=weights)

    assert problem.train() == 0
    assert problem.loss(problem.weights)[0] < 60


def test_arrays_are_made_in_the_context_of_the_moment(contexts):
    set_context(contexts[1])
    with contexts[0]:
        problem = Classifier()
        problem.train(2)
    with cpu():
        product = np.dot(random.rand(2, 3), random.rand(3, 2))

    assert (problem.weights.context, f"{product.context}") == (contexts[0], "cpu(0)")
    assert random.rand(2).context == current_context() == contexts[1]


def test_statistics_count_a_programs_operations(monkeypatch, capsys):
    monkeypatch.setattr(Statistics, "counts", None)
    np.record_op_stat()
    Classifier().train(3)
    np.show_op_stat()

    assert ["tanh", "4"] in [line.split()[::2] for line in capsys.readouterr().out.splitlines()]


def test_a_custom_softmax_loss():
    @customop("numpy")
    def entropy(scores, labels):
        return numpy.mean(numpy.logaddexp.reduce(scores, 1) - scores[range(len(scores)), labels])

    entropy.def_grad(lambda _, x, labels: lambda g: g * (np.softmax(x).asnumpy() - numpy.eye(5)[labels]) / len(x))
    case = json.loads((Path(__file__).parents[1] / "softmax_case.json").read_text())
    slope, loss = grad_and_loss(entropy)(np.array(case["logits"]), np.array(case["labels"]))

    assert_allclose(loss.asnumpy(), case["publishedLoss"], rtol=1e-6)
    assert_allclose(slope.asnumpy(), case["publishedGrad"], rtol=2e-6)


@pytest.mark.parametrize("convert", [numpy.array, np.array])
def test_a_checker_of_ones_own_finds_the_types_that_it_tests_for(convert, rng):
    def function(x, gain):
        return np.sum(np.tanh(x) * gain)

    start, direction = convert(rng.normal(size=(2, 3))), rng.normal(size=(2, 3))
    numeric = (function(start + 0.005 * direction, 3) - function(start - 0.005 * direction, 3)) / 0.01
    analytic = np.sum(grad(function)(start, 3) * direction)

    assert [isinstance(numeric, kind) for kind in (minpy.array.Array, Value, Number)] == [True, True, False]
    assert isinstance(start, Value) == (convert is np.array)
    assert abs((analytic - numeric).get_data(None)) < abs((analytic * 0.01).asnumpy())
    assert quick_grad_check(lambda x: function(x, 3), start, rs=numpy.random.RandomState(0))


def test_conversions_go_through_lists_tuples_and_dicts():
    pair, array = collections.namedtuple("pair", "a b"), np.ones(2)
    ours = core.numpy_to_minpy({"p": pair(numpy.ones(2), [array]), "n": 2, "mode": "train", "none": None})
    theirs = core.return_numpy(lambda: [ours, 3])()

    assert wrap(array) is Value.wrap(array) is ours["p"].b[0] is array
    assert [type(x) for x in (ours["p"].a, ours["n"], wrap([1, 2]))] == [Array] * 3
    assert [type(x) for x in (theirs[0]["p"].a, theirs[0]["p"].b[0], theirs[1])] == [numpy.ndarray] * 2 + [int]
    assert (theirs[0]["mode"], theirs[0]["none"], theirs[0]["n"]) == ("train", None, 2)
    assert core.convert_args(lambda x, size: (type(x), type(size)))(numpy.ones(2), size=2) == (Array, int)
    with pytest.raises(AutodiffError, match="only NumPy arrays"):
        array.get_data(ArrayType.MXNET)


@pytest.mark.parametrize("convert", [list, numpy.float32, np.array, lambda x: np.array(x, float)])
def test_class_numbers_are_encoded_in_place(convert):
    out = np.zeros((3, 4))

    assert np.onehot_encode(convert([1, 0, 3]), out) is out
    assert_array_equal(out, numpy.eye(4)[[1, 0, 3]])


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 3], "from 0 to 2, got 3"), ([-1, 0], "got -1"), ([0.5, 1], "got 0.5"), ([0], r"\(1,\) and \(2, 3\)")],
)
def test_bad_class_numbers_are_refused_and_nothing_is_written(indices, message):
    out = np.zeros((2, 3))
    with pytest.raises(AutodiffError, match=message):
        np.onehot_encode(indices, out)

    assert not out.any()


def test_a_solver_whose_loss_reads_the_model_and_encodes_its_labels(rng):
    x, labels, start = rng.normal(size=(6, 4)), np.array([0.0, 2, 1, 1, 0, 2]), rng.normal(size=(4, 3))
    params = {"w": np.array(start), "b": np.zeros(3)}

    def loss(*ignored):
        targets = np.zeros([6, 3])
        np.onehot_encode(labels, targets)
        return np.sum((np.dot(x, params["w"]) + params["b"] - targets) ** 2)

    (byW, _), _ = core.grad_and_loss(loss, argnum=range(2))(*params.values())
    expected = numericGradient(lambda w: numpy.sum((x @ w - numpy.eye(3)[[0, 2, 1, 1, 0, 2]]) ** 2), start)
    assert_allclose(byW, expected, atol=1e-4)
