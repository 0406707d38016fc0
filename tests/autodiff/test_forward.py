"""Operators and NumPy's functions in a module's `forward`."""

import pickle

import numpy
import pytest
from numpy.testing import assert_allclose

import puzzle.autodiff.numpy as np
from puzzle import modules as m
from puzzle.autodiff import Function, customop, grad
from puzzle.core import settings
from puzzle.cost import MSE
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.modules.passes import backwardThrough, capture
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.dense import Dense
from puzzle.optimizers import SGD
from puzzle.plan.trace import Trace, planOf
from puzzle.variable import Variable
from tests.autodiff.test_table import CASES, Reference, draw
from tests.helpers import assertClose, chain, normal, numericGradient


class Formula(m.Module):
    def __init__(self, function, **variables):
        super().__init__()
        self.function = function
        for name, values in variables.items():
            self.setVar(name, Variable(to_gpu(numpy.float32(values))))

    def forward(self, x):
        return self.function(self, x)


class Ranker(m.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = m.Linear(3, 3), m.Linear(3, 1)

    def forward(self, pair):
        a, b = pair
        for _ in range(2):
            a, b = np.tanh(self.block(a)), np.tanh(self.block(b))
        return self.head(a * b)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fuses", [False, True])
def test_each_function_has_numpys_values_and_the_gradient_of_its_differences(name, fuses, rng):
    function, *shapes = CASES[name]
    points = draw(shapes, rng)
    module = Formula(lambda _, xs: function(np, *xs).astype("d") * 2)
    module.calcMode(numpy.float64)
    expected = function(Reference(), *points) * 2.0
    weights = rng.normal(size=expected.shape)

    if fuses:
        y = Function(module)([np.array(x, "d") for x in points]).asnumpy()
        found = grad(lambda xs: Function(module)(xs) * weights)([np.array(x, "d") for x in points])
    else:
        y = module([to_gpu(x) for x in points]).get()
        module.backward(to_gpu(numpy.asarray(weights)))
        found = module.grad

    assert_allclose(y, expected, rtol=1e-12)
    for n, gradient in enumerate(found):

        def total(x, n=n):
            return numpy.sum(function(Reference(), *points[:n], x, *points[n + 1 :]) * 2.0 * weights)

        assert_allclose(numpy.asarray(gradient), numericGradient(total, points[n]), atol=1e-6)


def test_a_child_may_be_called_twice_between_functions(rng):
    net, a, b = Ranker(), normal(rng, 5, 3), normal(rng, 5, 3)

    def scores(W):
        def tower(x):
            return numpy.tanh(numpy.tanh(x @ W) @ W)

        return (tower(a) * tower(b)) @ net.head.W.get()

    W = net.block.W.get().astype(float)
    assertClose(net([a, b]), scores(W))
    net.backward(numpy.ones((5, 1), "f"))
    assertClose(net.block.vars["W"].grad, numericGradient(lambda W: scores(W).sum(), W), 1e-4)


def gated(module, x):
    return np.where(x > 0, x, 0.1 * x) * np.sigmoid(module.W * x + module.W) - np.square(module.W) / 4


def test_a_chain_is_one_step_and_keeps_every_use_of_a_variable(rng):
    x, W = normal(rng, 6, 3), normal(rng, 3)
    net, trace = Formula(gated, W=W), Trace()
    result = capture(net, to_gpu(x), trace)
    assert len(trace.plan()) == 1

    def expected(W):
        return numpy.where(x > 0, x, 0.1 * x) / (1 + numpy.exp(-W * x - W)) - W**2 / 4

    assertClose(trace.valuesOf(result), expected(W))
    net.vars["W"].grad.fill(numpy.nan)
    backwardThrough(net, trace, result, to_gpu(numpy.ones_like(x)), momentum=0.0)
    assertClose(net.vars["W"].grad, numericGradient(lambda W: expected(W).sum(), W.astype(float)), 1e-4)


@pytest.mark.parametrize("size", [3, 1 << 15])
def test_a_trainer_gives_the_same_steps_fused_or_not(size, rng):
    x, target, W, weights = normal(rng, 4, 2), normal(rng, 4, size), normal(rng, size), normal(rng, 2, size)
    results = []
    for fuse in True, False:
        net, optimizer = chain(first := m.Linear(2, size), Formula(gated, W=W)), SGD(0.5)
        first.W.set(weights)
        optimizer.setupOn(net)
        for _ in range(4):
            Trainer(net, MSE(), optimizer, batchsize=4, fuse=fuse).train(x, target, random=False)
        results.append(first.W.get() - weights)

    assert results[0].any()
    assert_allclose(*results, rtol=1e-3, atol=1e-6)


def scheduled(module, x):
    module.steps += 1
    y = gated(module, x) * (1 + module.steps / 8)
    return np.softmax(np.sin(y)[:, ::-1].T).T - y.mean(0) + (y > 0.1) * x**0


def test_replayed_steps_equal_plain_ones(rng, monkeypatch, useGpu):
    x, target, W, weights = normal(rng, 32, 2), normal(rng, 32, 3), normal(rng, 3), normal(rng, 2, 3)
    results, runs, forward = [], [], Expression.forward
    monkeypatch.setattr(Expression, "forward", lambda *args: runs.append(args) or forward(*args))
    for replay in False, True:
        monkeypatch.setattr(settings, "replay", replay)
        net, optimizer = chain(first := m.Linear(2, 3), last := Formula(scheduled, W=W)), SGD(0.1)
        first.W.set(weights)
        last.steps = 0
        optimizer.setupOn(net)
        Trainer(net, MSE(), optimizer, batchsize=4).train(x, target, random=False)
        results.append((first.W.get().tolist(), last.W.get().tolist(), len(runs)))
        runs.clear()

    assert results[0][:2] == results[1][:2]
    if not useGpu:
        assert results[1][2] <= results[0][2] / 2


def test_new_numbers_and_lengths_take_effect_and_need_no_new_plan():
    net, plans = Formula(lambda module, x: np.tanh(x * module.rate) + 1), []
    for length in range(1, 5):
        net.rate, trace = length / 8, Trace()
        y = trace.valuesOf(capture(net, to_gpu(numpy.ones((length, 2), "f")), trace))
        plans.append(planOf.cache_info().misses)
        assertClose(y, numpy.full((length, 2), numpy.tanh(length / 8) + 1))

    assert len(set(plans)) == 1


def test_a_value_that_python_holds_is_not_fused_away():
    def function(module, x):
        module.kept = x + 1
        return module.kept * 2

    net, trace = Formula(function), Trace()
    y = trace.valuesOf(capture(net, to_gpu(numpy.ones((1, 1), "f")), trace))

    assert (y.get(), net.kept.get(), (net.kept * 3).get()) == (4, 2, 6)


def test_a_statistic_is_read_before_a_later_op_moves_it():
    norm = m.BatchNorm(1, sscale=0)
    net, trace = Formula(lambda _, x: (x - norm.mean.reshape(1, 1)) + 0 * norm(x)), Trace()

    assertClose(trace.valuesOf(capture(net, to_gpu(numpy.float32([[1], [3]])), trace)), numpy.float32([[1], [3]]))


def test_any_kind_of_array_may_stand_on_the_left():
    host = numpy.full((1, 1), 2.0)
    net = Formula(lambda _, x: host * x + to_gpu(host.astype("f")) * x + np.array(host) * x + [[1]] / x)
    net.backward(net(numpy.ones((1, 1))))

    assert (net.data.get(), net.data.dtype, net.grad.get()) == (7, numpy.float32, 7 * 5)


@pytest.mark.parametrize("isTrain", [True, False])
def test_a_function_of_a_variable_may_be_an_ops_operand_in_either_mode(isTrain):
    f = Function(Formula(lambda module, x: Dense()(x, np.square(module.W), None), W=[[1]]))
    f.is_train = isTrain

    assert grad(lambda W: f([[2.0]], W=W))([[3.0]]) == 12


def test_a_net_may_be_summarised_and_pickled_between_its_passes(rng):
    net, x = chain(m.Linear(2, 3), Formula(gated, W=normal(rng, 3))), normal(rng, 4, 2)
    assert net.dataShapeFrom((7, 2)) == (7, 3)
    assert "Formula" in str(net.summary((7, 2)))
    y = net(x)
    twin = pickle.loads(pickle.dumps(net))
    for module in net, twin:
        module.backward(y.get())

    assertClose(twin.grad, net.grad)


def test_an_overwritten_output_is_noticed():
    net = Formula(lambda _, x: np.exp(x))
    net(numpy.ones((1, 1))).fill(0)

    with pytest.raises(m.ModuleError, match="was written to"):
        net.backward(numpy.ones((1, 1)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.unique, "numpy's unique cannot take the arrays of a module's forward"),
        (lambda x: np.linalg.lstsq(x, x), "numpy's lstsq cannot take"),
        (lambda x: np.pad(x, 1, "mean"), "numpy's pad with mode='mean' .* cannot take"),
        (customop("numpy")(numpy.arctan), "arctan cannot take"),
        (lambda x: x.__setitem__(0, 1), "cannot be written to"),
        (lambda x: x.trace(), "write np.trace"),
        (lambda x: x[:, x], "indices must be integers, got float32"),
        (lambda x: x[:, [0.5]], "an index is made of integers, slices and masks, got float64"),
        (lambda x: x[:, [0, -3]], "index -3 is out of bounds for an axis of size 2"),
        (lambda x: x[x[0] > 0], r"a mask of shape \(2,\) does not fit axis 0 of \(1, 2\)"),
        (lambda x: x @ x, r"matmul cannot take \(1, 2\) and \(1, 2\)"),
    ],
)
def test_what_would_lose_the_gradient_or_does_not_fit_is_refused(function, message):
    with pytest.raises(m.ModuleError, match=message):
        Formula(lambda _, x: function(x))(numpy.ones((1, 2)))
