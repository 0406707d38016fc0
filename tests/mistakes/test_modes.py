"""No gradient is dropped in silence, and what cannot be meant together says so."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import puzzle
from puzzle import modules as m
from puzzle.containers import Graph, Sequential
from puzzle.cost import BCE, CTC, SVM, CrossEntropy, Hinge, KLDivergence
from puzzle.handlers import Calculator, Validator
from tests.helpers import assertClose, chain, gain, normal, tensor
from tests.mistakes.support import ONE, ZERO, column, stepByHand, toldOnce, trainerOf


@pytest.mark.parametrize("build", [lambda: gain(1), lambda: chain(gain(1), chain(gain(1), gain(1)))])
def test_a_step_by_hand_in_eval_mode_is_told_once_for_the_net(build, caplog):
    Calculator(net := build()).calcFromHost(ONE)
    stepByHand(net), stepByHand(net)

    assert toldOnce(caplog, "eval mode", "trainMode()")


def test_a_step_in_eval_mode_is_told_though_a_saliency_map_has_had_the_first_warning(caplog):
    (net := chain(gain(1))).evalMode()
    net(ONE), net.backward(ONE)
    assert toldOnce(caplog, "updParamGrads=False")
    net.trainMode(), net.evalMode()
    stepByHand(net), stepByHand(net)

    assert toldOnce(caplog, "takes a step in eval mode")


def test_a_part_in_eval_mode_is_told_and_the_rest_learns(caplog):
    net = chain(gain(1, "held"), gain(1))
    net[0].evalMode()
    stepByHand(net)

    assert toldOnce(caplog, "held", "eval mode")
    assert [float(layer.W) for layer in net] == approx([1, 0.9])


def test_the_inputs_gradient_alone_or_through_frozen_layers_is_no_mistake():
    net = chain(gain(2), m.Dropout())
    net.evalMode()
    net(ONE), net.backward(ONE, updParamGrads=False)
    net.freeze()
    net(ONE), net.backward(ONE)

    assert float(net.grad) == 2


@pytest.mark.parametrize("fuse", [False, True])
def test_a_handler_that_a_callback_runs_on_a_part_leaves_it_learning(fuse):
    net = chain(gain(1), m.Identity())
    trainer = trainerOf(net, onBatchFinish=lambda _: Calculator(net[:1]).calcFromHost(ONE), batchsize=1, fuse=fuse)
    trainer.train(np.ones((3, 1)), np.zeros((3, 1)))

    assert float(net[0].W) == approx(0.729)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_part_that_a_callback_puts_in_eval_mode_is_told(fuse, caplog):
    net = chain(gain(1), m.Identity())
    trainerOf(net, onBatchFinish=lambda _: net[0].evalMode(), batchsize=1, fuse=fuse).train(ONE[[0] * 3], ZERO[[0] * 3])

    assert toldOnce(caplog, "eval mode")


def test_a_trainer_in_a_validators_callback_leaves_it_in_eval_mode():
    net = chain(gain(1), m.Dropout(0.9))
    trainer = trainerOf(net, rate=0.0)
    trainer.module = net[:]
    calculator = Calculator(net, lambda _: trainer.train(ONE, ZERO), batchsize=1)

    assert calculator.calcFromHost(np.ones((4, 1))).ravel().tolist() == [1] * 4


def test_unfreezing_keeps_the_gradients_that_await_their_step():
    net = chain(gain(1).freeze(), gain(1))
    net(ONE), net.backward(-ONE)
    net.unfreeze()
    net.updateParams(0.1)

    assert [float(layer.W) for layer in net] == approx([1, 0.9])


def test_assigning_the_flags_switches_what_they_stand_for():
    net = chain(gain(1), gain(1), m.Dropout(0.9))
    net[0].frozen, net.train = True, False
    assert float(net(ONE)) == 1
    net.train = True
    stepByHand(net[:2])

    assert [float(layer.W) for layer in net[:2]] == approx([1, 0.9])


def test_batch_norms_backward_is_that_of_its_forward_whatever_was_switched_between():
    norm = m.BatchNorm(1, sscale=0)
    norm.evalMode()
    norm(column(0, 2))
    norm.train = True
    norm.backward(column(1, 1))

    assertClose(norm.grad.get(), column(1, 1))


@pytest.mark.parametrize("build", [Sequential, lambda: gain(1).freeze()])
def test_a_trainer_with_nothing_to_train_is_told(build, caplog):
    trainerOf(build()).fit(ONE, ZERO, 2)

    assert toldOnce(caplog, "no variable that learns")


class Gain(m.Module):
    def __init__(self):
        super().__init__()
        self.setVar("W", puzzle.Variable(tensor([[1]])))

    def updateData(self, data):
        self.data = data * float(self.W)

    def updateGrad(self, grad):
        self.grad = grad * float(self.W)


class GainInOnePass(Gain):
    def updateGrad(self, grad):
        super().updateGrad(grad)
        self.vars["W"].grad.set(self.inData.get().T @ grad.get())


def test_a_first_layer_that_finds_all_gradients_in_update_grad_is_trained():
    trainerOf(net := chain(GainInOnePass(), m.Identity())).train(ONE, ZERO)

    assert float(net[0].W) == approx(0.9)


def test_a_variable_that_no_method_gives_a_gradient_is_told(caplog):
    trainerOf(Gain()).fit(ONE, ZERO, 2)

    assert toldOnce(caplog, "W gets no gradient", "accGradParams")


def test_a_glue_at_the_start_of_a_net_runs_its_modules_backward(caplog):
    def backward(grad, modules):
        modules["fc"].backward(grad)
        return modules["fc"].grad

    trainer = trainerOf(net := chain(glue := m.Glue({"fc": gain(1)}, lambda x, held: held["fc"](x), backward), gain(1)))
    trainer.train(ONE, ZERO)

    assert (float(glue.modules["fc"].getVar("W").grad), float(net[1].W)) == approx((-1, 0.9))
    assert toldOnce(caplog, "'modules'", "neither trained nor saved")


def recurrent(**options):
    return m.RNN(2, 3, mode="lstm", **{"getSequences": True} | options)


@pytest.mark.parametrize("steps", [4, 5])
@pytest.mark.parametrize("wrap", [lambda x: x, chain, lambda x: Graph(node := x.node(), node)])
def test_an_rnn_that_takes_a_handlers_samples_for_time_is_told(wrap, steps, rng, caplog):
    Calculator(wrap(recurrent())).calcFromHost(normal(rng, 4, steps, 2))

    assert toldOnce(caplog, "RNN", "SwapAxes(0, 1)")


def test_the_cause_is_told_even_if_the_cost_then_refuses_the_shape(rng, caplog):
    with pytest.raises(puzzle.errors.CostError):
        trainerOf(recurrent(getSequences=False)).train(normal(rng, 4, 5, 2), normal(rng, 4, 3))

    assert toldOnce(caplog, "SwapAxes(0, 1)")


def test_attention_over_time_major_data_is_told(rng, caplog):
    net = chain(m.SwapAxes(0, 1), recurrent(), m.MultiHeadAttention(3, 1), m.SwapAxes(0, 1))
    Calculator(net).calcFromHost(normal(rng, 4, 5, 2))

    assert toldOnce(caplog, "MultiHeadAttention", "SwapAxes(0, 1)")


@pytest.mark.parametrize("steps", [1, 4, 5])
def test_an_rnn_between_swaps_is_no_mistake(steps, rng):
    net, x = chain(m.SwapAxes(0, 1), recurrent(), m.SwapAxes(0, 1)), normal(rng, 9, steps, 2)

    assertClose(Calculator(net, batchsize=4).calcFromHost(x), Calculator(net, batchsize=1).calcFromHost(x))


LOGITS = np.array([[20.0, -20], [-20, 20]])
TARGETS = {BCE: np.eye(2), CrossEntropy: [0, 1], SVM: [0, 1], Hinge: 2 * np.eye(2) - 1, KLDivergence: np.eye(2)}


@pytest.mark.parametrize("cost", TARGETS)
@pytest.mark.parametrize("squash", [m.SoftMax, lambda: m.Activation("sigmoid")])
def test_probabilities_for_a_cost_of_logits_are_told(cost, squash, caplog):
    net = chain(m.Linear(2, 2), squash(), m.Flatten())
    cost()(net(LOGITS), TARGETS[cost])
    assert toldOnce(caplog, "takes logits")

    trainerOf(net, cost=cost(), mixedPrecision=True).fit(LOGITS, TARGETS[cost], 2)
    assert toldOnce(caplog, "takes logits")


def test_validation_is_told_only_where_probabilities_change_its_measure(caplog):
    assert Validator(m.SoftMax(), CrossEntropy()).validate(LOGITS, [0, 1]) == 0
    assert not caplog.messages
    Validator(m.Activation("sigmoid"), BCE()).validate(LOGITS, np.eye(2))

    assert toldOnce(caplog, "takes logits", "sigmoid")


def test_ctc_takes_probabilities_only_when_it_is_told_to(rng, caplog):
    scores, target = chain(m.SoftMax(), m.MoveAxis(2, 0))(normal(rng, 1, 3, 4)), [np.array([1]), np.array([1])]
    CTC(0, normalized=True)(scores, target)
    assert not caplog.messages
    CTC(0)(scores, target)

    assert toldOnce(caplog, "takes logits")


def test_probabilities_that_a_layer_has_worked_on_are_no_mistake():
    net = chain(m.Activation("sigmoid"), m.MulAddConst(40, -20))

    assert BCE()(net(LOGITS), np.eye(2))[0] == approx(0, abs=1e-6)


def test_a_penalty_leaves_a_zero_alone():
    penalty = m.Penalty("l1", 3)
    penalty(column(-1, 0, 1)), penalty.backward(column(0, 0, 0))

    assert penalty.grad.get().ravel().tolist() == [1, 0, -1]


@pytest.mark.parametrize("run", [lambda: CrossEntropy()(ONE, [0]), lambda: m.SoftMax()(ONE)])
def test_a_softmax_over_one_class_is_told(run, caplog):
    run()

    assert toldOnce(caplog, "BCE")
