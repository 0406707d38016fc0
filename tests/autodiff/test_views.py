"""Slices, transposes and reshapes of a tree's tensors, against NumPy's views."""

import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from puzzle.autodiff.optree import Autodiff, Backend
from puzzle.errors import ArrayError
from tests.helpers import assertClose, generators, numericGradient

SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 5))
TYPES = st.sampled_from([np.float16, np.float32, np.float64, np.int32])


def drawView(data, tensor):
    """A view of it by up to three steps, and the places of its elements in the flattened tensor."""
    places = np.arange(math.prod(tensor.shape)).reshape(tensor.shape)
    for kind in data.draw(st.lists(st.sampled_from(["slice", "slice", "transpose", "reshape"]), max_size=3)):
        if kind == "transpose":
            tensor, places = tensor.T, places.T
        elif kind == "reshape" and places.size:
            rows = data.draw(st.sampled_from([n for n in range(1, places.size + 1) if places.size % n == 0]))
            tensor, places = tensor.reshape(rows, -1), places.reshape(rows, -1)
        elif places.size:
            index = [data.draw(st.integers(-size, size - 1) | st.slices(size)) for size in places.shape]
            tensor = tensor[tuple(index)]
            for axis, part in enumerate(index):
                places = places.take(np.atleast_1d(np.arange(places.shape[axis])[part]), axis)
    return tensor, places


@pytest.fixture
def x():
    return Backend().array(np.arange(12).reshape(3, 4))


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (0, [[0, 1, 2, 3]]),
        (-1, [[8, 9, 10, 11]]),
        (np.s_[0, :], [[0, 1, 2, 3]]),
        (np.s_[:, 1], [[1], [5], [9]]),
        (np.s_[..., np.uint8(3)], [[3], [7], [11]]),
        (np.s_[1:, ::2], [[4, 6], [8, 10]]),
        ((1, 1), [[5]]),
    ],
)
def test_an_integer_keeps_its_axis(index, expected, x):
    assert x[index].get().tolist() == expected


@given(st.data(), SHAPES, TYPES)
def test_a_view_follows_later_writes_to_its_base(data, shape, dtype):
    base = Backend().zeros(shape, dtype)
    view, places = drawView(data, base)
    tree = view * 2
    base[:] = np.arange(math.prod(shape)).reshape(shape)

    assert_array_equal(view.get(), places.astype(dtype), strict=True)
    assert_array_equal(tree.asnumpyarray(), places * 2)


@given(st.data(), SHAPES, TYPES, st.booleans(), generators)
def test_a_write_through_a_view_reads_the_old_values_and_changes_nothing_else(data, shape, dtype, computes, rng):
    values = rng.integers(-9, 9, shape).astype(dtype)
    base, expected = Backend().array(values, dtype), values.flatten()
    target, places = drawView(data, base)
    source, read = target[::-1, ::-1], expected[places[::-1, ::-1]]
    try:
        target[:] = source * 2 + target if computes else source
        expected[places] = read * 2 + expected[places] if computes else read
    except ArrayError:
        assert not target.is_contiguous

    assert_array_equal(base.get().ravel(), expected)


@given(st.data(), SHAPES, generators)
def test_gradients_through_and_by_views_match_finite_differences(data, shape, rng):
    be, values = Backend(np.float64), rng.normal(size=shape)
    base = be.array(values)
    (a, inA), (b, inB), (asked, inAsked) = (drawView(data, base) for _ in range(3))
    weights = rng.normal(size=a.shape)
    tree = be.sum(be.tanh(a) * be.array(weights)) * be.sum(b * b) + be.sum(a)

    def reference(flat):
        return np.sum(np.tanh(flat[inA]) * weights) * np.sum(flat[inB] ** 2) + np.sum(flat[inA])

    expected = numericGradient(reference, values.ravel())
    byBase, byView = Autodiff(tree, be).get_grad_asnumpyarray([base, asked])
    np.testing.assert_allclose(byBase, expected.reshape(shape), atol=1e-6)
    np.testing.assert_allclose(byView, expected[inAsked], atol=1e-6, strict=True)


@pytest.mark.parametrize("columns", [4, 20_000])
def test_parts_are_assigned_from_numbers_trees_and_their_own_neighbours(columns, rng):
    be, expected = Backend(), rng.integers(0, 9, (3, columns)).astype("f")
    x = be.array(expected)
    x[1], expected[1] = 7, 7
    x[:, 0], expected[:, 0] = be.sum(x, axis=1), expected.sum(axis=1)
    x[1:], expected[1:] = x[:-1] + 1, expected[:-1] + 1
    x[:, 1::2], expected[:, 1::2] = be.max(x), expected.max()
    x[0], expected[0] = np.arange(columns), np.arange(columns)
    x[:, 2], expected[:, 2] = [1, 2, 3], [1, 2, 3]
    x[2, ::-2] *= 3
    expected[2, ::-2] *= 3

    assert_array_equal(x.get(), expected)


def test_a_reshape_is_a_view_with_any_number_of_axes(x):
    cube = x.reshape((2, -1, 3))
    cube[1, 0] = -1

    assert (cube.shape, x.reshape(-1).shape, x.reshape(4, 3).get()[2].tolist()) == ((2, 2, 3), (12, 1), [-1] * 3)
    assert_array_equal(x.backend.array(cube.get()).reshape(3, 4).get(), x.get())
    assert [view.is_contiguous for view in (x, x[1:], cube, x[:, :2], x.T)] == [True, True, True, False, False]


def test_a_reshape_that_strides_cannot_express_refuses_a_write(x):
    with pytest.raises(ArrayError, match="write to the original"):
        x[:, :2].reshape(1, 6)[0, 3] = 0


@pytest.mark.parametrize("index", [3, -4, (0, 4), (0, 0, 0), (..., ...)])
def test_an_index_that_does_not_fit_is_refused(index, x):
    with pytest.raises(IndexError):
        x[index]


def test_the_gradient_by_a_view_counts_every_use_of_its_elements(x):
    top, row = x[0], np.arange(4.0)[None]
    byTop, byX, bySame = Autodiff(top * top, x.backend).get_grad_asnumpyarray([top, x, x[:1]])

    assert_array_equal([byTop, bySame], [2 * row] * 2)
    assert_array_equal(byX, np.pad(2 * row, [(0, 2), (0, 0)]))
    assertClose(Autodiff(top * x, x.backend).get_grad_asnumpyarray([top])[0], row + x.get().sum(0))


def test_a_transpose_in_the_tree_counts_only_its_own_uses(x):
    flipped = x.T

    assert_array_equal(Autodiff(flipped * 2 + x.T, x.backend).get_grad_asnumpyarray([flipped])[0], np.full((4, 3), 2))


def test_a_gradient_may_be_written_beside_the_part_that_the_tree_reads(x):
    autodiff = Autodiff(x[0] * x[0], x.backend)
    autodiff.back_prop_grad([x[0]], [x[2]])

    assert autodiff.cleanup() is None
    assert x[2].get().tolist() == [[0, 2, 4, 6]]


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_view_is_a_view_of_the_copied_tensor(twin):
    original = Backend().zeros((2, 3))
    tensor, view = twin([original, original.reshape(3, 2).T[1]])
    view[:] = 7

    assert (view.get().tolist(), tensor.get().tolist()) == ([[7, 7, 7]], [[0, 7, 0], [7, 0, 7]])
    assert not original.get().any()
