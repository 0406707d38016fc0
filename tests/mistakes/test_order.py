"""Backward passes that do not belong to the last forward pass, and orders of calls that only look so."""

import copy
import pickle

import numpy as np
import pytest

from puzzle.containers import Sequential
from puzzle.cost import MSE
from puzzle.modules import Activation, Linear
from puzzle.optimizers import SGD, Adam
from tests.mistakes.support import ONE, ZERO, column, toldOnce, weighing


def critic(weight=1):
    return Sequential([weighing(weight), Activation("relu")])


def gradientOf(net):
    (var,) = net.getVarTable()
    return var.grad.get().item()


def optimizerOf(net, kind=SGD, **options):
    optimizer = kind()
    optimizer.setupOn(net, **options)
    return optimizer


NETS = pytest.mark.parametrize("build", [weighing, critic])


@NETS
def test_two_calls_and_then_two_backward_passes_are_told_of(build, caplog):
    net = build(1)
    net(column(2)), net(column(3))
    net.backward(ONE, momentum=1.0)
    assert not caplog.messages
    net.backward(ONE, momentum=1.0)
    assert toldOnce(caplog, str(net), "called twice", "only its last call")


def test_the_gradient_of_an_earlier_call_is_told_of(caplog):
    net = critic()
    _, grad = MSE()(net(column(2)), ONE)
    net(column(-3))
    net.backward(grad)
    assert toldOnce(caplog, str(net), "earlier output")


def test_so_is_one_that_has_come_through_another_net(caplog):
    generator, judge = weighing(1), critic()
    _, grad = MSE()(judge(generator(column(2))), ONE)
    generator(column(5))
    judge.backward(grad)
    generator.backward(judge.grad)
    assert toldOnce(caplog, str(generator), "earlier output")


def test_a_shared_layer_that_another_net_has_run_since_is_told_of(caplog):
    encoder = weighing(1)
    first, second = Sequential([encoder, weighing(2)]), Sequential([encoder, weighing(3)])
    first(column(2)), second(column(2))
    first.backward(ONE)
    assert not caplog.messages

    first(column(2)), second(column(3))
    second.backward(ONE), first.backward(ONE)
    assert toldOnce(caplog, str(first), str(encoder), "other data")


@NETS
@pytest.mark.parametrize(
    "updater",
    [
        lambda net: lambda: net.updateParams(0.1),
        lambda net: optimizerOf(net).update,
        lambda net: optimizerOf(net, Adam, useGlobalState=True).update,
    ],
)
def test_backward_after_an_update_is_told_of(build, updater, caplog):
    net = build(2)
    update = updater(net)
    score = net(ONE)
    net.backward(MSE()(score, ZERO)[1])
    update()
    assert not caplog.messages
    net.backward(MSE()(score, ONE)[1], updParamGrads=False)
    assert toldOnce(caplog, str(net), "weights have changed")


def test_calling_the_net_again_gives_the_right_gradient_with_no_word():
    net = critic()
    _, grad = MSE()(net(column(2)), ONE)
    net(column(-3)), net(column(2))
    net.backward(grad)
    assert net.grad.get().item() == -1


@NETS
def test_accumulating_and_repeating_backward_are_silent(build):
    net = build(1)
    for x in (2, 3):
        net(column(x))
        net.backward(ONE, momentum=1.0)
    net.backward(ONE, momentum=1.0)
    assert gradientOf(net) == 8


@NETS
def test_rows_of_a_jacobian_after_a_mere_prediction_are_silent(build):
    net = build(1)
    net(column(2)), net(column(3))
    for _ in range(3):
        net.zeroGradParams()
        net.backward(ONE, momentum=1.0)
    assert gradientOf(net) == 3


def test_an_input_that_was_put_back_by_hand_is_silent():
    layer = weighing(1)
    _, grad = MSE()(layer(column(2)), column(3))
    kept = layer.inData
    layer(column(3))
    layer.inData = kept
    layer.backward(grad)
    assert gradientOf(layer) == 2


def test_a_gan_with_a_second_cost_on_its_generator_is_silent(rng):
    generator, judge = Sequential([Linear(2, 3), Activation("tanh")]), Sequential([Linear(3, 1)])
    ofGenerator, ofJudge = optimizerOf(generator), optimizerOf(judge)
    before = generator[0].W.get()
    for _ in range(3):
        real = rng.normal(size=(1, 3))
        ofJudge.zeroGradParams()
        for data, label in ((real, ONE), (generator(rng.normal(size=(1, 2))), ZERO)):
            judge.backward(MSE()(judge(data), label)[1])
        ofJudge.update()

        ofGenerator.zeroGradParams()
        fake = generator(rng.normal(size=(1, 2)))
        judge.backward(MSE()(judge(fake), ONE)[1], updParamGrads=False)
        generator.backward(judge.grad)
        generator.backward(100 * MSE()(fake, real)[1])
        ofGenerator.update()
    assert not np.array_equal(before, generator[0].W.get())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_made_between_the_passes_runs_backward_with_no_word(duplicate):
    net = critic()
    net(column(2))
    (twin := duplicate(net)).backward(ONE)
    assert gradientOf(twin) == 2
