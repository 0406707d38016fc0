import io

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from puzzle import Variable
from puzzle import optimizers as o
from puzzle.modules import RNN, Linear, Module
from puzzle.optimizers import SGD, Adam, MomentumSGD, NesterovSGD, OptimizerError
from tests.helpers import chain, gain, normal, stateOf, tensor

pytestmark = pytest.mark.usefixtures("eitherPath")

KINDS = [SGD, MomentumSGD, NesterovSGD, Adam, o.AdamW, o.AdaGrad, o.AdaDelta, o.RMSProp, o.RMSPropGraves, o.SMORMS3]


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
        (o.SMORMS3(0.6), np.cumsum([0.5**0.5, 0.6 * 2 / 1.9**0.5, 0])),
    ],
)
def test_steps_worked_by_hand(optimizer, expected):
    assert_allclose(np.ravel(list(trajectory(optimizer, [[1.0], [2.0], [0.0]]))), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("factor", [0, 0.5])
def test_both_learning_rates_scale_the_step(kind, factor):
    slowed, variable = kind(), Variable(tensor([0]))
    slowed.learnRate *= 0.5
    variable.learnRate = factor
    (step,), (usual,) = trajectory(slowed, [[1.0]], variable), trajectory(kind(), [[1.0]])

    assert_allclose(step, usual * 0.5 * factor, rtol=1e-6)


def test_adam_keeps_tiny_float16_gradients():
    (weights,) = trajectory(Adam(), [[0, -1e-4]], Variable(tensor([1, 1], np.float16)))

    assert_allclose(weights, np.float16([1, 0.999]))


@pytest.mark.parametrize("kind", KINDS)
def test_float16_variables_follow_float32_ones_through_tiny_gradients(kind):
    gradients = [[0, -1e-4]] * 20
    *_, half = trajectory(kind(), gradients, Variable(tensor([0, 0], np.float16)))
    *_, single = trajectory(kind(), gradients)

    assert_allclose(half, single, rtol=0.02, atol=2e-6)


def stepped(kind, useGlobalState):
    """A net with a tie and all sorts of rates, edited between steps, and its optimizer."""
    np.random.seed(0)
    net, optimizer, rng = chain(*(Linear(3, 3) for _ in range(11)), RNN(3, 2)), kind(), np.random.default_rng(0)
    net[1].setVar("W", net[0].getVar("W"))
    net.getVar("2.W").learnRate, net.getVar("3.b").momRate, net.getVar("10.W").wc = 0.5, 0.3, 0
    net[4].freeze()
    optimizer.setupOn(net, useGlobalState)
    optimizer.addHook(o.WeightDecay(0.1))
    for edit in (net[5].freeze, lambda: net.append(Linear(2, 1)), net[4].unfreeze, lambda: net.calcMode(float), str):
        for var in net.getVarTable():
            var.grad.set(normal(rng, *var.grad.shape))
        optimizer.update()
        edit()
    return net, optimizer


@pytest.mark.parametrize("kind", KINDS)
def test_global_state_takes_the_same_steps_as_local_state(kind):
    (local, _), (flat, optimizer) = stepped(kind, False), stepped(kind, True)

    for ours, theirs in zip(flat.getVarTable(), local.getVarTable(), strict=True):
        assert_allclose(ours.data.get(), theirs.data.get(), rtol=1e-5, atol=1e-7)
    assert flat[0].W is flat[1].W
    assert list(optimizer.states) == [np.float64]


def test_global_state_is_one_buffer_that_every_holder_of_a_variable_follows():
    net, outsider, optimizer = chain(Linear(2, 2), RNN(2, 2)), Linear(2, 2), MomentumSGD(1)
    outsider.setVar("W", net.getVar("0.W"))
    before = stateOf(net), net[1].params[0]["wi"].get(), outsider.W.get()
    optimizer.setupOn(net, useGlobalState=True)
    assert stateOf(net) == before[0]

    for var in net.getVarTable():
        var.grad.fill(1)
    optimizer.update()
    assert optimizer.states[np.dtype(np.float32)]["mom"].shape == (net.numOfParams(),)
    assert_allclose([net[1].params[0]["wi"].get(), outsider.W.get()], np.add(before[1:], 1), atol=1e-6)


def test_weight_decay_works_by_default_and_spares_what_is_frozen_or_exempt():
    net, optimizer = chain(*(Linear(1, 1, useBias=False) for _ in range(3))), SGD(0.5)
    for layer in net:
        layer.W.fill(2)
    net[1].freeze()
    net.getVar("2.W").wc = 0
    optimizer.setupOn(net)
    optimizer.addHook(o.WeightDecay(0.5))
    optimizer.update()

    assert [layer.W.get() for layer in net] == [1.5, 2, 2]


def test_a_plain_function_serves_as_a_hook():
    optimizer = SGD(1)
    optimizer.addHook(lambda var, state, stream: var.grad.fill(7))

    assert next(trajectory(optimizer, [[1.0]])) == 7


@pytest.mark.parametrize(
    ("gradient", "clipped"), [([3e30, 4e30], [0.6, 0.8]), ([0.3, 0], [0.3, 0]), ([np.inf, 1],) * 2]
)
def test_clipping_keeps_the_direction_and_returns_the_length(gradient, clipped):
    variable = Variable(tensor([0, 0]), grad=tensor(gradient))

    assert o.clipGradNorm(holding(variable), 1) == pytest.approx(np.hypot(*gradient))
    assert_allclose(variable.grad.get(), clipped, rtol=1e-6)


def test_a_schedule_scales_each_step_and_leaves_the_base_rate():
    optimizer = SGD(2)
    optimizer.schedule = o.WarmUp(2, then=o.CosineDecay(2, floor=0.5))

    assert_allclose(np.diff(np.ravel(list(trajectory(optimizer, [[1.0]] * 6))), prepend=0), [1, 2, 2, 1.5, 1, 1])
    assert (optimizer.learnRate, optimizer.currentRate) == (2, 1)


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
        (lambda: SGD(nodeinfo=object()), "nodeinfo must be None or what runGrid gives"),
        (lambda: SGD().addHook(o.WeightDecay), "expected a hook"),
        (lambda: o.ClipGradNorm(0), "maxNorm must be above 0"),
        (lambda: o.StepDecay(0), "every must be an integer of at least 1, got 0"),
        (lambda: SGD().setupOn([]), "expected a module, got list"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(OptimizerError, match=message):
        misuse()


def stepOnOnes(optimizer):
    """How far each variable moves."""
    for var in optimizer.module.getVarTable():
        var.data.fill(0)
        var.grad.fill(1)
    optimizer.update()
    return [var.data.get().mean() for var in optimizer.module.getVarTable()]


@pytest.mark.parametrize("kind", [Adam, o.AdamW])
@pytest.mark.parametrize("useGlobalState", [False, True])
def test_adam_corrects_a_late_variable_by_its_own_steps(kind, useGlobalState):
    net, optimizer = chain(gain(1), gain(1).freeze(), gain(1)), kind(1)
    net.getVar("2.W").learnRate = 0
    optimizer.setupOn(net, useGlobalState)
    for _ in range(50):
        stepOnOnes(optimizer)
    net.unfreeze().append(gain(1)).getVar("2.W").learnRate = 1

    assert_allclose([stepOnOnes(optimizer) for _ in range(5)], 1, rtol=1e-4)


@pytest.mark.parametrize("useGlobalState", [False, True])
def test_a_state_follows_its_variable_and_its_type(useGlobalState):
    net, optimizer = chain(gain(1), gain(1)), MomentumSGD(1, 0.5)
    net.calcMode(np.float16)
    optimizer.setupOn(net, useGlobalState)
    stepOnOnes(optimizer)
    net.pop()
    net.append(gain(1)).calcMode(np.float32)

    assert stepOnOnes(optimizer) == [1.5, 1]
    assert optimizer.states[np.float32 if useGlobalState else "0.W"]["mom"].dtype == np.float32


def test_with_global_state_a_users_hook_gets_each_variable_and_its_own_state():
    net, optimizer, seen = chain(Linear(2, 3)), MomentumSGD(1), []
    optimizer.setupOn(net, useGlobalState=True)
    optimizer.addHook(lambda var, state, stream: seen.append((var, state["mom"].shape)))

    assert stepOnOnes(optimizer) == [1, 1]
    assert seen == [(net.getVar("0.W"), (2, 3)), (net.getVar("0.b"), (3,))]


def test_global_state_keeps_what_a_subclass_assigns_however_the_variables_are_grouped():
    class Counting(SGD):
        def setupState(self, var):
            return {"n": 0, "sum": tensor(np.zeros(var.data.shape))}

        def updateVar(self, var, state, stream=None):
            state["n"], state["sum"] = state["n"] + 1, state["sum"] + var.grad

    net, optimizer = chain(gain(1), gain(1)), Counting()
    optimizer.setupOn(net, useGlobalState=True)
    for edit in (str, lambda: setattr(net.getVar("0.W"), "wc", 0), net[1].freeze, lambda: net.append(gain(1))):
        edit()
        stepOnOnes(optimizer)

    state = optimizer.states[np.float32]
    assert (state["n"], state["sum"].get().tolist()) == (4, [4, 2, 1])


@pytest.mark.parametrize(("kind", "name", "value"), [(Adam, "beta1", 1), (SGD, "learnRate", np.nan)])
def test_a_bad_hyperparameter_stops_a_step_before_anything_changes(kind, name, value):
    layer, optimizer = gain(1), kind()
    optimizer.setupOn(layer)
    setattr(optimizer, name, value)

    with pytest.raises(OptimizerError, match=f"{name} must be .* got {value}"):
        stepOnOnes(optimizer)
    assert (optimizer.t, layer.W.get()) == (0, 0)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("loaded", [False, True])
def test_missed_steps_are_saved_only_if_there_are_any(saved, loaded):
    net, optimizer, resumed = chain(gain(1), gain(1)), Adam(1), Adam()
    optimizer.setupOn(net, saved)
    resumed.setupOn(net, loaded)
    stepOnOnes(optimizer)
    with h5py.File(io.BytesIO(optimizer.save())) as file:
        assert ".missed" not in file
    net[0].freeze()
    for _ in range(9):
        stepOnOnes(optimizer)
    net.unfreeze()
    resumed.load(optimizer.save())

    assert_allclose(stepOnOnes(resumed), 1, rtol=1e-4)
