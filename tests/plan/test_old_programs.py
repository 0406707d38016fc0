"""What programs do between and around the passes of built-in layers has the effect that it always had."""

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.cost import MSE
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD, AdaGrad, Adam, MomentumSGD, NesterovSGD, Optimizer, WeightDecay
from tests.helpers import assertClose, chain, gain, normal
from tests.mistakes.support import ONE, trainerOf


def test_gradient_reversal_by_an_option():
    class Reversal(m.MulAddConst):
        def updateGrad(self, grad):
            self.a = -1.0
            super().updateGrad(grad)
            self.a = 1.0

    layer = Reversal(1.0, 0.0)
    layer.backward(layer(ONE))

    assertClose(layer.grad, [[-1]])


def test_feedback_alignment_by_other_weights():
    class Feedback(m.Linear):
        def updateGrad(self, grad):
            own, self.W = self.W, to_gpu(np.float32([[5]]))
            super().updateGrad(grad)
            self.W = own

    layer = Feedback(1, 1)
    layer(ONE)
    layer.backward(ONE)

    assertClose(layer.grad, [[5]])


def test_a_pass_that_is_repeated_for_new_weights_keeps_its_masks(rng):
    def gradientWith(change):
        puzzle.seed(0)
        layer = m.RNN(3, 4, layers=2, dropout=0.5, getSequences=True)
        y = layer(normal(np.random.default_rng(0), 5, 2, 3))
        change(layer)
        layer.backward(y)
        return layer.grad.get()

    assertClose(gradientWith(lambda layer: setattr(layer, "W", layer.W.copy())), gradientWith(lambda _: None))


def test_a_nets_own_way_to_zero_its_gradients_is_followed():
    class Decaying(Sequential):
        def zeroGradParams(self):
            for var in self.getVarTable():
                var.grad *= 0.5

    trainer = trainerOf(net := Decaying([gain(0)]), batchsize=1)
    trainer.optimizer.learnRate = 0
    trainer.train(np.ones((4, 1)), np.ones((4, 1)))

    assertClose(net[0].vars["W"].grad, [[1 + 1 / 2 + 1 / 4 + 1 / 8]])


def test_a_rule_that_is_patched_on_its_class_runs_in_order(monkeypatch):
    def clipped(self, var, state, stream=None, update=SGD.updateVar):
        update(self, var, state)
        var.data.set(var.data.get().clip(max=0.01))

    monkeypatch.setattr(SGD, "updateVar", clipped)
    trainerOf(layer := gain(0)).train(ONE, ONE)

    assertClose(layer.W, [[0.01]])


@pytest.mark.parametrize(("layer", "name"), [(lambda: m.Activation("tanh"), "data"), (m.Dropout, "rands")])
def test_a_cost_may_read_what_a_layer_keeps_for_backward(layer, name, rng):
    class Reading(MSE):
        def calcGrad(self, pred, target):
            self.size = getattr(net[1], name).size
            return super().calcGrad(pred, target)

    trainer = trainerOf(net := chain(m.Linear(3, 5), layer(), m.Linear(5, 2)))
    trainer.cost = Reading()
    trainer.train(normal(rng, 8, 3), normal(rng, 8, 2))

    assert trainer.cost.size == 40


def test_a_dropout_may_have_a_partition_of_its_own():
    class Sparse(m.Dropout):
        partition = 1 << 30

    assert (Sparse()(np.ones((100, 100))).get() > 0).mean() == pytest.approx(0.25, abs=0.02)


def test_a_variables_new_array_is_checked_at_a_later_step():
    calculator, x = puzzle.handlers.Calculator(chain(layer := m.PRelu(2))), -np.ones((1, 2, 1, 1), np.float32)
    calculator.calc(x)
    (var,) = layer.vars.values()
    var.data = to_gpu(np.float32([0.5]))

    with pytest.raises(m.ModuleError, match="expected data of shape"):
        calculator.calc(x)


def test_a_later_write_in_a_forward_changes_neither_an_earlier_op_nor_its_gradient():
    class Refilling(m.Module):
        def forward(self, x):
            room = to_gpu(np.zeros((1, 1), np.float32))
            for factor in (2, 10):
                x = x * room.fill(factor)
            return x

    layer = Refilling()
    layer.backward(np.ones_like(layer(ONE).get()))

    assertClose([layer.data.get(), layer.grad.get()], [[[20]], [[20]]])


def weightAfterSteps(optimizer, layer=None, cost=None, handler=Trainer):
    optimizer.setupOn(layer := layer or gain(0))
    handler(layer, cost or MSE(), optimizer, batchsize=1).train(np.ones((4, 1)), np.ones((4, 1)))
    return layer.W.get()


@pytest.mark.parametrize("lender", [SGD, AdaGrad])
@pytest.mark.parametrize("base", [Optimizer, MomentumSGD, NesterovSGD, Adam])
def test_an_optimizer_may_borrow_anothers_rule(base, lender):
    class Borrower(base):
        setupState, updateVar = lender.setupState, lender.updateVar

        def __init__(self):
            super().__init__()
            self.learnRate, self.epsilon = 0.1, 1e-8

    assertClose(weightAfterSteps(Borrower()), weightAfterSteps(lender(0.1)))


def test_a_subclass_may_keep_notes_under_everyday_private_names():
    def withNotes(base, *args):
        thing = type("Noting", (base,), {})(*args)
        for name in ("capture", "compute", "count", "pass", "placed", "predict", "rate", "rates", "rule", "tracking"):
            setattr(thing, f"_{name}", 0)
        return thing

    def weightWith(build):
        layer, optimizer = build(m.Linear, 1, 1), build(Adam)
        layer.W.fill(0.5)
        optimizer.addHook(build(WeightDecay, 0.1))
        layer(ONE)
        weight = weightAfterSteps(optimizer, layer, build(MSE), lambda *args, batchsize: build(Trainer, *args))
        return weight, getattr(layer, "_pass", 0)

    (weight, note), (expected, _) = weightWith(withNotes), weightWith(lambda base, *args: base(*args))

    assertClose(weight, expected)
    assert note == 0
