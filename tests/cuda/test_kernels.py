"""Beyond tests/kernels, which run on a GPU too: float16, grids too small for the work, and unaligned views."""

from unittest import mock

import cupy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle.backends.cuda import columns, launch
from puzzle.gpuarray import RandomGenerator, empty, to_gpu
from puzzle.kernels import allowTF32, matmul, portableKernels, sumColumns
from puzzle.kernels.conv import Convolution
from puzzle.kernels.group_norm import groupNorm, groupNormBackward
from puzzle.kernels.layout import asRows
from puzzle.kernels.norm import Norm, batchMoments, batchNorm, batchNormBackward
from puzzle.kernels.pool import pool, poolBackward
from puzzle.kernels.softmax import crossEntropy, softmax, softmaxBackward
from puzzle.kernels.vector import addScaled, sumOfSquares
from puzzle.kernels.window import Window
from tests.helpers import assertClose, generators, normal, tensor
from tests.kernels.support import conv2d, conv2dBackward
from tests.kernels.test_tokens import bothPasses

WINDOW = Window((3, 2), (2, 1), (1, 1))


def batchNorms(x, dy):
    mean, variance = batchMoments(x)
    norm = Norm(mean, variance, variance, variance)
    dx, _, *sums = batchNormBackward(x, None, dy, norm)
    constant = batchNormBackward(x, None, dy, norm._replace(measured=False))[0]
    return mean, variance, *sums, batchNorm(x, norm), dx, constant


def groupNorms(x, dy):
    scale = x[0, :, :, 0].astype(np.float32)
    y, *statistics = groupNorm(x, scale, scale, 0.1)
    return y, *statistics, *groupNormBackward(x, dy, scale, *statistics)


def pools(x, dy):
    (maxima, mask, _), (means, _, _) = pool(x, WINDOW, "max"), pool(x, WINDOW, "mean")
    gradients = poolBackward(maxima, x.shape, WINDOW, "max", mask), poolBackward(means, x.shape, WINDOW, "meanWithPad")
    return maxima, mask, means, *gradients


def softmaxes(x, dy):
    labels = to_gpu(np.int32(x.get().argmin(axis=1)))
    return softmax(x), softmaxBackward(x, dy), *crossEntropy(x, labels, dy[0, :, 0, 0], 0.5)


def vectors(x, dy):
    words = empty(x.size, np.uint32)
    RandomGenerator(1).fillInteger(words)
    return addScaled(x, dy, 0.5), sumOfSquares([x, dy]), sumColumns(asRows(x)), words


def fusedConvolutions(x, dy):
    """Filters that only pick a map, so that both sides find the same winners."""
    w, bias, results = to_gpu(np.eye(x.shape[1], dtype=x.dtype)[::-1, :, None, None]), dy[0, :, 0, 0], []
    for relu, pooled in (True, False), (False, True), (True, True):
        conv, dw, dbias = Convolution(Window((1, 1)), 1, relu, pooled), w.copy(), bias.copy()
        y, mask = conv2d(x, w, bias, conv)
        results += y, conv2dBackward(x, w, y, conv, mask=mask, dw=dw, dbias=dbias, momentum=0.5), dw, dbias
    return results


def placed(values, offset):
    """Channels-last, starting some elements into an allocation."""
    count, maps, *sides = values.shape
    rows = empty(values.size + offset, values.dtype)[offset:].reshape(count, *sides, maps)
    array = puzzle.core.array.permuted(rows, (0, 3, 1, 2))
    array.set(values)
    return array


@pytest.mark.parametrize("operation", [batchNorms, groupNorms, pools, softmaxes, vectors, fusedConvolutions])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@given(
    st.tuples(st.integers(1, 18), st.sampled_from([1, 3, 4, 12, 37, 132]), st.integers(2, 7), st.integers(2, 5)),
    st.sampled_from([0, 0, 1, 4]),
    st.sampled_from([1, 3, 8192]),
    generators,
)
def test_kernels_agree_with_the_cpus_portable_versions(operation, dtype, shape, offset, mostBlocks, rng):
    x, dy = (np.round(16 * normal(rng, *shape)).astype(dtype) / 16 for _ in range(2))
    with mock.patch.object(launch, "MOST_BLOCKS", mostBlocks), mock.patch.object(columns, "FEWEST_TERMS", 1):
        results = operation(placed(x, offset), placed(dy, offset))
    with puzzle.cpu(), portableKernels():
        expected = operation(to_gpu(x), to_gpu(dy))

    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.device, ours.dtype) == (puzzle.gpu(), theirs.dtype)
        scale = max(1, np.abs(theirs.get()).max()) * (theirs.dtype.kind == "f")
        np.testing.assert_allclose(
            ours.get(), theirs.get(), rtol=0, atol=scale * (2e-3 if dtype == np.float16 else 1e-5)
        )


@pytest.mark.parametrize("label", [-1, 3, 2**31 - 1])
def test_a_label_out_of_range_reads_nothing_and_gives_nan(label):
    losses, gradient = crossEntropy(tensor([[0, 1, 2]] * 2), to_gpu(np.int32([label, 2])), tensor([1, 1, 1]))

    assert np.isnan(losses.get()).tolist() == np.isnan(gradient.get()).all(axis=1).tolist() == [True, False]


@pytest.mark.skipif(int(cupy.cuda.Device(0).compute_capability) < 80, reason="TF32 came with Ampere")
def test_float32_is_rounded_to_tf32_only_when_that_is_allowed(rng, monkeypatch):
    monkeypatch.setattr(puzzle.core.settings, "tf32", False)
    a, b = normal(rng, 512, 256), normal(rng, 256, 256)
    images, filters = to_gpu(a.reshape(2, 16, 16, 256).transpose(0, 3, 1, 2)), to_gpu(b.T[..., None, None])

    for allowed in (False, True):
        allowTF32(allowed)
        for product in (
            matmul(to_gpu(a), to_gpu(b)),
            asRows(conv2d(images, filters, None, Convolution(Window((1, 1))))[0]),
        ):
            assertClose(product, a.astype(float) @ b, 3e-3 if allowed else 1e-5)
            assert not allowed or np.abs(product.get() - a.astype(float) @ b).max() > 1e-3


def test_attention_holds_no_array_of_scores_and_strides_over_a_small_grid(events, monkeypatch, rng):
    from tests.cuda.stand_in import machine

    run = bothPasses(normal(rng, 4, 2, 200, 8), 2, causal=True, firstWord=3)
    with puzzle.cpu():
        expected = [x.get() for x in run(np.float64)]
    monkeypatch.setitem(machine.settings, "largestAllocation", 200 * 200)
    monkeypatch.setattr(launch, "MOST_BLOCKS", 3)

    for ours, theirs in zip(run(np.float32), expected, strict=True):
        assertClose(ours, theirs, 1e-5)
