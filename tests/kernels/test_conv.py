from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from puzzle.backends.cpu import conv_search
from puzzle.backends.cpu.conv import chooseAlgorithm, workspaceBytes
from puzzle.errors import ArrayError
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels import ConvAlgo, allowWinograd
from puzzle.kernels.conv import NO_WINNER, POOL_WINDOW, Convolution, tuneConvolution
from puzzle.kernels.dispatch import SINGLE, tunedPathIsOn
from puzzle.kernels.weight_cache import WeightCache
from puzzle.kernels.window import Window
from puzzle.modules import Conv2D, MaxPool2D
from tests.helpers import (
    assertClose,
    chain,
    generators,
    laidOut,
    layouts,
    normal,
    numericGradient,
    onThreads,
    smallestInput,
    threadCounts,
)
from tests.kernels.support import conv2d, conv2dBackward

PLAIN = Window((3, 3), pad=(1, 1))


class Case(NamedTuple):
    shape: tuple
    outMaps: int
    conv: Convolution

    def draw(self, rng):
        filters = (self.outMaps, self.shape[1] // self.conv.groups, *self.conv.window.size)
        outShape = self.conv.outputShape(self.shape, self.outMaps)
        return normal(rng, *self.shape), normal(rng, *filters), normal(rng, self.outMaps), normal(rng, *outShape)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


windows = st.builds(Window, pairs(1, 5), pairs(1, 3), pairs(0, 4), pairs(1, 2))
winogradWindows = st.builds(
    Window, st.sampled_from([(3, 3), (5, 5)]), pad=pairs(0, 5), dilation=st.just((1, 1)) | pairs(1, 3)
)
tallWindows = st.builds(Window, pairs(2, 11), pairs(1, 4), pairs(0, 5), st.sampled_from([(1, 1), (1, 2)]))
farSteps = st.tuples(*[st.integers(1, 2) | st.integers(3, 30)] * 2)
mapCounts = st.integers(1, 20) | st.sampled_from([32, 48, 67, 130])


@st.composite
def cases(draw, windows, groups, maps, extra=14):
    conv = Convolution(draw(windows), draw(groups), draw(st.booleans()), draw(st.booleans()))
    least = smallestInput(conv.window, 1 + conv.pool)
    size = [max(1, side) + draw(st.integers(0, extra)) for side in least]
    return Case((draw(st.integers(1, 4)), conv.groups * draw(maps), *size), conv.groups * draw(maps), conv)


def wide(*arrays):
    return [to_gpu(np.asarray(array, np.float64)) for array in arrays]


def checkAgainstFloat64(case, algo, layout, threads, rng, momentum=0.5):
    x, w, bias, dy = case.draw(rng)
    conv, starts = case.conv, [normal(rng, *w.shape), normal(rng, *bias.shape)]
    dw, dbias = (to_gpu(start if momentum else start * np.nan) for start in starts)
    with onThreads(threads):
        operands = [laidOut(array, layout) for array in (x, w, dy)]
        y, mask = conv2d(*operands[:2], to_gpu(bias), conv, algo)
        dx = conv2dBackward(*operands, conv, algo, mask=mask, dw=dw, dbias=dbias, scale=2, momentum=momentum)
        dxAlone, dwAlone = conv2dBackward(*operands, conv, algo, mask=mask), zeros(w.shape)
        conv2dBackward(*operands, conv, algo, mask=mask, wantInput=False, dw=dwAlone)

    def close(actual, expected, terms):
        np.testing.assert_allclose(actual.get(), np.asarray(expected), rtol=1e-5, atol=3e-5 * terms**0.5)

    expected, _ = conv2d(*wide(x, w, bias), conv)
    close(y, expected, w[0].size)
    if conv.pool:  # Rounding may decide a tie either way, so the values at the winners are compared.
        unpooled, _ = conv2d(*wide(x, w, bias), replace(conv, relu=False, pool=False))
        none = np.full(y.shape, 0.0 if conv.relu else np.inf)
        close(y, np.choose(mask.get(), [*POOL_WINDOW.taps(unpooled.get()), none]), w[0].size)
    elif conv.relu:
        (mask,) = wide(mask)
    sums = wide(np.zeros(w.shape), np.zeros(bias.shape))
    expectedDx = conv2dBackward(*wide(x, w, dy), conv, mask=mask, dw=sums[0], dbias=sums[1])
    for actual in (dx, dxAlone):
        close(actual, expectedDx, w.size // x.shape[1])
    pixels = 16 * dy.size // case.outMaps
    close(dwAlone, sums[0], pixels)
    for actual, start, fresh in zip((dw, dbias), starts, sums, strict=True):
        close(actual, momentum * start + 2 * fresh.get(), pixels)


momenta = st.sampled_from([0.0, 1.0, 0.5])


@given(cases(windows, st.just(1), mapCounts), layouts, threadCounts, generators, momenta)
def test_implicit_gemm_agrees_with_the_portable_version(case, layout, threads, rng, momentum):
    checkAgainstFloat64(case, ConvAlgo.implicitGemm, layout, threads, rng, momentum)


@given(cases(windows, st.integers(2, 5), mapCounts, extra=6), layouts, threadCounts, generators)
def test_groups_agree_with_the_portable_version(case, layout, threads, rng):
    checkAgainstFloat64(case, None, layout, threads, rng)


@given(cases(windows, st.integers(2, 40) | st.just(300), st.just(1)), layouts, threadCounts, generators)
def test_depthwise_agrees_with_the_portable_version(case, layout, threads, rng):
    checkAgainstFloat64(case, None, layout, threads, rng)


@pytest.mark.parametrize("algo", [ConvAlgo.winograd, ConvAlgo.winogradStaged])
@given(cases(winogradWindows, st.just(1), mapCounts, extra=30), layouts, threadCounts, generators, momenta)
@pytest.mark.cpuOnly
def test_winograd_agrees_with_the_portable_version(algo, case, layout, threads, rng, momentum):
    assume(algo in case.conv.algorithms)
    checkAgainstFloat64(case, algo, layout, threads, rng, momentum)


@given(cases(windows | winogradWindows, st.integers(1, 2), mapCounts), layouts, threadCounts, generators)
def test_every_algorithm_adds_a_shortcut_before_the_relu(case, layout, threads, rng):
    assume(not case.conv.pool)
    x, w, bias, shortcut = case.draw(rng)
    total = conv2d(*wide(x, w, bias), Convolution(case.conv.window, case.conv.groups))[0].get() + shortcut

    for algo in case.conv.algorithms:
        with onThreads(threads):
            y, _ = conv2d(to_gpu(x), to_gpu(w), to_gpu(bias), case.conv, algo, shortcut=laidOut(shortcut, layout))
        expected = np.maximum(total, 0) if case.conv.relu else total
        np.testing.assert_allclose(y.get(), expected, rtol=1e-5, atol=3e-5 * w[0].size ** 0.5)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("algo", list(ConvAlgo))
@pytest.mark.parametrize(
    ("shape", "outMaps"), [((2, 24, 150, 131), 17), ((1, 300, 9, 9), 530), ((70, 16, 5, 6), 16), ((1, 270, 70, 70), 8)]
)
@pytest.mark.cpuOnly
def test_problems_of_many_blocks_agree_too(shape, outMaps, algo, threads, rng):
    checkAgainstFloat64(
        Case(shape, outMaps, Convolution(PLAIN, relu=True, pool=True)), algo, "contiguous", threads, rng
    )


@given(cases(windows, st.just(1), st.integers(3, 40), extra=40), layouts, threadCounts, generators, momenta)
def test_the_backward_pass_over_pooling_winners_agrees_too(case, layout, threads, rng, momentum):
    height, width = smallestInput(case.conv.window, 2)
    shape = (*case.shape[:2], max(height, case.shape[2]), max(width, case.shape[3]))
    pooled = Case(shape, case.outMaps, Convolution(case.conv.window, relu=case.conv.relu, pool=True))
    checkAgainstFloat64(pooled, ConvAlgo.implicitGemm, layout, threads, rng, momentum)


@given(
    cases(st.just(Window((1, 1))), st.just(1), mapCounts | st.just(300), 30), layouts, threadCounts, generators, momenta
)
def test_pointwise_filters_agree_too(case, layout, threads, rng, momentum):
    checkAgainstFloat64(case, None, layout, threads, rng, momentum)


@given(cases(winogradWindows, st.integers(2, 5), mapCounts), layouts, threadCounts, generators)
def test_groups_with_stride_one_agree_too(case, layout, threads, rng):
    checkAgainstFloat64(case, None, layout, threads, rng)


@pytest.mark.cpuOnly
@given(cases(tallWindows, st.just(1), mapCounts, extra=20), layouts, threadCounts, generators, momenta)
def test_winograd_by_rows_agrees_with_the_portable_version(case, layout, threads, rng, momentum):
    assume(ConvAlgo.winogradRows in case.conv.algorithms)
    checkAgainstFloat64(case, ConvAlgo.winogradRows, layout, threads, rng, momentum)


def test_groups_wider_than_a_slice_agree_too(rng):
    checkAgainstFloat64(Case((2, 6, 7, 7), 2 * 300, Convolution(PLAIN, groups=2)), None, "contiguous", 3, rng)


@given(cases(windows, st.integers(1, 3), st.integers(1, 3), extra=4), generators)
def test_the_portable_version_is_the_definition(case, rng):
    x, w, bias, _ = (array.astype(float) for array in case.draw(rng))
    window, groups = case.conv.window, case.conv.groups
    expected = np.zeros((len(x), case.outMaps, *window.outputSize(x.shape[2:])))
    for n, k, row, column in np.ndindex(expected.shape):
        for c, i, j in np.ndindex(w.shape[1:]):
            top = row * window.stride[0] - window.pad[0] + i * window.dilation[0]
            left = column * window.stride[1] - window.pad[1] + j * window.dilation[1]
            if 0 <= top < x.shape[2] and 0 <= left < x.shape[3]:
                expected[n, k, row, column] += w[k, c, i, j] * x[n, k // (len(w) // groups) * w.shape[1] + c, top, left]

    assertClose(conv2d(*wide(x, w, bias), Convolution(window, groups))[0], expected + bias[:, None, None], 1e-12)


@pytest.mark.parametrize(("relu", "pool"), [(False, False), (True, False), (False, True), (True, True)])
def test_portable_gradients_match_finite_differences(relu, pool, rng):
    conv = Convolution(Window((2, 3), (2, 1), (1, 2), (1, 2)), 2, relu, pool)
    *operands, dy = Case((2, 4, 5, 4), 2, conv).draw(rng)
    dw, dbias = wide(*operands[1:])
    dx = conv2dBackward(*wide(*operands[:2], dy), conv, mask=conv2d(*wide(*operands), conv)[1], dw=dw, dbias=dbias)

    for index, gradient in enumerate((dx, dw, dbias)):

        def loss(moved, index=index):
            return np.sum(dy * conv2d(*wide(*operands[:index], moved, *operands[index + 1 :]), conv)[0].get())

        assertClose(gradient, numericGradient(loss, operands[index]), 1e-7)


@pytest.mark.parametrize("algo", list(ConvAlgo))
def test_fused_pooling_takes_the_first_tie_and_keeps_nan(algo, eitherPath):
    x, w, conv = zeros((2, 1, 4, 4)), zeros((2, 1, 3, 3)), Convolution(PLAIN, relu=True, pool=True)
    x[1, 0, 1, 1] = np.nan
    y, winners = conv2d(x, w, to_gpu(np.float32([4, -4])), conv, algo)

    assert y.get()[0].tolist() == [[[4, 4], [4, 4]], [[0, 0], [0, 0]]]
    assert winners.get()[0, :, 0, 0].tolist() == [0, NO_WINNER]
    assert np.isnan(y.get()[1, :, 0, 0]).all()


@pytest.mark.parametrize("algo", list(ConvAlgo))
def test_results_repeat_bit_for_bit(algo, rng):
    case = Case((5, 32, 20, 20), 32, Convolution(PLAIN))
    x, w, bias, dy = map(to_gpu, case.draw(rng))

    def run():
        dw, dbias = zeros(w.shape), zeros(bias.shape)
        dx = conv2dBackward(x, w, dy, case.conv, algo, dw=dw, dbias=dbias)
        return b"".join(array.get().tobytes() for array in (conv2d(x, w, bias, case.conv, algo)[0], dx, dw, dbias))

    with onThreads(4):
        assert len({run() for _ in range(10)}) == 1


@pytest.mark.cpuOnly
def test_the_search_keeps_to_the_memory_limit():
    shape, conv = (4, 64, 16, 16), Convolution(PLAIN)
    fastest = tuneConvolution(shape, (64, 64, 3, 3), conv, SINGLE, memlimit=0, caches=False)
    for backward, algo in zip((False, True), fastest, strict=True):
        needs = {other: workspaceBytes(shape, 64, conv, other, backward) for other in ConvAlgo}
        assert needs[algo] == min(needs.values())


@pytest.mark.parametrize(
    ("shape", "outMaps", "window", "expected"),
    [
        ((64, 16, 10, 10), 32, Window((5, 5)), ConvAlgo.implicitGemm),
        ((64, 32, 14, 14), 32, Window((5, 5), pad=(2, 2)), ConvAlgo.implicitGemm),
        ((64, 3, 32, 32), 32, Window((5, 5), pad=(2, 2)), ConvAlgo.implicitGemm),
        ((64, 32, 14, 14), 64, Window((5, 5), pad=(2, 2)), ConvAlgo.implicitGemm),
        ((64, 64, 14, 14), 128, Window((5, 5), pad=(2, 2)), ConvAlgo.winograd),
        ((64, 16, 32, 32), 16, PLAIN, ConvAlgo.winograd),
        ((64, 3, 28, 28), 16, Window((9, 9)), ConvAlgo.winogradRows),
    ],
)
@pytest.mark.cpuOnly
def test_after_a_pooling_only_the_winners_are_visited_if_that_is_less_work(shape, outMaps, window, expected):
    with onThreads(2):
        assert chooseAlgorithm(shape, outMaps, Convolution(window, pool=True), backward=True) == expected
        assert chooseAlgorithm(shape, outMaps, Convolution(window), backward=True) != ConvAlgo.implicitGemm


@pytest.mark.cpuOnly
def test_a_net_times_each_convolution_once_with_the_pooling_that_it_takes_in(monkeypatch):
    timed = []
    monkeypatch.setattr(conv_search, "_search", lambda *problem: timed.append(problem[2].pool) or (None, None))
    chain(chain(Conv2D(2, 4, 5)), MaxPool2D(), Conv2D(4, 4, 3)).optimizeForShape((2, 2, 12, 12))

    assert timed == [True, False]


def test_winograd_is_refused_for_other_geometries():
    with pytest.raises(ArrayError, match="must be one of implicitGemm, winogradRows here, got winograd"):
        conv2d(zeros((1, 1, 6, 6)), zeros((1, 1, 3, 5)), None, Convolution(Window((3, 5))), ConvAlgo.winograd)


@pytest.mark.cpuOnly
@pytest.mark.parametrize(("size", "reached"), [(3, 16), (5, 36)])
def test_without_winograd_a_nan_reaches_only_the_windows_that_hold_it(size, reached):
    x, w, conv = zeros((1, 1, 20, 20)), zeros((1, 1, size, size)).fill(1), Convolution(Window((size, size)))
    x[0, 0, 7, 7] = np.nan

    def count():
        return np.isnan(conv2d(x, w, None, conv, ConvAlgo.winograd)[0].get()).sum()

    assert size * size <= count() <= reached
    try:
        allowWinograd(False)
        assert count() == size * size
        assert tuneConvolution(x.shape, w.shape, conv, SINGLE, None, False) == (None, None)
    finally:
        allowWinograd()


@given(cases(windows | winogradWindows, st.integers(1, 2), mapCounts), st.data(), generators)
def test_cached_filters_give_the_same_bits(case, data, rng):
    (x, w, bias, _), cache = map(to_gpu, case.draw(rng)), WeightCache()
    for _ in range(3):
        algo, rows = data.draw(st.sampled_from(case.conv.algorithms)), data.draw(st.integers(1, len(x)))
        cached, plain = (conv2d(x[:rows], w, bias, case.conv, algo, kept)[0].get() for kept in (cache, None))
        np.testing.assert_array_equal(cached, plain)


@pytest.mark.cpuOnly
def test_cached_filters_follow_a_change_of_geometry(rng):
    x, w, cache = normal(rng, 1, 3, 20, 20), normal(rng, 5, 3, 9, 9), WeightCache()
    operands = to_gpu(x), to_gpu(w), None
    for stride in (2, 1, 3):
        conv = Convolution(Window((9, 9), (stride, stride)))
        assertClose(conv2d(*operands, conv, ConvAlgo.winogradRows, cache)[0], conv2d(*wide(x, w), None, conv)[0], 1e-4)


@pytest.mark.cpuOnly
@pytest.mark.parametrize("far", [{"dilation": (30000, 30000)}, {"stride": (30000, 30000)}])
def test_depthwise_windows_far_into_the_padding_take_little_memory(far, rng):
    if not tunedPathIsOn():
        pytest.skip("the portable version pads its input")
    near = dict.fromkeys(far, (9, 9))
    convs = [Convolution(Window((3, 3), pad=pad, **how), 4) for how in (near, far) for pad in how.values()]
    x, w, bias, dy = map(to_gpu, Case((2, 4, 3, 3), 4, convs[0]).draw(rng))

    results = [(conv2d(x, w, bias, conv)[0], conv2dBackward(x, w, dy, conv)) for conv in convs]

    for expected, actual in zip(*results, strict=True):
        assertClose(actual, expected)


@given(cases(st.builds(Window, pairs(1, 3), farSteps, pairs(0, 30), farSteps), st.just(3), st.just(1), 3), generators)
def test_depthwise_with_long_steps_agrees(case, rng):
    checkAgainstFloat64(case, None, "contiguous", 2, rng)


wideWindows = st.builds(Window, pairs(1, 13), pairs(1, 4), pairs(0, 7), pairs(1, 2))


@given(cases(wideWindows, st.integers(2, 40), st.just(1), extra=9), st.sampled_from([1, 3, 32]), generators)
def test_depthwise_filters_of_many_taps_agree(case, threads, rng):
    checkAgainstFloat64(case._replace(conv=replace(case.conv, pool=False)), None, "contiguous", threads, rng)


@pytest.mark.parametrize("step", [1, -1], ids=["line", "column"])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_along_one_long_axis_agrees(step, stride, rng):
    window = Window(*(pair[::step] for pair in [(1, 7), (1, stride), (0, 3)]))
    checkAgainstFloat64(Case((2, 19, *(1, 2503)[::step]), 19, Convolution(window, 19)), None, "contiguous", 2, rng)


def test_depthwise_bands_that_lie_wholly_in_the_padding_agree(rng):
    checkAgainstFloat64(
        Case((1, 3, 2, 600), 3, Convolution(Window((3, 3), pad=(20, 1)), 3)), None, "contiguous", 2, rng
    )


@given(cases(windows, st.just(1), st.integers(17, 150), extra=5), generators)
def test_more_threads_than_pixels_share_out_the_maps(case, rng):
    checkAgainstFloat64(case, ConvAlgo.implicitGemm, "contiguous", 32, rng)
