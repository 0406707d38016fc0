import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.cost import BCE, MSE, Cost, CostError, CrossEntropy
from puzzle.gpuarray import to_gpu
from puzzle.kernels.layout import isContiguous
from tests.helpers import assertClose, laidOut, normal, numericGradient, tensor

pytestmark = pytest.mark.usefixtures("eitherPath")

CASES = {
    "MSE": (MSE, lambda rng: rng.normal(size=(2, 3, 4))),
    "BCE": (BCE, lambda rng: rng.integers(2, size=(2, 3, 4))),
    "BCE soft": (BCE, lambda rng: rng.random((2, 12))),
    "CrossEntropy": (CrossEntropy, lambda rng: rng.integers(3, size=(2, 4))),
    "CrossEntropy weighted": (lambda: CrossEntropy(3, np.array([1, 3, 0.5])), lambda rng: rng.integers(3, size=(2, 4))),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-5), (np.float16, 2e-3)])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_minus_that_of_the_error(name, dtype, tolerance, rng):
    cost, target, pred = CASES[name][0](), CASES[name][1](rng), rng.normal(size=(2, 3, 4)).astype(dtype)
    error, grad = cost(laidOut(pred, "channelsLast"), target)

    assert grad.dtype == dtype
    assert error == pytest.approx(cost(to_gpu(pred.astype(float)), target)[0], rel=1e-6)
    assertClose(grad, -numericGradient(lambda moved: cost(to_gpu(moved), target)[0], pred), tolerance)


@pytest.mark.parametrize(
    ("cost", "pred", "target", "error", "descent"),
    [
        (CrossEntropy(), [[1000, 0, -1000]], [2], 2000, [[-1, 0, 1]]),
        (CrossEntropy(weights=np.array([1, 3])), [[0, 0]], [0], 0.693147, [[0.5, -0.5]]),
        (CrossEntropy(weights=np.array([1, 3])), [[0, 0]], [1], 2.079442, [[-1.5, 1.5]]),
        (BCE(), [[-200]], [1], 200, [[1]]),
        (BCE(), [[30]], [0], 30, [[-1]]),
        (MSE(), [[1, 2]], [[3, 2]], 1, [[1, 0]]),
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
        (MSE(), [[1], [2], [3]], [1, 2, 3], r"\(3, 1\), got \(3,\)"),
        (CrossEntropy(), np.zeros((3, 2)), [[0], [1], [0]], r"labels of shape \(3,\), got \(3, 1\)"),
        (CrossEntropy(), np.zeros((2, 2)), np.eye(2), "one-hot"),
        (CrossEntropy(maxlabels=10), np.zeros((1, 2)), [0], r"\(N, 10, ...\), got \(1, 2\)"),
        (CrossEntropy(weights=np.ones(3)), np.zeros((1, 2)), [0], r"weights of shape \(2,\)"),
        (CrossEntropy(), np.zeros((1, 2)), ["cat"], "array of numbers"),
        (CrossEntropy(), np.zeros((0, 2)), [], "at least one sample"),
        (BCE(), np.zeros((2, 1)), [0, -1], "from 0 to 1, got -1"),
        (BCE(), np.zeros((2, 3)), np.zeros((3, 2)), r"\(2, 3\), got \(3, 2\)"),
    ],
)
def test_a_mismatch_is_named(cost, pred, target, message):
    for call in (cost, cost.validate):
        with pytest.raises(CostError, match=message):
            call(pred, target)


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
