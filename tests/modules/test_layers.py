import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle import Variable, seed
from puzzle import modules as m
from puzzle.gpuarray import RandomGenerator, to_gpu, zeros
from puzzle.kernels import ConvAlgo
from puzzle.modules import Activation, AvgPool2D, BatchNorm2D, Conv2D, Dropout, Flatten, Linear, MaxPool2D, ModuleError
from tests.helpers import assertClose, laidOut, normal, stateOf, tensor

pytestmark = pytest.mark.usefixtures("eitherPath")


def test_linear_is_an_affine_map():
    layer = Linear(2, 3)
    layer.W.set([[1, 2, 3], [4, 5, 6]])
    layer.b.set([10, 20, 30])

    assert_array_equal(layer([[1, -1]]).get(), [[7, 17, 27]])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[:, ::-1],
        np.asfortranarray,
        lambda x: x[::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
    ],
)
def test_host_arrays_are_taken_as_they_come(arrange, rng):
    conv, x = Conv2D(3, 5, 2), arrange(rng.integers(256, size=(4, 3, 6, 6)).astype(np.float32))

    assert_array_equal(conv(x).get(), conv(to_gpu(np.array(x, np.float32, order="C"))).get())


def test_convolution_is_cross_correlation():
    conv = Conv2D(1, 1, (1, 2))
    conv.W.set([[[[1, 10]]]])
    conv.b.fill(100)

    assert_array_equal(conv([[[[1, 2, 3]]]]).get(), [[[[121, 132]]]])


def test_optimizing_for_a_shape_picks_algorithms_and_changes_nothing_else(rng):
    conv, x = Conv2D(16, 16, 3, pad=1), normal(rng, 2, 16, 12, 12)
    before, state = conv(x).get(), stateOf(conv)
    conv.optimizeForShape(x.shape)

    assert {conv.fwdAlgo, conv.bwdDataAlgo, conv.bwdFilterAlgo} <= {None, *ConvAlgo}
    assert stateOf(conv) == state
    assertClose(conv(x), before)


@pytest.mark.parametrize(
    ("pool", "x", "y", "dx"),
    [
        (MaxPool2D(), [[4, 4], [4, 4]], [[4]], [[1, 0], [0, 0]]),
        (MaxPool2D((1, 2), 1), [[1, 5, 2]], [[5, 5]], [[0, 2, 0]]),
        (MaxPool2D(2, 2, 1), [[-3, -3], [-3, -3]], [[-3, -3], [-3, -3]], [[1, 1], [1, 1]]),
        (AvgPool2D(2, 2, (0, 1)), [[4], [8]], [[3]], [[0.25], [0.25]]),
        (AvgPool2D(2, 2, (0, 1), includePad=False), [[4], [8]], [[6]], [[0.5], [0.5]]),
    ],
)
def test_pooling_handles_ties_overlaps_and_padding(pool, x, y, dx):
    assert_array_equal(pool([[x]]).get(), [[y]])
    pool.backward(np.ones(pool.data.shape))
    assert_array_equal(pool.grad.get(), [[dx]])


def test_the_mask_is_the_position_within_the_map():
    pool = MaxPool2D(useMask=True)
    pool([[[[0, 0, 0, 9], [9, 0, 0, 0]]]])

    assert pool.mask.dtype == np.int32
    assert_array_equal(pool.mask.get(), [[[[4, 3]]]])


def test_batch_norm_survives_a_large_mean():
    y = BatchNorm2D(1, affine=False)(np.reshape([10000, 10001, 10002, 10003], (4, 1, 1, 1)))

    assert_allclose(y.get().ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-3)


@pytest.mark.warned
def test_batch_norm_tracks_statistics_and_evaluates_with_them(rng):
    norm, first, second = BatchNorm2D(3), 2 + normal(rng, 4, 3, 2, 5), 3 * normal(rng, 4, 3, 2, 5)
    over = {"axis": (0, 2, 3), "keepdims": True}
    norm(first)
    assertClose(norm.mean, first.mean(**over))
    assertClose(norm.saveinvvar, (first.var(**over) + 1e-5) ** -0.5)

    norm(second)
    variance = (first.var(ddof=1, **over) + second.var(ddof=1, **over)) / 2
    assertClose(norm.var, variance)

    norm.evalMode()
    gain = norm.scale.get() / np.sqrt(variance + 1e-5)
    assertClose(norm(first[:1]), gain * (first[:1] - (first + second).mean(**over) / 2))
    norm.backward(second[:1])
    assertClose(norm.grad, gain * second[:1])


def test_batch_norm_refuses_one_value_and_keeps_its_statistics():
    norm = BatchNorm2D(2)
    state = stateOf(norm)

    with pytest.raises(ModuleError, match="at least two values"):
        norm(np.ones((1, 2, 1, 1)))
    assert stateOf(norm) == state


def test_batch_norm_notices_a_gradient_rewritten_in_place(rng):
    norm, g = BatchNorm2D(2), to_gpu(normal(rng, 3, 2, 2, 2))
    norm(normal(rng, 3, 2, 2, 2))
    norm.backward(g)
    norm.backward(g.fill(1))

    assertClose(norm.biasgrad, np.full((1, 2, 1, 1), 12))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("sigmoid", [0, 0.26894142, 0.5, 1]),
        ("tanh", [-1, -0.76159416, 0, 1]),
        ("relu", [0, 0, 0, 100]),
        ("leakyRelu", [-1, -0.01, 0, 100]),
        ("elu", [-1, -0.63212056, 0, 100]),
        ("softPlus", [0, 0.31326169, 0.69314718, 100]),
        ("clip", [0, 0, 0, 6]),
    ],
)
def test_activations_hold_at_the_extremes_and_keep_nan(kind, expected):
    assert_allclose(Activation(kind)([-100, -1, 0, 100, np.nan]).get(), [*expected, np.nan], rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_clipped_elements_get_no_gradient_at_bounds_that_round(dtype):
    clip = Activation("clip", args=(0.3, 0.7))
    clip.calcMode(dtype)
    clip([0, 0.5, 1])
    clip.backward([1, 1, 1])

    assert_array_equal(clip.grad.get(), [0, 1, 0])


@pytest.mark.parametrize("inplace", [False, True])
def test_a_slice_follows_the_logical_order(inplace):
    x = laidOut(-np.ones((1, 2, 2, 2), np.float32), "channelsLast")
    y = Activation("relu", slc=slice(1, 4), inplace=inplace)(x)

    assert_array_equal(y.get().ravel(), [-1, 0, 0, 0, -1, -1, -1, -1])
    assert (y is x) == inplace


def test_dropout_follows_its_rands_in_logical_order(rng):
    dropout, x = Dropout(0.4), normal(rng, 9, 13, 10, 10)
    y = dropout(laidOut(x, "channelsLast"))
    kept = dropout.rands.get().reshape(x.shape) < dropout.partition

    assertClose(y, x * kept / 0.6)
    assert kept.mean() == pytest.approx(0.6, abs=0.02)
    assert not np.array_equal(dropout(x).get(), y.get())
    dropout.evalMode()
    assert_array_equal(dropout(x).get(), x)


def test_dropout_can_have_its_own_generator():
    first, second = (Dropout(rng=RandomGenerator(5))(np.ones(100)).get() for _ in range(2))

    assert_array_equal(first, second)


def test_copies_of_a_dropout_draw_different_masks_that_follow_the_seed():
    original = Dropout()
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]

    def masks():
        seed(3)
        return [dropout(np.ones(100)).get() for dropout in copies]

    assert not np.array_equal(*masks())
    assert_array_equal(masks(), masks())


def test_an_output_that_backward_needs_may_not_be_overwritten():
    layer = Activation("tanh")
    layer([1, 2]).fill(0)

    with pytest.raises(ModuleError, match=r"Activation.*its output was overwritten"):
        layer.backward([1, 1])


@pytest.mark.parametrize(("layer", "shape"), [(Conv2D(1, 1, 1), (3, 1, 1, 1)), (Linear(1, 1), (3, 1))])
def test_a_bias_learns_beside_a_weight_with_no_gradient(layer, shape):
    layer.setVar("W", Variable(layer.W, withgrad=False))
    layer(np.ones(shape))
    layer.backward(np.ones(shape))

    assert layer.vars["b"].grad.get() == 3


def test_flatten_gives_a_writable_array_in_logical_order(rng):
    x = normal(rng, 2, 3, 4, 5)
    y = Flatten()(laidOut(x, "channelsLast"))
    y += 1

    assert_array_equal(y.get(), x.reshape(2, 60) + 1)


def test_an_empty_layer_waits_for_its_variables():
    layer = Linear(2, 1, useBias=False, empty=True)
    with pytest.raises(ModuleError, match=r"empty=True.*setVar\('W'"):
        layer([[1, 1]])

    layer.setVar("W", Variable(tensor([[2], [3]])))
    assert layer([[1, 1]]).get() == 5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Linear(3, 2, name="fc")(zeros((2, 4))), r"Linear \(name: fc\): .*\(N, 3\), got \(2, 4\)"),
        (lambda: Linear(4, 2)(zeros((2, 1, 2, 2))), "put a Flatten before it"),
        (lambda: Linear(3, 2).dataShapeFrom((2, 4)), r"\(N, 3\), got \(2, 4\)"),
        (lambda: Linear(0, 2), "insize must be an integer of at least 1, got 0"),
        (lambda: Linear(3.0, 2), "got 3.0"),
        (lambda: Conv2D(3, 2, 3)(zeros((1, 8, 8, 3))), r"\(N, 3, H, W\), got \(1, 8, 8, 3\)"),
        (lambda: Conv2D(1, 2, 5)(zeros((1, 1, 4, 9))), "Conv2D.*at least 5x5.*got 4x9"),
        (lambda: Conv2D(1, 1, 1, 10**6, 10**6)(zeros((1, 1, 2, 2))), r"exceeds 2\*\*40 elements"),
        (lambda: Conv2D(3, 4, 3, groups=2), r"inmaps \(3\).*groups \(2\)"),
        (lambda: Conv2D(1, 1, 3, stride=0), "stride must be"),
        (lambda: Conv2D(1, 1, (3, 3, 3)), "size must be an integer or a pair"),
        (lambda: Conv2D(1, 1, 3, pad="full"), "pad must be"),
        (lambda: MaxPool2D(2, 2, 2), "pad must be less than size"),
        (lambda: MaxPool2D()(zeros((4, 4))), r"\(N, C, H, W\)"),
        (lambda: BatchNorm2D(3)(zeros((2, 4, 2, 2))), r"\(N, 3, H, W\), got \(2, 4, 2, 2\)"),
        (lambda: BatchNorm2D(1, inplace=True)(zeros((2, 1, 2, 2))), "only in eval mode"),
        (lambda: Dropout(1.0), "p must be a number of at least 0 and below 1, got 1.0"),
        (lambda: Activation("swish"), "one of sigmoid, .* got 'swish'"),
        (lambda: Activation("clip", args=(1,)), "takes 2 args"),
        (lambda: Linear(1, 1, initscheme="glorot"), "initscheme must be one of"),
        (lambda: Linear(1, 1).calcMode(np.int32), "got int32"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ModuleError, match=message):
        misuse()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Linear(1, 1), (10000, 1)),
        (lambda: m.GroupLinear(1, 1, 1), (10000, 1, 1)),
        (lambda: m.GroupLinear(1, 1, 1, wmode="one"), (1, 10000, 1)),
        (lambda: m.RNN(1, 1), (1, 10000, 1)),
        (lambda: m.Conv3D(1, 1, 1), (1, 1, 1, 100, 100)),
        (lambda: m.Deconv2D(1, 1, 1), (1, 1, 100, 100)),
        (lambda: m.MultiHeadAttention(1, 1), (10000, 1, 1)),
        (lambda: m.Embedder(2, 1, 1), (10000, 1)),
        (lambda: m.LayerNorm(1), (10000, 1)),
        (lambda: m.BatchNorm(1), (10000, 1)),
    ],
)
def test_float16_gradients_are_scaled_before_they_are_rounded(build, shape):
    layer = build()
    layer.calcMode(np.float16)
    for name, var in layer.vars.items():
        var.data.fill(not name.startswith("b"))
    layer.backward(np.full(layer(np.ones(shape, int)).shape, 10), scale=0.01)

    assert max(var.grad.get().max() for var in layer.vars.values()) == 1000


def test_dropout_of_nothing_passes_everything_in_float16():
    layer = Dropout(0)
    layer.calcMode(np.float16)

    assert layer(np.ones((1000, 1000))).get().all()


@pytest.mark.parametrize("name", ["initFactor", "minFactor"])
def test_batch_norm_refuses_a_factor_above_one(name):
    layer = m.BatchNorm(1)
    for misuse in (lambda: m.BatchNorm(1, **{name: 5}), lambda: setattr(layer, name, 5)):
        with pytest.raises(ModuleError, match=r"must be from 0 to 1, got .*5"):
            misuse()
