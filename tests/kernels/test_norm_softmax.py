import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.errors import ArrayError
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels import portableKernels
from puzzle.kernels.group_norm import groupNorm, groupNormBackward
from puzzle.kernels.norm import Norm, batchMoments, batchNorm, batchNormBackward
from puzzle.kernels.softmax import crossEntropy, softmax, softmaxBackward
from tests.helpers import generators, laidOut, layouts, normal, onThreads, tensor, threadCounts

shapes = st.tuples(st.integers(1, 6), st.integers(1, 70), st.lists(st.integers(1, 30), max_size=2)).map(
    lambda parts: (*parts[:2], *parts[2])
)


def assertPathsAgree(run, threads):
    with onThreads(threads):
        tuned = run()
    with portableKernels():
        for actual, expected in zip(tuned, run(), strict=True):
            scale = max(1, np.abs(expected.get()).max())
            np.testing.assert_allclose(actual.get(), expected.get(), atol=1e-5 * scale)


@given(shapes, layouts, threadCounts, generators)
def test_tuned_and_portable_batch_norm_agree(shape, layout, threads, rng):
    x, dy = laidOut(3 + normal(rng, *shape), layout), laidOut(normal(rng, *shape), layout)
    norm = Norm(*(laidOut(normal(rng, shape[1]), layout) for _ in range(4)))

    def run():
        dx, _, *sums = batchNormBackward(x, None, dy, norm)
        return *batchMoments(x), batchNorm(x, norm), *sums, dx

    assertPathsAgree(run, threads)


@given(
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(1, 40),
    st.sampled_from([1, 1, 3, 17, 1100]),
    layouts,
    threadCounts,
    generators,
)
def test_tuned_and_portable_group_norm_agree(count, groups, maps, positions, layout, threads, rng):
    x, dy = (laidOut(shift + normal(rng, count, groups, maps, positions), layout) for shift in (3, 0))
    scale, bias = (laidOut(normal(rng, groups, maps), layout) for _ in range(2))

    def run():
        y, *statistics = groupNorm(x, scale, bias, 0.1)
        return y, *statistics, *groupNormBackward(x, dy, scale, *statistics)

    assertPathsAgree(run, threads)


@given(shapes, st.booleans(), layouts, threadCounts, generators)
def test_tuned_and_portable_softmax_agree(shape, weighted, layout, threads, rng):
    x, dy = laidOut(20 * normal(rng, *shape), layout), laidOut(normal(rng, *shape), layout)
    labels = laidOut(rng.integers(shape[1], size=shape[:1] + shape[2:], dtype=np.int32), layout)
    weights = laidOut(normal(rng, shape[1]), layout) if weighted else None

    assertPathsAgree(
        lambda: (softmax(x), softmaxBackward(softmax(x), dy), *crossEntropy(x, labels, weights, 0.5)), threads
    )


def test_softmax_gives_masked_classes_nothing(eitherPath):
    y = softmax(tensor([[0, np.log(3), -np.inf]]))

    np.testing.assert_allclose(y.get(), [[0.25, 0.75, 0]], rtol=1e-6)


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.cpuOnly
def test_the_kernel_checks_labels_itself(label):
    with pytest.raises(ArrayError, match="from 0 to 2"):
        crossEntropy(zeros((1, 3)), to_gpu(np.int32([label])))
