"""A gradient that was asked for arrives, or the user is told."""

import numpy
import pytest
from numpy.testing import assert_allclose

import puzzle.autodiff.numpy as np
from puzzle.autodiff import AutodiffError, Function, Lambda, LambdaCost, customop, grad, grad_and_loss, quick_grad_check
from puzzle.autodiff.optree import Autodiff, Backend
from puzzle.gpuarray import to_gpu
from puzzle.variable import Variable
from tests.helpers import gain


@pytest.mark.parametrize("copies", [1, 20_000])
def test_a_loss_that_reads_its_arguments_from_the_model(copies, told):
    params = {"w": np.array([1.0, 2.0, 3.0] * copies), "b": np.array([0.5])}

    def loss(*ignored):
        return np.sum(params["w"] ** 2) + np.sum(3 * params["b"])

    for _ in range(2):
        (byW, byB), value = grad_and_loss(loss, argnum=range(2))(*params.values())
        assert (byW.tolist(), byB.tolist(), value.item()) == ([2, 4, 6] * copies, [3], 14 * copies + 1.5)
    assert grad(loss)({"nested": [params]})["nested"][0]["w"].tolist() == [2, 4, 6] * copies
    assert not loss()._node.inputs
    assert not told()


def test_the_closure_counts_only_for_an_argument_that_is_otherwise_unused():
    w, b = np.array(2.0), np.array(3.0)

    assert grad(lambda a: a * w)(w) == 2
    assert grad(lambda a, _: a * w * b, [0, 1])(w, b) == [6, 4]
    assert grad(lambda a, constant: constant * constant)(w, w) == 0
    assert grad(lambda _: w * np.stop_gradient(w))(w) == 2
    assert grad(lambda x: x * grad(lambda y: x)(x))(w) == 0


@pytest.mark.parametrize("size", [1, 40_000])
def test_a_closure_of_a_used_argument_is_an_ordinary_array(size, told):
    w = np.ones(size)

    def loss(a):
        doubled = 2 * w
        doubled[0] = float(w[0]) + 1
        return a * doubled * numpy.asarray(w) * np.arctan2(w, w)

    assert_allclose(grad(loss)(w), numpy.pi / 2, rtol=1e-6)
    assert not told()


def test_a_gradient_inside_such_a_loss():
    w = np.array(3.0)

    assert grad(lambda _: grad(lambda x: w * w * x)(1.0))(w) == 6
    assert grad(lambda _: grad(lambda _: w**3)(w))(w) == 18


@pytest.mark.parametrize("isTrain", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_net_gives_its_weights_gradient_in_any_mode(isTrain, frozen):
    layer = gain(2)
    layer.evalMode()
    f = Function(layer)
    f.is_train, layer.vars["W"].frozen = isTrain, frozen

    assert grad(lambda W: f([[3.0]], W=W))(layer.W) == 3
    assert grad(lambda _: f([[3.0]]))(layer.W) == 3


@pytest.mark.parametrize("w", [numpy.ones(2), numpy.ones(2, int)])
def test_an_array_that_cannot_be_followed_is_reported_once(w, told):
    model = {"w": w if w.dtype.kind == "f" else np.array(w)}
    for _ in range(2):
        grad(lambda _: np.sum(model["w"] ** 2))(model["w"])

    assert ["ignores its argument" in message for message in told()] == [True]


def test_such_an_array_is_reported_beside_those_that_are_followed(told):
    model = {"w": np.ones(2), "b": numpy.ones(2)}
    grad(lambda _: np.sum(model["w"] * model["b"]))(model)

    assert ["ignores its argument" in message for message in told()] == [True]


def test_arithmetic_on_a_bare_device_array_is_reported(told):
    layer = gain(2)
    grad(lambda _: np.sum(layer.W * layer.W))(layer.W)

    assert ["ignores its argument" in message for message in told()] == [True]


def test_a_lambda_that_reads_its_variable_from_elsewhere_learns():
    shared = Variable(to_gpu(numpy.float32([2])))
    layer = Lambda(lambda x, gain: x * shared.data, gain=shared)
    layer.backward(layer(numpy.float32([[3]])))

    assert (shared.grad.get(), layer.grad.get()) == (3 * 6, 2 * 6)


def test_a_lambda_cost_that_reads_the_prediction_from_the_net():
    layer = gain(2)
    cost = LambdaCost(lambda _, target: np.sum(np.square(np.subtract(layer.data, target))))

    assert cost(layer(numpy.float32([[3]])), numpy.float32([[1]]))[1].get() == -10


@pytest.mark.parametrize(("factor", "isRight"), [(2, True), (3, False)])
def test_the_quick_check_really_checks_a_loss_that_reads_the_model(factor, isRight):
    w, square = np.array([5.0, -7.0]), customop("numpy")(numpy.square)
    square.def_grad(lambda y, x: lambda g: factor * x * g)

    assert quick_grad_check(lambda _: np.sum(square(w)), w, False, rs=numpy.random.RandomState(0)) is isRight


def test_the_quick_check_says_when_it_cannot_follow_the_array(told):
    w = numpy.ones(2)
    quick_grad_check(lambda _: np.sum(w * w), w, verbose=False)

    assert ["ignores its argument" in message for message in told()] == [True]


@pytest.mark.parametrize("leave", [numpy.asarray, lambda a: numpy.array([a, a]), lambda a: numpy.array([a[0], 1])])
def test_plain_numpys_conversions_are_refused_under_grad(leave):
    with pytest.raises(AutodiffError, match="its gradient would be lost"):
        grad(leave)([1.0, 2.0])


def test_values_that_leave_for_good_are_reported(told):
    w, layer = np.ones(2), Lambda(lambda x: 2 * x.asnumpy())
    for run in [
        lambda: grad(lambda x: np.sum(x.asnumpy() ** 2))(w),
        lambda: grad(lambda x, y: np.sum(x).item() * y, [0, 1])(w, 1.0),
        lambda: grad(lambda _: float(np.sum(w)))(w),
        lambda: layer.backward(layer(numpy.ones((1, 2)))),
        lambda: LambdaCost(lambda p, t: np.mean(p - t).item())(numpy.ones((1, 2)), numpy.ones((1, 2))),
    ]:
        run()
        assert ["gradient of zero" in message for message in told()] == [True]


def test_reading_values_on_the_side_is_no_mistake(told):
    w = numpy.ones(2)
    grad(lambda x: x * x.tolist()[0])(w)
    grad(lambda x: 1.0 if x[0] > 0 and f"{x} {x[0]:.1f}" else x)(w)
    grad(lambda x: float(np.stop_gradient(x)[0]))(w)
    grad(grad(np.sum))(w)

    assert not told()


def test_a_complex_number_does_not_carry_the_gradient_away():
    with pytest.raises(AutodiffError, match="complex128"):
        grad(lambda w: np.vdot(w, [1j, 1]).real)([1.0, 2.0])


def test_a_gradient_by_an_expression_outside_the_tree_is_reported(told):
    be = Backend()
    x = be.ones((2, 3))
    square = x * x
    derivatives = Autodiff(square * 2, be)
    derivatives.get_grad_tensor([x, square, x.T, be.ones(1) + 1])
    assert not told()

    derivatives.get_grad_tensor([x * x])
    assert "no part of the tree" in told()[0]


def test_overflows_are_named(told):
    grad(lambda x: x * 300 * 300)(np.ones(1, "e"))

    assert "float16 overflows above 65504" in told()[0]
    with pytest.raises(OverflowError, match="300"):
        np.array([300], "int8")
