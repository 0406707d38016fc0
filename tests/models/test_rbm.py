import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.cost import CrossEntropy
from puzzle.datasets import loadDigits
from puzzle.handlers import Trainer, Validator
from puzzle.models import RBM
from puzzle.modules import Linear, ModuleError
from puzzle.optimizers import Adam, MomentumSGD
from tests.helpers import normal, numericGradient, stateOf, tensor


class Halves:
    """A generator under which a unit is on just if it is more likely on than off."""

    def fillUniform(self, array):
        array.fill(0.5)


def randomised(rbm, rng):
    for var in rbm.vars.values():
        var.data.set(normal(rng, *var.data.shape))
    return {name: var.data.get().astype(float) for name, var in rbm.vars.items()}


@pytest.mark.parametrize("useBias", [True, False])
def test_contrastive_divergence_sets_the_difference_of_two_phases(useBias, rng, eitherPath):
    rbm, v = RBM(7, 5, rng=Halves(), useBias=useBias), rng.random((9, 7), np.float32)
    values = {"b": 0, "c": 0} | randomised(rbm, rng)
    W, b, c = (values[name] for name in "Wbc")
    for var in rbm.vars.values():
        var.grad.fill(np.nan)
    rbm.calcCDGrad(v)

    h = 1.0 * (v @ W + c > 0)
    dreamt = 1.0 * (h @ W.T + b > 0)
    again = 1.0 * (dreamt @ W + c > 0)
    expected = {"W": v.T @ h - dreamt.T @ again, "b": (v - dreamt).sum(0), "c": (h - again).sum(0)}
    assert list(rbm.vars) == ["W", "b", "c"][: 3 if useBias else 1]
    for name, var in rbm.vars.items():
        np.testing.assert_allclose(var.grad.get(), expected[name], atol=1e-5)


@pytest.mark.parametrize("lastCount", [20_000, 12_000])
def test_a_persistent_chain_gives_the_gradient_of_the_likelihood(lastCount, rng):
    rbm, data, count = RBM(3, 2), np.array([[1, 0, 1], [0, 0, 1]]), 20_000
    values, everyState = randomised(rbm, rng), np.array([*itertools.product([0, 1], repeat=3)])

    def likelihood(W, b, c):
        def weight(v):
            return np.exp(v @ b) * (1 + np.exp(v @ W + c)).prod(axis=1)

        return np.log(weight(data) / weight(everyState).sum()).mean()

    assert rbm.particles is None
    for size in [count] * 9 + [lastCount]:
        rbm.calcPCDGrad(np.tile(data, (size // 2, 1)))
    for name, var in rbm.vars.items():
        exact = numericGradient(lambda x, name=name: likelihood(**values | {name: x}), values[name])
        np.testing.assert_allclose(var.grad.get() / lastCount, exact, atol=0.015)


def test_units_are_sampled_in_place_by_their_sigmoid(eitherPath):
    RBM(1, 1).activateNeurons(units := tensor(np.tile([-1000, -1, 0, 2, 1000], (20_000, 1))))

    assert set(np.unique(units.get())) == {0, 1}
    np.testing.assert_allclose(units.get().mean(axis=0), [0, 0.269, 0.5, 0.881, 1], atol=0.012)


def mistakesOfALinearClassifier(features, labels):
    (optimizer := Adam(0.05)).setupOn(net := Linear(features.shape[1], 10))
    trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=100)
    for _ in range(40):
        trainer.train(features[500:], labels[500:])
    return Validator(net, CrossEntropy()).validate(features[:500], labels[:500])


def test_it_learns_the_digits_and_its_features_help_a_linear_classifier():
    (images, labels), rbm = loadDigits(), RBM(64, 200)
    order = np.random.permutation(len(labels))
    pixels, labels = (images[order] > 0.5).reshape(-1, 64).astype(np.float32), labels[order]

    def reconstructionError():
        return np.mean(rbm.visibleFromHidden(rbm.hiddenFromVisible(pixels[:500])).get() != pixels[:500])

    (optimizer := MomentumSGD(learnRate=1e-3, momRate=0.5)).setupOn(rbm, useGlobalState=True)
    before = reconstructionError()
    for _, first in itertools.product(range(100), range(500, 1700, 100)):
        rbm.calcPCDGrad(pixels[first : first + 100])
        optimizer.update()
    raw, learned = (mistakesOfALinearClassifier(x, labels) for x in (pixels, rbm.hiddenProbabilities(pixels).get()))

    assert reconstructionError() < 0.3 * before
    assert learned < 0.8 * raw


def test_it_comes_back_from_its_file():
    rbm = RBM(300, 100, 2.0, name="rbm")
    twin = puzzle.load(rbm.save())

    assert rbm.W.get().std() == pytest.approx(0.1, rel=0.02)
    assert stateOf(twin) == stateOf(rbm)
    assert_array_equal(twin.hiddenProbabilities(np.zeros((1, 300))).get(), np.full((1, 100), 0.5))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_its_chain_goes_on_in_another_type(dtype):
    (rbm := RBM(3, 2)).calcPCDGrad(data := np.eye(3))
    rbm.calcMode(dtype)
    rbm.calcPCDGrad(data)

    assert rbm.particles.dtype == rbm.vars["W"].grad.dtype == dtype


def test_misuse_is_named():
    rbm, x = RBM(3, 2), tensor([[1, 0, 1]])
    for call in rbm, rbm.backward:
        with pytest.raises(RuntimeError, match="no passes"):
            call(x)
    for infer in rbm.dataShapeFrom, rbm.gradShapeFrom:
        with pytest.raises(NotImplementedError):
            infer((1, 3))
    with pytest.raises(ModuleError, match=r"\(N, 2\), got \(1, 3\)"):
        rbm.visibleFromHidden(x)
    with pytest.raises(ModuleError, match="at least one sample"):
        rbm.calcPCDGrad(np.zeros((0, 3)))
    with pytest.raises(AttributeError, match="useBias"):
        rbm.useBias = False
