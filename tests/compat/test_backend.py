"""The functions that PuzzleLib's programs write their own modules and optimizers with."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.errors import ArrayError
from tests.compat.support import drawn, installed, wide
from tests.helpers import assertClose, laidOut, normal, tensor

with installed():
    from PuzzleLib.Backend import Blas, gpuarray
    from PuzzleLib.Backend.Kernels import ElementWise, MatVec

ACTIVATIONS = {
    "sigmoid": ((), lambda x: (1 + np.tanh(x / 2)) / 2),
    "tanh": ((), np.tanh),
    "relu": ((), lambda x: x.clip(0)),
    "leakyRelu": ((0.2,), lambda x: np.maximum(x, 0.2 * x)),
    "elu": ((1.5,), lambda x: x.clip(0) + 1.5 * np.expm1(x.clip(None, 0))),
    "softPlus": ((), lambda x: np.logaddexp(0, x)),
    "clip": ((-0.5, 1.0), lambda x: x.clip(-0.5, 1)),
    "gelu": ((), np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2)),
}

# One step from w = 1 along g = 2, worked out by hand: the states, the rates, and then the new w and states.
UPDATES = {
    "toVectorAddVector": ([], [0.25], [1.5]),
    "classicMomSGD": ([4], [0.25, 0.75], [4.5, 3.5]),
    "nesterovMomSGD": ([4], [0.25, 0.75], [4.125, 3.5]),
    "adagrad": ([5], [0.5, 1], [1.25, 9]),
    "adadelta": ([8, 1], [0.75, 1], [2, 7, 1]),
    "rmsprop": ([0], [0.5, 0.75, 3], [1.25, 1]),
    "rmspropGraves": ([-2, 8, 4], [0.75, 0.75, 0.5, 3], [3.5, -1, 7, 2.5]),
    "adam": ([-2, 14], [2, 0.25, 0.5, 1], [0.5, -1, 9]),
    "smorms3": ([3, -2, 0], [0.125, 3], [1.0625, 3.25, -1, 1]),
}


def test_both_float_types_are_on_offer():
    assert gpuarray.dtypesSupported() == [(np.float32, 1e-5), (np.float16, 1e-2)]


def test_arrays_are_made_from_the_pool_and_copied(dtype):
    pool = {"allocator": gpuarray.memoryPool}
    source, dest = gpuarray.to_gpu(np.array([3, -1, 7], dtype), **pool), gpuarray.empty((3,), dtype, **pool)
    fresh = gpuarray.copy(None, source)
    assert gpuarray.copy(dest, source) is dest
    source.set(gpuarray.zeros((3,), dtype, **pool))
    gpuarray.memoryPool.freeHeld()

    assert [array.get().tolist() for array in (source, dest, fresh)] == [[0, 0, 0], [3, -1, 7], [3, -1, 7]]
    assert_array_equal(gpuarray.minimum(dest).get(), np.array(-1, dtype), strict=True)
    assert_array_equal(gpuarray.maximum(dest).get(), np.array(7, dtype), strict=True)


def test_arrays_are_split_tiled_and_joined(dtype):
    head, tail = gpuarray.split(tensor([[1, 2, 3]], dtype), (1, 2), axis=1)
    out = gpuarray.empty((1, 5), dtype)
    gpuarray.concatenate([tail, gpuarray.tile(head, 3, axis=1)], axis=1, out=out)

    assert out.get().tolist() == [[2, 3, 1, 1, 1]]


@pytest.mark.parametrize("generator", [None, gpuarray.globalRng])
def test_random_fills_have_the_moments_asked_for(generator, dtype):
    even, bell = gpuarray.empty((2, 5000), dtype), gpuarray.empty((2, 5000), dtype)
    gpuarray.fillUniform(even, -1.0, 5.0, generator)
    gpuarray.fillNormal(bell, 3.0, 0.5, generator)

    assert_allclose([wide(even).min(), wide(even).mean(), wide(even).max()], [-1, 2, 5], atol=0.06)
    assert_allclose([wide(bell).mean(), wide(bell).std()], [3, 0.5], atol=0.02)


def test_a_shared_array_is_the_memory_of_its_parts(dtype):
    shared = gpuarray.SharedArray(dtype)
    shared.register((2, 2), dtype, "W")
    shared.register((1,), dtype, "b")
    for wrong in ((dtype, "W"), (np.int32, "c")):
        with pytest.raises(ArrayError, match="expected a new name and float"):
            shared.register((1,), *wrong)
    shared.build()
    shared["W"][1].fill(3)
    shared["b"].fill(5)

    assert shared.ary.get().tolist() == [0, 0, 3, 3, 5]


def test_streams_can_be_borrowed_and_the_device_has_a_name():
    streams = gpuarray.streamManager.borrow(2)
    streams[1].synchronize()
    gpuarray.streamManager.give(streams)

    assert gpuarray.getDeviceName()


@pytest.mark.parametrize("transpA", [False, True])
@pytest.mark.parametrize("transpB", [False, True])
def test_matrix_products_blend_into_their_output(transpA, transpB, dtype, atol, rng):
    a, b, out = (drawn(rng, *shape, dtype=dtype) for shape in ((3, 5), (5, 7), (3, 7)))
    product, old = wide(a) @ wide(b), wide(out)
    a, b = tensor(a.get().T, dtype) if transpA else a, tensor(b.get().T, dtype) if transpB else b

    assertClose(Blas.mulMatrixOnMatrix(a, b, transpA=transpA, transpB=transpB), product, atol)
    assert Blas.mulMatrixOnMatrix(a, b, out, transpA, transpB, alpha=2.0, beta=-0.5) is out
    assertClose(out, 2 * product - old / 2, atol)


@pytest.mark.parametrize(("cols", "sums"), [(True, [5, 7, 9]), (False, [6, 15])])
def test_matrix_sums_blend_into_their_output(cols, sums, dtype):
    matrix, out = tensor([[1, 2, 3], [4, 5, 6]], dtype), tensor([8] * len(sums), dtype)

    assert Blas.sumOnMatrix(matrix, cols=cols).get().tolist() == sums
    assert Blas.sumOnMatrix(matrix, out, cols, alpha=2.0, beta=0.5) is out
    assert out.get().tolist() == [2 * value + 4 for value in sums]


def test_vectors_are_added_and_measured(dtype):
    x, y = tensor([1, -2, 3], dtype), tensor([4, 0, 2], dtype)

    assert (Blas.dot(x, y), Blas.vectorL1Norm(x)) == (10, 6)
    assert Blas.addVectorToVector(x, y).get().tolist() == [5, -2, 5]
    assert Blas.toVectorAddVector(y, x, alpha=2.0) is y
    assert Blas.addVectorToVector(x, y, out=x, alpha=3.0, beta=0.5) is x
    assert [x.get().tolist(), y.get().tolist()] == [[6, -8, 13], [6, -4, 8]]


def test_a_vector_is_added_along_either_axis(dtype):
    matrix = tensor([[1, 9, 3], [4, 5, 6]], dtype)

    assert_array_equal(MatVec.argmax(matrix, axis=0).get(), np.int32([1, 0, 1]), strict=True)
    assert_array_equal(MatVec.argmax(matrix, axis=1).get(), np.int32([1, 2]), strict=True)
    assert MatVec.addVecToMat(tensor([10, 20], dtype), matrix, axis=0).get().tolist() == [[11, 19, 13], [24, 25, 26]]
    assert MatVec.addVecToMat(tensor([0, 1, 2], dtype), matrix, axis=1, out=matrix) is matrix
    assert matrix.get().tolist() == [[1, 10, 5], [4, 6, 8]]
    with pytest.raises(ArrayError, match=r"axis 1 of \(2, 3\), got \(2,\)"):
        MatVec.addVecToMat(tensor([1, 2], dtype), matrix, axis=1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_kernels_give_the_function_and_its_slope(name, dtype, atol, rng):
    args, function = ACTIVATIONS[name]
    x, g, y, dx = (drawn(rng, 3, 13, dtype=dtype) for _ in range(4))
    getattr(ElementWise, f"{name}Ker")(x.dtype)(y, x, *args)
    getattr(ElementWise, f"{name}DerKer")(x.dtype)(dx, g, x if name == "gelu" else y, *args)

    assertClose(y, function(wide(x)), atol)
    assertClose(dx, wide(g) * (function(wide(x) + 1e-6) - function(wide(x) - 1e-6)) / 2e-6, atol)


def test_arithmetic_kernels_need_only_equal_sizes(dtype):
    a, b, out = tensor([[1, 2], [3, 4]], dtype), tensor([1, 0, -1, 2], dtype), gpuarray.empty((3, 4), dtype)
    ElementWise.linearKer(dtype)(out[0], a, 2.0, 1.0)
    ElementWise.addKer(dtype)(out[1], a, 2.0, b, -3.0, stream=None)
    ElementWise.mulKer(dtype)(out[2], a, b)

    assert out.get().tolist() == [[3, 5, 7, 9], [-1, 4, 9, 2], [1, 0, -3, 8]]


@pytest.mark.parametrize("layout", ["contiguous", "channelsLast", "strided"])
def test_a_kernel_is_confined_to_a_slice_of_the_logical_order(layout, rng):
    values = normal(rng, 2, 3, 2, 2)
    array = laidOut(values, layout)
    ElementWise.linearKer(array.dtype)(array, array, -1.0, 0.0, slice=slice(3, 17, 2))
    values.ravel()[3:17:2] *= -1

    assert_array_equal(array.get(), values)


@pytest.mark.parametrize("name", UPDATES)
def test_update_kernels_change_the_weights_and_states_in_place(name, dtype):
    states, rates, expected = UPDATES[name]
    stateType = np.float32 if name in ("adam", "smorms3") else dtype
    w, g = (tensor(np.full((3, 7), value), dtype) for value in (1, 2))
    states = [tensor(np.full((3, 7), value), stateType) for value in states]
    getattr(ElementWise, f"{name}Ker")(w.dtype)(w, g, *states, *rates, stream=None)

    assert_allclose(np.dstack([wide(array) for array in (g, w, *states)]), np.tile([2, *expected], (3, 7, 1)), 1e-6)


def test_smorms3_steps_by_the_steadiness_where_that_is_below_the_rate(dtype):
    w, g, states = tensor([1], dtype), tensor([2], dtype), [tensor([value]) for value in (3, -2, 0)]
    ElementWise.smorms3Ker(w.dtype)(w, g, *states, 0.5, 3.0)

    assert w.get().tolist() == [1 + 2 * 0.25 / 4]


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("transpose", [(2, 0, 1)]),
        ("transpose", [None]),
        ("transpose", [(0, 1, 2)]),
        ("moveaxis", [0, -1]),
        ("swapaxes", [1, 2]),
    ],
)
def test_axes_are_rearranged_into_a_new_array(name, axes, rng):
    from PuzzleLib.Backend import Memory

    values = (x := drawn(rng, 2, 3, 4)).get()
    result = getattr(Memory, name)(x, *axes)
    x.fill(0)

    assert result.get().tolist() == getattr(np, name)(values, *axes).tolist()
    assert result.strides == np.empty(result.shape, np.float32).strides


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("absKer", [], [2, 0, 3]),
        ("weightDecayKer", [0.5], [2, 1, -0.5]),
        ("castFP16toFP32", [], [-2, 0, 3]),
        ("castFP32toFP16", [], [-2, 0, 3]),
        ("l1penaltyKer", [[-1, 0, 1], 0.5], [-1.5, -0.5, 2.5]),
        ("l1gradKer", [[-1, 0, 1], 0.5], [0.5, 0.5, -0.5]),
        ("rbmKer", [[0.1, 0.6, 0.9]], [1, 0, 1]),
    ],
)
def test_some_kernels_are_called_with_no_type_first(name, numbers, expected):
    from PuzzleLib.Backend.Kernels import ElementWise

    out = tensor([1, 1, 1], np.float16 if name.endswith("16") else np.float32)
    x = tensor([-2, 0, 3], np.float16 if name.endswith("32") else np.float32)
    getattr(ElementWise, name)(out, x, *(tensor(item) if isinstance(item, list) else item for item in numbers))

    assert out.get().tolist() == expected
