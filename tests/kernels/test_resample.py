import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from puzzle import modules as m
from puzzle.kernels import portableKernels
from puzzle.kernels.layout import isChannelsLast
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, threadCounts


@given(st.data(), st.integers(1, 3), st.sampled_from([np.float16, np.float32]), layouts, threadCounts, generators)
def test_tuned_and_portable_resampling_agree(data, rank, dtype, layout, threads, rng):
    sizes, outSizes = (data.draw(st.tuples(*[st.integers(1, 9)] * rank)) for _ in range(2))
    layer = m.Resize(
        outSizes, None, data.draw(st.sampled_from(m.UpsampleMode)), data.draw(st.sampled_from(m.Coordinates))
    )
    layer = getattr(m, f"AdaptiveAvgPool{rank}D")(outSizes) if data.draw(st.booleans()) else layer
    layer.calcMode(dtype)
    maps = data.draw(st.integers(1, 35))
    x, dy = (laidOut(normal(rng, 2, maps, *shape).astype(dtype), layout) for shape in (sizes, outSizes))

    def run():
        y = layer(x)
        layer.backward(dy)
        assert isChannelsLast(y) or dtype == np.float16
        return y.get(), layer.grad.get()

    with onThreads(threads):
        tuned = run()
    with portableKernels():
        for actual, expected in zip(tuned, run(), strict=True):
            assertClose(actual, expected, 10 * np.finfo(dtype).resolution)


def test_an_infinity_stays_in_its_own_cells(eitherPath):
    x = np.array([[[1, np.inf, 3]]])

    assert_array_equal(m.Resize(5, None, "linear", "alignCorners")(x).get().ravel(), [1, np.inf, np.inf, np.inf, 3])
    assert_array_equal(m.Resize(scale=2)(x).get(), x.repeat(2, 2))


def test_a_mean_over_a_long_line_does_not_drift():
    assert_allclose(m.AdaptiveAvgPool1D(1)(np.full((1, 2, 1 << 17), 0.1)).get(), 0.1, 1e-6)
