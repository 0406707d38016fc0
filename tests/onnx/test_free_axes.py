"""A model is right at every size of its free axes that the net takes, or it is refused."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle import modules as m
from puzzle.autodiff import numpy as xp
from puzzle.containers import Model
from puzzle.core.nesting import leaves, mapArrays, mapLeaves, shapesOf
from puzzle.errors import ExportError, PuzzleError
from tests.helpers import chain, normal, side
from tests.modules.cases import CASES, draw
from tests.onnx.runtime import assertAgrees, dimensions, exported, operators, shaken
from tests.onnx.test_forward import Formula

IMAGES, SEQUENCES = ("n", 4, "h", "w"), ("n", "t", 4)
# But for the small ones, export traces at none of these.
SIZES = [{"n": 1, "t": 1, "h": 1, "w": 1}, {"n": 3, "t": 37, "h": 41, "w": 38}, {"n": 37, "t": 70, "h": 6, "w": 1}]


@pytest.fixture
def silent(monkeypatch):
    """Some layers warn of an axis of size 1."""
    monkeypatch.setattr("puzzle.core.settings.showWarnings", False)


def assertFollows(net, shape, sizes=SIZES):
    rng = np.random.default_rng(0)
    model = exported(shaken(net, rng), shape)
    shapes = (mapLeaves(lambda shape, at=at: tuple(at.get(size, size) for size in shape), shape) for at in sizes)
    assertAgrees(net, model, *(draw(shape, rng) for shape in shapes))
    return model


@pytest.mark.parametrize("shape", [(None, None, 4), SEQUENCES])
def test_causal_attention_takes_any_length(shape, rng):
    net = shaken(m.MultiHeadAttention(4, 2, causal=True), rng)

    assertAgrees(net, exported(net, shape), *(normal(rng, n, t, 4) for n, t in [(2, 3), (1, 7), (1, 1), (3, 41)]))


LAYERS = {
    "convolution": lambda: [m.Conv2D(4, 4, 3, 2, 1), m.BatchNorm2D(4), m.Deconv2D(4, 2, 3, 2), m.Flatten()],
    "pooling": lambda: [pool := m.MaxPool2D(3, 2, 1), m.MaxUnpool2D(pool), m.AvgPool2D(3, 2, 1), m.GlobalAvgPool()],
    "norms": lambda: [m.Pad2D(1), m.GroupNorm(2, 4), m.InstanceNorm2D(4), m.LCN(3), m.MoveAxis(1, 3), m.LayerNorm(4)],
    "upsampling": lambda: [m.Upsample2D(), m.Upsample2D(3, "linear"), m.Slice()[:, :, 1:-1, ::-2]],
    "pixels as a sequence": lambda: [m.Reshape((0, 4, -1)), m.MoveAxis(2, 0), m.RNN(4, 3, 2, "lstm", "bi")],
    "same padding": lambda: [m.Conv2D(4, 8, 4, 2, "same"), m.PixelShuffle(2), m.MaxPool2D(3, 2, 1, ceil=True)],
    "resizing": lambda: [m.Resize(scale=1.7), m.Resize((5, None), mode="linear"), m.AdaptiveAvgPool2D(3)],
    "centred": lambda: [m.Replicate(2), side(m.Pad2D((3, 2, 0, 1)), m.MaxPool2D(3, 2, 1)), m.DepthConcat()],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_images_of_any_size(name):
    assertFollows(chain(*LAYERS[name]()), IMAGES)


@pytest.mark.slow
@pytest.mark.usefixtures("silent")
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"Glue"}))
def test_each_axis_of_each_module_is_followed_unless_the_module_ties_it(name, rng):
    net, data = shaken(CASES[name].build(), rng), draw(CASES[name].data, rng)
    net.evalMode()

    def resized(array, old, new):
        for axis in np.flatnonzero(np.equal(array.shape, old)):
            array = array.take(rng.integers(old, size=new), axis)
        return array

    for old in {size for shape in leaves(shapesOf(data)) for size in shape}:
        shape = mapLeaves(lambda sizes, old=old: tuple("free" if n == old else n for n in sizes), shapesOf(data))
        taken = []
        for new in (1, 2, 7, 34, 37, 40):
            with contextlib.suppress(PuzzleError):
                net(other := mapArrays(lambda array, old=old, new=new: resized(array, old, new), data))
                taken.append(other)
        try:
            assertAgrees(net, exported(net, shape), data, *taken, tolerance=1e-3)
        except ExportError as error:
            assert "'free'" in str(error)  # noqa: PT017
            assert len(taken) < 3


def attention(x, w):
    n, t, _ = x.shape
    heads = (x @ w).reshape(n, t, 2, 2).transpose(0, 2, 1, 3)
    scores = xp.where(np.tril(np.ones((t, t), bool)), heads @ heads.transpose(0, 1, 3, 2) / t**0.5, -1e9)
    return (xp.softmax(scores) @ heads).transpose(0, 2, 1, 3).reshape(n, t, 4)


def padToEights(x, w):
    n, t, _ = x.shape
    return xp.concatenate([x, np.zeros((n, -t % 8, 4))], axis=1).reshape(n, -1, 8, 4).max(axis=2)


FORMULAS = {  # Of x (n, t, 4) and w (4, 4).
    "attention": attention,
    "padding": padToEights,
    "reshapes": lambda x, w: [x.reshape(len(x), x.shape[1] * 2, 2), x.reshape(-1, len(x)), x[:, 1:].reshape(-1, 2)],
    "means": lambda x, w: [x.mean(axis=1), x.mean(), x.var(axis=(0, 1)), x.sum(axis=1) / (x.shape[1] + 1)],
    "numbers": lambda x, w: [x * (x.shape[1] * 2), x * len(x) ** -0.5, x + (len(x) - x.shape[1]), (x > 0) * len(x)],
    "a ratio": lambda x, w: x * (len(x) / x.shape[1]),
    "parts": lambda x, w: [x[:, x.shape[1] - 1], x[:, : x.shape[1] // 2], x[:, (x.shape[1] + 2) // 3 :: -1]],
    "at most": lambda x, w: x[:, : min(x.shape[1], 50)] / min(x.shape[1], 50),
    "counts": lambda x, w: [x * np.arange(x.shape[1])[:, None], x[..., 0] + np.arange(1, x.shape[1] + 1) / 4],
    "fills": lambda x, w: [x + np.ones(x.shape), x + np.full(4, len(x)), x * np.tile([1, 5, 2, 3], (len(x), 1, 1))],
    "triangles": lambda x, w: [
        x[0, :, :1] + make(np.full((x.shape[1],) * 2, 3.0), k) for make in (np.triu, np.tril) for k in (-2, 0, 1)
    ],
    "bands": lambda x, w: [
        x[0, :, :1] * (1 - np.eye(t := x.shape[1])),
        x[0, :, :1] * (np.arange(t)[:, None] - np.arange(t)),
        x[0, :, :1] * np.triu(np.tri(t), -3),
    ],
    "NumPy's functions": lambda x, w: [
        xp.einsum("ntd,nsd->nts", x, x),
        xp.cumsum(xp.sort(x, axis=1), axis=1) / xp.linalg.norm(x, axis=(0, 1)),
        xp.pad(x, ((0, 0), (1, x.shape[1] % 3), (0, 0))),
        xp.take_along_axis(x, xp.argsort(x, axis=1), 1),
        x[np.arange(len(x)), xp.argmax(x[..., 0], axis=1)],
    ],
    "rolls and margins": lambda x, w: [
        xp.roll(x, (3, -5), (0, 1)),
        *(xp.pad(x, ((2, 0), (3, -x.shape[1] % 8), (0, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")),
    ],
    "a token": lambda x, w: xp.concatenate([xp.broadcast_to(w[0], (len(x), 1, 4)), x], axis=1),
}


QUICK = ("attention", "padding", "means", "parts", "counts")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FORMULAS])
def test_a_forward_computes_with_its_sizes(name):
    assertFollows(Formula(FORMULAS[name]), SEQUENCES)


@given(st.integers(1, 3), st.integers(0, 9), st.sampled_from([1, 2, 3, 4, 7, 16]), st.integers(1, 300))
@pytest.mark.slow
def test_a_rounded_size_is_right_between_the_traced_ones(factor, offset, divisor, size):
    net = Formula(lambda x, w: x + (len(x) * factor + offset) // divisor)

    assertFollows(net, ("n",), [{"n": size}])


class Decoder(Model):
    def __init__(self):
        super().__init__()
        self.words, self.attend = m.Embedder(9, None, 4), m.MultiHeadAttention(4, 2, causal=True, masked=True)
        self.setVar("places", m.Embedder(50, None, 4).getVar("W"))

    def forward(self, tokens, mask):
        return self.attend([self.words(tokens) + self.places[: tokens.shape[1]], mask])


@pytest.mark.parametrize("shape", [("n", "t"), (None, None)])
def test_a_table_of_positions_serves_up_to_its_length(shape, rng):
    net = shaken(Decoder(), rng)
    batches = ([rng.integers(0, 9, (2, t)), rng.random((2, t)) < 0.8] for t in (1, 37, 50))

    assertAgrees(net, exported(net, [shape, shape]), *batches)


class UNet(Model):
    def __init__(self, crops):
        super().__init__()
        self.down, self.up, self.crops = m.Conv2D(4, 2, 3, 4, 1), m.Upsample2D(4), crops

    def forward(self, x):
        y = self.up(self.down(x))
        top, left = (y.shape[2] - x.shape[2]) // 2, (y.shape[3] - x.shape[3]) // 2
        return xp.concatenate([x, y[..., top : top + x.shape[2], left : left + x.shape[3]] if self.crops else y], 1)


@pytest.mark.parametrize(("crops", "sizes"), [(True, SIZES), (False, [{"n": 1, "h": 4, "w": 44}])])
def test_a_u_net_joins_its_maps_and_its_output_has_the_names(crops, sizes):
    model = assertFollows(UNet(crops), IMAGES, sizes)

    assert dimensions(model.graph.output[0]) == ["n", 6, "h", "w"]


def test_outputs_carry_the_names_that_apply():
    net = side(chain(m.SwapAxes(2, 3), m.Pad2D((0, 0, 1, 1))), m.SwapAxes(0, 1))
    model = exported(net, [IMAGES, (None, None)])

    assert [dimensions(value) for value in model.graph.input] == [list(IMAGES), ["batch", "input1_axis1"]]
    assert list(map(dimensions, model.graph.output)) == [["n", 4, "w", "output0_axis3"], ["input1_axis1", "batch"]]


@pytest.mark.parametrize("batchFirst", [False, True])
def test_an_rnn_takes_lengths_and_states_beside_free_axes(batchFirst, rng):
    net = m.RNN(3, 5, 2, "gru", "bi", getSequences=True, batchFirst=batchFirst, useLengths=True, useState=True)
    shapes = [("n", "t", 3), ("n",), ("n", 4, 5)] if batchFirst else [("t", "n", 3), ("n",), (4, "n", 5)]

    def batch(**sizes):
        x, lengths, state = ([sizes.get(size, size) for size in shape] for shape in shapes)
        return [normal(rng, *x), rng.integers(0, sizes["t"] + 1, lengths), normal(rng, *state)]

    assertAgrees(net, exported(net, shapes), batch(n=1, t=1), batch(n=3, t=37))


def test_layers_alone_need_no_arithmetic_on_sizes():
    assert operators(exported(chain(m.Conv2D(4, 2, 3), m.MaxPool2D(), m.Flatten()), IMAGES)) == [
        "Conv",
        "MaxPool",
        "Flatten",
    ]


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: chain(m.MaxPool2D(), m.Flatten(), m.Linear(64, 2)), ("n", 4, "h", 8), "Linear at '2': .*axis 'h'"),
        (lambda: m.Conv2D(4, 2, 1), ("n", "c", 5, 5), "Conv2D .*axis 'c'.*give a number for 'c'"),
        (m.Add, [("n", "a"), ("n", "b")], "Add .*axis 'a'.*one name if it must equal another"),
        (lambda: m.Embedder(9, 5, 3), ("n", "t"), "Embedder .*axis 't'"),
    ],
)
def test_a_layer_that_ties_an_axis_is_named_with_it(build, shape, message):
    with pytest.raises(ExportError, match=message):
        exported(build(), shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: -x if x.shape[1] == 77 else x,
        lambda x, w: x * (2 if x.shape[1] > 5000 else 1),
        lambda x, w: x + np.arange(x.shape[1])[:, None] * 0 if x.shape[1] < 2000 else x,
        lambda x, w: -x if x.shape[:2] == (45, 70) else x,
        lambda x, w, side=14: -x if x.shape[1] == side * side else x,
        lambda x, w: x * (x.shape[1] % 100 == 99),
        lambda x, w: x * (2 if x.shape[1] == len(x) else 1),
        lambda x, w: sum(x[:, step] for step in range(x.shape[1])),
        lambda x, w: x + np.sin(np.arange(x.shape[1]))[:, None],
        lambda x, w: x[:, : int(x.shape[1] * 0.7)],
        lambda x, w: x[:, : int(x.shape[1] ** 0.5)],
    ],
)
def test_a_forward_that_is_right_only_at_some_sizes_is_refused(function):
    with pytest.raises(ExportError, match=r"Formula at 'own': .*give a number for ('n' and )?'t' in the shape"):
        exported(chain(m.Gelu(), Formula(function)), SEQUENCES)
