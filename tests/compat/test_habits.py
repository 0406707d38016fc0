"""What `puzzle.compat` does in PuzzleLib's way, beside what puzzle's own classes do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle.variable import weightsAboutToBeLoaded
from tests.compat.support import drawn, installed, trainerOf, wide
from tests.datasets.idx_files import TRAIN_SIZE, writeDigits
from tests.helpers import assertClose, chain, gain, tensor

with installed():
    from PuzzleLib import Cost, Handlers, Modules, Optimizers
    from PuzzleLib.Datasets import MnistLoader
    from PuzzleLib.Models import Nets
    from PuzzleLib.Optimizers.Hooks import WeightDecay
    from PuzzleLib.Variable import Variable


@pytest.mark.parametrize(("name", "args"), [("CrossEntropy", ()), ("SVM", ("l1",)), ("SVM", ("l2",))])
@pytest.mark.parametrize(("positions", "factor"), [((), 1), ((5,), 5), ((2, 3), 6)])
def test_spatial_gradients_are_summed_over_the_positions(name, args, positions, factor, rng):
    batch = drawn(rng, 4, 3, *positions), rng.integers(3, size=(4, *positions))
    (error, grad), (exactError, exact) = (getattr(home, name)(*args)(*batch) for home in (Cost, puzzle.cost))

    assert error == exactError
    assertClose(grad, factor * wide(exact))


@pytest.mark.parametrize("normalized", [False, True])
def test_the_ctc_gradient_is_summed_over_the_samples_and_is_that_of_the_logits(normalized, rng):
    logits, lengths = drawn(rng, 6, 3, 4), tensor([6, 4, 5], np.int32)
    target = [tensor([1, 1, 3, 2, 3], np.int32), np.int32([2, 1, 2])]
    scores = tensor(np.exp(wide(logits)) / np.exp(wide(logits)).sum(2, keepdims=True)) if normalized else logits
    error, grad = Cost.CTC(0, normalized=normalized)([scores, lengths], target)
    exactError, exact = puzzle.cost.CTC(0)([logits, lengths], target)

    assert error == pytest.approx(exactError, 1e-5)
    assertClose(grad, 3 * wide(exact))


@pytest.mark.parametrize(
    ("loader", "layers", "name", "size"),
    [("loadVGG", "16", "VGG_ILSVRC_16_layers", 138_357_544), ("loadResNet", "50", "ResNet-50", 25_557_032)],
)
def test_the_large_nets_end_in_a_softmax(loader, layers, name, size, monkeypatch):
    monkeypatch.setattr(puzzle.core.settings, "globalEvalMode", True)  # No gradients and no draws: they take seconds.
    with weightsAboutToBeLoaded():
        net = getattr(Nets, loader)(None, layers)

    assert (net.name, net.numOfParams(), net.dataShapeFrom((2, 3, 224, 224))) == (name, size, (2, 1000))
    assert [type(layer) for layer in net[-2:]] == [Modules.Linear, Modules.SoftMax]


def test_lenet_and_a_headless_vgg_get_no_softmax():
    with weightsAboutToBeLoaded():
        nets = Nets.loadLeNet(None), Nets.loadVGG(None, "11", withLinear=False)

    assert [type(net[-1]) for net in nets] == [Modules.Linear, Modules.MaxPool2D]


def test_mnist_has_its_test_set_first_even_beside_a_cache_in_the_other_order(tmp_path):
    pixels, labels = writeDigits(tmp_path, "{}-{}.idx{}-ubyte")
    for loader, shift in ((puzzle.datasets.MnistLoader, 0), (MnistLoader, -TRAIN_SIZE)) * 2:
        data, targets = loader().load(path=str(tmp_path), log=False)

        assert_array_equal(targets[:], np.roll(labels, shift))
        assertClose(data[:, 0], np.roll(pixels, shift, axis=0) / 255)
        data.file.close()


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize(("hook", "unset"), [(WeightDecay, 1), (puzzle.optimizers.WeightDecay, 0.9)])
def test_weight_decay_spares_variables_until_their_wc_is_set(hook, unset, useGlobalState):
    net, optimizer = chain(gain(1), gain(1)), Optimizers.SGD(1.0)
    net.getVar("1.W").wc = 2.0
    optimizer.setupOn(net, useGlobalState)
    optimizer.addHook(hook(0.1))
    optimizer.update()

    assert net.getVar("0.W").wc == 0
    assert_allclose([float(layer.W) for layer in net], [unset, 0.8], 1e-6)


def ownModule(net, look):
    class Spy(Modules.Identity):
        def updateData(self, data):
            super().updateData(data)
            look()

    return trainerOf(Handlers.Trainer, net.append(Spy()), Cost.MSE(), Optimizers.SGD())


def glue(net, look):
    net.append(Modules.Glue(fwdGlue=lambda data, _: look() or data, bwdGlue=lambda grad, _: grad))
    return trainerOf(Handlers.Trainer, net, Cost.MSE(), Optimizers.SGD())


def ownCost(net, look):
    class Spy(Cost.MSE):
        def calcGrad(self, pred, target):
            return look() or super().calcGrad(pred, target)

    return trainerOf(Handlers.Trainer, net, Spy(), Optimizers.SGD())


def ownOptimizer(net, look):
    class Spy(Optimizers.SGD):
        def update(self):
            look()

    return trainerOf(Handlers.Trainer, net, Cost.MSE(), Spy())


def ownHook(net, look):
    trainer = trainerOf(Handlers.Trainer, net, Cost.MSE(), Optimizers.SGD())
    trainer.optimizer.addHook(lambda var, state, stream=None: look())
    return trainer


def ownUpdater(net, look):
    net[0].setVar("extra", Variable(tensor([0]), updater=lambda var, learnRate: look()))
    return trainerOf(Handlers.Trainer, net, Cost.MSE(), Optimizers.SGD())


def ownHandler(net, look):
    class Spy(Handlers.Trainer):
        def handleBatch(self, batch, idx, state):
            super().handleBatch(batch, idx, state)
            look()

    return trainerOf(Spy, net, Cost.MSE(), Optimizers.SGD())


@pytest.mark.parametrize("build", [ownModule, glue, ownCost, ownOptimizer, ownHook, ownUpdater, ownHandler])
def test_a_programs_own_code_can_read_any_module_in_mid_step(build):
    net, seen = chain(gain(-2), Modules.Activation(Modules.relu)), []
    build(net, lambda: seen.append(float(net[0].data))).train(tensor([[3]]), tensor([[0]]))

    assert seen == [-6]


def test_a_programs_own_cost_inside_a_multi_can_read_any_module():
    class Spy(Cost.MSE):
        def calcVal(self, pred, target):
            return float(net[0].data)

    net, x = chain(gain(-2), Modules.Activation(Modules.relu), Modules.Replicate(2)), tensor([[3]])

    assert Handlers.Validator(net, Cost.Multi().append(Cost.MSE()).append(Spy())).validate(x, [x, x]) == [4.5, -6]


def test_a_step_of_built_in_parts_alone_is_fused():
    net = chain(gain(-2), Modules.Activation(Modules.relu))
    trainer = trainerOf(Handlers.Trainer, net, Cost.CrossEntropy(), Optimizers.Adam())
    trainer.optimizer.addHook(WeightDecay(0.1))

    assert trainer._mayFuse()
