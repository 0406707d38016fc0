"""Trainer's mixedPrecision."""

import copy
import pickle

import numpy as np
import pytest

from puzzle import modules as m
from puzzle import optimizers as o
from puzzle.cost import MSE, CrossEntropy
from puzzle.errors import CostError, HandlerError
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.kernels import scaling
from tests.helpers import assertClose, chain, gain, normal, side, stateOf

ONE = np.ones((1, 1))


def trainerOf(net, optimizer, cost=None, useGlobalState=False, **options):
    optimizer.setupOn(net, useGlobalState)
    return Trainer(net, cost or MSE(), optimizer, **{"mixedPrecision": True, **options})


class Spy(m.Module):
    def updateData(self, data):
        self.data, self.seen = data, [data.dtype]

    def updateGrad(self, grad):
        self.grad = grad
        self.seen.append(grad.dtype)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("useGlobalState", [False, True])
def test_passes_run_in_float16_and_follow_float32(fuse, useGlobalState, rng):
    tied = [m.Linear(6, 6) for _ in range(2)]
    tied[1].setVar("W", tied[0].getVar("W"))
    net = chain(
        *(m.Conv2D(2, 4, 3, useBias=False), m.BatchNorm2D(4), m.Activation("tanh"), Spy("spy"), m.Flatten()),
        *(m.Linear(16, 6), m.Penalty("l2", 0.5), m.Replicate(2), side(*tied), m.Add()),
    )
    twin, x, labels = copy.deepcopy(net), to_gpu(normal(rng, 16, 2, 4, 4)), rng.integers(6, size=16)
    for each, mixed in ((net, True), (twin, False)):
        trainer = trainerOf(each, o.MomentumSGD(0.1), CrossEntropy(), useGlobalState, fuse=fuse, mixedPrecision=mixed)
        for _ in range(5):
            trainer.train(x, labels, random=False)
        assert trainer.skippedSteps == 0

    assert net["spy"].seen == [np.float16] * 2
    assert net(x).dtype == net[0].W.dtype == np.float32
    for ours, theirs in zip(net.getVarTable(), twin.getVarTable(), strict=True):
        assertClose(ours.data, theirs.data, 1e-2)
        assertClose(ours.grad, theirs.grad, 3e-2)


def test_master_weights_keep_steps_that_float16_would_lose():
    trainer = trainerOf(gain(1), o.SGD(1e-5), batchsize=1)
    trainer.train(ONE.repeat(100, 0), 2 * ONE.repeat(100, 0))

    assert float(trainer.module.W) == pytest.approx(1.001, abs=1e-5)


def test_the_scale_keeps_gradients_that_float16_would_lose():
    trainer = trainerOf(chain(gain(0), gain(1)), o.SGD(1e8))
    trainer.train(ONE, 1e-8 * ONE)

    assert float(trainer.module[0].W) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("kind", [o.SGD, o.NesterovSGD, o.AdamW, o.AdaDelta, o.RMSPropGraves, o.SMORMS3])
def test_an_overflow_changes_no_weight_or_state_and_halves_the_scale(kind):
    trainer = trainerOf(gain(1), kind())
    trainer.optimizer.addHook(o.WeightDecay(0.1))
    trainer.optimizer.addHook(o.ClipGradNorm(1))

    def snapshot():
        return stateOf(trainer.module), [float(array) for array in trainer.optimizer.states["W"].values()]

    trainer.train(ONE, 2 * ONE)
    before = snapshot()
    for _ in range(2):
        trainer.train(ONE, 7 * ONE)
    assert (snapshot(), trainer.lossScale, trainer.skippedSteps) == (before, 2**13, 2)

    trainer.train(ONE, 7 * ONE)
    assert (snapshot() != before, trainer.skippedSteps) == (True, 2)


def test_the_scale_doubles_after_a_long_run_without_overflow():
    trainer = trainerOf(gain(1), o.SGD())
    trainer._precision._scaler._streak.fill(scaling.STEPS_TO_DOUBLE - 2)
    scales = []
    for _ in range(3):
        trainer.train(ONE, ONE)
        scales.append(trainer.lossScale)

    assert scales == [2**15, 2**16, 2**16]


def test_edits_between_steps_are_followed():
    net = chain(gain(1), gain(1).freeze())
    trainer = trainerOf(net, o.SGD(0))
    trainer.train(ONE, ONE)
    net[1].W.fill(2)
    net.append(gain(0.75))
    trainer.train(ONE, ONE)

    assert trainer.cost.getError() == 0.125


def test_a_failed_step_leaves_the_net_in_float32():
    net = chain(m.Linear(1, 2), m.BatchNorm(2))
    trainer, state = trainerOf(net, o.SGD(), CrossEntropy()), stateOf(net)
    with pytest.raises(CostError, match="got 2"):
        trainer.train([[1], [2]], [0, 2])

    assert (stateOf(net), net[0].calctype, net[0].W.dtype) == (state, np.float32, np.float32)


def test_a_net_with_a_precision_of_its_own_is_refused():
    net = gain(1)
    net.calcMode(np.float16)
    with pytest.raises(HandlerError, match="float32 throughout, unlike Module Linear"):
        trainerOf(net, o.SGD()).train(ONE, ONE)


def test_an_optimizer_on_part_of_the_net_goes_on_learning():
    net, optimizer = chain(gain(1), gain(1)), o.SGD(1e-3)
    optimizer.setupOn(net[1])
    trainer = Trainer(net, MSE(), optimizer, batchsize=1, mixedPrecision=True)
    trainer.train(ONE.repeat(50, 0), 2 * ONE.repeat(50, 0))

    assert (trainer.skippedSteps, float(net[0].W)) == (0, 1)
    assert float(net[1].W) == pytest.approx(2 - 0.999**50, abs=1e-4)


def test_gradients_that_the_optimizer_does_not_zero_add_up_unscaled_and_outlive_an_overflow():
    class Hoarder(o.SGD):
        def zeroGradParams(self):
            pass

    trainer = trainerOf(gain(1), Hoarder(0))
    for target in (2, 7, 2, 2):
        trainer.train(ONE, target * ONE)

    assert (float(trainer.module.getVar("W").grad), trainer.skippedSteps) == (3, 1)


@pytest.mark.warned
@pytest.mark.usefixtures("eitherPath")
def test_an_overflow_leaves_running_statistics_as_they_were():
    norm = m.BatchNorm(1)
    trainer, statistics = trainerOf(chain(gain(1), norm), o.SGD(0)), []
    for x in ([[1], [3]], [[1e6], [0]], [[3], [7]]):
        trainer.train(np.float32(x), np.zeros((2, 1)))
        statistics.append([float(norm.mean), float(norm.var)])

    assertClose(statistics, [[2, 2], [2, 2], [3, 4]])


def test_a_pickled_trainer_goes_on_as_the_original_does():
    trainer = trainerOf(chain(m.Linear(1, 2), m.BatchNorm(2)), o.MomentumSGD(0.1))
    pair = np.float32([[1], [2], [4]]), np.ones((3, 2))
    trainer.train(*pair)
    trainer.module[0].W.set([[1, 2]])
    twin = pickle.loads(pickle.dumps(trainer))
    for each in trainer, twin:
        each.train(*pair, random=False)

    assert (stateOf(twin.module), twin.lossScale) == (stateOf(trainer.module), trainer.lossScale)
