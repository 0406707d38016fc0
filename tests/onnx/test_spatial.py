"""Padding to the same size, ceil mode and resampling agree with ONNX Runtime, on maps of fixed and of free sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puzzle import modules as m
from puzzle.containers import Model
from tests.helpers import chain, normal
from tests.onnx.runtime import assertAgrees, assertExports, exported, onnx, shaken
from tests.onnx.test_geometry import each, flags, ranks

few = settings(max_examples=max(1, settings().max_examples // 3))


def assertExportsOnMaps(data, layer, rank, maps=2, least=1):
    """One of their axes may be free."""
    rng, sizes, axis = np.random.default_rng(0), each(data, rank, least, 7), data.draw(st.integers(0, rank))
    shapes = [(2, maps, *(size + extra * (n == axis) for n, size in enumerate(sizes))) for extra in range(4)]
    model = exported(shaken(layer, rng), ("n", maps, *("free" if n == axis else size for n, size in enumerate(sizes))))
    assertAgrees(layer, model, *(normal(rng, *shape) for shape in shapes))


@few
@given(st.data(), ranks, st.sampled_from(["Conv", "Deconv"]))
def test_same_convolutions(data, rank, kind):
    size, stride, dilation = (each(data, rank, 1, most) for most in (4, 4, 2))

    assertExportsOnMaps(data, getattr(m, f"{kind}{rank}D")(2, 3, size, stride, "same", dilation), rank)


@few
@given(st.data(), ranks, st.sampled_from([None, True, False]), flags, st.sampled_from([3, 16]))
def test_pools(data, rank, includePad, ceil, maps):
    size, stride = each(data, rank, 1, 4), each(data, rank, 1, 4)
    pad = [data.draw(st.integers(extent // 2, extent - 1) if extent > 2 else st.just(0)) for extent in size]
    options = {} if includePad is None else {"includePad": includePad}
    kind = getattr(m, f"{'Avg' if options else 'Max'}Pool{rank}D")

    layer = kind(size, stride, pad if ceil else "same", ceil=ceil, **options)
    assertExportsOnMaps(data, layer, rank, maps, least=2 if ceil else 1)


@pytest.mark.parametrize("options", [{"pad": "same"}, {"ceil": True}])
def test_unpooling(options):
    pool = m.MaxPool2D(**options)

    assertExports(chain(pool, m.MaxUnpool2D(pool)), (None, 2, 5, 3))


@few
@given(st.data(), ranks)
def test_adaptive_pools(data, rank):
    size = data.draw(st.tuples(*[st.integers(1, 8) | st.none()] * rank))

    assertExportsOnMaps(data, getattr(m, f"AdaptiveAvgPool{rank}D")(size), rank)


@few
@given(st.data(), ranks, st.sampled_from(m.UpsampleMode), st.sampled_from(m.Coordinates), flags)
def test_resizing(data, rank, mode, coordinates, byScale):
    size = None if byScale else data.draw(st.tuples(*[st.integers(1, 9) | st.none()] * rank))
    scale = data.draw(st.tuples(*[st.sampled_from([2, 1.5, 0.5, 0.7, 1, 1.1, 1.25, 3])] * rank)) if byScale else None

    assertExportsOnMaps(
        data, m.Resize(size, scale, mode, coordinates), rank, least=2 if scale and min(scale) < 1 else 1
    )


@pytest.mark.parametrize("mode", m.UpsampleMode)
def test_resizing_like_another_array(mode):
    assertExports(m.Resize(mode=mode), [(2, 3, 4, None), (2, 1, None, 6)], sizes=(1, 4, 9))


@pytest.mark.parametrize(
    ("mode", "coordinates", "theirs"),
    [
        ("linear", "asymmetric", {"coordinate_transformation_mode": "asymmetric"}),
        ("nearest", "alignCorners", {"coordinate_transformation_mode": "align_corners"}),
    ],
)
def test_the_conventions_that_pytorch_lacks_are_onnxs(mode, coordinates, theirs, rng):
    model = exported(m.Resize((9, 3), mode="linear"), (None, 2, 5, 7))
    (node,) = (node for node in model.graph.node if node.op_type == "Resize")
    node.ClearField("attribute")
    attributes = {"mode": mode, "nearest_mode": "round_prefer_ceil", **theirs}
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())

    assertAgrees(m.Resize((9, 3), None, mode, coordinates), model, normal(rng, 2, 2, 5, 7))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pixel_shuffle(rank):
    net = chain(m.PixelShuffle(), m.Resize(scale=2), m.PixelUnshuffle(4))

    assertExports(net, (2, 2 * 2**rank, *[3, 2][: rank - 1], None))


class Pyramid(Model):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = m.Conv2D(2, 2, 4, 2, "same"), m.MaxPool2D(ceil=True)
        self.resize = m.Resize(mode="linear")

    def forward(self, x):
        small = self.pool(self.conv(x))
        return self.resize([small, x]) + m.Resize(x.shape[2:])(small)


def test_a_model_that_resizes_to_its_input_takes_any_picture(rng):
    model = exported(net := Pyramid(), ("n", 2, "h", "w"))

    assertAgrees(net, model, *(normal(rng, 2, 2, *sizes) for sizes in [(33, 33), (1, 2), (8, 14), (26, 7)]))
