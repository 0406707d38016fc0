"""Copies, sums and fused loops over slices, transposes and broadcasts, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core.array import permuted
from puzzle.gpuarray import to_gpu
from puzzle.kernels.broadcast import sumOver
from puzzle.kernels.layout import broadcast, moveElements
from puzzle.kernels.vector import weightedAdd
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
        assertClose(sumOver(view, axes, 1e-3), seen.sum(axes, np.float64) / 1000)


def test_every_other_element_of_a_vector_is_summed():
    assert sumOver(to_gpu(np.arange(10000, dtype=np.float32) % 2)[1::2], 0).get() == 5000
