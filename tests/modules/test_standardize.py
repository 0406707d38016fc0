"""The layer that scales a net's input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle.modules import ModuleError, Standardize, standardize


@given(
    shape=st.lists(st.integers(2, 5), min_size=2, max_size=4),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    data=st.data(),
)
def test_each_feature_comes_out_with_mean_zero_and_deviation_one(shape, dtype, data):
    axis = data.draw(st.integers(1, len(shape) - 1))
    x = np.random.default_rng(0).normal(3, 5, shape[::-1]).astype(dtype).T
    layer = Standardize.fromData(x, data.draw(st.sampled_from([axis, axis - x.ndim])))
    layer.calcMode(dtype)
    y = np.moveaxis(layer(x).get(), axis, 0).reshape(shape[axis], -1)

    assert y.dtype == dtype
    assert_allclose(y.mean(axis=1, dtype=float), 0, atol=2e-3)
    assert_allclose(y.std(axis=1, dtype=float), 1, atol=2e-3)


def test_it_measures_as_scikit_learn_does_in_any_number_of_blocks(rng, monkeypatch):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    monkeypatch.setattr(standardize, "VALUES_AT_ONCE", 50)
    x = rng.normal([0, 1e12, 0.1, -7], [1e-9, 1, 0, 3], (101, 4))
    x[::3, 3] = np.nan
    layer, scaler = Standardize.fromData(x), preprocessing.StandardScaler().fit(x)
    layer.calcMode(np.float64)

    assert_allclose(puzzle.load(layer.save())(x).get(), np.nan_to_num(scaler.transform(x)), atol=1e-3)


def test_missing_values_give_zero_and_get_no_gradient():
    x = np.array([[1, np.nan], [np.nan, np.nan], [5, np.nan]])
    layer = Standardize.fromData(x)

    assert_array_equal(layer(x).get(), [[-1, 0], [0, 0], [1, 0]])
    layer.backward(np.ones((3, 2)))
    assert_array_equal(layer.grad.get(), [[0.5, 0], [0, 0], [0.5, 0]])
    assert np.isnan(Standardize.fromData(x, fillNaN=False)(x).get()).sum() == 4


def test_a_large_constant_gives_zero_and_a_feature_that_float32_loses_is_named(rng, caplog):
    x = rng.normal([1e9 + 0.1, 1e9], [0, 2], (50, 2))
    assert not Standardize.fromData(x[:, :1])(x[:, :1]).get().any()
    assert not caplog.text
    Standardize.fromData(x)(x)
    assert "feature 1 varies by 1.97 about 1e+09, which float32 cannot resolve" in caplog.text


def test_given_statistics_are_one_for_all_or_one_for_each_map():
    layer = Standardize(2, np.array(1.0), np.reshape([2, 4], (2, 1, 1)))

    assert_array_equal(layer(np.full((1, 2, 1, 1), 9, np.uint8)).get().ravel(), [4, 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Standardize(2, std=[1, 0]), "std must be finite and above 0, got 0.0 for feature 1"),
        (lambda: Standardize(2, mean=[1, 2, 3]), r"expected mean of shape \(2,\), got \(3,\)"),
        (lambda: setattr(Standardize(2), "mean", np.nan), "mean must be finite"),
        (lambda: Standardize.fromData([[1, np.inf], [2, 3]]), "feature 1 holds infinity"),
        (lambda: Standardize.fromData(np.ones(3)), r"features along axis 1, got shape \(3,\)"),
        (lambda: Standardize.fromData(np.ones((0, 3))), "expected samples"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ModuleError, match=message):
        mistake()


def test_a_frame_is_scaled_by_the_names_of_the_columns_that_were_measured():
    frame = pytest.importorskip("pandas").DataFrame({"year": [1990, 2010], "share": [0.2, 0.4]})
    net = puzzle.containers.Sequential([Standardize.fromData(frame)])

    for each in (net, puzzle.load(net.save())):
        assert_allclose(each.predict(frame[["share", "year"]]), [[-1, -1], [1, 1]], atol=1e-6)
