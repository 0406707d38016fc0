"""Products in bfloat16, against float64 on operands that were rounded beforehand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.gpuarray import empty, to_gpu
from puzzle.kernels import ConvAlgo
from puzzle.kernels.conv import Convolution
from puzzle.kernels.dispatch import bfloat16Products
from puzzle.kernels.matrix import matmul
from puzzle.kernels.recurrent import SWEEPS, RnnLayout
from puzzle.kernels.window import Window
from tests.helpers import assertClose, generators, normal, onThreads, threadCounts
from tests.kernels.support import conv2d, conv2dBackward, needBfloat16
from tests.kernels.test_blocks import sizes
from tests.kernels.test_conv import Case, cases, mapCounts, smallestInput, windows
from tests.kernels.test_tokens import bothPasses

pytestmark = pytest.mark.cpuOnly

longSizes = sizes | st.sampled_from([255, 257, 600, 1100])


@pytest.fixture(autouse=True, scope="module")
def available():
    needBfloat16()


def rounded(values):
    """To eight significant bits, with ties away from zero."""
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.trunc(fraction * 256 + np.copysign(0.5, fraction)), exponent - 8)


@given(longSizes, longSizes, longSizes, st.tuples(*[st.booleans()] * 4), threadCounts, generators)
def test_a_product_is_that_of_the_rounded_matrices(rows, columns, depth, flags, threads, rng):
    transposeA, transposeB, accumulates, relu = flags
    a, b, c = normal(rng, 16 + rows % 300, depth), normal(rng, depth, columns), normal(rng, 16 + rows % 300, columns)
    bias, beta = normal(rng, columns), 0.5 * accumulates
    operands = to_gpu(a.T.copy() if transposeA else a), to_gpu(b.T.copy() if transposeB else b), to_gpu(c)
    with onThreads(threads), bfloat16Products():
        out = matmul(*operands, transposeA=transposeA, transposeB=transposeB, beta=beta, bias=to_gpu(bias), relu=relu)
    expected = rounded(a) @ rounded(b) + beta * c + bias
    np.testing.assert_allclose(out.get(), np.maximum(expected, 0) if relu else expected, rtol=0, atol=1e-5 * depth**0.5)


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000])
def test_nan_and_infinity_reach_their_own_row_and_no_other(bits):
    a = np.ones((16, 5), np.float32)
    a.view(np.uint32)[3, 2] = bits
    with bfloat16Products():
        out = matmul(to_gpu(a), to_gpu(np.ones((5, 3), np.float32))).get()
    np.testing.assert_array_equal(out[3], np.inf if bits == 0x7F800000 else np.nan)
    np.testing.assert_array_equal(np.delete(out, 3, axis=0), 5)


def test_a_few_rows_stay_in_float32(rng):
    a, b = to_gpu(normal(rng, 4, 50)), to_gpu(normal(rng, 50, 30))
    with bfloat16Products():
        out = matmul(a, b)
    assertClose(out, matmul(a, b), 0)


def checkConvolution(case, threads, rng):
    arrays, conv = case.draw(rng), case.conv

    def run(x, w, bias, dy, algo):
        x, w, bias, dy = map(to_gpu, (x, w, bias, dy))
        dw = empty(w.shape, w.dtype)
        return conv2d(x, w, bias, conv, algo)[0], conv2dBackward(x, w, dy, conv, algo, dw=dw), dw

    with onThreads(threads), bfloat16Products():
        results = run(*arrays, ConvAlgo.implicitGemm)
    x, w, bias, dy = arrays
    for actual, expected in zip(
        results, run(rounded(x), rounded(w), bias.astype(float), rounded(dy), None), strict=True
    ):
        assertClose(actual, expected, 3e-5)


@given(cases(windows, st.integers(1, 3), mapCounts.map(lambda maps: maps + 1)), threadCounts, generators)
def test_a_convolution_is_that_of_the_rounded_operands(case, threads, rng):
    checkConvolution(case._replace(conv=Convolution(case.conv.window, case.conv.groups)), threads, rng)


@pytest.mark.parametrize("maps", [24, 520])
def test_pointwise_convolutions_round_too(maps, rng):
    checkConvolution(Case((2, maps, 9, 7), maps, Convolution(Window((1, 1)))), 2, rng)


@given(windows, st.integers(1, 2), st.integers(0, 7), generators)
def test_a_pooled_convolution_of_few_maps_is_that_of_the_rounded_operands(window, maps, extra, rng):
    """Its pixels come in squares, so their offsets do not rise."""
    conv, (height, width) = Convolution(window, pool=True), smallestInput(window, 2)
    x, w = normal(rng, 3, maps, max(height, 1) + 3, max(width, 1) + extra), normal(rng, 5, maps, *window.size)
    with bfloat16Products():
        y, _ = conv2d(to_gpu(x), to_gpu(w), None, conv, ConvAlgo.implicitGemm)

    assertClose(y, conv2d(to_gpu(rounded(x)), to_gpu(rounded(w)), None, conv, None)[0], 3e-5)


def assertDiffersByRoundingAlone(run, threads):
    with onThreads(threads), bfloat16Products():
        results = run(np.float32)
    for actual, expected in zip(results, run(np.float64), strict=True):
        assert 1e-5 < np.linalg.norm(actual.get() - expected.get()) / np.linalg.norm(expected.get()) < 2e-2


@given(sizes, sizes, sizes, st.booleans(), threadCounts, generators)
def test_attention_rounds(queries, keys, size, causal, threads, rng):
    (q, dy), (k, v) = normal(rng, 2, 2, 15 + queries, 2 * size), normal(rng, 2, 2, 7 + keys, 2 * size)
    assertDiffersByRoundingAlone(bothPasses((q, k, v, dy), 2, causal), threads)


@given(st.sampled_from(list(SWEEPS)), sizes, sizes, threadCounts, generators)
def test_recurrence_rounds(mode, count, hsize, threads, rng):
    layout = RnnLayout(3, 3 + hsize, 1, 1, mode)
    arrays = normal(rng, 3, 15 + count, 3), normal(rng, layout.size) / (3 + hsize) ** 0.5

    def run(dtype):
        x, w = (to_gpu(array.astype(dtype)) for array in arrays)
        return [SWEEPS[mode](x, layout.stacked(w)[0], False, (), None).output]

    assertDiffersByRoundingAlone(run, threads)
