"""Gradients at ties, zeros and constants, against PyTorch."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle.autodiff.numpy as np
from puzzle import cost as c
from puzzle import modules as m
from puzzle.autodiff import Lambda, grad
from puzzle.autodiff.optree import Autodiff, Backend
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD
from tests.helpers import chain, generators, normal
from tests.pytorch import test_costs, test_modules
from tests.pytorch.oracle import assertAgrees, assertNear, functional, leaf, torch

POINTS = numpy.array([-2, -1, 0, 0.5, 1, 2], "f")
PAIRS = [x.ravel() for x in numpy.meshgrid(POINTS, POINTS)]
FUSED = 1000  # So many copies of the pairs are enough for fusion.
FUNCTIONS = {
    "maximum": lambda m, a, b: m.maximum(a, b) * a,
    "minimum": lambda m, a, b: m.minimum(a, b) * b,
    "kinks": lambda m, a, b: abs(a - b) * a + m.relu(a * b),
    "where": lambda m, a, b: m.where(a >= b, a * a, b),
    "power": lambda m, a, b: abs(a) ** b,
    "powers": lambda m, a, b: a**0 + a**1 + a**3 + abs(b) ** 1.5,
    "inverse square": lambda m, a, b: a**-2 + b,
    "root": lambda m, a, b: m.sqrt(m.relu(a)) + b,
}


def theirGradients(function, *points):
    leaves = list(map(leaf, points))
    return torch.autograd.grad(function(torch, *leaves).sum(), leaves)


def test_tied_operands_share_the_gradient():
    assert grad(lambda x: np.maximum(x, x))(1.0) == 1
    assert grad(lambda x: np.maximum(x, 1))(1.0) == 0.5
    assert grad(lambda x: np.minimum(2 * x, 2 * np.clip(x, 0.8, 1.2)))(1.0) == 2


def test_clip_passes_the_whole_gradient_at_a_bound():
    be = Backend()
    x = be.array([0, 1])

    assert grad(lambda x: np.clip(x, 0, 1))([0, 1]).tolist() == [1, 1]
    assert Autodiff(be.clip(x, 0, 1), be).get_grad_asnumpyarray([x])[0].tolist() == [[1], [1]]


@pytest.mark.parametrize("copies", [1, FUSED])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_ties_and_zeros(name, copies):
    function, points = FUNCTIONS[name], [numpy.tile(x, copies) for x in PAIRS]
    found = grad(lambda a, b: function(np, a, b), [0, 1])(*points)

    for ours, theirs in zip(found, theirGradients(function, *points), strict=True):
        assert_allclose(ours.asnumpy(), theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_trees_layers_and_second_derivatives_at_ties(name, rng):
    function, be = FUNCTIONS[name], Backend()
    tensors = list(map(be.array, PAIRS))
    found = Autodiff(function(be, *tensors), be).get_grad_asnumpyarray(tensors)
    a, b = map(leaf, PAIRS)
    (slope,) = torch.autograd.grad(function(torch, a, b).sum(), a, create_graph=True)

    for ours, theirs in zip(found, theirGradients(function, *PAIRS), strict=True):
        assertNear(ours.ravel(), theirs)
    assertNear(grad(grad(lambda a, b: function(np, a, b)), 1)(*PAIRS), torch.autograd.grad(slope.sum(), b)[0])
    assertAgrees(Lambda(lambda x: function(np, *x)), PAIRS, lambda x: function(torch, *x), rng)


def test_the_mixed_derivative_of_a_power_at_an_exponent_of_zero():
    slope = grad(np.power)
    difference = (slope(2.0, 1e-2) - slope(2.0, -1e-2)).item() / 2e-2

    assert grad(slope, 1)(2.0, 0.0).item() == pytest.approx(difference, rel=1e-3)


def test_std_of_a_constant_row():
    be, rows = Backend(), [[1, 1, 1], [4, 1, 1]]
    x, expected = be.array(rows), [[0, 0, 0], [0.4714, -0.2357, -0.2357]]

    assert_allclose(grad(lambda x: np.std(x, axis=1))(rows), expected, atol=1e-4)
    assert_allclose(Autodiff(be.std(x, axis=1), be).get_grad_asnumpyarray([x])[0], expected, atol=1e-4)
    assert_array_equal(grad(grad(np.std))(rows[0]), 0)


@given(st.floats(-1e4, 1e4), st.sampled_from([2, 7, 1000, 40_000]), st.sampled_from("efd"), st.integers(0, 1))
def test_any_constant_has_no_spread_and_no_gradient(value, count, code, ddof):
    x = np.full((count, 2), value, code)

    assert not np.std(x, axis=0, ddof=ddof).any()
    assert not grad(lambda x: np.std(x, axis=0, ddof=ddof))(x).any()


def test_std_of_float16_may_have_a_variance_beyond_its_range():
    assert np.std(np.array([-1000, 1000], "e")) == 1000


@given(generators)
def test_costs_at_their_kinks(rng):
    pred, target = (rng.integers(-1, 2, (4, 3)).astype("f") for _ in range(2))
    signs, labels, similar = rng.choice([-1.0, 1.0], (4, 3)), rng.integers(3, size=4), rng.integers(2, size=4)
    agrees = test_costs.assertAgrees

    def hinge(p, t):
        return functional.margin_ranking_loss(p, 0 * p, t, 1)

    def pairs(p, t):
        return functional.hinge_embedding_loss((p[0] - p[1]).abs(), (2 * t - 1)[:, None].expand(4, 3))

    agrees(c.Abs(), pred, target, functional.l1_loss)
    agrees(c.SmoothL1(), pred, target, functional.smooth_l1_loss)
    agrees(c.BCE(), 200 * pred, abs(target), functional.binary_cross_entropy_with_logits)
    agrees(c.Hinge(), pred, signs, hinge)
    agrees(c.SVM(), pred, labels, lambda p, t: hinge(p, 2.0 * functional.one_hot(t, 3) - 1))
    agrees(c.L1Hinge(), [pred, target], similar, pairs)
    agrees(c.CrossEntropy(), 0 * pred, labels, functional.cross_entropy)
    agrees(
        c.KLDivergence(), pred, abs(target), lambda p, t: functional.kl_div(p.log_softmax(1), t, reduction="sum") / 4
    )


def test_ctc_of_equal_scores_and_no_labels():
    def peer(p, t):
        return functional.ctc_loss(p[0].log_softmax(2), t[0], p[1], t[1], reduction="none").mean()

    pred, target = [numpy.zeros((3, 2, 3), "f"), numpy.array([3, 3])], [numpy.array([1, 1]), numpy.array([2, 0])]
    test_costs.assertAgrees(c.CTC(0), pred, target, peer)


def normalised(x, scale, bias):
    return functional.batch_norm(x, None, None, scale.ravel(), bias.ravel(), True)


@pytest.mark.parametrize("values", [[0], [0.1], [-1, 0, 6]], ids=str)
@pytest.mark.parametrize(
    ("build", "peer"),
    [
        *test_modules.ACTIVATIONS,
        (lambda: m.PRelu(2), lambda x, slopes: functional.prelu(x, slopes)),
        (lambda: m.MaxPool2D(3, 1, 1), lambda x: functional.max_pool2d(x, 3, 1, 1)),
        (lambda: m.BatchNorm2D(2), normalised),
        (lambda: m.GroupNorm(1, 2), lambda x, scale, bias: functional.group_norm(x, 1, scale, bias)),
        (lambda: m.LayerNorm(5), lambda x, scale, bias: functional.layer_norm(x, [5], scale, bias)),
        (lambda: m.CrossMapLRN(3, 0.5, 0.6, 1.5), lambda x: functional.local_response_norm(x, 3, 0.5, 0.6, 1.5)),
    ],
)
def test_layers_at_kinks_and_on_constants(build, peer, values, rng, eitherPath):
    assertAgrees(build(), rng.choice(values, (3, 2, 4, 5)).astype("f"), peer, rng, 1e-4)


def test_a_product_with_zeros(rng):
    factors = list(rng.integers(2, size=(3, 4, 5)).astype("f"))

    assertAgrees(m.Mul(), factors, lambda x: torch.stack(x).prod(0), rng)


@pytest.mark.parametrize("values", [[0], [0, 1]], ids=str)
@pytest.mark.parametrize("middle", ["relu, pool", "pool, relu", "norm, relu", "norm, leaky", "norm, clip"])
def test_fused_stages_at_ties(middle, values, rng):
    steps = {
        "relu": (m.Activation("relu"), torch.relu),
        "leaky": (m.Activation("leakyRelu"), functional.leaky_relu),
        "clip": (m.Activation("clip"), functional.relu6),
        "pool": (m.MaxPool2D(), lambda x: functional.max_pool2d(x, 2)),
        "norm": (norm := m.BatchNorm2D(4), lambda x: normalised(x, torch.ones(4).double(), shift)),
    }
    layers, peers = zip(*map(steps.get, middle.split(", ")), strict=True)
    conv, x = m.Conv2D(2, 4, 2), rng.choice(values, (3, 2, 5, 5)).astype("f")
    conv.W.set(rng.integers(-1, 2, conv.W.shape))
    norm.scale.fill(1)
    W, b, shift = leaf(conv.W), leaf(conv.b), leaf(norm.bias)
    y = peers[1](peers[0](functional.conv2d(leaf(x), W, b.ravel())))
    target, net, optimizer = normal(rng, *y.shape), chain(conv, *layers), SGD(1.0)
    (functional.mse_loss(y, leaf(target)) / 2).backward()
    optimizer.setupOn(net)
    Trainer(net, c.MSE(), optimizer, batchsize=3).train(x, target)

    for ours, theirs in [(conv.W, W), (conv.b, b), (norm.bias, shift)][: 2 + ("norm" in middle)]:
        assertNear(ours, theirs - theirs.grad, 1e-4)
