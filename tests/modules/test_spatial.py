"""Padding to the same size, ceil mode, adaptive pooling, resizing and pixel shuffle."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.checkpoint.blueprint import describe
from puzzle.errors import ModuleError
from tests.helpers import assertClose, chain, generators, laidOut, layouts, normal

NINE = np.arange(1, 10).reshape(1, 1, 3, 3)


@pytest.mark.parametrize(("size", "stride", "expected"), [(2, 1, [3, 5, 7, 4]), (3, 2, [6, 7])])
def test_an_odd_zero_goes_at_the_end(size, stride, expected):
    conv = m.Conv1D(1, 1, size, stride, "same")
    conv.W.fill(1)

    assert_allclose(conv(np.array([[[1, 2, 3, 4]]])).get().ravel(), expected, 1e-6)


def test_ceil_keeps_the_last_window():
    assert_array_equal(m.MaxPool2D(ceil=True)(NINE).get()[0, 0], [[5, 6], [8, 9]])
    assert_array_equal(m.AvgPool2D(ceil=True)(NINE).get()[0, 0], [[3, 4.5], [7.5, 9]])
    assert_array_equal(m.MaxPool2D(ceil=True)(NINE[..., :1, :1]).get(), [[[[1]]]])


@pytest.mark.parametrize(("coordinates", "expected"), [(None, [0, 0.25, 0.75, 1]), ("asymmetric", [0, 0.5, 1, 1])])
def test_linear_resizing_goes_by_pixel_centres_unless_told(coordinates, expected):
    assert_array_equal(m.Resize(4, None, "linear", coordinates)(np.array([[[0, 1]]])).get().ravel(), expected)


@pytest.mark.parametrize(("stride", "side"), [(1, 8), (2, 15)])
@pytest.mark.parametrize("pooling", [{"pad": "same"}, {"pad": "valid"}, {"ceil": True}])
def test_an_even_padding_is_fused_as_its_number_is(stride, side, pooling):
    def rowsOf(pad, options):
        net = chain(m.Conv2D(2, 4, 3, stride, pad), m.Activation("relu"), m.MaxPool2D(**options))
        return [(row.name, row.algorithm) for row in puzzle.profile(net, (1, 2, side, side), rounds=1).layers]

    assert rowsOf("same", pooling) == (rows := rowsOf(1, {}))
    assert len(rows) == 1


def test_an_uneven_padding_can_be_tuned_and_profiled(rng):
    net, x = chain(m.Conv2D(2, 4, 4, 1, "same"), m.MaxPool2D(), m.Deconv2D(4, 2, 3, 2, "same")), normal(rng, 2, 2, 6, 6)
    expected = net(x).get()
    net.optimizeForShape(x.shape)

    assertClose(net(x).get(), expected)
    assert "Deconv2D" in str(puzzle.profile(net, x, rounds=1))


@given(st.integers(1, 3), st.integers(1, 3), layouts, generators)
def test_unshuffling_deals_each_block_out_to_maps(rank, scale, layout, rng):
    x = normal(rng, 2, 3, *(scale * size for size in (2, 1, 3)[:rank]))
    y = m.PixelUnshuffle(scale)(laidOut(x, layout)).get()

    for number, starts in enumerate(np.ndindex(*[scale] * rank)):
        assert_array_equal(y[:, number :: scale**rank], x[:, :, *(slice(start, None, scale) for start in starts)])
    assert_array_equal(m.PixelShuffle(scale)(laidOut(y, layout)).get(), x)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: m.Conv2D(1, 1, 3, pad="full"), "'same', 'valid' or integers"),
        (lambda: m.Resize(4, 2), "not both"),
        (lambda: m.Resize(1.5), "size must be an integer"),
        (lambda: m.Resize((2, 1, 4, 4)), "up to three axes"),
        (lambda: m.Resize(scale=0), "above 0"),
        (lambda: m.Resize(4, mode="cubic"), "one of nearest, linear"),
        (lambda: m.Resize(4, coordinates="half"), "one of halfPixel"),
        (lambda: m.Resize()(NINE), r"or else \[x, like\]"),
        (lambda: m.Resize(4)([NINE, NINE]), "one array with a size"),
        (lambda: m.Resize(scale=0.2)(NINE), r"into maps of \(0, 0\)"),
        (lambda: m.AdaptiveAvgPool2D((2, 2, 2)), "each of 2 axes"),
        (lambda: m.AdaptiveAvgPool2D(2)(NINE[..., :0]), "empty"),
        (lambda: m.PixelShuffle(2)(NINE), "divides by 4"),
        (lambda: m.PixelUnshuffle(2)(NINE), "divide by 2"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(ModuleError, match=cause):
        mistake()


def test_assigned_options_are_run_and_saved():
    net = chain(m.Conv2D(1, 1, 2), m.AvgPool2D(), m.Resize(scale=2))
    net[0].pad, net[1].ceil, net[2].scale = "same", True, [1, 3]

    assert net(NINE).shape == (1, 1, 2, 6)
    assert_array_equal(puzzle.load(net.save())(NINE).get(), net(NINE).get())


def test_a_pool_without_ceil_is_saved_without_it():
    assert list(describe(m.MaxPool2D())["scheme"]) == ["size", "stride", "pad", "useMask", "name"]


def test_a_pool_from_an_older_pickle_takes_ceil():
    del vars(pool := m.MaxPool2D())["ceil"]
    pool = pickle.loads(pickle.dumps(pool))
    pool.ceil = True

    assert puzzle.load(pool.save())(NINE).shape == (1, 1, 2, 2)
