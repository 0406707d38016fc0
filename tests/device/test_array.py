import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_array_equal

from puzzle.errors import ArrayError
from puzzle.gpuarray import empty, to_gpu, zeros
from tests.helpers import laidOut, layouts, normal, tensor

types = st.sampled_from(["f2", "f4", "f8", ">f4", "i4", ">i8", "u1", "?"])
arrays = npst.arrays(types, npst.array_shapes(min_dims=0, max_dims=4, min_side=0))


@given(arrays)
def test_arrays_come_back_as_they_went_in_native_byte_order(values):
    back = to_gpu(values.T).get()

    assert_array_equal(back, values.T)
    assert back.dtype == values.dtype.newbyteorder("=")
    assert back.flags.c_contiguous


def test_to_gpu_and_get_both_copy():
    host = np.ones(3, np.float32)
    array = to_gpu(host)
    host[0] = array.get()[1] = np.asarray(array)[2] = 5

    assert_array_equal(array.get(), [1, 1, 1])


@given(st.data(), layouts)
def test_indexing_gives_views_in_logical_order(data, layout):
    values = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
    index = data.draw(npst.basic_indices(values.shape, allow_newaxis=True))
    array = laidOut(values, layout)

    assert_array_equal(array[index].get(), values[index])
    array[index].fill(-1)
    values[index] = -1
    assert_array_equal(array.get(), values)
    assert_array_equal(array.ravel().get(), values.ravel())


def test_a_write_through_reshape_lands_or_raises(rng):
    values = normal(rng, 2, 3, 4, 5)
    plain, permuted = laidOut(values, "contiguous"), laidOut(values, "channelsLast")

    plain.reshape(6, 20)[1] = 7
    assert (plain.get()[0, 1] == 7).all()
    for write in (lambda a: a.fill(0), lambda a: a.set(np.zeros(120)), lambda a: a[:3].__iadd__(1)):
        with pytest.raises(ArrayError, match="read-only copy"):
            write(permuted.ravel())


@pytest.mark.parametrize(
    "write",
    [lambda a: a.fill(1), lambda a: a[0].set([1, 2]), lambda a: a.ravel().__imul__(2), lambda a: a.view("i4").fill(0)],
)
def test_every_write_changes_the_version_of_every_view(write):
    array = zeros((2, 2))
    view, before = array[1], array.version

    array.get(), array + array, array.copy()
    assert view.version == before
    write(array)
    assert view.version != before


def test_an_exported_pointer_ends_versioning():
    array = zeros(4)

    assert array[1:].ptr == array.ptr + 4
    assert array.version is None


def test_arithmetic_keeps_the_type():
    a, b = tensor([1, 2]), tensor([3, 5])
    result = (np.float64(2) * a + b * b - 1) / 2 - (1 - a)
    a += b

    assert result.dtype == np.float32
    assert_array_equal(result.get(), [5, 15])
    assert_array_equal(a.get(), [4, 7])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies_are_independent(duplicate):
    array = zeros(1 << 14)
    duplicate(array).fill(1)

    assert not array.get().any()
    assert duplicate(array).version == array.version


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: to_gpu(["a"]), "expected booleans, integers or floats"),
        (lambda: to_gpu(np.ones(2, complex)), "complex128"),
        (lambda: empty((2, -1)), r"\(2, -1\)"),
        (lambda: zeros((3, 1)) + zeros(3), r"\(3, 1\) and \(3,\)"),
        (lambda: zeros((2, 3)).set(np.ones(3)), r"\(2, 3\) from one of shape \(3,\)"),
        (lambda: zeros(2, np.int32).set([0.5, 1]), "int32 cannot hold 0.5"),
        (lambda: zeros(2, np.int32).set([1, 2**32]), "int32 cannot hold 4294967296"),
        (lambda: zeros(4)[[0, 1]], "integers and slices"),
        (lambda: zeros(4).reshape(3), "cannot reshape"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ArrayError, match=message):
        misuse()


@pytest.mark.parametrize(
    ("target", "source"), [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1])]
)
def test_an_overlapping_assignment_reads_its_source_first(target, source):
    expected = np.arange(100_000)
    array = to_gpu(expected)
    array[target] = array[source]
    expected[target] = expected[source].copy()

    assert_array_equal(array.get(), expected)
