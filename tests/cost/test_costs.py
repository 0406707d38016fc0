import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle import cost as costs
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.cost import (
    BCE,
    CTC,
    MSE,
    SVM,
    Abs,
    BinaryDice,
    BinaryFocal,
    Contrastive,
    Cosine,
    CosineEmbedding,
    Cost,
    CostError,
    CrossEntropy,
    Dice,
    Focal,
    Hinge,
    KLDivergence,
    L1Hinge,
    Multi,
    SmoothL1,
)
from puzzle.gpuarray import to_gpu
from puzzle.kernels.layout import isContiguous
from tests.helpers import assertClose, flat, laidOut, normal, numericGradient, tensor

pytestmark = pytest.mark.usefixtures("eitherPath")

SCORES = (2, 3, 4)


def scores(rng):
    return rng.normal(size=SCORES)


def labels(rng):
    return rng.integers(3, size=(2, 4))


def sequences(rng):
    return [rng.random((6, 3, 4)) + 0.1, np.array([6, 4, 0])]


def words(rng):
    return [np.array([1, 1, 3, 2]), np.array([3, 1, 0])]


CASES = {
    "MSE": (MSE, scores, scores),
    "Abs": (Abs, scores, scores),
    "SmoothL1": (SmoothL1, scores, scores),
    "BCE": (BCE, scores, lambda rng: rng.integers(2, size=SCORES)),
    "BCE soft": (BCE, scores, lambda rng: rng.random((2, 12))),
    "CrossEntropy": (CrossEntropy, scores, labels),
    "CrossEntropy weighted": (lambda: CrossEntropy(3, np.array([1, 3, 0.5])), scores, labels),
    "KLDivergence": (KLDivergence, scores, lambda rng: rng.integers(3, size=SCORES) / 8),
    "KLDivergence of logits": (lambda: KLDivergence(3, normTarget=True), scores, scores),
    "Hinge": (Hinge, scores, lambda rng: rng.choice([-1, 1], SCORES)),
    "SVM l1": (SVM, scores, labels),
    "SVM l2": (lambda: SVM("l2"), scores, labels),
    "L1Hinge": (L1Hinge, lambda rng: list(rng.normal(size=SCORES)), lambda rng: np.array([1, 0, 0])),
    "CTC": (lambda: CTC(0), sequences, words),
    "CTC of probabilities": (lambda: CTC(0, 4, normalized=True), sequences, words),
    "CrossEntropy smoothed": (lambda: CrossEntropy(3, [1, 3, 0.5], ignore=1, smoothing=0.2), scores, labels),
    "SVM with classes last": (lambda: SVM(ignore=3, axis=-1), scores, lambda rng: rng.integers(4, size=(2, 3))),
    "Focal": (lambda: Focal(1.5, [1, 3, 0.5]), scores, labels),
    "BinaryFocal": (lambda: BinaryFocal(1.5, 0.25), scores, lambda rng: rng.random(SCORES)),
    "Dice": (Dice, scores, lambda rng: [labels(rng), rng.random((2, 4))]),
    "BinaryDice": (BinaryDice, scores, lambda rng: rng.integers(2, size=SCORES)),
    "Cosine": (Cosine, scores, lambda rng: [scores(rng), rng.random((2, 3))]),
    "CosineEmbedding": (lambda: CosineEmbedding(-0.9), lambda rng: list(scores(rng)), lambda rng: np.array([1, 0, -1])),
    "Contrastive": (lambda: Contrastive(4), lambda rng: list(scores(rng)), lambda rng: np.array([1, 0, 0])),
    "Sum": (lambda: CrossEntropy() + 0.5 * Dice(), scores, labels),
    "Multi": (
        lambda: Multi().append(MSE()).append(SVM()),
        lambda rng: [scores(rng), scores(rng)],
        lambda rng: [scores(rng), labels(rng)],
    ),
}


def test_no_cost_skips_the_finite_differences():
    exported = {getattr(costs, name) for name in costs.__all__} - {Cost, CostError}

    assert exported == {type(build()) for build, _, _ in CASES.values()}


@pytest.mark.parametrize("layout", ["contiguous", "channelsLast", "strided"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-5), (np.float16, 2e-3)])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_minus_that_of_the_error(name, dtype, tolerance, layout, rng):
    build, drawPrediction, drawTarget = CASES[name]
    cost, target = build(), drawTarget(rng)
    pred = mapArrays(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, drawPrediction(rng))
    wide = mapArrays(lambda x: x.astype(float) if x.dtype.kind == "f" else x, pred)
    error, grad = cost(mapArrays(lambda x: laidOut(x, layout), pred), target)

    def errorAt(array, moved):
        array[...] = moved
        return np.sum(cost(mapArrays(to_gpu, wide), target)[0])

    assert error == pytest.approx(cost(mapArrays(to_gpu, wide), target)[0], rel=1e-6)
    for descent, array in zip(flat(grad), arraysIn(wide), strict=False):
        start = array.copy()
        assert descent.dtype == dtype
        assertClose(descent, -numericGradient(functools.partial(errorAt, array), start), tolerance)
        array[...] = start


@pytest.mark.parametrize("name", CASES)
def test_a_nan_prediction_gives_a_nan_error(name, rng):
    build, drawPrediction, drawTarget = CASES[name]
    pred = drawPrediction(rng)
    next(arraysIn(pred))[0, 0] = np.nan

    assert np.isnan(build()(pred, drawTarget(rng))[0]).any()


@pytest.mark.parametrize(
    ("cost", "pred", "target", "error", "descent"),
    [
        (CrossEntropy(), [[1000, 0, -1000]], [2], 2000, [[-1, 0, 1]]),
        (CrossEntropy(weights=np.array([1, 3])), [[0, 0]], [0], 0.693147, [[0.5, -0.5]]),
        (CrossEntropy(weights=np.array([1, 3])), [[0, 0]], [1], 2.079442, [[-1.5, 1.5]]),
        (BCE(), [[-200]], [1], 200, [[1]]),
        (BCE(), [[30]], [0], 30, [[-1]]),
        (MSE(), [[1, 2]], [[3, 2]], 1, [[1, 0]]),
        (Abs(), [[1, 2]], [[3, 1]], 1.5, [[0.5, -0.5]]),
        (SmoothL1(), [[1, 2]], [[4, 1.5]], 1.3125, [[0.5, -0.25]]),
        (Hinge(), [[2, 0.5]], [[1, -1]], 0.75, [[0, -0.5]]),
        (SVM(), [[2, 0.5]], [1], 1.75, [[-0.5, 0.5]]),
        (SVM("l2"), [[2, 0.5]], [1], 4.625, [[-3, 0.5]]),
        (KLDivergence(), [[1000, -1000]], [[0, 1]], 2000, [[-1, 1]]),
        (CTC(0), np.zeros((2, 1, 2)), [[1], [1]], np.log(4 / 3), [[[-1 / 6, 1 / 6]]] * 2),
        (CTC(0, normalized=True), [[[0, 1]], [[1, 0]]], [[1], [1]], 0, [[[0, 1]], [[1, 1]]]),
        (CrossEntropy(ignore=-100), [[0, 0], [0, 9]], [0, -100], 0.693147, [[0.5, -0.5], [0, 0]]),
        (CrossEntropy(ignore=-100), [[0, 0], [np.nan, 9]], [-100, -100], 0, [[0, 0], [0, 0]]),
        (Focal(0.5), [[1000, 0], [1000, 0]], [0, 1], 500, [[0, 0], [-0.5, 0.5]]),
        (BinaryFocal(0.5), [[1000, 1000]], [[1, 0]], 500, [[0, -0.5]]),
        (BinaryDice(0), [[-1000, -1000]], [[0, 0]], 0, [[0, 0]]),
        (MSE(), [[1], [2]], [3, 2], 1, [[1], [0]]),
        (MSE(), np.uint8([[0]]), np.uint8([[200]]), 20000, [[200]]),
    ],
)
def test_known_values(cost, pred, target, error, descent):
    actual, grad = cost(pred, target)

    assert actual == pytest.approx(error, rel=1e-6)
    assert_allclose(grad.get(), descent, atol=1e-6)


@pytest.mark.parametrize(("cost", "target"), [(CrossEntropy(), [0]), (BCE(), [[0, 0]])])
@pytest.mark.parametrize("pred", [[[np.nan, -1]], [[-1, np.nan]]])
def test_a_nan_score_gives_a_nan_loss_and_counts_as_wrong(cost, target, pred):
    assert np.isnan(cost(pred, target)[0])
    assert cost.validate(pred, target) > 0


@pytest.mark.parametrize("place", [np.asarray, to_gpu])
def test_labels_of_any_type_give_the_same_loss(place, rng):
    scores = normal(rng, 3, 3)
    errors = {CrossEntropy()(scores, place(np.array([2, 0, 1], kind)))[0] for kind in ("i8", "i4", "u1", ">i2", "f4")}

    assert len(errors) == 1


@pytest.mark.parametrize("place", [np.asarray, to_gpu])
@pytest.mark.parametrize("label", [3, -1, 2**32, 1.5, np.nan, np.inf])
def test_a_bad_label_is_named_in_training_and_validation(label, place):
    cost = CrossEntropy()
    for call in (cost, cost.validate):
        with pytest.raises(CostError, match=f"CrossEntropy: .* got {label}$"):
            call(np.zeros((2, 3)), place(np.array([0, label])))
    assert cost.numOfSamples == 0


@pytest.mark.parametrize(
    ("cost", "pred", "target", "message"),
    [
        (MSE(), np.zeros((3, 3)), [1, 2, 3], r"\(3, 3\), got \(3,\)"),
        (MSE(), np.zeros((2, 1)), [np.zeros(2)] * 3, r"one array or \[labels, weights\]"),
        (MSE(), np.zeros((2, 3)), [np.zeros((2, 3)), np.ones(3)], r"weights of shape \(2,\), or .* got \(3,\)"),
        (KLDivergence(), np.zeros((2, 3)), [np.zeros((2, 3))] * 2, r"weights of shape \(2,\), got \(2, 3\)"),
        (MSE(), np.zeros((2, 1)), [np.zeros(2), np.array([1, -1])], "finite and at least 0, got -1"),
        (CrossEntropy(), np.zeros((1, 2)), [-100], "give ignore=-100"),
        (CrossEntropy(ignore=-100), np.zeros((2, 2)), [-100, -1], "labels 0 to 1, got -1"),
        (CrossEntropy(), np.zeros((1, 2, 3)), [[0, 1]], "give axis=-1"),
        (CrossEntropy(axis=2), np.zeros((1, 2)), [0], r"axis 2, got \(1, 2\)"),
        (Dice(), np.zeros((1, 1, 2)), [[0, 1]], "use BinaryDice"),
        (Contrastive(), [np.zeros((2, 2))] * 2, [1, -1], "0 or 1, got -1"),
        (CrossEntropy(), np.zeros((3, 2)), [[0], [1], [0]], r"labels of shape \(3,\), got \(3, 1\)"),
        (CrossEntropy(), np.zeros((2, 2)), np.eye(2), "one-hot"),
        (CrossEntropy(maxlabels=10), np.zeros((1, 2)), [0], r"\(N, 10, ...\), got \(1, 2\)"),
        (CrossEntropy(), np.zeros((1, 2)), ["cat"], "array of numbers"),
        (CrossEntropy(), np.zeros((0, 2)), [], "at least one sample"),
        (Hinge(), np.zeros((1, 2)), [[1, 0]], "-1 or 1, got 0"),
        (SVM(), np.zeros((1, 2)), [2], "labels 0 to 1, got 2"),
        (KLDivergence(), np.zeros((1, 2)), [[2, -1]], "normTarget=True for logits, got -1"),
        (L1Hinge(), np.zeros((2, 2)), [0, 1], r"two arrays of one shape \(N, C\), got \(2, 2\)"),
        (L1Hinge(), [np.zeros((2, 2))] * 2, [1, -1], "0 or 1, got -1"),
        (CTC(3), np.zeros((4, 1, 3)), [[1], [1]], r"with the blank, 3, among the classes, got \(4, 1, 3\)"),
        (CTC(0), np.zeros((4, 1, 3)), [[0], [1]], "other than the blank, got 0"),
        (CTC(0), np.zeros((4, 1, 3)), [[3], [1]], "labels 0 to 2, got 3"),
        (CTC(0), np.zeros((4, 1, 3)), [[1, 2], [1]], r"labels of shape \(1,\) or \(1, L\), got \(2,\)"),
        (CTC(0), np.zeros((4, 1, 3)), [[1, 1, 1], [3]], "sample 0 need 5 steps, but it has 4"),
        (CTC(0), [np.zeros((4, 1, 3)), np.array([5])], [[1], [1]], "lengths from 0 to 4, got 5"),
        (Multi().append(MSE()), np.zeros((1, 1)), [np.zeros((1, 1))], "list of predictions for its 1 costs"),
        (BCE(), np.zeros((2, 1)), [0, -1], "from 0 to 1, got -1"),
        (BCE(), np.zeros((2, 3)), np.zeros((3, 2)), r"\(2, 3\), got \(3, 2\)"),
    ],
)
def test_a_mismatch_is_named(cost, pred, target, message):
    for call in (cost, cost.validate):
        with pytest.raises(CostError, match=message):
            call(pred, target)


def test_class_weights_must_fit_in_training_alone():
    cost = CrossEntropy(weights=np.ones(3))

    assert cost.validate([[1, 0]], [1]) == 1
    with pytest.raises(CostError, match=r"weights of shape \(2,\)"):
        cost([[1, 0]], [1])


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_class_weight_is_refused(weight):
    with pytest.raises(CostError, match="weights must be finite and at least 0"):
        CrossEntropy(weights=np.array([1, weight]))


def test_validation_measures():
    entropy = CrossEntropy()

    assert entropy.validate([[1, 2], [3, 0], [0, 1], [0, 1]], [1, 1, 1, 1]) == entropy.getValError() == 0.25
    assert_array_equal(entropy.mostProb.get(), [1, 0, 1, 1])
    assert BCE().validate([[2], [-1], [0], [3]], [1, 1, 0, 1]) == 0.25
    assert MSE().validate([[1, 2]], [[3, 2]]) == 1
    assert SVM().validate([[[1, 0], [0, 1]]], [[1, 1]]) == 0.5
    assert L1Hinge().validate([np.zeros((4, 2)), np.array([[0, 2], [3, 0], [0, 3], [1, 0]])], [1, 0, 1, 1]) == 0.25


def test_ctc_ignores_whatever_pads_its_scores_and_labels(rng):
    pred, target = sequences(rng), words(rng)
    expected = CTC(0)(pred, target)
    pred[0][4:, 1] = pred[0][:, 2] = np.nan
    error, grad = CTC(0)(pred, [np.array([[1, 1, 3, -1], [2, 0, 99, 0], [-1] * 4]), target[1]])

    assert error == expected[0]
    assert_array_equal(grad.get(), expected[1].get())


def test_multi_reports_each_batch_and_counts_none_that_it_refuses():
    cost, zero = Multi().append(MSE()).append(Abs()), np.zeros((1, 1))
    cost([zero + 2, zero + 2], [zero, zero])

    assert cost([zero + 4, zero + 4], [zero, zero])[0] == cost.getError() == [8, 4]
    with pytest.raises(CostError, match="Abs"):
        cost([zero, zero], [zero, np.zeros(3)])
    assert cost.getMeanError() == [5, 3]


def test_the_mean_error_weighs_batches_by_size():
    cost = MSE()
    cost(np.full((3, 1), 2), np.zeros((3, 1)), queryError=False)
    cost([[4]], [[0]], queryError=False)

    assert (cost.getError(), cost.getMeanError()) == (8, 3.5)
    cost.resetAccumulator()
    with pytest.raises(CostError, match="no batch"):
        cost.getMeanError()


def test_a_users_cost_gets_contiguous_device_arrays(rng):
    class Total(Cost):
        def calcGrad(self, pred, target):
            self.seen = isContiguous(pred), target.dtype
            return pred * 0 - 1 / len(pred)

        def calcError(self, pred, target):
            self.devErr = tensor(pred.get().sum())
            self.accumErr += self.devErr

    cost = Total()
    error, _ = cost(laidOut(np.ones((2, 3, 2, 2), np.float32), "channelsLast"), np.arange(2))

    assert cost.seen == (True, np.int32)
    assert error == cost.getMeanError() == 12
