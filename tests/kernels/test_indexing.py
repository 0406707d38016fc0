import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle.core.access import readable
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels.indexing import lookUpBackward, sumRuns
from puzzle.kernels.resample import resample, tapsOf
from tests.helpers import laidOut, tensor


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("layout", ["contiguous", "channelsLast", "strided"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_runs_are_summed_along_any_axis(dtype, layout, axis, rng):
    x = rng.integers(-9, 9, (6, 7, 23)).astype(dtype)
    sums = to_gpu(sumRuns(readable(laidOut(x, layout)), readable(tensor([0, 1, 4], np.int64)), axis))

    assert sums.dtype == np.promote_types(dtype, np.float32)
    assert_array_equal(sums.get(), np.stack([run.sum(axis) for run in np.split(x, [1, 4], axis)], axis))


@pytest.mark.parametrize("outlier", [np.inf, np.nan, 2.0**100])
def test_an_outlier_stays_in_its_row_of_a_tables_gradient(outlier):
    dtable = zeros((3, 1))
    lookUpBackward(tensor([[1], [outlier], [2], [4]]), tensor([1, 0, 2, 1], np.int32), dtable, 1.0, 0.0)

    assert_array_equal(dtable.get().ravel(), [outlier, 5, 2])


def test_an_infinity_reaches_only_the_neighbours_in_linear_upsampling():
    dx = resample(tensor([[[1, np.inf, 1, 1, 1, 1, 1, 1]]]), [tapsOf("linear", "alignCorners", 4, 8).adjoint])

    assert np.isfinite(dx.get()).ravel().tolist() == [False, False, True, True]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("count", "words"), [(257, 300), (1000, 2), (1300, 40)])  # A GPU sorts runs of 256.
def test_a_tables_gradient_sums_rare_and_frequent_rows(count, words, dtype, rng):
    picks, dy = rng.integers(-1, words, count), rng.integers(-3, 4, (count, 3))
    lookUpBackward(tensor(dy, dtype), to_gpu(picks), dtable := zeros((words, 3), dtype), 1.0, 0.0)

    assert_array_equal(dtable.get(), np.equal.outer(np.arange(words), picks) @ dy)
