"""Padding to the same size, ceil mode, adaptive pooling, resizing and pixel shuffle, beside PyTorch's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle import modules as m
from tests.helpers import generators, normal
from tests.pytorch.oracle import assertAgrees, assertNear, functional, torch
from tests.pytorch.test_modules import few, sizes

ranks, flags = st.integers(1, 3), st.booleans()
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def sameMargins(shape, size, stride, dilation):
    """By ONNX's definition of SAME_UPPER, in the order of PyTorch's pad."""
    axes = zip(shape, size, stride, dilation, strict=True)
    totals = [max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in axes]
    return [margin for total in totals[::-1] for margin in (total // 2, total - total // 2)]


@few
@given(st.data(), ranks, flags, generators)
def test_same_convolution(data, rank, transposed, rng):
    size, stride, dilation, maps = (data.draw(sizes(rank, 1, most)) for most in (4, 3, 2, 6))
    layer = getattr(m, f"{'Deconv' if transposed else 'Conv'}{rank}D")(2, 3, size, stride, "same", dilation)

    def convolve(x, W):
        padded = functional.pad(x, sameMargins(x.shape[2:], size, stride, dilation))
        return getattr(functional, f"conv{rank}d")(padded, W.squeeze(2) if rank == 1 else W, None, stride, 0, dilation)

    def peer(x, W, b):
        b = b.reshape(-1, *[1] * rank)
        if not transposed:
            return convolve(x, W) + b
        large = torch.zeros(2, 3, *np.multiply(maps, stride), dtype=x.dtype, requires_grad=True)
        return torch.autograd.grad(convolve(large, W), large, x, create_graph=True)[0] + b

    assertAgrees(layer, normal(rng, 2, 2, *maps), peer, rng)


@few
@given(st.data(), ranks, st.sampled_from([None, True, False]), generators)
def test_same_pooling(data, rank, includePad, rng):
    size, stride, maps = (data.draw(sizes(rank, 1, most)) for most in (4, 4, 7))
    name, counts = ("max", []) if includePad is None else ("avg", [includePad])
    layer = getattr(m, f"{name.title()}Pool{rank}D")(size, stride, "same", *counts)

    def pooled(x):
        padded = functional.pad(x, sameMargins(maps, size, stride, [1] * rank), value=0 if counts else -math.inf)
        return getattr(functional, f"{name}_pool{rank}d")(padded, size, stride)

    def peer(x):
        return pooled(x) / pooled(torch.ones_like(x)) if includePad is False else pooled(x)

    assertAgrees(layer, normal(rng, 2, 3, *maps).round(), peer, rng)


@pytest.mark.parametrize("includePad", [None, True, False])
@few
@given(st.data(), ranks, generators)
def test_ceil_mode(includePad, eitherPath, data, rank, rng):
    size, stride = data.draw(sizes(rank, 1, 4)), data.draw(sizes(rank, 1, 4))
    pad = [data.draw(st.integers(0, extent // 2)) for extent in size]
    name, counts = ("max", []) if includePad is None else ("avg", [includePad])
    layer = getattr(m, f"{name.title()}Pool{rank}D")(size, stride, pad, *counts, ceil=True)
    function, options = getattr(functional, f"{name}_pool{rank}d"), {"count_include_pad": includePad} if counts else {}

    x = normal(rng, 2, 3, *data.draw(sizes(rank, 4, 8))).round()
    assertAgrees(layer, x, lambda x: function(x, size, stride, pad, ceil_mode=True, **options), rng)


@few
@given(st.data(), ranks, generators)
def test_adaptive_pooling(eitherPath, data, rank, rng):
    size = data.draw(st.tuples(*[st.integers(1, 9) | st.none()] * rank))
    x = normal(rng, 2, data.draw(st.sampled_from([1, 3, 17])), *data.draw(sizes(rank, 1, 9)))
    wanted = [given or kept for given, kept in zip(size, x.shape[2:], strict=True)]
    function = getattr(functional, f"adaptive_avg_pool{rank}d")

    assertAgrees(getattr(m, f"AdaptiveAvgPool{rank}D")(size), x, lambda x: function(x, wanted), rng)


@pytest.mark.parametrize(
    ("mode", "coordinates"), [("nearest", None), ("nearest", "halfPixel"), ("linear", None), ("linear", "alignCorners")]
)
@few
@given(st.data(), ranks, flags, generators)
def test_resizing(mode, coordinates, eitherPath, data, rank, byScale, rng):
    x = normal(rng, 2, data.draw(st.sampled_from([1, 3, 17])), *data.draw(sizes(rank, 3, 7)))
    size = None if byScale else data.draw(sizes(rank, 1, 11))
    scale = data.draw(st.tuples(*[st.sampled_from([0.4, 0.5, 0.7, 1, 1.5, 1.7, 2, 3])] * rank)) if byScale else None
    options = {"mode": LINEAR[rank], "align_corners": bool(coordinates)}
    if mode == "nearest":
        options = {"mode": "nearest-exact" if coordinates else "nearest"}

    def peer(x):
        # PyTorch's own backward pass of "nearest" does not always go where its forward pass has read.
        if mode == "linear":
            return functional.interpolate(x, size, scale, **options)
        places = torch.arange(x.numel(), dtype=torch.float32).reshape(x.shape)
        return x.ravel()[functional.interpolate(places, size, scale, **options).long()]

    assertAgrees(m.Resize(size, scale, mode, coordinates), x, peer, rng)


@pytest.mark.parametrize(("coordinates", "theirs"), [("asymmetric", "nearest"), ("halfPixel", "nearest-exact")])
@pytest.mark.parametrize("size", [14, 26, 33, 62])
def test_nearest_breaks_ties_as_pytorch_does(size, coordinates, theirs):
    x, layer = np.arange(size, dtype=np.float32)[None, None], m.Resize(coordinates=coordinates)
    for outSize in range(1, 80):
        expected = functional.interpolate(torch.tensor(x), outSize, mode=theirs)
        assertNear(layer([x, expected.numpy()]).get(), expected, 0)


def test_a_scale_that_keeps_an_axis_at_its_size_does_not_blur_it(rng):
    layer, x = m.Resize(scale=(1.1, 2), mode="linear"), normal(rng, 1, 2, 7, 3)

    assertAgrees(layer, x, lambda x: functional.interpolate(x.float(), None, (1.1, 2), "bilinear"), rng)


@few
@given(sizes(4, 1, 3), st.integers(1, 3), generators)
def test_pixel_shuffle(shape, scale, rng):
    count, maps, height, width = shape
    coarse, fine = (
        normal(rng, count, maps * scale**2, height, width),
        normal(rng, count, maps, height * scale, width * scale),
    )

    assertAgrees(m.PixelShuffle(scale), coarse, lambda x: functional.pixel_shuffle(x, scale), rng)
    assertAgrees(m.PixelUnshuffle(scale), fine, lambda x: functional.pixel_unshuffle(x, scale), rng)
