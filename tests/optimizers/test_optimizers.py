import numpy as np
import pytest
from numpy.testing import assert_allclose

from puzzle import Variable
from puzzle.modules import Linear, Module
from puzzle.optimizers import SGD, Adam, MomentumSGD, NesterovSGD, OptimizerError
from tests.helpers import chain, tensor

pytestmark = pytest.mark.usefixtures("eitherPath")


def holding(variable):
    module = Module("holder")
    module.setVar("W", variable)
    return module


def trajectory(optimizer, gradients, variable=None):
    variable = variable or Variable(tensor(np.zeros_like(gradients[0])))
    optimizer.setupOn(holding(variable))
    for gradient in gradients:
        variable.grad.set(gradient)
        optimizer.update()
        yield variable.data.get()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(0.1), [0.1, 0.3, 0.3]),
        (MomentumSGD(0.1, 0.5), [0.1, 0.35, 0.475]),
        (NesterovSGD(0.1, 0.5), [0.15, 0.475, 0.5375]),
        (Adam(0.1, 0.5, 0.75), 0.1 * np.cumsum([1, 5 / 3 / (19 / 7) ** 0.5, 5 / 7 / (57 / 37) ** 0.5])),
    ],
)
def test_steps_worked_by_hand(optimizer, expected):
    assert_allclose(np.ravel(list(trajectory(optimizer, [[1.0], [2.0], [0.0]]))), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", [SGD, MomentumSGD, NesterovSGD, Adam])
@pytest.mark.parametrize("factor", [0, 0.5])
def test_both_learning_rates_scale_the_step(kind, factor):
    slowed, variable = kind(0.1), Variable(tensor([0]))
    slowed.learnRate *= 0.5
    variable.learnRate = factor
    (step,), (usual,) = trajectory(slowed, [[1.0]], variable), trajectory(kind(0.1), [[1.0]])

    assert_allclose(step, usual * 0.5 * factor, rtol=1e-6)


def test_adam_keeps_tiny_float16_gradients():
    (weights,) = trajectory(Adam(), [[0, -1e-4]], Variable(tensor([1, 1], np.float16)))

    assert_allclose(weights, np.float16([1, 0.999]))


def test_a_tied_variable_has_one_state_and_takes_one_step():
    first, second, optimizer = Linear(1, 1, useBias=False), Linear(1, 1, useBias=False), MomentumSGD(0.1)
    second.setVar("W", first.getVar("W"))
    optimizer.setupOn(chain(first, second))
    first.vars["W"].set(Variable(tensor([[1]]), grad=tensor([[-7]])))
    optimizer.update()

    assert list(optimizer.states) == ["0.W"]
    assert_allclose(second.W.get(), [[0.3]], rtol=1e-6)


def test_edits_after_setup_are_followed():
    net, optimizer = chain(*(Linear(1, 1, useBias=False) for _ in range(3))), MomentumSGD(0.1, 0.5)
    optimizer.setupOn(net)

    def step():
        for var in net.getVarTable():
            var.data.fill(0)
            var.grad.fill(1)
        optimizer.update()
        return [layer.W.get().mean() for layer in net]

    step()
    net[1].setVar("W", net[0].getVar("W"))
    net.pop()
    net.extend([Linear(1, 5, useBias=False), Linear(5, 1, useBias=False)])

    assert_allclose(step(), [0.15, 0.15, 0.1, 0.1], rtol=1e-6)
    assert list(optimizer.states) == ["0.W", "2.W", "3.W"]


def test_a_variable_with_an_updater_updates_itself():
    variable, optimizer = Variable(tensor([0]), updater=lambda var, rate: var.data.fill(rate)), Adam(0.5)
    optimizer.setupOn(holding(variable))
    optimizer.zeroGradParams()
    optimizer.update()

    assert (variable.data.get(), variable.grad) == (0.5, None)
    assert optimizer.getAttrDict() == {
        "t": 1,
        "learnRate": 0.5,
        "alpha": 0.5,
        "beta1": 0.9,
        "beta2": 0.999,
        "epsilon": 1e-8,
    }


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SGD().update(), r"call setupOn\(net\) first"),
        (lambda: SGD(-1), "learnRate must be .* got -1"),
        (lambda: SGD(float("nan")), "got nan"),
        (lambda: Adam(beta1=1), "beta1 must be .* below 1, got 1"),
        (lambda: SGD().setupOn([]), "expected a module, got list"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(OptimizerError, match=message):
        misuse()
