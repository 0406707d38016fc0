"""Means are over what counts: in a batch, in a step of several, and in an epoch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import puzzle
from puzzle import cost as c
from puzzle import modules as m
from puzzle.core.nesting import mapArrays
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer, Validator
from puzzle.kernels.layout import isContiguous, transposeMatrices
from puzzle.optimizers import SGD
from tests.cost.test_costs import CASES
from tests.helpers import chain, flat, normal, side
from tests.plan.test_replay import bothWays


def trainerOf(cost, batchsize, net=None):
    puzzle.seed(0)
    (optimizer := SGD(1)).setupOn(net := net or m.Linear(4, 3))
    return Trainer(net, cost, optimizer, batchsize=batchsize)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("CTC", "Multi"))])
def test_a_whole_weight_is_as_many_copies_of_the_sample(name, rng):
    build, drawPrediction, drawTarget = CASES[name]
    cost, pred = build(), drawPrediction(rng)
    labels = cost._splitTarget(drawTarget(rng))[0]
    weights = np.array([3, 1, 0][: len(labels)])
    copies = mapArrays(lambda x: np.repeat(x, weights, axis=0), [pred, labels])
    (error, grad), (expected, ofCopies) = cost(pred, [labels, weights]), build()(*copies)

    assert error == pytest.approx(expected, rel=1e-5)
    assert cost.validate(pred, [labels, weights]) == pytest.approx(cost.validate(*copies), rel=1e-5)
    for ours, theirs in zip(flat(grad), flat(ofCopies), strict=True):
        assert_allclose(ours, np.tensordot(np.repeat(np.eye(len(weights)), weights, axis=1), theirs, 1), atol=1e-6)


def test_ctc_takes_weights(rng):
    scores, labels, counts = normal(rng, 5, 2, 3), np.array([[1, 2], [2, 0]]), np.array([2, 1])
    error, grad = c.CTC(0)(scores, [[labels, counts], np.array([0, 2])])
    expected, alone = c.CTC(0)(scores[:, 1:], [labels[1:], counts[1:]])

    assert error == pytest.approx(expected)
    assert_allclose(grad.get(), np.concatenate([0 * alone.get(), alone.get()], axis=1), atol=1e-6)


def test_weights_on_positions_hide_even_a_nan():
    error, grad = c.MSE()([[[1, 3], [np.nan, 0]]], [np.zeros((1, 2, 2)), np.array([[5, 0]])])

    assert error == 2.5
    assert_allclose(grad.get(), [[[-0.5, -1.5], [0, 0]]])


def test_accumulation_takes_the_mean_over_all_tokens():
    trainer = trainerOf(c.CrossEntropy(axis=-1), 1, net := m.Linear(1, 2, useBias=False))
    net.W.fill(0)
    batches = [(np.ones((1, 1, 1)), np.array([[0]])), (np.ones((1, 3, 1)), np.array([[1, 1, 1]]))]
    history = trainer.fit(batches, accumulate=2)

    assert_allclose(net.W.get(), [[-0.25, 0.25]], atol=1e-7)
    assert history["accuracy"] == [0.25]
    assert Validator(net, trainer.cost).validate(batches) == pytest.approx(0.25)


@pytest.mark.parametrize("mixedPrecision", [False, True])
@pytest.mark.parametrize("empty", [0, 2, 4])
def test_small_batches_come_to_the_same_as_one(empty, mixedPrecision, rng):
    x, labels, weights, results = normal(rng, 6, 5, 4), rng.integers(-1, 3, size=(6, 5)), rng.random(6), []
    labels[empty : empty + 2] = -1
    for size in (6, 2):
        trainer = trainerOf(c.Focal(ignore=-1, axis=-1) + 0.5 * c.Dice(ignore=-1, axis=-1), size)
        trainer = Trainer(trainer.module, trainer.cost, trainer.optimizer, None, size, mixedPrecision=mixedPrecision)
        trainer._precision.restore(np.array([256, 0, 0]))
        history = trainer.fit(x, [labels, weights], 2, (x, [labels, weights]), accumulate=6 // size, random=False)
        error = Validator(trainer.module, trainer.cost, batchsize=size).validate(x, [labels, weights])
        figures = [history[name] for name in ("loss", "accuracy", "valLoss", "valAccuracy")]
        results.append([*trainer.module.W.get().flat, *np.ravel(figures)])
        assert error == pytest.approx(1 - history["valAccuracy"][-1], abs=1e-6)

    assert_allclose(*results, atol=2e-3 if mixedPrecision else 1e-6)


def test_with_all_labels_ignored_nothing_is_learnt_and_nothing_stops(rng):
    trainer, x, labels = trainerOf(c.CrossEntropy(ignore=-100), 2), normal(rng, 4, 4), np.full(4, -100)
    before = trainer.module.W.get()
    history = trainer.fit(x, labels, 2, (x, labels), accumulate=2)

    assert history["loss"] == history["valLoss"] == [0, 0]
    assert Validator(trainer.module, trainer.cost).validate(x, labels) == 0
    assert_allclose(trainer.module.W.get(), before)


def test_a_bad_weight_in_the_last_batch_changes_nothing(rng):
    trainer = trainerOf(c.CrossEntropy(), 2)
    before = trainer.module.W.get()
    with pytest.raises(c.CostError, match="finite and at least 0, got nan"):
        trainer.train(normal(rng, 4, 4), [np.zeros(4), np.array([1, 1, 1, np.nan])], random=False)

    assert_allclose(trainer.module.W.get(), before)


@pytest.mark.parametrize("isMulti", [False, True])
@pytest.mark.parametrize("samples", [6, 10])  # The last step of 10 is short.
def test_terms_that_count_different_things_are_each_a_mean_over_the_step(isMulti, samples, rng):
    x, labels, weights = normal(rng, samples, 5, 4), rng.integers(3, size=(samples, 5)), rng.random((samples, 5))
    labels[:2], results = 0, []
    for size in (6, 2):
        puzzle.seed(0)
        net, cost, target = m.Linear(4, 3), c.CrossEntropy(ignore=0, axis=-1) + c.Focal(axis=-1) / 2, labels
        if isMulti:
            net = chain(m.Replicate(3), side(net, m.Linear(4, 4), m.Linear(4, 4)))
            cost, target = c.Multi([cost, c.MSE(), c.Abs()]), [labels, x, [x, weights]]
        history = trainerOf(cost, size, net).fit(x, target, 3, accumulate=6 // size, random=False)
        results.append([*history["loss"], *(value for var in net.getVarTable() for value in var.data.get().flat)])

    assert_allclose(*results, atol=2e-6)


@pytest.mark.parametrize("ignore", [None, 0])
def test_the_counts_are_of_samples_and_the_means_over_labels(ignore, rng):
    cost, batches = c.CrossEntropy(ignore=ignore, axis=-1), []
    for shape in [(2, 3), (3, 7), (1, 2), (2, 2)]:
        batches.append((normal(rng, *shape, 3), rng.integers(3, size=shape) * (shape[0] > 1)))
        error = cost(*batches[-1])[0]
        assert (type(cost.batchsize), cost.batchsize, float(cost.devErr)) == (
            int,
            shape[0],
            pytest.approx(error * shape[0]),
        )
    scores, labels = (
        np.concatenate([x.reshape(-1, *x.shape[2:]) for x in column]) for column in zip(*batches, strict=True)
    )
    expected = c.CrossEntropy(ignore=ignore)(scores, labels)[0]

    assert (type(cost.numOfSamples), cost.numOfSamples) == (int, 8)
    assert cost.getMeanError() == float(cost.accumErr) / 8 == pytest.approx(expected)


def test_a_function_of_predictions_and_labels_is_not_given_the_weights(rng):
    x, labels = normal(rng, 4, 4), np.array([0, 1, 2, 2])
    history = trainerOf(c.CrossEntropy(), 4).fit(x, [labels, np.ones(4)], metrics={"sum": lambda _, y: np.sum(y)})

    assert history["sum"] == [5]


def test_what_cannot_be_weighed_exactly_is_told(rng, caplog):
    x, labels = normal(rng, 4, 4), np.array([0, 1, 1, 1])
    trainerOf(c.CrossEntropy(), 1).train(x, [labels, np.arange(4)])
    trainerOf(type("Own", (c.CrossEntropy,), {})(ignore=0) + c.SVM(), 2).fit(x, labels, accumulate=2)

    assert "one sample in each" in caplog.messages[0]
    assert "count different things" in caplog.messages[1]


def test_a_formula_of_the_users_is_not_given_weights_that_it_would_miss():
    class Own(c.MSE):
        def calcGrad(self, pred, target):
            return target - pred

    with pytest.raises(c.CostError, match="need the built-in calcGrad"):
        Own()([[1]], [np.zeros(1), np.ones(1)])


def test_classes_along_the_last_axis_are_not_transposed(rng, monkeypatch):
    monkeypatch.setattr(transposeMatrices, "twins", {})
    monkeypatch.setattr(transposeMatrices, "portable", None)

    assert isContiguous(c.CrossEntropy(ignore=0, axis=-1)(to_gpu(normal(rng, 2, 3, 5)), np.eye(2, 3))[1])


@pytest.mark.cpuOnly
@pytest.mark.parametrize("isPair", [False, True])
def test_costs_of_several_outputs_are_replayed(isPair):
    def program(rng):
        net = chain(m.Replicate(2), side(m.Linear(4, 3), m.Linear(4, 3)))
        x, labels, weights = normal(rng, 12, 4), rng.integers(2, size=12), rng.random(12)
        if isPair:
            cost, target = c.Contrastive(3) + 0.1 * c.CosineEmbedding() + c.L1Hinge(), [labels, weights]
        else:
            cost, target = (
                c.Multi().append(c.CrossEntropy(ignore=0)).append(0.5 * c.Abs()),
                [labels, [x[:, :3], weights]],
            )
        history = trainerOf(cost, 2, net).fit(x, target)
        return net[1][0].W.get(), net[1][1].W.get(), history["loss"], cost.getError(), flat(cost.grad)

    assert bothWays(program) >= 4


def test_a_sum_is_flat_and_its_weights_may_change():
    cost = sum([square := c.MSE(), 0.5 * (c.Abs() + c.SmoothL1() * 4)])

    assert cost.weights == (1, 0.5, 2)
    assert cost([[4]], [0])[0] == cost.validate([[4]], [0]) == 8 + 2 + 7
    cost.weights = [2, 0, 0]
    assert (cost([[4]], [0])[0], square.getError()) == (16, 8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: -1 * c.MSE(), "a weight must be a number of at least 0, got -1"),
        (lambda: (cost := c.MSE()) + cost, "only one of the terms"),
        (lambda: c.Sum([c.MSE()], [1, 2]), "a weight for each of its 1 costs"),
        (lambda: c.CrossEntropy(smoothing=1.5), "from 0 to 1, got 1.5"),
        (lambda: c.CrossEntropy(axis=0), "axis 0 is that of the samples"),
        (lambda: c.Dice(ignore=[0, 1]), "ignore must be an integer"),
    ],
)
def test_a_bad_option_is_named(build, message):
    with pytest.raises(c.CostError, match=message):
        build()


def test_a_run_of_uneven_batches_resumes_bit_for_bit(rng, tmp_path):
    x, labels, results = normal(rng, 14, 5, 4), rng.integers(3, size=(14, 5)), []
    for name, stops in (("straight", [None]), ("stopped", [3, None])):
        for stop in stops:
            trainer = trainerOf(c.CrossEntropy(ignore=0, axis=-1) + c.Focal(axis=-1), 2)
            trainer.onBatchFinish = lambda t, stop=stop: t.currBatch == stop and t.stop()
            history = trainer.fit(x, labels, 2, accumulate=2, checkpoint=tmp_path / f"{name}.hdf")
        results.append((history["loss"], history["accuracy"], trainer.module.W.get().tolist()))

    assert results[0] == results[1]
