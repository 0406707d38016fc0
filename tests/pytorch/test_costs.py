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


@given(shapes, generators, st.sampled_from([0, 0.1, 1]), st.booleans(), st.integers(2, 70))
def test_cross_entropy_with_every_option(shape, rng, smoothing, hasClassWeights, classes):
    axis = int(rng.integers(1, len(shape) + 1))
    pred, weights = normal(rng, *shape[:axis], classes, *shape[axis:]), rng.random(classes, np.float32) + 0.1
    labels = np.where(rng.random(shape) < 0.3, -100, rng.integers(classes, size=shape))
    weights = weights if hasClassWeights else None

    def entropy(x, t):
        options = {"weight": None if weights is None else leaf(weights).detach(), "label_smoothing": smoothing}
        return functional.cross_entropy(x.movedim(axis, 1), t, reduction="sum", **options) / max(1, (t >= 0).sum())

    cost = c.CrossEntropy(None, weights, ignore=-100, smoothing=smoothing, axis=axis - pred.ndim)
    assertAgrees(cost, pred, labels, entropy)


@given(shapes, generators, st.sampled_from([0, 0.5, 2]))
def test_focal_and_dice(shape, rng, gamma):
    pred, labels = normal(rng, shape[0], 3, *shape[1:]), rng.integers(3, size=shape)
    masks, positions = np.moveaxis(np.eye(3, dtype=np.float32)[labels], -1, 1), tuple(range(2, pred.ndim))

    def focal(entropy):
        return (1 - torch.exp(-entropy)) ** gamma * entropy

    def binaryFocal(x, t):
        return (focal(functional.binary_cross_entropy_with_logits(x, t, reduction="none")) * (0.75 - t / 2)).mean()

    def dice(p, kept=1):
        t = leaf(masks).detach()
        return (1 - (2 * (kept * p * t).sum(positions) + 1) / ((kept * (p + t)).sum(positions) + 1)).mean(1)

    def diceWithoutZeros(x, t):
        counts = (t != 0).flatten(1).sum(1)
        return (dice(x.softmax(1), (t != 0)[:, None]) * counts).sum() / max(1, counts.sum())

    assertAgrees(c.Focal(gamma), pred, labels, lambda *x: focal(functional.cross_entropy(*x, reduction="none")).mean())
    assertAgrees(c.BinaryFocal(gamma, 0.25), pred, masks, binaryFocal)
    assertAgrees(c.Dice(ignore=0), pred, labels, diceWithoutZeros)
    assertAgrees(c.BinaryDice(), pred, masks, lambda x, _: dice(x.sigmoid()).mean())
    assertAgrees(
        c.CrossEntropy() + 0.5 * c.Dice(),
        pred,
        labels,
        lambda x, t: functional.cross_entropy(x, t) + 0.5 * dice(x.softmax(1)).mean(),
    )


@given(st.integers(1, 6), st.integers(3, 20), generators)
def test_cosine_and_contrastive(count, size, rng):
    (a, b), signs = normal(rng, 2, count, size), rng.choice([-1, 1], count)

    def contrastive(pair, t):
        distance = functional.pairwise_distance(*pair, eps=0)
        return (functional.hinge_embedding_loss(distance, 2 * t - 1, 4, reduction="none") ** 2).mean() / 2

    assertAgrees(c.Cosine(), a, b, lambda x, t: 1 - functional.cosine_similarity(x, t).mean())
    assertAgrees(c.CosineEmbedding(0.1), [a, b], signs, lambda x, t: functional.cosine_embedding_loss(*x, t, 0.1))
    assertAgrees(c.Contrastive(4), [a, b], (signs + 1) // 2, contrastive)
