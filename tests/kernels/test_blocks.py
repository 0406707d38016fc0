"""Kernels that do a whole layer, or several, against their portable versions in float64."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from puzzle.gpuarray import empty, to_gpu
from puzzle.kernels.conv import ConvBackward, ConvForward, Convolution
from puzzle.kernels.norm import Clamp, Norm, batchMoments, batchNorm, batchNormBackward
from puzzle.kernels.recurrent import SWEEPS, RnnLayout
from puzzle.kernels.window import Window
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, threadCounts

sizes = st.integers(1, 20) | st.sampled_from([32, 64, 67, 128, 130, 200])
clamps = st.sampled_from([None, Clamp(), Clamp(slope=0.1), Clamp(-0.5, 0.75), Clamp(smooth=True)])


def assertAgreesWithFloat64(run, threads, tolerance=2e-5):
    with onThreads(threads):
        tuned = run(np.float32)
    for actual, expected in zip(tuned, run(np.float64), strict=True):
        scale = max(1, np.abs(np.asarray(expected)).max())  # Some sums cancel to nothing.
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=0, atol=tolerance * scale)


@given(sizes, st.integers(2, 90), clamps, st.tuples(*[st.booleans()] * 3), layouts, threadCounts, generators)
def test_batch_norm_with_its_neighbours(maps, height, clamp, flags, layout, threads, rng):
    hasShortcut, measured, isSpare = flags
    hasShortcut &= clamp is None or not clamp.smooth
    arrays, perMap = normal(rng, 3, 2, maps, height, 3), normal(rng, 2, maps)

    def run(dtype):
        x, shortcut, dy = (laidOut(array.astype(dtype), layout) for array in arrays)
        mean, variance = batchMoments(x)
        operands = mean, to_gpu((variance.get() + dtype(0.1)) ** -0.5), *map(to_gpu, perMap.astype(dtype)), clamp
        norm = Norm(*operands, measured, hasShortcut)
        y = batchNorm(x, norm, shortcut if hasShortcut else None)
        gradients = batchNormBackward(x, y if hasShortcut else None, dy, norm, isSpare)
        assertClose(x, arrays[0], 0)
        if not isSpare:
            assertClose(dy, arrays[2], 0)
        return [y, *(gradient for gradient in gradients if gradient is not None)]

    assertAgreesWithFloat64(run, threads)


@given(st.sampled_from(list(SWEEPS)), st.integers(1, 4), sizes, sizes, st.booleans(), threadCounts, generators)
def test_recurrent_sweeps(mode, steps, count, hsize, reverse, threads, rng):
    layout = RnnLayout(3, hsize, 1, 1, mode)
    arrays = normal(rng, steps, count, 3), normal(rng, layout.size) / hsize**0.5, normal(rng, steps, count, hsize)

    def run(dtype):
        x, w, dy = (to_gpu(array.astype(dtype)) for array in arrays)
        sweep, dw, dx = SWEEPS[mode](x, layout.stacked(w)[0], reverse, (), None), empty(w.shape, dtype), x.copy()
        sweep.backward(dy, (), layout.stacked(dw)[0], dx)
        return sweep.output, dw, dx

    assertAgreesWithFloat64(run, threads)


@given(st.integers(16, 40), sizes, st.integers(3, 9), st.integers(1, 2), st.booleans(), threadCounts, generators)
def test_long_lines(inMaps, outMaps, size, stride, relu, threads, rng):
    """Most of these are stood upright, for Winograd's algorithm."""
    conv = Convolution(Window((size,), (stride,), (int(rng.integers(size + 1)),), (1,)), relu=relu)
    arrays = normal(rng, 2, inMaps, 1111), normal(rng, outMaps, inMaps, 1, size)
    arrays += (normal(rng, *conv.outputShape(arrays[0].shape, outMaps)),)

    def run(dtype):
        x, w, dy = (to_gpu(array.astype(dtype)) for array in arrays)
        y, dw = ConvForward(x, w, None, conv).run()[0], empty(w.shape, dtype)
        return y, ConvBackward(x, w, dy, conv, mask=dy[:, :, None, ::-1], dw=dw).run(), dw

    assertAgreesWithFloat64(run, threads)
