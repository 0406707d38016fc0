"""Copies, sums and fused loops over slices, transposes and broadcasts, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core.array import permuted
from puzzle.gpuarray import to_gpu
from puzzle.kernels.broadcast import accumulateAlong, extremeOverAxes, sumOver
from puzzle.kernels.layout import broadcast, isChannelsLast, moveElements
from puzzle.kernels.rearrange import pad, unpad
from puzzle.kernels.vector import sumOfSquares, weightedAdd
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, threadCounts

shapes = st.lists(st.sampled_from([1, 2, 3, 7, 16, 33]), min_size=1, max_size=4).map(tuple) | st.just((2,) * 10)


def scattered(values, rng):
    """The same values as a view that skips, reverses and permutes."""
    order, steps = rng.permutation(values.ndim), rng.choice([1, 1, -1, 2], values.ndim).tolist()
    room = to_gpu(normal(rng, *(values.shape[axis] * abs(steps[axis]) for axis in order)))
    view = permuted(room, np.argsort(order).tolist())[tuple(slice(None, None, step) for step in steps)]
    view.set(values)
    return view


def repeated(shape, rng):
    values = normal(rng, *np.where(rng.random(len(shape)) < 0.5, 1, shape))
    return broadcast(scattered(values, rng), shape), np.broadcast_to(values, shape)


@given(shapes, st.booleans(), threadCounts, generators)
def test_elements_move_between_any_strides(shape, adds, threads, rng):
    old, (source, values) = normal(rng, *shape), repeated(shape, rng)

    with onThreads(threads):
        moveElements(out := scattered(old, rng), source, adds)

    assertClose(out, adds * old + values, 0)


@given(shapes.filter(lambda shape: len(shape) > 1), layouts, threadCounts, generators)
def test_a_loop_gathers_what_is_not_dense(shape, layout, threads, rng):
    dense, (first, a), (second, b) = normal(rng, *shape), repeated(shape, rng), repeated(shape, rng)
    truths = rng.random(shape) > 0.5

    with onThreads(threads):
        result = weightedAdd(first, laidOut(dense, layout), second, to_gpu(truths))

    assertClose(result, a * dense + b * truths)


@given(st.permutations([3, 5, 17, 40]), st.sets(st.integers(0, 3)), layouts, threadCounts, generators)
def test_sums_over_any_axes(shape, axes, layout, threads, rng):
    values = normal(rng, *shape)

    with onThreads(threads):
        assertClose(sumOver(laidOut(values, layout), tuple(axes), 0.5), values.sum(tuple(axes), np.float64) / 2)


@given(st.sampled_from([(5,), (5000,), (70, 80), (3, 40, 50)]), st.sets(st.integers(0, 2)), generators)
def test_sums_of_slices_and_broadcasts(shape, axes, rng):
    values, axes = normal(rng, *shape), tuple({axis % len(shape) for axis in axes})

    for view, seen in (scattered(values, rng), values), repeated(shape, rng):
        error = np.abs(sumOver(view, axes, 1e-3).get() - seen.sum(axes, np.float64) / 1000)
        assert (error <= 2e-6 * np.abs(seen).sum(axes) / 1000).all()  # A lone sum may cancel to nearly nothing.


def test_every_other_element_of_a_vector_is_summed():
    assert sumOver(to_gpu(np.arange(10000, dtype=np.float32) % 2)[1::2], 0).get() == 5000


@given(st.permutations([1, 3, 17, 300]), st.sets(st.integers(0, 3)), st.booleans(), layouts, threadCounts, generators)
def test_extremes_over_any_axes_keep_nan_and_infinities(shape, axes, isMaximum, layout, threads, rng):
    values = normal(rng, *shape) + (-9 if isMaximum else 9)  # So a lane that is padded with zero would win.
    values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf

    with onThreads(threads):
        found = extremeOverAxes(laidOut(values, layout), tuple(axes), isMaximum)

    np.testing.assert_array_equal(found.get(), (np.max if isMaximum else np.min)(values, tuple(axes), keepdims=True))


@given(st.permutations([1, 3, 17, 300]), st.integers(0, 3), st.booleans(), layouts, threadCounts, generators)
def test_running_totals_along_any_axis_match_numpy(shape, axis, multiplies, layout, threads, rng):
    values = 1 + normal(rng, *shape) / 8
    values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, 0

    with onThreads(threads):
        found = accumulateAlong(laidOut(values, layout), axis, multiplies)

    with np.errstate(invalid="ignore"):
        expected = (np.cumprod if multiplies else np.cumsum)(values, axis, np.float64)
    np.testing.assert_allclose(found.get(), expected, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_running_totals_and_extremes_of_a_large_array_keep_denormals(axis):
    rows = np.tile(np.float32([[1e-40, 1e30, 1e10], [1e-42, 1e-41, 0]]), (1000, 1))
    values = np.ascontiguousarray(rows if axis else rows.T)

    np.testing.assert_allclose(accumulateAlong(to_gpu(values), axis, True).get(), values.cumprod(axis), rtol=1e-6)
    np.testing.assert_array_equal(extremeOverAxes(to_gpu(values), (axis,), True).get(), values.max(axis, keepdims=True))


def test_a_long_row_of_equal_terms_does_not_drift():
    assertClose(sumOver(to_gpu(np.full((2, 3_000_001), 0.1, np.float32)), 1), [300000.1] * 2)


@given(st.integers(1, 200_000), layouts, threadCounts, generators)
def test_squares_are_summed_in_double_precision(size, layout, threads, rng):
    values = normal(rng, 1, size) * np.float32(1e30)

    with onThreads(threads):
        assertClose(sumOfSquares([laidOut(values, layout)]), np.square(values, dtype=np.float64).sum(), 1e-12)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=3), layouts, threadCounts, generators)
def test_padding_is_numpys_and_unpadding_its_adjoint(margins, layout, threads, rng):
    x, widths = normal(rng, 3, 33, 5, 12), [(0, 0)] * (4 - len(margins)) + margins
    mirrored = np.pad(x, widths, "reflect")
    dy = normal(rng, *mirrored.shape)

    with onThreads(threads):
        assertClose(pad(laidOut(x, layout), margins, 2.5), np.pad(x, widths, constant_values=2.5), 0)
        assertClose(pad(laidOut(x, layout), margins, None), mirrored, 0)
        dx = unpad(laidOut(dy, layout), margins, mirrors=True)

    sources = np.pad(np.arange(x.size).reshape(x.shape), widths, "reflect")
    assertClose(dx, np.bincount(sources.ravel(), dy.ravel()).reshape(x.shape))


def test_what_is_made_from_some_maps_stays_channels_last(rng):
    maps = laidOut(normal(rng, 2, 6, 3, 5), "channelsLast")

    assert isChannelsLast(weightedAdd(maps[:, :3], 1.0, maps[:, 3:], 1.0))
