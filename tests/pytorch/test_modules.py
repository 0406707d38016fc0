"""Values and gradients of every module that PyTorch also has, on random shapes."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from puzzle import modules as m
from tests.helpers import generators, normal
from tests.pytorch.oracle import assertAgrees, assertNear, functional, leaf, torch

few = settings(max_examples=max(1, settings().max_examples // 3))
small = st.integers(1, 4)
ACTIVATIONS = [
    (lambda: m.Activation("relu"), torch.relu),
    (lambda: m.Activation("leakyRelu", args=[0.2]), lambda x: functional.leaky_relu(x, 0.2)),
    (lambda: m.Activation("elu", args=[0.7]), lambda x: functional.elu(x, 0.7)),
    (lambda: m.Activation("softPlus"), functional.softplus),
    (lambda: m.Activation("clip"), functional.relu6),
    (m.Gelu, functional.gelu),
    (m.SiLU, functional.silu),
]


def sizes(count, least=1, most=6):
    return st.tuples(*[st.integers(least, most)] * count)


shapes = st.integers(2, 4).flatmap(sizes)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@given(st.data(), generators)
def test_convolution(rank, transposed, data, rng):
    size, stride, dilation = (data.draw(sizes(rank, 1, 3)) for _ in range(3))
    pad, (count, groups, inmaps, outmaps) = data.draw(sizes(rank, 0, 2)), data.draw(sizes(4, 1, 3))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    postpad = [data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
    ours, theirs = ({"postpad": postpad}, {"output_padding": postpad}) if transposed else ({}, {})
    kind = getattr(m, f"{'Deconv' if transposed else 'Conv'}{rank}D")
    layer = kind(inmaps * groups, outmaps * groups, size, pad=pad, **options, **ours)
    function = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")

    def peer(x, W, b):
        return function(x, W.squeeze(2) if rank == 1 else W, b.ravel(), padding=pad, **options, **theirs)

    assertAgrees(layer, normal(rng, count, inmaps * groups, *data.draw(sizes(rank, 7, 10))), peer, rng)


def test_a_wide_3d_convolution_goes_through_winograd(rng):
    layer, x = m.Conv3D(16, 16, 3, pad=1), normal(rng, 2, 16, 3, 12, 12)
    layer.fwdAlgo = layer.bwdDataAlgo = layer.bwdFilterAlgo = "winograd"

    assertAgrees(layer, x, lambda x, W, b: functional.conv3d(x, W, b.ravel(), padding=1), rng, 1e-4)


@pytest.mark.parametrize("kind", ["max", "padded mean", "mean"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@few
@given(st.data(), generators)
def test_pooling(rank, kind, data, rng):
    size, stride = data.draw(sizes(rank, 1, 4)), data.draw(sizes(rank, 1, 3))
    pad = [data.draw(st.integers(0, extent // 2)) for extent in size]
    x = normal(rng, *data.draw(sizes(2)), *data.draw(sizes(rank, 4, 8))).round()  # Rounding makes ties.
    name, counts = "max" if kind == "max" else "avg", [] if kind == "max" else [kind == "padded mean"]
    layer = getattr(m, f"{name.title()}Pool{rank}D")(size, stride, pad, *counts)
    function = getattr(functional, f"{name}_pool{rank}d")

    assertAgrees(layer, x, lambda x: function(x, size, stride, pad, *[False] * len(counts), *counts), rng)


@few
@given(sizes(4, 3, 7), st.integers(1, 3), generators)
def test_unpooling(shape, size, rng):
    pool, x = m.MaxPool2D(size, size), normal(rng, *shape)
    layer = m.MaxUnpool2D(pool)
    pooled, (_, places) = pool(x), functional.max_pool2d(leaf(x), size, return_indices=True)

    assertNear(pool.mask, places, 0)
    assertAgrees(layer, pooled.get(), lambda y: functional.max_unpool2d(y, places, size, output_size=shape[2:]), rng)


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
@few
@given(st.data(), generators)
def test_batch_norm_in_both_modes(rank, data, rng):
    shape = (data.draw(st.integers(5, 9)), *data.draw(sizes(rank + 1)))
    layer = getattr(m, f"BatchNorm{rank}D" if rank else "BatchNorm")(shape[1], initFactor=0.1)
    running = torch.zeros(shape[1]).double(), torch.ones(shape[1]).double()

    def peer(x, scale, bias):
        return functional.batch_norm(x, *running, scale.ravel(), bias.ravel(), layer.train)

    assertAgrees(layer, normal(rng, *shape) + 2, peer, rng)
    layer.evalMode()
    x = normal(rng, *shape)
    assertNear(layer(x), peer(leaf(x), leaf(layer.scale), leaf(layer.bias)))


@given(sizes(4, 2, 6), small, generators)
def test_norms_of_each_sample(shape, groups, rng):
    x, maps = normal(rng, shape[0], shape[1] * groups, *shape[2:]) + 3, shape[1] * groups
    for layer, peer in [
        (m.GroupNorm(groups, maps), lambda x, scale, bias: functional.group_norm(x, groups, scale, bias)),
        (m.LayerNorm(x.shape[2:]), lambda x, scale, bias: functional.layer_norm(x, x.shape[2:], scale, bias)),
        (
            m.InstanceNorm2D(maps),
            lambda x, scale, bias: functional.instance_norm(x, None, None, scale.ravel(), bias.ravel()),
        ),
    ]:
        assertAgrees(layer, x, peer, rng, 1e-4)


@few
@given(sizes(4), st.sampled_from([1, 3, 5, 9]), generators)
def test_local_norms(shape, size, rng):
    def mean(x, includePad=True):
        return functional.avg_pool2d(x, size + 2, 1, size // 2 + 1, count_include_pad=includePad)

    x = normal(rng, *shape)
    assertAgrees(
        m.CrossMapLRN(size, 0.5, 0.6, 1.5), x, lambda x: functional.local_response_norm(x, size, 0.5, 0.6, 1.5), rng
    )
    assertAgrees(m.MapLRN(size + 2, 0.5, 0.6, 1.5), x, lambda x: x / (1.5 + 0.5 * mean(x * x)) ** 0.6, rng)
    assertAgrees(m.SubtractMean(size + 2, includePad=False), x, lambda x: x - mean(x, False), rng)


@pytest.mark.parametrize("mode", m.RNNMode)
@few
@given(sizes(4, 1, 9), st.integers(1, 3), st.booleans(), st.booleans(), generators)
def test_recurrent_layers(mode, shape, layers, isBi, sequences, rng):
    steps, count, insize, hsize = shape
    layer = m.RNN(insize, hsize, layers, mode, "bi" if isBi else "uni", getSequences=sequences)
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(mode, torch.nn.RNN)
    options = {"nonlinearity": mode.value} if kind is torch.nn.RNN else {}
    network = kind(insize, hsize, layers, bidirectional=isBi, **options).double()

    def peer(x, W):
        # The flat order is that of PyTorch's own parameters, with all matrices before all biases.
        named = sorted(network.named_parameters(), key=lambda item: item[0].startswith("bias"))
        parts = W.split([parameter.numel() for _, parameter in named])
        weights = {name: part.view_as(like) for (name, like), part in zip(named, parts, strict=True)}
        y, _ = torch.func.functional_call(network, weights, x)
        return y if sequences else [y[-1, :, :hsize], y[0, :, hsize:]] if isBi else y[-1]

    assertAgrees(layer, normal(rng, steps, count, insize), peer, rng, 1e-4)


@given(sizes(5, 1, 5), st.integers(1, 3), st.booleans(), st.sampled_from([None, 2, 3, 4]), generators)
def test_attention(shape, inputs, causal, maskAxes, rng):
    count, length, memory, heads, width = shape
    size, memory = heads * width, length if inputs == 1 else memory
    x = [normal(rng, count, steps, size) for steps in (length, memory, memory)[:inputs]]
    full = np.ones((count, heads, length, memory), bool)
    if maskAxes:
        mask = rng.random({2: (count, memory), 3: (count, length, memory), 4: full.shape}[maskAxes]) < 0.6
        mask[..., 0] = True  # PyTorch's module gives NaN where nothing is allowed.
        full &= mask.reshape(count, *[1] * (4 - maskAxes), *mask.shape[1:])
    hidden = torch.tensor(~(np.tril(full) if causal else full)).flatten(0, 1)

    def peer(data, Wq, Wk, Wv, Wo, bq, bk, bv, bo):
        sources = [data[min(index, inputs - 1)].transpose(0, 1) for index in range(3)]
        weights, biases = torch.cat([Wq.T, Wk.T, Wv.T]), torch.cat([bq, bk, bv])
        y, _ = functional.multi_head_attention_forward(
            *sources, size, heads, weights, biases, None, None, False, 0.0, Wo.T, bo, attn_mask=hidden
        )
        return y.transpose(0, 1)

    layer = m.MultiHeadAttention(size, heads, causal, masked=bool(maskAxes))
    assertAgrees(layer, [*x, mask] if maskAxes else x, peer, rng)


@few
@given(sizes(4), st.booleans(), generators)
def test_layers_of_matrices(shape, transposed, rng):
    count, groups, insize, outsize = shape
    x, flip = normal(rng, count, groups, insize), (lambda W: W.mT) if transposed else (lambda W: W)
    picks = rng.integers(-1, insize, (count, groups))

    assertAgrees(m.Linear(insize, outsize, transpose=transposed), x, lambda x, W, b: x @ flip(W) + b, rng)
    grouped = m.GroupLinear(groups, insize, outsize, transpW=transposed)
    assertAgrees(grouped, x, lambda x, W, b: torch.einsum("ngi,gio->ngo", x, flip(W)) + b, rng)
    padded = m.Embedder(insize, groups, outsize)
    assertAgrees(padded, picks, lambda x, W: functional.embedding(x + 1, functional.pad(W, (0, 0, 1, 0))), rng)


@pytest.mark.warned
@pytest.mark.parametrize(
    ("build", "peer"),
    [
        (lambda: m.Activation("sigmoid"), torch.sigmoid),
        (lambda: m.Activation("tanh"), torch.tanh),
        *ACTIVATIONS,
        (m.SoftMax, lambda x: x.softmax(1)),
        (lambda: m.PRelu(1, sharedMaps=True), lambda x, slopes: functional.prelu(x, slopes)),
        (lambda: m.MulAddConst(3, -1), lambda x: 3 * x - 1),
        (m.Flatten, lambda x: x.flatten(1)),
        (lambda: m.Reshape((0, 1, -1)), lambda x: x.reshape(len(x), 1, -1)),
        (m.Transpose, lambda x: x.permute(*reversed(range(x.ndim)))),
        (lambda: m.SwapAxes(0, -1), lambda x: x.transpose(0, -1)),
        (lambda: m.MoveAxis(0, -1), lambda x: x.movedim(0, -1)),
        (lambda: m.Slice()[::2, ..., -1], lambda x: x[::2, ..., -1]),
        (lambda: m.Tile(1, 3), lambda x: torch.cat([x] * 3, 1)),
        (lambda: m.Sum(-2, useWeights=False), lambda x: x.sum(-2)),
    ],
)
@few
@given(shapes, generators)
def test_modules_of_one_array(build, peer, shape, rng):
    assertAgrees(build(), 4 * normal(rng, *shape), peer, rng)


@given(shapes, st.data(), generators)
def test_modules_along_an_axis(shape, data, rng):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, count = [normal(rng, *shape) for _ in range(3)], data.draw(st.integers(1, shape[axis]))
    sections = count, shape[axis] - count

    assertAgrees(m.Concat(axis), x, lambda x: torch.cat(x, axis), rng)
    assertAgrees(m.Split(axis, sections), x[0], lambda x: x.split(sections, axis), rng)
    assertAgrees(m.KMaxPool(count, axis), x[0], lambda x: x.topk(count, axis).values.flip(axis), rng)
    assertAgrees(m.Add(), x, sum, rng)
    assertAgrees(m.Mul(), x, lambda x: torch.stack(x).prod(0), rng)
    assertAgrees(m.PRelu(shape[1]), x[0], lambda x, slopes: functional.prelu(x, slopes), rng)


@pytest.mark.parametrize("rank", [2, 3])
@few
@given(st.data(), small, generators)
def test_upsampling_and_global_pooling(rank, data, scale, rng):
    x, kind = normal(rng, *data.draw(sizes(rank + 2, 1, 4))), getattr(m, f"Upsample{rank}D")
    linear = {"mode": "bilinear" if rank == 2 else "trilinear", "align_corners": True}
    pool = getattr(functional, f"adaptive_avg_pool{rank}d")

    assertAgrees(kind(scale), x, lambda x: functional.interpolate(x, scale_factor=scale), rng)
    assertAgrees(kind(scale, "linear"), x, lambda x: functional.interpolate(x, scale_factor=scale, **linear), rng)
    assertAgrees(m.GlobalAvgPool(keepdims=True), x, lambda x: pool(x, 1), rng)


@pytest.mark.parametrize("mode", m.PadMode)
@given(sizes(4), sizes(4, 0, 3), generators)
def test_padding(mode, shape, pad, rng):
    assume(mode == "constant" or (max(pad[:2]) < shape[2] and max(pad[2:]) < shape[3]))
    x, value = normal(rng, *shape), 1.5 if mode == "constant" else None

    assertAgrees(m.Pad2D(pad, mode, value), x, lambda x: functional.pad(x, pad[2:] + pad[:2], mode.value, value), rng)
    assertAgrees(m.Pad1D(pad[2:], mode, value), x[0], lambda x: functional.pad(x, pad[2:], mode.value, value), rng)


@given(sizes(4), sizes(2, 2, 6), generators)
def test_spatial_transformer(shape, size, rng):
    def peer(data):
        grid = functional.affine_grid(data[1], (*shape[:2], *size), align_corners=True)
        return functional.grid_sample(data[0], grid, align_corners=True)

    assertAgrees(m.SpatialTf((shape[1], *size)), [normal(rng, *shape), normal(rng, shape[0], 2, 3)], peer, rng)
