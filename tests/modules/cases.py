"""An example or more of every module, for the contract."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import puzzle
from puzzle import modules as m
from puzzle.containers import Graph, Model
from tests.helpers import chain, normal, side

VECTORS, LINES, IMAGES, VOLUMES = (4, 5), (2, 4, 7), (2, 4, 5, 6), (2, 2, 4, 3, 5)
STEPS = (4, 2, 3)
RANKS = {"1D": LINES, "2D": IMAGES, "3D": VOLUMES}


class Case(NamedTuple):
    """`data` is a shape, a function of a generator, or a list of such. `wrong` is data that must be refused."""

    build: Callable[[], m.Module]
    data: Any
    wrong: Any = None  # None if every shape will do.
    batchAxis: int | None = 0


def draw(spec, rng):
    if isinstance(spec, list):
        return [draw(item, rng) for item in spec]
    return spec(rng) if callable(spec) else normal(rng, *spec)


def indices(*shape):
    return lambda rng: rng.integers(-1, 6, shape)


def mask(*shape):
    return lambda rng: rng.random(shape) < 0.6


@puzzle.register
def rotate(data, modules):
    return [data[1], data[0]]


@puzzle.register
def rotateShapes(shapes):
    return shapes[::-1]


def unpooling():
    pool = m.MaxPool2D((3, 2), 2, (1, 0))
    return chain(pool, m.MulAddConst(2), m.Linear(3, 3), m.MaxUnpool2D(pool))


def residual():
    return chain(m.Replicate(2), side(m.Linear(5, 5), m.Identity()), m.Add())


def graph():
    left, right = m.Linear(5, 6).node(), m.Activation("tanh").node()
    parts = m.Split(1, (1, 2, 3)).node(left)
    joined = m.Concat(1).node((parts, [2, 0]), right, right)
    return Graph([left, right], [m.Linear(14, 2).node(joined), m.Mul().node(joined, joined)])


class TwoTowers(Model):
    def __init__(self):
        super().__init__()
        self.tower, self.heads = m.Linear(5, 3), {"gate": m.Activation("sigmoid")}

    def forward(self, a, b):
        a, b = self.tower(a), self.tower(b)
        return self.heads["gate"](a + b) * a, a - b


def rnn(**options):
    return Case(lambda: m.RNN(3, 4, **options), STEPS, (4, 2, 5), batchAxis=1)


def padded(states, **options):
    def build():
        return m.RNN(3, 2, batchFirst=True, useLengths=True, useState=bool(states), **options)

    return Case(build, [(3, 4, 3), lambda rng: rng.permutation([1, 3, rng.integers(5)]), *states], (3, 4, 3))


def attention(data, wrong=(2, 3, 5), **options):
    return Case(lambda: m.MultiHeadAttention(6, 2, **options), data, wrong)


def grouped(data, *sizes, **options):
    return Case(lambda: m.GroupLinear(*sizes, **options), data, (2, 3, 7), options.get("batchDim", 0))


def family(stem, ranks, *args, mapsFirst=False, **options):
    def case(rank):
        cls, shape = getattr(m, stem + rank), RANKS[rank]
        return Case(lambda: cls(*[shape[1]] * mapsFirst, *args, **options), shape, shape[:-1])

    label = " ".join(map(str, (*args, *options.values())))
    return {f"{stem}{rank} {label}".strip(): case(rank) for rank in ranks}


CASES = {
    "Linear": Case(lambda: m.Linear(5, 3), VECTORS, (4, 6)),
    "Linear transposed": Case(lambda: m.Linear(5, 17, transpose=True), VECTORS, (4, 17)),
    "Linear unbiased": Case(lambda: m.Linear(5, 3, useBias=False), (1, 5), (5, 1)),
    "Linear on images": Case(lambda: m.Linear(6, 3), IMAGES, LINES),
    "GroupLinear": grouped((2, 3, 4), 3, 4, 5),
    "GroupLinear transposed": grouped((3, 2, 4), 3, 4, 5, transpW=True, batchDim=1),
    "GroupLinear one weight": grouped((2, 3, 4), None, 4, 5, wmode="one"),
    "GroupLinear one input": grouped((2, 1, 4), 3, 4, 5, inmode="one", useBias=False),
    "GroupLinear bias alone": grouped((2, 1, 4), 3, 4, None, inmode="one", useW=False),
    **family("Conv", RANKS, 3, 3, mapsFirst=True, pad=1),
    **family("Conv", RANKS, 6, 2, 2, 1, 2, mapsFirst=True, groups=2, useBias=False),
    "Conv2D uneven": Case(lambda: m.Conv2D(4, 6, (3, 2), (2, 1), (1, 0), (1, 2)), IMAGES, (2, 4, 5, 2)),
    **family("Deconv", RANKS, 2, 3, 2, 1, mapsFirst=True, postpad=1),
    **family("Deconv", RANKS, 4, 2, 1, 1, 3, mapsFirst=True, postpad=2, groups=2),
    "Embedder": Case(lambda: m.Embedder(6, 5, 3), indices(4, 5), indices(4, 4)),
    "Embedder of words": Case(lambda: m.Embedder({word: i for i, word in enumerate("abcdé字")}, None, 3), indices(7)),
    "PRelu": Case(lambda: m.PRelu(4), IMAGES, VECTORS),
    "PRelu shared": Case(lambda: m.PRelu(5, sharedMaps=True), VECTORS, (3,)),
    "BatchNorm": Case(lambda: m.BatchNorm(5, sscale=0.5), VECTORS, (4, 5, 1)),
    **family("BatchNorm", RANKS, mapsFirst=True, sscale=0.5),
    "InstanceNorm2D": Case(lambda: m.InstanceNorm2D(4), IMAGES, LINES),
    "GroupNorm": Case(lambda: m.GroupNorm(2, 4), IMAGES, VECTORS),
    "LayerNorm": Case(lambda: m.LayerNorm(7), LINES, IMAGES),
    "LayerNorm of maps": Case(lambda: m.LayerNorm((5, 6)), IMAGES, (2, 6, 5)),
    "Standardize": Case(lambda: m.Standardize(4, [1, -2, 0, 0.5], [2, 0.5, 1, 3]), IMAGES, VECTORS),
    "Standardize last axis": Case(lambda: m.Standardize(7, 0.5, 2, axis=-1, fillNaN=True), LINES, IMAGES),
    "RMSNorm": Case(lambda: m.RMSNorm(7), LINES, IMAGES),
    "RMSNorm of maps": Case(lambda: m.RMSNorm((5, 6), 0.5), IMAGES, (2, 6, 5)),
    "CrossMapLRN": Case(lambda: m.CrossMapLRN(4, alpha=0.7), IMAGES, LINES),
    "MapLRN": Case(lambda: m.MapLRN(2, alpha=0.7), IMAGES, LINES),
    "LCN": Case(lambda: m.LCN(3, alpha=0.7), IMAGES, LINES),
    "LCN without pad": Case(lambda: m.LCN(alpha=0.7, includePad=False), IMAGES, LINES),
    "SubtractMean": Case(lambda: m.SubtractMean(3), IMAGES, LINES),
    "SubtractMean without pad": Case(lambda: m.SubtractMean(7, includePad=False), IMAGES, LINES),
    **{f"RNN {mode}": rnn(mode=mode, getSequences=True) for mode in m.RNNMode},
    **{f"RNN {mode} deep": rnn(mode=mode, layers=2, direction="bi", dropout=0.3) for mode in ("tanh", "lstm", "gru")},
    "RNN last step": rnn(layers=2, modifier="identity"),
    "RNN batch first": Case(lambda: m.RNN(3, 2, getSequences=True, batchFirst=True), STEPS, (4, 0, 3)),
    "RNN with lengths": padded([], mode="gru", direction="bi"),
    "RNN with lengths and state": padded([(3, 2, 2)] * 2, mode="lstm", layers=2, getSequences=True, getState=True),
    "RNN with state": Case(
        lambda: m.RNN(3, 2, mode="tanh", useState=True, getState=True), [STEPS, (1, 2, 2)], [STEPS, (2, 1, 2)], 1
    ),
    "MultiHeadAttention": attention((2, 3, 6), causal=True, dropout=0.3),
    "MultiHeadAttention to memory": attention([(2, 3, 6), (2, 4, 6)], [(2, 3, 6), (1, 4, 6)], useBias=False),
    "MultiHeadAttention masked": attention([(2, 3, 6), (2, 2, 6), (2, 2, 6), mask(2, 3, 2)], masked=True),
    **{f"Activation {kind}": Case(lambda kind=kind: m.Activation(kind), IMAGES) for kind in m.ActivationType},
    "Activation sliced": Case(lambda: m.Activation("tanh", slc=slice(3, 50)), IMAGES),
    "Gelu": Case(m.Gelu, IMAGES),
    "Gelu tanh": Case(lambda: m.Gelu(approximate="tanh"), IMAGES),
    "SiLU": Case(m.SiLU, IMAGES),
    "SoftMax": Case(m.SoftMax, IMAGES, (3,)),
    "Dropout": Case(lambda: m.Dropout(0.3), IMAGES),
    "Dropout sliced": Case(lambda: m.Dropout(slicing=slice(7, 90, 2)), IMAGES),
    "Dropout2D": Case(lambda: m.Dropout2D(0.3), IMAGES, LINES),
    "NoiseInjector": Case(lambda: m.NoiseInjector(slicing=slice(9)), IMAGES),
    "NoiseInjector mul": Case(lambda: m.NoiseInjector("mul", "gaussian", (1, 0.5)), IMAGES),
    "Penalty l1": Case(lambda: m.Penalty("l1", 0.5), VECTORS, ()),
    "Penalty l2": Case(lambda: m.Penalty("l2", 0.5), VECTORS, ()),
    "MulAddConst": Case(lambda: m.MulAddConst(-1.5, 2), IMAGES),
    "Cast": Case(lambda: m.Cast(np.float32, "float32"), IMAGES),
    **family("MaxPool", RANKS, 3, 2, 1),
    **family("AvgPool", RANKS, 3, 1, 1),
    **family("AvgPool", RANKS, 3, 2, 1, includePad=False),
    "GlobalAvgPool": Case(m.GlobalAvgPool, IMAGES, VECTORS),
    "GlobalAvgPool keepdims": Case(lambda: m.GlobalAvgPool(keepdims=True), LINES, (2, 4, 0)),
    "MaxUnpool2D": Case(unpooling, IMAGES, LINES),
    "KMaxPool": Case(lambda: m.KMaxPool(3, -2), IMAGES, (4, 2, 4)),
    **family("Upsample", ["2D", "3D"], 2),
    **family("Upsample", ["2D", "3D"], 3, "linear"),
    **family("Conv", ["1D", "3D"], 3, 2, mapsFirst=True, pad="same"),
    **family("Conv", ["2D"], 3, 3, 2, "same", 2, mapsFirst=True),
    **family("Deconv", ["2D"], 2, 3, 2, "same", mapsFirst=True),
    **family("MaxPool", ["2D"], 2, 2, ceil=True),
    **family("MaxPool", ["1D"], 2, 2, "same"),
    **family("AvgPool", ["3D"], 3, 2, 1, ceil=True),
    **family("AdaptiveAvgPool", RANKS, 3),
    "Resize": Case(lambda: m.Resize((7, 4)), IMAGES, LINES),
    "Resize by a scale": Case(lambda: m.Resize(scale=1.7, mode="linear"), VOLUMES, VECTORS),
    "Resize like another": Case(lambda: m.Resize(mode="linear"), [IMAGES, (2, 1, 3, 9)], [IMAGES, LINES]),
    "PixelShuffle": Case(m.PixelShuffle, IMAGES, VOLUMES),
    "PixelUnshuffle": Case(m.PixelUnshuffle, (2, 3, 4, 6), IMAGES),
    **family("Pad", ["1D", "2D"], 2, fillValue=-0.5),
    "Pad1D reflect": Case(lambda: m.Pad1D((6, 2), "reflect"), LINES, (2, 4, 6)),
    "Pad2D reflect": Case(lambda: m.Pad2D((1, 4, 0, 3), "reflect"), IMAGES, (2, 4, 4, 6)),
    "SpatialTf": Case(m.SpatialTf, [IMAGES, (2, 2, 3)], [IMAGES, (2, 3, 2)]),
    "SpatialTf resizing": Case(lambda: m.SpatialTf((4, 1, 7)), [IMAGES, (2, 2, 3)], [(2, 3, 5, 6), (2, 2, 3)]),
    "Identity": Case(m.Identity, [VECTORS, [(4, 2)]]),
    "Flatten": Case(m.Flatten, IMAGES, ()),
    "Reshape": Case(lambda: m.Reshape((0, 3, -1, 2)), IMAGES, LINES),
    "Transpose": Case(lambda: m.Transpose((0, -1, 1, 2)), IMAGES, LINES),
    "Transpose reversed": Case(m.Transpose, LINES),
    "SwapAxes": Case(lambda: m.SwapAxes(-1, 2), IMAGES, VECTORS),
    "MoveAxis": Case(lambda: m.MoveAxis(1, 3), IMAGES, LINES),
    "Slice": Case(lambda: m.Slice()[:, 3, ..., ::-2], IMAGES, (2, 3, 5, 6)),
    "Concat": Case(lambda: m.Concat(-3), [IMAGES, (2, 1, 5, 6)], [IMAGES, (2, 1, 5, 5)]),
    "Split": Case(lambda: m.Split(-1, (1, 3, 2)), IMAGES, LINES),
    "DepthConcat": Case(m.DepthConcat, [(2, 1, 2, 7), IMAGES], [IMAGES, LINES]),
    "Add": Case(m.Add, [IMAGES] * 3, [IMAGES, (2, 4, 5, 1)]),
    "Mul": Case(m.Mul, [LINES] * 3, LINES),
    "Replicate": Case(lambda: m.Replicate(3), IMAGES, [IMAGES, IMAGES]),
    "Tile": Case(lambda: m.Tile(-3, 2), IMAGES, VECTORS),
    "Sum": Case(lambda: m.Sum(-2), [IMAGES, IMAGES[:3]], [IMAGES, IMAGES[:2]]),
    "Sum unweighted": Case(lambda: m.Sum(2, useWeights=False), IMAGES, VECTORS),
    "ToList": Case(m.ToList, [[VECTORS, [(4, 1)]], (4, 2)]),
    "Select": Case(lambda: m.Select(-2), [VECTORS, (4, 2)], [VECTORS]),
    "Glue": Case(lambda: m.Glue(None, rotate, rotate, rotateShapes, rotateShapes), [VECTORS, (4, 2)]),
    "Sequential and Parallel": Case(residual, VECTORS, (4, 6)),
    "Graph": Case(graph, [VECTORS, VECTORS], VECTORS),
    "Model": Case(TwoTowers, [VECTORS, VECTORS], VECTORS),
}
