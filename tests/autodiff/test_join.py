"""Modules as functions, and functions as modules and costs."""

import copy

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
import puzzle.autodiff.numpy as np
from puzzle import modules as m
from puzzle.autodiff import AutodiffError, Function, Lambda, LambdaCost, NoGradientFuncError, grad
from puzzle.checkpoint import BlueprintError
from puzzle.containers import Sequential
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.cost import MSE, CostError, CrossEntropy
from puzzle.handlers import Trainer, Validator
from puzzle.optimizers import Adam
from tests.autodiff.test_grad import Regression
from tests.helpers import assertClose, chain, flat, gain, normal, side, stateOf
from tests.modules.cases import CASES, draw


def test_logistic_regression_learns_through_a_net():
    net = chain(m.Linear(500, 250, name="fc", transpose=True), m.Activation("sigmoid"))
    f, state = Function(net, {"x": (256, 500)}), stateOf(net)
    problem = Regression(predict=lambda w, x: f(x=x, fc_W=w))
    problem.weights = problem.weights.T.copy()
    problem.descend(100, 0.1)

    assert 250 < problem.loss(problem.weights)[0] < 600
    assert f.get_params() == {"fc_W": {"shape": (250, 500)}, "fc_b": {"shape": (250,)}}
    assert (f.get_output_shapes(), stateOf(net), net.getVar("fc.W").grad.get().any()) == ([(256, 250)], state, False)


def phasesFor(y):
    """Within one turn, since adding a large one would round away the difference that a small step makes."""
    return numpy.arange(y.size).reshape(y.shape) % (2 * numpy.pi)


@pytest.mark.parametrize("name", [name for name in CASES if "Penalty" not in name])
@pytest.mark.parametrize("isTrain", [True, False])
def test_any_module_is_differentiable_in_its_input_and_weights(name, isTrain, rng):
    """Along one direction, with another call between the one that counts and its gradient."""
    module, data = CASES[name].build(), draw(CASES[name].data, rng)
    module.calcMode(numpy.float64)
    f = Function(module.freeze() if not isTrain else module)
    f.is_train = isTrain
    floats = [x for x in arraysIn(data) if x.dtype.kind == "f"]
    shapes = [x.shape for x in floats] + [var.data.shape for var in module.getVarTable()]
    keys = [next(key for key, known in f._weights().items() if known is var) for var in module.getVarTable()]
    starts, moves = floats + [var.data.get() for var in module.getVarTable()], [rng.normal(size=x) for x in shapes]

    def run(step):
        moved = iter([step * move + start for start, move in zip(starts, moves, strict=True)])
        x = mapArrays(lambda array: next(moved) if array.dtype.kind == "f" else array, data)
        return f(x, **dict(zip(keys, moved, strict=True)))

    def loss(step):
        puzzle.seed(1)
        outputs, _ = run(step), run(step + 1)
        return sum(np.sum(np.sin(y + phasesFor(y))) for y in arraysIn(outputs))

    ahead, behind = (float(loss(np.array(step, "d"))) for step in (1e-6, -1e-6))
    assert float(grad(loss)(np.array(0, "d"))) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)


def test_a_penalty_counts_as_a_term_of_the_function():
    assert grad(Function(m.Penalty("l2", 0.5)))([[4.0]]) == 1 + 0.5 * 4
    assert grad(Function(chain(m.Replicate(2), side(m.Identity(), m.Penalty("l2", 0.5)))))([[4.0]]) == 2 + 0.5 * 4


def test_running_statistics_move_once_for_each_call():
    norm = m.BatchNorm(1)
    grad(Function(norm))([[1.0], [3.0]])

    assert (norm.numOfProps, float(norm.mean), norm.train) == (1, 2, True)


@pytest.mark.parametrize("modes", [(False, True), (True, False)])
def test_a_call_keeps_the_statistics_that_it_saw(modes):
    """On [0, 2], the first statistics give the gradient 8, and the batch's own 4; once moved, they give 2."""
    f = Function(norm := m.BatchNorm(1, sscale=0))

    def loss(scale):
        total = 0
        for f.is_train in modes:
            total += np.sum(f([[0.0], [2.0]], scale=scale) ** 2)
        return total

    assert grad(loss)(np.ones((1, 1, 1, 1))).item() == pytest.approx(6 if modes[0] else 12, rel=1e-4)
    assert (float(norm.mean), float(norm.var)) == (1, 2)


@pytest.mark.parametrize("isTrain", [True, False])
def test_a_weight_that_its_layer_does_not_train_has_a_gradient(isTrain):
    f = Function(chain(m.BatchNorm(1, affine=False, name="norm")))
    f.is_train = isTrain

    assert grad(lambda bias: f([[0.0], [2.0]], norm_bias=bias))(np.zeros((1, 1, 1, 1))).item() == 2


@pytest.mark.parametrize("isTrain", [True, False])
def test_each_call_of_a_module_that_runs_as_a_whole_adds_to_its_weights_gradient(isTrain):
    class Twice(Sequential):
        def forward(self, x):
            return super().forward(super().forward(x))

    f = Function(Twice().append(Lambda(lambda x, a: a * x * x, "square", a=[2.0])))
    f.is_train = isTrain

    assert grad(lambda a: f([[3.0]], square_a=a))([2.0]) == 3 * 2**2 * 3**4  # The result is a**3 * x**4.


def test_two_weights_may_be_given_one_array():
    f, w = Function(chain(gain(1, "a"), gain(1, "b"))), np.array([[3.0]])

    assert grad(lambda a, b: f([[1.0]], a_W=a, b_W=b) * a, [0, 1])(w, w) == [18, 9]


def test_several_inputs_are_named_and_in_place_modules_spare_them():
    f, x = (
        Function(chain(side(gain(2), m.MulAddConst(3, 0, inplace=True)), m.Mul()), {"a": (1, 1), "b": (1, 1)}),
        np.ones((1, 1)),
    )

    assert grad(lambda a, b: f(b=b, a=a), [0, 1])(5 * x, x) == [6, 30]
    assert Function(m.MulAddConst(3, 0, inplace=True))(x) == 3 * x == 3


def changedMeanwhile(f, x):
    y = f(x)
    f.module.W.fill(5)
    return y


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda f, x: grad(grad(f))(x), NoGradientFuncError, "the gradient of fc has no derivative"),
        (lambda f, x: grad(lambda w: grad(f)(x, fc_W=w))(x), NoGradientFuncError, "second order"),
        (lambda f, x: f(x=x, fc_weight=x), AutodiffError, r"'fc_weight' is none of \['x', 'fc_W'\]"),
        (lambda f, x: f(x=x, fc_W=np.ones(2)), AutodiffError, r"fc_W of shape \(1, 1\), got \(2,\)"),
        (lambda f, x: Function(m.Add(), {"a": (1,), "b": (1,)})(x, a=x), AutodiffError, "each once and in that order"),
        (lambda f, x: f(fc_W=x), AutodiffError, "expected the inputs"),
        (lambda f, x: f(np.ones((1, 2))), m.ModuleError, r"\(N, 1\), got \(1, 2\)"),
        (lambda f, x: grad(changedMeanwhile, 1)(f, x), AutodiffError, "was written to"),
    ],
)
def test_misuse_of_a_function_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(Function(gain(2, "fc")), np.ones((1, 1)))


@puzzle.register("tests.gate")
def gate(x, W, gain, unused):
    return x * np.sigmoid(x @ W) * gain


def gated(fn=gate):
    return chain(m.Linear(4, 6), Lambda(fn, "gate", W=numpy.eye(6), gain=1, unused=[0, 0]), m.Linear(6, 3))


def entropy(scores, labels):
    return np.mean(np.logsumexp(scores, 1) - scores[np.arange(len(scores)), labels])


def test_lambdas_pass_the_gradient_check_in_float64(rng):
    report = puzzle.gradientCheck(gated(), normal(rng, 5, 4), rng.integers(3, size=5), LambdaCost(entropy))

    assert {(row.precision, row.verdict, row.note) for row in report.rows} == {("float64", "ok", "")}
    assert {"W", "gain"} <= {row.tensor for row in report.rows if isinstance(row.module, Lambda)}


@pytest.mark.parametrize("mixedPrecision", [False, True])
def test_lambdas_train_and_are_saved(mixedPrecision, rng):
    net, cost, optimizer, x = gated(), LambdaCost(entropy), Adam(0.03), normal(rng, 64, 4)
    labels = x[:, :3].argmax(axis=1)
    optimizer.setupOn(net)
    for _ in range(12):
        Trainer(net, cost, optimizer, batchsize=16, mixedPrecision=mixedPrecision).train(x, labels)
    expected, filled = net(x).get(), gated(lambda x, **variables: gate(x, **variables))
    filled.load(net.save())

    assert Validator(net, cost).validate(x, labels) == pytest.approx(CrossEntropy()(expected, labels)[0], rel=1e-4)
    assert cost.getMeanError() < 0.3
    assert float(net["gate"].gain) != 1
    for twin in puzzle.load(net.save()), filled, copy.deepcopy(net):
        assert_array_equal(twin(x), expected)
    with pytest.raises(BlueprintError, match="no registered name"):
        puzzle.load(filled.save())


def test_a_lambda_is_the_layer_that_it_spells(rng):
    layer, x, g = m.Linear(3, 2), normal(rng, 4, 3), normal(rng, 4, 2)
    twin = Lambda(lambda x, W, b: x @ W + b, W=layer.W, b=layer.b)
    results = []
    for module in layer, twin:
        for momentum in (0.0, 0.5):
            y = module(x)
            module.backward(g, scale=2.0, momentum=momentum)
        results.append(flat([y, module.grad, *(var.grad for var in module.vars.values())]))

    assert twin.dataShapeFrom((7, 3)) == (7, 2)
    for ours, theirs in zip(*results, strict=True):
        assertClose(ours, theirs)


def test_a_lambda_takes_and_gives_lists_and_survives_in_place_neighbours():
    net = chain(Lambda(lambda x: [np.exp(x[0]), x[1]]), side(m.MulAddConst(2, 0, inplace=True), m.Identity()), m.Mul())
    net.backward(net([numpy.zeros((1, 1)), numpy.full((1, 1), 3)]))

    assert numpy.ravel(flat(net.grad)).tolist() == [36, 12]


def test_a_lambda_may_index_by_its_input():
    net = chain(m.Identity(), Lambda(lambda indices, E: E[indices], "table", E=numpy.zeros((3, 1))))
    net(numpy.array([0, 0, 2]))
    net.backward([[1], [2], [4]])

    assert (net.getVar("table.E").grad.get().tolist(), net.dataShapeFrom((5,))) == ([[3], [0], [4]], (5, 1))


def test_a_lambda_cost_is_the_cost_that_it_spells(rng):
    pred, target = normal(rng, 4, 3), normal(rng, 4, 3)
    for ours, theirs in zip(
        LambdaCost(lambda p, t: np.mean((p - t) ** 2) / 2)(pred, target), MSE()(pred, target), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: grad(lambda w: Function(Lambda(lambda x: x * w))([[1.0]]))(2), m.ModuleError, "from outside"),
        (lambda: grad(lambda w: LambdaCost(lambda p, t: p * w)([1.0], [1.0]))(2), CostError, "from outside"),
        (lambda: Lambda(np.exp, data=1), m.ModuleError, "cannot be named 'data'"),
        (lambda: Lambda(lambda x, W: x @ W, W=numpy.eye(3))([[1, 2]]), m.ModuleError, "Lambda.*matmul cannot take"),
        (lambda: LambdaCost(np.subtract)([[1, 2]], [[1, 2]]), CostError, r"one number, got shape \(1, 2\)"),
    ],
)
def test_misuse_of_a_lambda_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
