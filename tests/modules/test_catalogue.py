"""What particular layers promise beyond the contract, where PyTorch has no twin to compare with."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.backends.cpu import conv as tunedConv
from puzzle.cost import CTC, MSE, CrossEntropy, Multi
from puzzle.handlers import Calculator, Trainer, Validator
from puzzle.kernels import conv as convKernels
from puzzle.optimizers import SGD, Adam, ClipGradNorm
from tests.helpers import assertClose, chain, generators, normal, side, stateOf, tensor


def trainer(net, cost, optimizer=None, **options):
    optimizer = optimizer or Adam(0.02)
    optimizer.setupOn(net)
    return Trainer(net, cost, optimizer, **options)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: m.BatchNorm(1, sscale=0), (4, 1)),
        (lambda: m.BatchNorm1D(1, sscale=0), (2, 1, 2)),
        (lambda: m.BatchNorm3D(1, sscale=0), (1, 1, 2, 1, 2)),
        (lambda: m.InstanceNorm2D(1), (1, 1, 2, 2)),
        (lambda: m.GroupNorm(1, 2), (1, 2, 2)),
        (lambda: m.LayerNorm(4), (1, 4)),
    ],
)
def test_every_norm_survives_a_large_mean(layer, shape, eitherPath):
    y = layer()(np.arange(10000, 10004).reshape(shape))

    assert_allclose(y.get().ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-3)


def test_batch_norm_of_vectors_needs_two_to_train_but_a_trainer_copes(rng):
    net = chain(m.BatchNorm(3), m.Linear(3, 1))
    state = stateOf(net)
    with pytest.raises(m.ModuleError, match=r"at least two values of each map, got data of shape \(1, 3\)"):
        net(np.ones((1, 3)))
    assert stateOf(net) == state

    trainer(net, MSE(), batchsize=4).train(normal(rng, 9, 3), normal(rng, 9, 1))
    assert (net[0].numOfProps, net[0].mean.shape, net[0].scale.shape) == (2, (1, 3, 1, 1), (1, 3, 1, 1))
    assert np.isfinite(Calculator(net).calcFromHost(np.ones((1, 3)))).all()


@given(
    st.integers(1, 6), st.integers(1, 6), st.sampled_from([3, 5]), st.booleans(), st.sampled_from([0, 1e4]), generators
)
def test_contrast_normalisation_follows_its_definition_at_any_mean(height, width, size, includePad, offset, rng):
    x, layer, reach = normal(rng, height, width) + np.float32(offset), m.LCN(size, 0.8, 0.6, 1.5, includePad), size // 2
    y = layer(x[None, None]).get()[0, 0]

    for i, j in np.ndindex(x.shape):
        window = x[max(0, i - reach) : i + reach + 1, max(0, j - reach) : j + reach + 1].astype(float)
        mean = window.sum() / (size**2 if includePad else window.size)
        assert layer.means.get()[0, 0, i, j] == pytest.approx(mean, rel=1e-6)
        assert y[i, j] == pytest.approx(x[i, j] / (1.5 + 0.8 / size**2 * np.sum((window - mean) ** 2)) ** 0.6, rel=1e-5)


def test_an_even_window_of_maps_reaches_further_ahead():
    y = m.CrossMapLRN(2, alpha=2, beta=1, K=0)(np.reshape([1, 2, 3], (1, 3, 1, 1)))

    assertClose(y.get().ravel(), [1 / 5, 2 / 13, 3 / 9])


@pytest.mark.parametrize("kind", [m.Conv1D, m.Deconv1D, m.Conv3D, m.Deconv3D])
@pytest.mark.cpuOnly
def test_other_ranks_run_on_the_tuned_kernels(kind, monkeypatch, rng):
    binding = mock.Mock(wraps=tunedConv.CONV)
    monkeypatch.setattr(tunedConv, "CONV", binding)
    monkeypatch.setattr(convKernels, "_unfold", None)
    layer = kind(2, 3, 2)
    layer.backward(layer(normal(rng, 2, 2, *[4] * layer._rank)))

    assert binding.call_count in (2, 3)  # One kernel may give both gradients.


def test_one_axis_is_stored_as_an_image_of_height_one():
    conv, deconv, pool = m.Conv1D(4, 6, 3, 2, 1, groups=2), m.Deconv1D(4, 6, 3, groups=2), m.MaxPool1D(3, useMask=True)
    pool([[[1, 5, 2, 0, 7]]])

    assert (conv.W.shape, conv.b.shape, conv.stride, conv.pad) == ((6, 2, 1, 3), (1, 6, 1, 1), (1, 2), (0, 1))
    assert (deconv.W.shape, deconv.b.shape) == ((4, 3, 1, 3), (1, 6, 1, 1))
    assert (pool.size, pool.mask.get().tolist()) == ((1, 3), [[[[1, 4]]]])


@pytest.mark.parametrize(
    ("weights", "fan"),
    [
        (lambda: m.Deconv2D(40, 10, 5).W, 1000),
        (lambda: m.Conv3D(40, 10, 3).W, 1080),
        (lambda: m.GroupLinear(9, 100, 20, transpW=True).W, 100),
        (lambda: m.Embedder(500, 1, 30, initscheme=None).W, 30),
        (lambda: m.RNN(400, 30).params[0]["wi"], 400),
    ],
)
def test_initial_weights_go_by_the_true_fan_in(weights, fan):
    assert weights().get().std() == pytest.approx(fan**-0.5, rel=0.03)


def test_recurrent_weights_are_named_views_that_follow_the_variable():
    rnn = m.RNN(3, 4, layers=2, mode="gru", direction="bi")
    assert list(rnn.params) == [0, 1, 2, 3]
    assert (rnn.params[1]["wr"].shape, rnn.params[2]["wh"].shape, rnn.params[3]["bri"].shape) == ((4, 3), (4, 8), (4,))
    assert_allclose(rnn.params[3]["rh"].get() @ rnn.params[3]["rh"].get().T, np.eye(4), atol=1e-6)

    rnn.calcMode(np.float64)
    rnn.params[0]["wr"].fill(5)
    rnn.params[3]["brh"] = np.arange(4)
    rnn.updateDeviceMemory()
    assert (rnn.W.get()[:13].tolist().count(5), rnn.W.get()[-4:].tolist()) == (12, [0, 1, 2, 3])


def test_dw_is_one_calls_own_gradient_and_dropout_acts_only_between_layers(rng):
    x, rnn = normal(rng, 5, 2, 3), m.RNN(3, 4, mode="lstm", dropout=0.5)
    assert_array_equal(rnn(x).get(), rnn(x).get())
    rnn.backward(np.ones((2, 4)), scale=3.0)
    assertClose(rnn.vars["W"].grad, 3 * rnn.dw.get())
    assert_array_equal(rnn.fulldata.get()[-1], rnn.data.get())

    deep = m.RNN(3, 4, layers=2, mode="tanh", dropout=0.5)
    assert not np.array_equal(deep(x).get(), deep(x).get())
    deep.evalMode()
    assert_array_equal(deep(x).get(), deep(x).get())


def test_an_embedder_keeps_its_words_and_may_be_fixed():
    layer = m.Embedder({"b": 1, "a": 0}, 3, 1, onVocabulary=lambda W: W.fill(7), learnable=False)
    layer.vars["W"].grad.fill(np.nan)
    layer.backward(layer(np.int8([[1, -1, 0]])))

    assert (layer.data.get().ravel().tolist(), layer.grad) == ([7, 0, 7], None)
    assert not layer.vars["W"].grad.get().any()
    assert puzzle.load(layer.save()).getVocabulary() == layer.getVocabulary() == {"a": 0, "b": 1}


def test_a_position_that_may_see_nothing_gives_the_bias_and_no_nan(rng):
    layer, x = m.MultiHeadAttention(4, 2, masked=True), normal(rng, 2, 3, 4)
    layer.bo.fill(0.5)
    layer.backward(layer([x, np.array([[1, 1, 0], [0, 0, 0]])]))

    assert_array_equal(layer.data.get()[1], 0.5)
    assertClose(layer.weights.get().sum(axis=3), np.broadcast_to([[[1]], [[0]]], (2, 2, 3)))
    assert all(np.isfinite(var.grad.get()).all() for var in layer.vars.values())


def test_float16_attention_does_not_overflow():
    layer = m.MultiHeadAttention(2, 1, initscheme="gaussian", wscale=5)
    layer.calcMode(np.float16)

    assert np.isfinite(layer(np.full((1, 2, 2), 200)).get()).all()


@pytest.mark.parametrize("kind", [m.Gelu, m.SiLU])
def test_in_place_gated_activations_differentiate_at_the_input(kind, rng):
    x, g, plain, inPlace = normal(rng, 3, 4), normal(rng, 3, 4), kind(), kind(inplace=True)
    given = tensor(x)
    for layer, data in ((plain, x), (inPlace, given)):
        layer(data)
        layer.backward(g)

    assert_array_equal([given.get(), inPlace.grad.get()], [plain.data.get(), plain.grad.get()])


def test_lists_are_rearranged_as_described():
    padded = m.DepthConcat()([np.ones((1, 1, 1, 2)), np.full((1, 1, 2, 5), 2)]).get()
    weighted = m.Sum(1)([np.arange(4).reshape(1, 2, 2), np.array([[1, 10]])]).get()

    assert padded[0, 0].tolist() == [[0, 1, 1, 0, 0], [0] * 5]
    assert weighted.tolist() == [[20, 31]]
    assert m.Transpose((1, 2, 0)).invaxes == [2, 0, 1]


def test_overlapping_windows_unpool_a_shared_maximum_once():
    pool = m.MaxPool2D((1, 2), 1)
    net = chain(pool, m.MaxUnpool2D(pool))
    net.backward(net([[[[1, 5, 2]]]]))

    assert net.data.get().ravel().tolist() == net.grad.get().ravel().tolist() == [0, 5, 0]


def test_casts_join_precisions_in_one_net_that_a_checkpoint_and_a_check_keep(rng):
    half = m.Linear(3, 2)
    half.calcMode(np.float16)
    net, x = chain(m.Cast("float32", np.float16), half, m.Cast(m.DataType.float16, "float32")), normal(rng, 4, 3)

    assert puzzle.gradientCheck(chain(m.Penalty(weight=1), net), x, np.zeros((4, 2)), MSE())
    net.backward(net(x))
    assert (net.data.dtype, half.grad.dtype, net.grad.dtype) == (np.float32, np.float16, np.float32)
    assert_array_equal(puzzle.load(net.save())(x).get(), net.data.get())


@pytest.mark.parametrize("fuse", [False, True])
def test_freezing_holds_weights_and_statistics_while_the_rest_learns(fuse, rng):
    body = chain(m.Conv2D(1, 2, 2), m.Activation("relu"), m.BatchNorm2D(2), m.Flatten())
    middle, x = m.Linear(8, 8), normal(rng, 9, 1, 3, 3)
    body(x)
    net = chain(body.freeze(), m.Linear(8, 8), middle.freeze(), m.Linear(8, 1))
    before, coach = list(map(stateOf, net)), trainer(net, MSE(), SGD(0.1), batchsize=4, fuse=fuse)
    coach.optimizer.addHook(ClipGradNorm(1))
    coach.train(x, normal(rng, 9, 1))

    assert [now == then for now, then in zip(map(stateOf, net), before, strict=True)] == [True, False, True, False]
    assert_array_equal(body(x).get(), Calculator(body).calcFromHost(x))
    body.unfreeze()
    coach.train(x, normal(rng, 9, 1))
    assert not set(stateOf(body)[0]) & set(before[0][0])


def test_what_glue_and_unpooling_look_at_is_not_fused_away(rng):
    conv, pool, x = m.Conv2D(1, 2, 3, pad=1), m.MaxPool2D(), normal(rng, 3, 1, 4, 4)
    skip = m.Glue({"conv": conv}, lambda y, seen: y + seen["conv"].data, lambda g, seen: g)
    net = chain(conv, m.Activation("relu"), pool, m.MaxUnpool2D(pool), skip)
    expected = net(x).get()

    assertClose(Calculator(net).calcFromHost(x), expected)
    trainer(net, MSE(), SGD(0)).train(x, 0 * expected)
    assert conv.vars["W"].grad.get().any()


@pytest.mark.parametrize("kind", ["lstm", "gru", "attention"])
def test_sequence_models_learn_to_recall_the_first_token(kind, rng):
    tokens = rng.integers(4, size=(256, 5))
    if kind == "attention":
        block = chain(m.Replicate(2), side(chain(m.LayerNorm(16), m.MultiHeadAttention(16, 2)), m.Identity()), m.Add())
        body = [block, m.Gelu(), m.Slice()[:, 0]]
    else:
        body = [m.SwapAxes(0, 1), m.RNN(16, 16, mode=kind)]
    net = chain(m.Embedder(4, 5, 16), *body, m.Linear(16, 4))
    coach = trainer(net, CrossEntropy(), batchsize=32)
    for _ in range(10):
        coach.train(tokens, tokens[:, 0])

    assert Validator(net, CrossEntropy()).validate(tokens, tokens[:, 0]) < 0.02


def test_handlers_train_ctc_and_several_outputs_at_once(rng):
    labels = rng.integers(1, 4, (64, 2))
    x, counts = np.eye(4)[np.insert(labels, [1, 2], 0, axis=1)], np.full(64, 2)
    net = chain(m.Replicate(2), side(chain(m.Linear(4, 4), m.SwapAxes(0, 1)), chain(m.Flatten(), m.Linear(16, 4))))
    cost, targets = Multi().append(CTC(0)).append(CrossEntropy()), [[labels, counts], labels[:, 0]]
    coach = trainer(net, cost, Adam(0.1), batchsize=16)
    for _ in range(15):
        coach.train(x, targets)
    assert np.less(Validator(net, cost).validate(x, targets), [0.1, 0.01]).all()

    labels[-1, 1], state = 9, stateOf(net)
    with pytest.raises(puzzle.errors.CostError, match=r"CTC: .* got 9"):
        coach.train(x, targets, random=False)
    assert stateOf(net) == state


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: m.Deconv2D(1, 1, 3, 2, postpad=2), "postpad must be less than stride or dilation, got 2"),
        (lambda: m.Deconv1D(1, 1, 1, pad=1)(np.ones((1, 1, 2))), r"too small, as its output's maps would be \(0,\)"),
        (lambda: m.Conv3D(1, 1, (2, 2)), r"size must be an integer or 3 of them, got \(2, 2\)"),
        (lambda: m.Embedder(3, 1, 1)([[3]]), "indices from 0 to 2, or -1, got 3"),
        (lambda: m.Embedder(3, 1, 1)([[-2]]), "got -2"),
        (lambda: m.Embedder(3, 1, 1)([[1.5]]), "integer type, got float64"),
        (lambda: m.Embedder({"a": 1}, 1, 1), "none has 0"),
        (lambda: m.RNN(1, 1, mode="elman"), "one of relu, tanh, lstm, gru, got 'elman'"),
        (lambda: m.RNN(1, 1, hintBatchSize=2)(np.ones((1, 3, 1))), r"\(T, 2, 1\), time first, got \(1, 3, 1\)"),
        (lambda: m.RNN(1, 1).setVar("W", puzzle.Variable(np.ones(3))), r"weights of shape \(4,\), got \(3,\)"),
        (lambda: m.MultiHeadAttention(5, 2), r"size \(5\) must divide by heads \(2\)"),
        (lambda: m.MultiHeadAttention(2, 1)([np.ones((1, 3, 2)), np.ones((1, 3))]), "masked=True"),
        (
            lambda: m.MultiHeadAttention(2, 1, masked=True)([np.ones((1, 3, 2)), np.ones((3, 3))]),
            r"mask of shape \(1, 3\)",
        ),
        (lambda: m.MultiHeadAttention(2, 1, masked=True)([np.ones((1, 1, 2)), [[-np.inf]]]), "not scores to add"),
        (lambda: m.GroupNorm(2, 3), r"maps \(3\) must divide by groups \(2\)"),
        (lambda: m.LCN(4), "N must be odd, got 4"),
        (lambda: m.MaxUnpool2D(m.MaxPool2D())(np.ones((1, 1, 1, 1))), "must run before it"),
        (lambda: (layer := m.PRelu(1, inplace=True)).backward(layer([[1]])), "overwritten the input"),
        (lambda: m.NoiseInjector(params=(1, 0)), r"params must be \(low, high\)"),
        (lambda: m.Cast("float32", "int8"), "outtype must be one of .* got 'int8'"),
        (lambda: m.Reshape((-1, -1)), "at most one -1"),
        (lambda: m.Transpose((0, 0)), "each axis once"),
        (lambda: m.MoveAxis(1, 1), "must differ"),
        (lambda: m.Pad1D((1, -1)), "pad must be an integer of at least 0, got -1"),
        (lambda: m.Slice()([[1]]), "no slice yet"),
        (lambda: m.Slice()[np.arange(2)], "integers and slices"),
        (lambda: m.Concat(0).gradShapeFrom((3,)), "known only after a forward pass"),
        (lambda: m.Glue()([[1]]), "needs a function as fwdGlue"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(m.ModuleError, match=message):
        misuse()
