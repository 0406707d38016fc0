"""Many terms of 0.1 add up to a tenth of their number."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import puzzle.autodiff.numpy as np
import puzzle.autodiff.symbolic as ad
from puzzle import modules as m
from puzzle.autodiff import grad
from puzzle.autodiff.optree import Backend
from puzzle.cost import CrossEntropy
from puzzle.kernels.sums import summed
from tests.helpers import chain, generators, laidOut, normal

SIDE = 512
MANY = SIDE * SIDE


def tenths(*shape):
    return numpy.full(shape, 0.1, "f")


def ones(*shape):
    return numpy.ones(shape, "f")


def assertSteady(actual, expected):
    assert_allclose(numpy.asarray(actual, float), expected, rtol=5e-5)


def backward(layer, x):
    layer.backward(tenths(*layer(x).shape))
    return layer


@given(st.permutations([1500, 3, 2]), st.permutations([0, 1, 2]), st.sets(st.integers(-3, -1)), generators)
def test_any_axes_of_any_layout(shape, order, axes, rng):
    x = normal(rng, *shape).transpose(order)

    for keepdims in (False, True):
        sums = summed(x, tuple(axes), keepdims)
        assert sums.dtype == x.dtype
        assert_allclose(sums, x.sum(tuple(axes), float, keepdims=keepdims).astype("f"), atol=1e-3, strict=True)


def test_global_pooling_after_a_convolution():
    conv = m.Conv2D(2, 2, 1)
    conv.W.set(numpy.eye(2).reshape(2, 2, 1, 1))

    assertSteady(chain(conv, m.GlobalAvgPool())(tenths(1, 2, 1024, 1024)), 0.1)


def test_layers_that_sum(eitherPath):
    assertSteady(m.Sum(0, useWeights=False)(tenths(MANY, 2)), MANY / 10)
    assertSteady(m.Sum(1)([tenths(1, MANY, 2), ones(1, MANY)]), MANY / 10)
    assertSteady(m.AvgPool2D(128, 128)(tenths(1, 2, 128, 128)), 0.1)


@pytest.mark.cpuOnly
@pytest.mark.parametrize(("insize", "outsize"), [(MANY, 1), (1 << 23, 2)])
def test_deep_products(insize, outsize, eitherPath):
    assertSteady(np.dot(ones(2, insize), tenths(insize, outsize)), insize / 10)


def test_layers_whose_gradients_sum():
    assertSteady(backward(m.Upsample2D(128), ones(1, 2, 1, 1)).grad, 128 * 12.8)
    assertSteady(backward(m.Tile(0, 1 << 14), ones(1, 2)).grad, 1638.4)
    assertSteady(backward(m.SpatialTf((1, SIDE, SIDE)), [ones(1, 1, 1, 1), 0 * ones(1, 2, 3)]).grad[0], MANY / 10)


@pytest.mark.cpuOnly
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: m.Linear(1, 1), (MANY, 1)),
        (lambda: m.GroupLinear(2, 2, 2), (MANY, 2, 2)),
        (lambda: m.Conv1D(2, 2, 1, groups=2), (1, 2, MANY)),
        (lambda: m.Conv1D(2, 2, 1, groups=2), (MANY, 2, 1)),
        (lambda: m.Deconv2D(2, 2, 1), (1, 2, SIDE, SIDE)),
    ],
)
def test_gradients_of_weights_and_biases(build, x, eitherPath):
    for var in backward(build(), ones(*x)).vars.values():
        assertSteady(var.grad, MANY / 10)


@pytest.mark.cpuOnly
@pytest.mark.parametrize("algo", ["implicitGemm", "winograd", "winogradStaged", "winogradRows"])
def test_each_convolution_algorithm(algo):
    conv = m.Conv2D(2, 2, 3)
    conv.fwdAlgo = conv.bwdDataAlgo = conv.bwdFilterAlgo = algo

    for var in backward(conv, ones(1, 2, 1026, 1026)).vars.values():
        assertSteady(var.grad, 1024 * 102.4)


def test_softmax_over_a_long_axis(eitherPath):
    x = numpy.full((1, MANY, 2), numpy.log(0.1), "f")
    x[:, 0] = 0
    first = 1 / (1 + (MANY - 1) / 10)
    layer = backward(m.SoftMax(), x)

    assertSteady(layer.data.get()[:, 0], first)
    assert abs(layer.grad.get()).max() < 1e-5 * first
    assertSteady(numpy.exp(-CrossEntropy()(x, numpy.zeros((1, 2), "i"))[0]), first)


def test_a_constant_gradient_does_not_pass_a_group_norm(rng, eitherPath):
    layer, shape = m.GroupNorm(1, 2), (1, 2, SIDE, SIDE)
    layer(laidOut(normal(rng, *shape), "channelsLast"))
    layer.backward(laidOut(tenths(*shape), "channelsLast"))

    assert abs(layer.grad.get()).max() < 1e-5


def test_each_front_end():
    x, be, fed = tenths(1 << 20, 2), Backend(), ad.Variable()

    assertSteady(np.mean(x, axis=0), 0.1)
    assertSteady(np.mean(x), 0.1)
    assertSteady(np.mean(x.T), 0.1)
    assertSteady(be.mean(be.array(x), axis=0).asnumpyarray(), 0.1)
    assertSteady(ad.Executor([ad.reduce_sum(fed)]).run({fed: x})[0], len(x) / 10)


def test_functions_that_run_on_the_host():
    x = np.array(tenths(MANY, 2))

    for sums in np.cumsum(x, 0)[-1], np.nansum(x, 0), np.add.reduce(x), np.einsum("ij->j", x):
        assert sums.dtype == x.dtype
        assertSteady(sums, MANY / 10)


def test_adjoints_of_broadcasting_and_indexing():
    assertSteady(grad(lambda b: (b + ones(MANY, 2)) * 0.1)(ones(2)), MANY / 10)
    assertSteady(grad(lambda table: table[numpy.zeros(MANY, int)] * 0.1)(ones(1, 2)), MANY / 10)


def test_float16_does_not_stall_or_overflow_on_the_way():
    x, long = np.ones(2, "e"), np.zeros(1 << 17, "e")

    assert grad(lambda x: x[numpy.zeros(4096, int)])(x).tolist() == [4096, 0]
    assert grad(lambda x: [x] * 4096)(x).tolist() == [4096, 4096]
    assert np.softmax(long)[0] == 2.0**-17
    assert np.logsumexp(long) == numpy.float16(numpy.log(1 << 17))
