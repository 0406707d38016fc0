import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.gpuarray import RandomGenerator, empty
from puzzle.kernels import portableKernels
from puzzle.kernels.random import philox
from tests.helpers import laidOut, onThreads, threadCounts


def test_philox_gives_the_published_answer(eitherPath):
    words = empty(4, np.uint32)
    philox(words, 0, 0)

    assert words.get().tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's first known answer.


@given(st.integers(1, 300) | st.just(40_001), st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1), threadCounts)
def test_draws_depend_on_neither_path_nor_threads(count, key, stream, threads):
    tuned, portable = empty(count, np.uint32), empty(count, np.uint32)
    with onThreads(threads):
        philox(tuned, key, stream)
    with portableKernels():
        philox(portable, key, stream)

    assert np.array_equal(tuned.get(), portable.get())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int64])
def test_draws_follow_the_logical_order_and_differ_in_turn(dtype):
    plain, permuted = (laidOut(np.zeros((3, 3, 3, 3), dtype), layout) for layout in ("contiguous", "channelsLast"))
    generator = RandomGenerator(7)
    generator.fillInteger(plain)
    RandomGenerator(7).fillInteger(permuted)
    assert np.array_equal(plain.get(), permuted.get())

    generator.fillInteger(plain)
    assert np.mean(plain.get() == permuted.get()) < 0.1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_follow_their_distributions(dtype):
    uniform, gaussian, generator = empty(100_000, dtype), empty(100_000, dtype), RandomGenerator(7)
    generator.fillUniform(uniform, -1, 3)
    generator.fillNormal(gaussian, 5, 2)
    shares = [0.025, 0.159, 0.5, 0.841, 0.975]

    np.testing.assert_allclose(np.quantile(uniform.get().astype(float), [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.02)
    np.testing.assert_allclose(np.quantile(gaussian.get().astype(float), shares), [1.08, 3, 5, 7, 8.92], atol=0.05)
