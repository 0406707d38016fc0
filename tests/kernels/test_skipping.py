"""Products and convolutions of which an operand is mostly zeros, as a ReLU's output is."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puzzle.backends.cpu import library
from puzzle.core.devices import CPU, currentDevice
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels import ConvAlgo, matmul
from puzzle.kernels.conv import Convolution
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.window import Window
from tests.helpers import generators, layouts, normal, onThreads, smallestInput, threadCounts
from tests.kernels.support import conv2d, conv2dBackward
from tests.kernels.test_conv import Case, checkAgainstFloat64, momenta, pairs

flags = st.booleans()
factors = st.sampled_from([0.0, 1.0, -0.5])
densities = st.sampled_from([0.0, 0.05, 0.2, 0.5])
sides = st.integers(24, 300) | st.sampled_from([128, 256, 257, 512, 530, 1030])
fewExamples = settings(max_examples=max(6, settings().max_examples // 4))


def thinned(array, density, rng):
    return array * (rng.random(array.shape) < density)


@given(
    sides, st.integers(32, 330), sides, st.tuples(*[flags] * 5), factors, factors, densities, threadCounts, generators
)
def test_products_match_numpy(rows, depth, columns, switches, alpha, beta, density, threads, rng):
    inA, flipA, flipB, biased, relu = switches
    a, b = normal(rng, rows, depth), normal(rng, depth, columns)
    a, b = (thinned(a, density, rng), b) if inA else (a, thinned(b, density, rng))
    bias, start = normal(rng, columns), normal(rng, rows, columns)
    out = to_gpu(start if beta else start * np.nan)

    with onThreads(threads):
        options = {"alpha": alpha, "beta": beta, "bias": to_gpu(bias) if biased else None, "relu": relu}
        left, right = to_gpu(a.T if flipA else a), to_gpu(b.T if flipB else b)
        matmul(left, right, out, transposeA=flipA, transposeB=flipB, **options)

    expected = alpha * a.astype(float) @ b + beta * start + biased * bias
    np.testing.assert_allclose(out.get(), np.maximum(expected, 0) if relu else expected, atol=1e-6 * depth)


@pytest.mark.parametrize("inA", [True, False])
@pytest.mark.parametrize("threads", [2, 3])
def test_deep_products_and_stacks_match_numpy(inA, threads, rng):
    """Threads share out the depth of the first. The stack is judged by its first matrix, unlike the others."""
    a, b = normal(rng, 3, 1500, 150), normal(rng, 3, 1500, 140)
    (a if inA else b)[0] *= rng.random((1500, 1)) < 0.1
    bias = normal(rng, 140)
    with onThreads(threads):
        first = matmul(to_gpu(a[0]), to_gpu(b[0]), transposeA=True, bias=to_gpu(bias))
        stack = batchedMatmul(to_gpu(a), to_gpu(b), transposeA=True)

    expected = a.mT.astype(float) @ b
    np.testing.assert_allclose(first.get(), expected[0] + bias, atol=1e-3)
    np.testing.assert_allclose(stack.get(), expected, atol=1e-3)


class ThinnedCase(Case):
    density = 0.1
    thinsInput = True

    def draw(self, rng):
        x, w, bias, dy = super().draw(rng)
        x, dy = (thinned(x, self.density, rng), dy) if self.thinsInput else (x, thinned(dy, self.density, rng))
        return x, w, bias, dy


@st.composite
def thinnedCases(draw):
    window = draw(st.just(Window((1, 1))) | st.builds(Window, pairs(1, 3), pairs(1, 2), pairs(0, 1), pairs(1, 2)))
    conv = Convolution(
        window, draw(st.sampled_from([1, 1, 2])), draw(flags), draw(st.sampled_from([False] * 3 + [True]))
    )
    size = [max(1, side) + draw(st.integers(5, 12)) for side in smallestInput(window, 1 + conv.pool)]
    inMaps, outMaps = (conv.groups * draw(st.sampled_from([33, 64, 130, 141])) for _ in range(2))
    case = ThinnedCase((draw(st.integers(1, 4)), inMaps, *size), outMaps, conv)
    case.density, case.thinsInput = draw(densities), draw(flags)
    return case


@fewExamples
@given(thinnedCases(), layouts, threadCounts, generators, momenta)
def test_convolutions_agree_with_the_portable_version(case, layout, threads, rng, momentum):
    checkAgainstFloat64(case, ConvAlgo.implicitGemm, layout, threads, rng, momentum)


@pytest.mark.parametrize(("groups", "maps"), [(4, 25), (1, 75)])
def test_no_bit_depends_on_what_the_workspace_held(groups, maps, monkeypatch, rng):
    """Near the density at which skipping begins to pay, a sample of leftovers would tip the choice."""
    conv, usual = Convolution(Window((3, 3), pad=(1, 1)), groups), library._workspace
    x, w = normal(rng, 2, 32 * groups, 16, 16), to_gpu(normal(rng, groups * maps, 32, 3, 3))

    def results(x, dy, leftover):
        monkeypatch.setattr(library, "_workspace", lambda size: usual(size).fill(leftover))
        dx = conv2dBackward(x, w, dy, conv, ConvAlgo.implicitGemm, dw=(dw := zeros(w.shape)))
        return [array.get().tobytes() for array in (conv2d(x, w, None, conv, ConvAlgo.implicitGemm)[0], dx, dw)]

    with onThreads(1):
        for density in np.arange(0.1, 0.8, 0.05):
            dy = normal(rng, 2, len(w), 16, 16)
            for pair in (thinned(x, density, rng), dy), (x, thinned(dy, density, rng)):
                assert results(*map(to_gpu, pair), 0) == results(*map(to_gpu, pair), 0x3F)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_what_is_not_finite_spreads_through_zeros_too(flips, spoilt, rng):
    sparse, dense = thinned(normal(rng, 256, 128), 0.1, rng), normal(rng, 128, 256)
    sparse[:, 70], dense[70, 200], sparse[5, 3] = 0, spoilt, np.nan
    with np.errstate(invalid="ignore"):
        product = (
            matmul(to_gpu(dense.T), to_gpu(sparse.T)).get().T if flips else matmul(to_gpu(sparse), to_gpu(dense)).get()
        )

    expected = np.zeros((256, 256), bool)
    expected[5], expected[:, 200] = True, True
    assert np.array_equal(np.isnan(product), expected)


@pytest.mark.parametrize("flips", [False, True])
def test_zeros_are_skipped_only_where_they_are_many(flips):
    """The order of the sums tells. A dense product adds each one to 2**24, which drops it; tiles sum theirs first."""
    if currentDevice() is not CPU or not tunedPathIsOn():
        pytest.skip("only the CPU's tuned kernels skip zeros")
    ones = to_gpu(np.ones((256, 256), np.float32))

    def excess(step):
        values = np.zeros((256, 256), np.float32)
        values[:, ::step], values[:, 0] = 1, 2**24
        with onThreads(1):
            product = matmul(ones, to_gpu(values.T)) if flips else matmul(to_gpu(values), ones)
        return product.get() - 2**24

    assert not excess(1).any()
    assert excess(8).min() >= 24
