from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from puzzle.gpuarray import to_gpu
from puzzle.kernels import portableKernels
from puzzle.kernels.pool import pool, poolBackward, pooledShape
from puzzle.kernels.window import Window
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, smallestInput, threadCounts

meanModes = st.sampled_from(["mean", "meanWithPad"])
rules = st.sampled_from([{}, {"same": True}, {"ceil": True}])


@st.composite
def geometries(draw):
    size = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    window = Window(
        size, (draw(st.integers(1, 4)), draw(st.integers(1, 4))), tuple(draw(st.integers(0, s - 1)) for s in size)
    )
    sides = [max(1, side) + draw(st.integers(0, 8)) for side in smallestInput(window, 1)]
    return (draw(st.integers(1, 3)), draw(st.integers(1, 35)), *sides), window


def awkward(rng, shape):
    """Few distinct values, so that there are ties, among them infinities and NaN."""
    return rng.choice(np.float32([-np.inf, -1, 0, 1, np.inf, np.nan]), shape, p=[0.3, 0.3, 0.2, 0.1, 0.05, 0.05])


@given(geometries(), rules, meanModes, layouts, threadCounts, generators)
def test_tuned_and_portable_agree(geometry, rule, mode, layout, threads, rng):
    shape, window = geometry[0], replace(geometry[1], **rule)
    ties, x, dy = (
        laidOut(a, layout) for a in (awkward(rng, shape), normal(rng, *shape), normal(rng, *pooledShape(shape, window)))
    )

    def run():
        maxima, mask, _ = pool(ties, window, "max")
        means = pool(x, window, mode)[0], poolBackward(dy, shape, window, mode)
        return maxima, mask, poolBackward(dy, shape, window, "max", mask), *means

    with onThreads(threads):
        tuned = run()
    with portableKernels():
        for actual, expected in zip(tuned, run(), strict=True):
            np.testing.assert_allclose(actual.get(), expected.get(), atol=1e-5)


@given(geometries(), meanModes, generators)
def test_the_portable_version_is_the_definition(geometry, mode, rng):
    shape, window = geometry
    x = rng.normal(size=shape)
    (maxima, mask, _), (means, _, _) = pool(to_gpu(x), window, "max"), pool(to_gpu(x), window, mode)

    for row, column in np.ndindex(maxima.shape[2:]):
        top, left = row * window.stride[0] - window.pad[0], column * window.stride[1] - window.pad[1]
        seen = x[:, :, max(top, 0) : top + window.size[0], max(left, 0) : left + window.size[1]]
        count = np.prod(window.size) if mode == "meanWithPad" else seen[0, 0].size
        assert_array_equal(maxima[:, :, row, column].get(), seen.max(axis=(2, 3)))
        assertClose(means[:, :, row, column], seen.sum(axis=(2, 3)) / count, 1e-12)
    flat = (*shape[:2], -1)
    assert_array_equal(np.take_along_axis(x.reshape(flat), mask.get().reshape(flat), 2), maxima.get().reshape(flat))
