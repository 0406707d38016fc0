"""`grad` and its NumPy."""

import gc
import json
import math
import tracemalloc
from pathlib import Path

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle.autodiff.numpy as np
from puzzle.autodiff import (
    Array,
    AutodiffError,
    NoGradientFuncError,
    cpu,
    current_context,
    customop,
    grad,
    grad_and_loss,
    quick_grad_check,
    set_context,
)
from puzzle.autodiff.numpy import random
from puzzle.errors import PuzzleError
from puzzle.ops.algebra import program
from puzzle.ops.algebra.statistics import Statistics
from tests.helpers import assertClose, numericGradient

TIED = [[1, 2], [2, 1], [0, 0]]


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    ("reduce", "axis", "expected"),
    [
        (np.sum, None, numpy.ones((3, 2))),
        (np.sum, 0, numpy.ones((3, 2))),
        (np.min, None, [[0, 0], [0, 0], [1, 1]]),
        (np.min, 0, [[0, 0], [0, 0], [1, 1]]),
        (np.min, 1, [[1, 0], [0, 1], [1, 1]]),
        (np.max, None, [[0, 1], [1, 0], [0, 0]]),
    ],
)
def test_reductions_of_integers_and_ties(reduce, axis, keepdims, expected):
    assert_array_equal(grad(lambda x: reduce(x, axis=axis, keepdims=keepdims))(numpy.array(TIED)).asnumpy(), expected)


def test_numbers_and_unused_values():
    def idle(x):
        x + 1
        return x

    assert grad(lambda x: 1)(0) == 0.0
    assert grad(idle)(1) == 1
    assert [*map(float, grad_and_loss(lambda x: 5 * x**2 + 3 * x + 2)(4))] == [43, 94]
    assert grad(np.maximum, [0, 1])(2, 2) == [0.5, 0.5]
    assert grad(lambda x: x**0 + x ** np.zeros(()))(0) == 0


def test_argnum_chooses_among_the_arguments():
    x, y = random.rand(3, 3), random.rand(3, 3)
    byX, byY, unused = grad(lambda a, b, c, gain: a * b * gain, [0, 1, -1])(x, y, x, gain=1)

    assert numpy.all((byX == y) & (byY == x) & (unused == 0))
    assert_array_equal(grad(lambda a: a, [0])(x), numpy.ones((3, 3)))
    assert_array_equal(grad(lambda a: a * y.asnumpy())(x), y)
    assert grad(lambda a: (a, 2 * a, [a[0], 5]))([1.0, 2.0]).tolist() == [4, 3]


def test_nested_arguments_give_nested_gradients():
    found = grad(lambda p: p["w"][0] @ p["w"][1] + p["b"])({"w": (np.ones(2), numpy.arange(2)), "b": 0})

    assert ([part.tolist() for part in found["w"]], found["b"].item()) == ([[0, 1], [1, 1]], 1)


def test_a_function_may_change_the_lists_and_dicts_that_it_is_given():
    def loss(params):
        params["scaled"] = 3 * params.pop("first")
        return params["scaled"] + 5 * params["rest"].pop()

    found = grad(loss)({"first": np.ones(()), "rest": [np.ones(()), np.ones(())]})

    assert found == {"first": 3, "rest": [0, 5]}


def test_control_flow_follows_the_values():
    def root(x):
        guess = x
        while abs(guess * guess - x) > 1e-5:
            guess = (guess + x / guess) / 2
        return guess if x > 1 else -guess

    assert [grad(root)(x).item() for x in (4, 0.25)] == pytest.approx([0.25, -1], rel=1e-3)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(np.ones(2) > 0)


def test_grad_nests_without_confusing_its_levels():
    assert grad(grad(grad(np.sin)))(0.0) == -1
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1
    assert grad(lambda x: grad_and_loss(lambda y: x * y * y)(3.0)[1])(1.0) == 9


def test_results_are_apart_and_hold_no_history():
    (a, b), loss = grad_and_loss(lambda x, y: np.exp(x + y), [0, 1])(np.zeros(2), np.zeros(2))
    a[0] = loss[1] = 5

    assert (b.tolist(), loss.tolist(), loss._node.inputs) == ([1, 1], [1, 5], ())


def test_the_two_rules_that_are_not_derivatives(rng):
    scores, targets = rng.normal(size=(3, 4)), numpy.eye(4)[:3]
    entropy = numericGradient(lambda x: numpy.mean(numpy.logaddexp.reduce(x, 1) - (x * targets).sum(1)), scores)

    assert_allclose(grad(lambda x: np.softmax_output(x, targets))(scores), entropy, atol=1e-6)
    assert_allclose(np.softmax_output(scores, targets), np.softmax(scores), rtol=1e-5)
    assert grad(lambda x: x * np.stop_gradient(x))(3.0) == 3


def test_logsumexp_survives_extremes():
    slope, value = grad_and_loss(np.logsumexp)(numpy.array([1000, 1000, -numpy.inf]))

    assert (slope.tolist(), value.item()) == ([0.5, 0.5, 0], pytest.approx(1000 + math.log(2)))


class Regression:
    def __init__(self, columns=250, predict=None):
        self.inputs, self.truth = random.rand(256, 500) - 0.5, random.randint(0, 250, 256)
        self.targets, self.weights = np.zeros((256, 250)), random.rand(500, columns) - 0.5
        self.targets[np.arange(256), self.truth] = 1
        self.predict = predict or (lambda w, x: 0.5 * (np.tanh(np.dot(x, w[:, :: columns // 250]) / 2) + 1))

    def loss(self, weights):
        p = self.predict(weights, self.inputs)
        return -np.sum(np.log(p * self.targets + (1 - p) * (1 - self.targets)))

    def descend(self, steps, rate):
        for _ in range(steps):
            self.weights -= grad(self.loss)(self.weights) * rate

    def accuracy(self):
        return 1 - np.count_nonzero(np.argmax(self.predict(self.weights, self.inputs), axis=1) - self.truth) / 256


def test_logistic_regression_learns():
    problem = Regression()
    assert 60_000 < problem.loss(problem.weights) < 72_000
    problem.descend(200, 0.01)

    assert problem.accuracy() >= 0.95
    assert 1400 < problem.loss(problem.weights)[0] < 1800


def test_a_strided_slice_of_the_weights_gets_the_gradient():
    problem = Regression(columns=500)
    gradient = grad(problem.loss)(problem.weights)
    x, w, t = (array.asnumpy().astype(float) for array in (problem.inputs, problem.weights, problem.targets))
    move = numpy.sign(gradient.asnumpy())

    def loss(step):
        scores = x @ (w + step * move)[:, ::2]
        return numpy.sum(numpy.logaddexp(0, scores) - t * scores)

    assert (gradient.shape, gradient[:, 1::2].any(), gradient[0, :10].asnumpy().shape) == ((500, 500), False, (10,))
    assert float(abs(gradient).sum()) == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-4)


def test_a_fused_reverse_pass_is_kept_by_form_and_follows_every_value(rng):
    """float64 is never fused."""

    def loss(x, gains, unused, k):
        return np.sum(np.tanh(x * gains) ** 2 * k, axis=0), np.max(x, axis=1), x + np.where(x > k, x, 0.5)

    program._programOf.cache_clear()
    made = []
    for k in (2, 2, -0.5):
        x, gains = rng.normal(size=(200, 200)).astype("f"), rng.normal(size=200).astype("f")
        fused, plain = (grad(loss, [0, 1, 2])(np.array(x, code), np.array(gains, code), 1, k) for code in "fd")
        for ours, theirs in zip(fused, plain, strict=True):
            assertClose(ours.asnumpy(), theirs.asnumpy())
        made.append(program._programOf.cache_info().misses)

    assert 0 < made[0] == made[1] < made[2]


def test_large_arrays_nest_and_notice_writes_as_small_ones_do():
    x = np.full(1 << 15, 2.0)

    def overwritten(x, combine):
        y, gains[0] = combine(x, gains), gains[0] + 1
        return y

    gains = np.ones(x.shape)
    assert numpy.all(grad(grad(lambda x: x**3))(x) == 12)
    assert numpy.all(grad(overwritten)(x, np.add) == 1)
    with pytest.raises(AutodiffError, match="was written to"):
        grad(overwritten)(x, np.multiply)


def test_arrays_keep_the_context_that_they_were_made_in(contexts):
    set_context(contexts[1])
    with contexts[0]:
        problem = Regression(predict=lambda w, x: np.sigmoid(x @ w + np.zeros(250)))
        problem.descend(2, 0.01)
        with cpu():
            onCpu = np.dot(random.rand(3, 4), random.rand(4, 3))

    assert (problem.weights.context, str(onCpu.context), np.ones(1).context) == (contexts[0], "cpu(0)", contexts[1])
    assert (grad(lambda x: x * [1, 2, 3])(onCpu).context, current_context()) == (cpu(), contexts[1])
    if contexts[0] != cpu():
        assert str(contexts[0]) == "gpu(0)"
        with pytest.raises(PuzzleError, match=r"cuda:0.*cpu"):
            onCpu + problem.weights[0, 0]


def test_statistics_count_each_op_and_back_end(monkeypatch, capsys):
    monkeypatch.setattr(Statistics, "counts", None)
    x = np.ones(2)
    np.record_op_stat()
    np.unique(np.exp(x) + x + x)
    np.show_op_stat()
    kind = x.context.device.kind

    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        *(["add", kind, "2"], ["exp", kind, "1"], ["unique", "numpy", "1"]),
        *(f"{kind}: 3 of 4 calls, 75.0%".split(), ["numpy:", "1", "of", "4", "calls,", "25.0%"]),
    ]


@customop("numpy")
def softmaxLoss(scores, labels):
    return numpy.mean(numpy.logaddexp.reduce(scores, axis=1) - scores[range(len(scores)), labels])


def softmaxLossGradient(loss, scores, labels):
    shares = numpy.exp(scores - numpy.logaddexp.reduce(scores, axis=1, keepdims=True))
    return lambda g: g * (shares - numpy.eye(scores.shape[1])[labels]) / len(scores)


softmaxLoss.def_grad(softmaxLossGradient)


def test_a_custom_op_gives_the_known_softmax_loss():
    case = json.loads(Path(__file__).with_name("softmax_case.json").read_text())
    scores, labels = numpy.array(case["logits"]), numpy.array(case["labels"])

    assert_allclose(softmaxLoss(scores, labels), case["publishedLoss"], rtol=1e-6)
    assert_allclose(grad(softmaxLoss)(scores, labels), case["publishedGrad"], rtol=2e-6)
    with pytest.raises(NoGradientFuncError, match="the gradient of softmaxLoss has no derivative"):
        grad(grad(softmaxLoss))(scores, labels)


@pytest.mark.parametrize("kind", ["numpy", "puzzle"])
def test_the_other_ways_to_define_a_gradient(kind):
    op = customop(kind)(lambda a, b, c, d, gain: a * b * gain)
    op.def_multiple_grad(lambda y, a, b, c, d, gain: lambda g: (g * b * gain, g * a * gain), [0, 1]).def_grad_zero(2)
    op.def_grad_kw(lambda y, a, b, c, d, gain: lambda g: g * a * b, "gain")

    assert grad(lambda a, b, c, k: op(a, b, c, None, gain=k), range(4))(2, 3, 4, 5) == [15, 10, 0, 6]
    with pytest.raises(NoGradientFuncError, match="no derivative for its argument 3"):
        grad(lambda d: op(d, d, d, d, gain=d))(1)


def test_the_quick_check_passes_right_gradients_alone(capsys):
    doubled = customop("numpy")(numpy.square).def_grad(lambda y, x: lambda g: 4 * g * x)
    point, rs = numpy.arange(6).reshape(2, 3), numpy.random.RandomState(0)

    assert [quick_grad_check(f, point, rs=rs) for f in (np.square, np.floor, doubled)][::2] == [True, False]
    assert quick_grad_check(lambda x: 0 * x, np.ones(3), verbose=False)
    assert "is wrong" in capsys.readouterr().out.splitlines()[-1]


def test_the_rest_of_numpy_runs_forward():
    x = np.arange(4)
    random.shuffle(x)

    assert sorted(x.tolist()) == [0, 1, 2, 3] != x.tolist()
    assert [array.dtype for array in (np.ones([2]), np.ones(2, float), np.eye(2, dtype="d"))] == ["f", "d", "d"]
    assert isinstance(np.linspace(0, np.pi, 3), np.ndarray)
    assert np.sum(x, dtype=np.float16).dtype == np.float16
    assert grad(lambda y: y * np.argsort(y) + np.ones_like(y))([5.0, 3.0]).tolist() == [1, 0]


def test_one_element_is_a_value_so_swaps_work():
    x = np.arange(3)
    x[0], x[1] = x[1], x[0]

    assert x.tolist() == [1, 0, 2]
    x[1:] = x[:-1]
    assert x.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add(x, 1, x),
        lambda x: np.clip(x, 1, 1, out=x),
        lambda x: numpy.exp(np.zeros(2), out=x),
        lambda x: x.fill(1) or x,
    ],
)
def test_numpy_writes_in_place_where_it_is_asked_to(write):
    x = np.zeros(2)

    assert write(x) is x
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (lambda x: np.sum(a=x, dtype=np.float64) + x.mean(dtype=float), [1.5, 1.5]),
        (lambda x: np.append(x, values=x), [2, 2]),
        (lambda x: np.array(x, copy=True, ndmin=2).transpose(numpy.array([1, 0])).astype(float, copy=False), [1, 1]),
        (lambda x: np.full_like(x, 3) * x * ((x > 1) ^ (x > 9)), [0, 3]),
    ],
)
def test_other_spellings_are_differentiated(spelling, expected):
    assert grad(spelling, numpy.int64(0))([1, 2]).tolist() == expected


def test_narrow_types_do_not_overflow_on_the_way():
    assert_allclose(np.softmax(np.array([1, 2], np.uint8)), [0.268941, 0.731059], rtol=1e-5)
    assert np.var(np.array([600] + [0] * 99, np.float16)) == 3564
    assert [np.round(np.array(100.5, np.float16), 3).item(), np.round(np.array(2**24 + 1)).item()] == [100.5, 2**24 + 1]
    assert np.zeros(1, "f8").dtype == np.float64


def test_a_star_import_brings_all_of_numpy():
    names = {}
    exec("from puzzle.autodiff.numpy import *; from puzzle.autodiff.numpy.random import rand", names)

    assert names["sin"](names["zeros"](1) * names["rand"](1) + names["pi"] / 2).tolist() == [1]
    assert not hasattr(np, "call")


def test_a_custom_gradient_sees_host_arguments_as_they_were():
    op, gain = customop("numpy")(numpy.multiply).def_grad(lambda y, x, k: lambda g: k * g), numpy.ones(1)

    assert grad(lambda x: (op(x, gain), gain.fill(5))[0])([2.0]) == 1


def test_plain_numpy_is_differentiated_where_ours_is():
    assert grad(lambda x: numpy.sum(numpy.ones(2) * numpy.exp(x) + numpy.concatenate([x, x])[:2]))([0.0, 0.0])[0] == 2


def overwriting(function):
    def run(x):
        other = np.ones(2)
        y = function(x, other)
        other[:1][0] = 3
        return y * 1

    return grad(run)


def writeInto(array, value):
    array[0] = value
    return array


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.unique, "numpy's unique has no derivative"),
        (numpy.spacing, "numpy's spacing has no derivative"),
        (lambda x: numpy.linalg.cond(x[None]), "numpy's cond has no derivative"),
        (numpy.add.reduce, "numpy's reduce has no derivative"),
        (numpy.fft.fft, "complex"),
        (numpy.asarray, "a traced array cannot become a NumPy array"),
        (lambda x: numpy.array([x[0], 1]), "a traced array cannot become"),
        (lambda x: math.exp(x[0]), "a traced array cannot become a Python float"),
        (lambda x: numpy.zeros(2).__iadd__(x), "add works in place"),
        (lambda x: numpy.copyto(numpy.zeros(2), x) or x, "copyto works in place"),
        (lambda x: np.multiply(x, 0, np.zeros(2)), "multiply works in place"),
        (lambda x: np.cumsum(x, 0, None, numpy.zeros(2)), "cumsum works in place"),
        (lambda x: np.sum(x, initial=1), "sum with such arguments has no derivative"),
        (lambda x: x.compress([1, 0]), "compress has no derivative"),
        (lambda x: np.full_like(np.ones(2), x[0], shape=3), "full_like with such arguments has no derivative"),
        (lambda x: writeInto(x, 0), "a write in place is not recorded"),
        (lambda x: writeInto(np.zeros(2), x[0]), "a write in place is not recorded"),
        (overwriting(np.multiply), r"shape \(2,\) was written to after it was used"),
        (lambda x: x + np.ones(3), r"add cannot take \(2,\) and \(3,\)"),
        (lambda x: np.dot(x, np.ones((3, 2))), r"matmul cannot take \(2,\) and \(3, 2\)"),
        (lambda x: x.reshape(3), r"reshape cannot take \(2,\)"),
        (lambda x: np.concatenate([x[None], np.ones((1, 3))]), "differ only along axis 0"),
        (lambda x: x + "1", "expected an array of numbers, got str"),
        (lambda x: None, "returned None"),
        (customop("numpy")(lambda x: x).def_grad(lambda y, x: lambda g: g[:1]), r"gradient of shape \(1,\) for"),
    ],
)
def test_what_would_lose_a_gradient_is_an_error(function, message):
    with pytest.raises(AutodiffError, match=message):
        grad(function)([1.0, 2.0])


def test_a_write_that_no_gradient_depends_on_is_fine():
    assert overwriting(np.add)([1.0, 2.0]).tolist() == [1, 1]


def test_an_index_out_of_range_is_refused_on_every_device():
    with pytest.raises(IndexError, match="out of bounds"):
        np.ones(3)[np.array([0, 3])]


@pytest.mark.cpuOnly
def test_a_chain_of_100000_operations_differentiates():
    def chain(x):
        for _ in range(50_000):
            x = x * 1.00001 + 1
        return x

    assert grad(chain)(np.array(0, "d")).item() == pytest.approx(1.00001**50_000)


@pytest.mark.cpuOnly
def test_memory_stays_flat_without_the_cycle_collector():
    slope, x = grad(lambda x: np.tanh(x * x)), np.ones(8)
    gc.disable()
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):
            for _ in range(500):
                x = x - slope(x) * 1e-3
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()

    assert sizes[1] - sizes[0] < 10_000
    assert isinstance(x, Array)


def test_quick_grad_check_takes_what_grad_takes():
    weights, rs = {"w": np.ones((2, 3)), "rest": [np.ones(4), np.ones(())]}, numpy.random.RandomState(0)

    def loss(p, passed=lambda x: x):
        return np.sum(p["w"] ** 3) + np.sum(passed(p["rest"][0]) ** 2) * p["rest"][1]

    assert quick_grad_check(loss, weights, rs=rs)
    assert not quick_grad_check(lambda p: loss(p, np.stop_gradient), weights, rs=rs)


def test_methods_of_ufuncs_run_forward_and_refuse_a_gradient():
    counts = np.zeros(3)

    np.add.at(counts, [0, 0, 2], 1)

    assert counts.tolist() == [2, 0, 1]
    assert np.maximum.accumulate(counts).tolist() == [2, 2, 2]
    assert np.hypot.outer(counts[:1] + 1, np.array([4.0])).tolist() == [[5]]
    with pytest.raises(NoGradientFuncError, match=r"multiply\.reduce"):
        grad(np.multiply.reduce)(counts)
