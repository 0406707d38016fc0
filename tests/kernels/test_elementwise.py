import copy
import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from puzzle import kernels
from puzzle.errors import ArrayError
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels import elementwise, exp, formula, maximum, minimum, sqrt, where
from puzzle.kernels.layout import isChannelsLast
from tests.helpers import generators, laidOut, layouts, normal, onThreads, tensor, threadCounts


@elementwise
def mixed(x, y, a):
    return where((x > y) | ~(y <= a) & (x != 0), sqrt(abs(x)) / a, 2 - exp(-y)) + (1 + y**2) ** -2, x * (x >= y)


@elementwise
def swap(x, y):
    return y, x


@given(
    st.lists(st.integers(1, 19), min_size=1, max_size=4),
    layouts,
    layouts,
    st.sampled_from("efd"),
    threadCounts,
    generators,
)
def test_a_formula_means_what_it_means_in_numpy(shape, first, second, dtype, threads, rng):
    x, y = (rng.normal(size=shape).astype(dtype) for _ in range(2))
    with onThreads(threads):
        results = mixed(laidOut(x, first), laidOut(y, second), 0.5)

    x, y = x.astype(float), y.astype(float)
    chosen = np.where((x > y) | (y > 0.5) & (x != 0), np.abs(x) ** 0.5 * 2, 2 - np.exp(-y))
    for result, expected in zip(results, (chosen + 1 / (1 + y * y) ** 2, x * (x >= y)), strict=True):
        assert result.dtype == dtype
        assert_allclose(result.get(), expected, rtol=8 * np.finfo(dtype).eps, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sqrt"])
def test_functions_are_accurate_over_the_whole_range(name):
    magnitudes = np.concatenate([np.geomspace(1e-37, 3e38, 20_000), np.linspace(0, 110, 20_000), [1, np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(float)).astype(np.float32)

    assert_allclose(elementwise(getattr(kernels, name))(to_gpu(x)).get(), expected, rtol=6e-7, atol=2e-38)


def test_maximum_and_minimum_keep_nan(eitherPath):
    results = elementwise(lambda a, b: (maximum(a, b), minimum(a, b)))(tensor([np.nan, 1, 1]), tensor([1, np.nan, 2]))

    assert_array_equal([result.get() for result in results], [[np.nan, np.nan, 2], [np.nan, np.nan, 1]])


def test_integers_compare_exactly(eitherPath):
    below = elementwise(lambda words, limit: words < limit)

    assert_array_equal(below(tensor([2**32 - 3, 2**32 - 2], np.uint32), np.uint32(2**32 - 2)).get(), [1, 0])


def test_all_inputs_are_read_before_any_output_is_written(eitherPath):
    x, y, run = tensor([1, 2]), tensor([3, 4]), tensor(range(100))
    swap(x, y, out=(x, y))
    elementwise(lambda v: v)(run[:-1], out=run[1:])

    assert_array_equal([x.get(), y.get()], [[3, 4], [1, 2]])
    assert_array_equal(run.get(), [0, *range(99)])


def test_the_layout_is_kept(rng):
    x = laidOut(normal(rng, 2, 3, 4, 5), "channelsLast")

    assert all(map(isChannelsLast, swap(x, x)))


def test_a_new_number_or_size_compiles_nothing():
    scale = elementwise(lambda x, factor: x * factor)

    assert [scale(zeros(size).fill(2), factor).get()[0] for size, factor in ((3, 2), (50, 0.25))] == [4, 0.5]
    assert len(scale._loops) == 1


def test_a_repeated_call_is_still_checked_and_follows_its_arguments(rng):
    add, values = elementwise(lambda x, y: x + y), normal(rng, 2, 3, 4, 5)
    for first, second in itertools.product(["contiguous", "channelsLast", "strided"] * 2, repeat=2):
        values += 1
        assert_array_equal(add(laidOut(values, first), laidOut(values, second)).get(), 2 * values)

    add(zeros(120), 1, out=zeros(120))
    with pytest.raises(ArrayError, match="read-only"):
        add(zeros(120), 1, out=laidOut(values, "channelsLast").ravel())


def test_a_kernel_that_has_run_can_be_copied_and_pickled():
    swap(zeros(1), zeros(1))

    assert copy.deepcopy(swap) is pickle.loads(pickle.dumps(swap)) is swap


def test_a_long_formula_needs_no_recursion():
    def addMany(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert elementwise(addMany)(zeros(1, np.float64)).get() == 3000


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: swap(zeros(2)), "expected 2 arguments, got 1"),
        (lambda: swap(zeros((2, 1)), zeros(2)), r"one shape, got \[\(2, 1\), \(2,\)\]"),
        (lambda: swap(zeros(2), np.zeros(2)), "got ndarray"),
        (lambda: swap(zeros(2), 1, out=zeros(2)), "expected 2 arrays in `out`"),
        (lambda: swap(zeros(2), 1, out=(zeros(2), zeros(3))), r"shape \(2,\)"),
        (lambda: elementwise(lambda x: x if x > 0 else 0)(zeros(1)), r"use where\(\)"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ArrayError, match=message):
        misuse()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 2e-15)])
def test_erf_agrees_with_the_c_librarys(dtype, tolerance, eitherPath):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 7, 20_000), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)

    assert_allclose(elementwise(kernels.erf)(to_gpu(x)).get(), list(map(math.erf, x)), rtol=tolerance)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_right_for_floats_of_any_size(name, eitherPath, rng):
    anySize = rng.integers(1 << 23, 255 << 23, 20000, np.int32).view(np.float32) * rng.choice(
        np.float32([-1, 1]), 20000
    )
    x = np.concatenate([anySize, np.arange(-2000, 2000) * np.pi / 2, [np.inf, -np.inf, np.nan]]).astype(np.float32)

    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(x.astype(np.float64))
    assert_allclose(elementwise(getattr(formula, name))(to_gpu(x)).get(), expected, rtol=4e-7)
