"""Errors and gradients of every cost that PyTorch also has, on random shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle import cost as c
from puzzle.core.nesting import arraysIn, mapArrays
from tests.helpers import flat, generators, normal
from tests.pytorch.oracle import assertNear, functional, leaf, torch

shapes = st.lists(st.integers(1, 6), min_size=2, max_size=4)


def assertAgrees(cost, pred, target, function):
    error, descent = cost(pred, target)
    inputs = mapArrays(leaf, pred)
    loss = function(inputs, mapArrays(lambda array: leaf(array).detach(), target))
    loss.backward()

    assertNear(error, loss)
    for ours, theirs in zip(flat(descent), arraysIn(inputs), strict=False):
        assertNear(-ours, theirs.grad, 2e-6)


@given(shapes, generators)
def test_costs_of_each_element(shape, rng):
    pred, target = 2 * normal(rng, *shape), normal(rng, *shape)

    assertAgrees(c.MSE(), pred, target, lambda p, t: functional.mse_loss(p, t) / 2)
    assertAgrees(c.Abs(), pred, target, functional.l1_loss)
    assertAgrees(c.SmoothL1(), pred, target, functional.smooth_l1_loss)
    assertAgrees(c.BCE(), pred, rng.random(shape), functional.binary_cross_entropy_with_logits)
    assertAgrees(c.Hinge(), pred, np.sign(target), lambda p, t: functional.margin_ranking_loss(p, 0 * p, t, 1))


@pytest.mark.warned
@given(shapes, generators)
def test_costs_of_classes(shape, rng):
    pred, labels, weights = (
        normal(rng, *shape),
        rng.integers(shape[1], size=shape[:1] + shape[2:]),
        rng.random(shape[1]),
    )

    def weighted(p, t):
        return functional.cross_entropy(p, t, torch.tensor(weights), reduction="none").mean()

    def divergence(p, t):
        return functional.kl_div(p.flatten(1).log_softmax(1), t.flatten(1).softmax(1), reduction="batchmean")

    assertAgrees(c.CrossEntropy(), pred, labels, functional.cross_entropy)
    assertAgrees(c.CrossEntropy(weights=weights), pred, labels, weighted)
    assertAgrees(c.KLDivergence(normTarget=True), pred, normal(rng, *shape), divergence)


@given(st.integers(1, 6), st.integers(1, 6), generators)
def test_pairs(count, size, rng):
    def peer(p, t):
        return functional.hinge_embedding_loss((p[0] - p[1]).abs(), (2 * t - 1)[:, None].expand(count, size))

    assertAgrees(c.L1Hinge(), [normal(rng, count, size), normal(rng, count, size)], rng.integers(2, size=count), peer)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(2, 5), generators)
def test_ctc(steps, count, classes, rng):
    blank, lengths = int(rng.integers(classes)), rng.integers(1, steps + 1, count)
    counts = rng.integers(0, (lengths + 1) // 2 + 1)
    labels = rng.choice(np.delete(np.arange(classes), blank), counts.sum())

    def peer(p, t):
        return functional.ctc_loss(p[0].log_softmax(2), t[0], p[1], t[1], blank, reduction="none").mean()

    assertAgrees(c.CTC(blank), [3 * normal(rng, steps, count, classes), lengths], [labels, counts], peer)
