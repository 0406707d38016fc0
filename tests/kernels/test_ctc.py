"""The tuned CTC loss, against the portable one in float64 and against a count of all paths."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from puzzle.gpuarray import to_gpu
from puzzle.kernels.ctc import ctcLoss
from tests.helpers import generators, laidOut, layouts, normal, onThreads, threadCounts


def batchOf(rng, steps, samples, classes, blank):
    """Lengths, labels and their counts. Any labels fit into twice as many steps."""
    lengths = rng.integers(0, steps + 1, samples)
    counts, width = rng.integers(0, lengths // 2 + 1), max(1, steps // 2)
    labels = (blank + rng.integers(1, classes, (samples, width))) % classes
    return lengths, np.where(np.arange(width) < counts[:, None], labels, blank), counts


def checkAgainstFloat64(scores, batch, options, layout="contiguous", threads=2):
    with onThreads(threads):
        found = ctcLoss(laidOut(scores, layout), *map(to_gpu, batch), *options)
    expected = ctcLoss(to_gpu(scores.astype(np.float64)), *map(to_gpu, batch), *options)
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(actual.get(), wanted.get(), rtol=1e-4, atol=2e-5)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 6), st.integers(2, 40)),
    st.sampled_from([(False, True), (True, False), (True, True)]),
    layouts,
    threadCounts,
    generators,
)
def test_any_lengths_and_labels_agree_with_float64(shape, flags, layout, threads, rng):
    blank, scores = int(rng.integers(shape[2])), 3 * normal(rng, *shape)
    if flags[0]:
        scores = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    batch = batchOf(rng, *shape, blank)
    scores[np.arange(shape[0])[:, None] >= batch[0]] = np.nan

    checkAgainstFloat64(scores, batch, (blank, *flags, 0.25), layout, threads)


def test_a_long_and_unlikely_transcript_keeps_its_gradient(rng):
    """Its logarithm is in the tens of thousands, where floats lie 0.002 apart."""
    batch = np.array([2000]), rng.integers(1, 30, (1, 500)), np.array([500])
    checkAgainstFloat64(10 * normal(rng, 2000, 1, 30), batch, (0, False, True, 1.0))


@pytest.mark.parametrize("labels", [[1], [1, 1], [2, 1], [1, 2, 1]])
def test_the_loss_is_that_of_all_paths_that_spell_the_labels(labels, rng):
    chances = rng.dirichlet(np.ones(3), (5, 1)).astype(np.float32)
    chances[2, 0, 2] = 0
    paths = itertools.product(range(3), repeat=5)
    spelling = [path for path in paths if [key for key, _ in itertools.groupby(path) if key] == labels]
    batch = np.array([5]), np.array([labels]), np.array([len(labels)])

    losses, _ = ctcLoss(to_gpu(chances), *map(to_gpu, batch), 0, True, False, 1.0)

    total = sum(math.prod(chances[range(5), 0, path].tolist()) for path in spelling)
    assert float(losses) == pytest.approx(-math.log(total), rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_step_that_is_masked_whole_makes_all_classes_alike(dtype):
    scores, batch = np.zeros((3, 1, 3), dtype), (np.array([3]), np.array([[1]]), np.array([1]))
    scores[1] = -1e30

    losses, _ = ctcLoss(to_gpu(scores), *map(to_gpu, batch), 0, False, True, 1.0)

    assert_allclose(losses.get(), np.log(27 / 6), rtol=1e-6)  # Six of the 27 paths spell the label.


def test_a_denormal_probability_is_no_impossibility():
    batch = np.array([2]), np.array([[1]]), np.array([1])
    checkAgainstFloat64(np.float32([[[1, 1e-39]]] * 2), batch, (0, True, True, 1.0))


def test_nan_spoils_its_own_sample_alone(rng):
    scores, batch = normal(rng, 6, 2, 5), (np.array([6, 6]), np.array([[1, 2], [3, 3]]), np.array([2, 2]))
    scores[3, 0, 4] = np.nan

    losses, descent = (x.get() for x in ctcLoss(to_gpu(scores), *map(to_gpu, batch), 0, False, True, 1.0))

    assert np.isnan(losses).tolist() == np.isnan(descent).any(axis=(0, 2)).tolist() == [True, False]
