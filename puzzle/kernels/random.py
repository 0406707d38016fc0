"""Random numbers on the device, from the counter-based generator Philox4x32-10."""

import operator
import os
from typing import Any, SupportsIndex

import numpy as np

from puzzle.device.array import GPUArray, Shape, allocate, readable, writable
from puzzle.errors import ArrayError, PuzzleError
from puzzle.kernels.checks import floatType
from puzzle.kernels.dispatch import tunable

WORD = np.dtype(np.uint32)
LOW_BITS = 0xFFFFFFFF
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class RandomGenerator:
    """Element i of draw number d is a function of (seed, d, i) alone, whatever the device or thread count."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A copied or unpickled module goes on using the global generator, rather than a clone of it."""
        return "globalRng" if self is globalRng else super().__reduce_ex__(protocol)

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`, or from the system's entropy."""
        key = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
        if not 0 <= key < 1 << 64:
            raise PuzzleError(f"a seed must be from 0 to 2**64 - 1, got {seed}")
        self._key = key
        self._draws = 0

    def fillInteger(self, array: GPUArray) -> None:
        """Fill an integer array, in logical order, with values spread evenly over its type's range."""
        if not isinstance(array, GPUArray) or array.dtype.kind not in "iu":
            raise ArrayError(
                f"fillInteger: expected a GPUArray of integers, got {getattr(array, 'dtype', type(array))}"
            )
        words = allocate((-(-array.nbytes // WORD.itemsize),), WORD)
        draw, self._draws = self._draws, self._draws + 1
        philox(words, self._key, draw)
        array.set(words.view(array.dtype)[: array.size].reshape(array.shape))

    def fillUniform(self, array: GPUArray, low: float = 0.0, high: float = 1.0) -> None:
        """Fill a float array, in logical order, with values spread evenly from `low` to `high`."""
        dtype = floatType("fillUniform", array)
        array.set(low + (high - low) * self._fractions(array.shape, dtype))

    def fillNormal(self, array: GPUArray, mean: float = 0.0, sigma: float = 1.0) -> None:
        """Fill a float array, in logical order, from a normal distribution."""
        dtype = floatType("fillNormal", array)
        radius, turn = self._fractions((2, *array.shape), dtype)  # The method of Box and Muller.
        array.set(mean + sigma * np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn))

    def _fractions(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """From 0 up to 1, with 24 bits whatever the type, so that a seed gives one noise in every precision."""
        words = allocate(shape, WORD)
        self.fillInteger(words)
        return (readable(words) >> 8).astype(np.promote_types(dtype, np.float32)) * 2.0**-24


globalRng = RandomGenerator()


@tunable
def philox(words: GPUArray, key: int, stream: int) -> None:
    """Words 4b to 4b + 3 are the output for the counter (b, stream), each half with its low word first."""
    out = writable(words)
    blocks: np.ndarray = np.arange(-(-words.size // 4), dtype=np.uint64, like=out)
    c0, c1 = blocks & LOW_BITS, blocks >> 32
    c2, c3 = np.full_like(blocks, stream & LOW_BITS), np.full_like(blocks, stream >> 32)
    k0, k1 = key & LOW_BITS, key >> 32
    for _ in range(10):
        p0, p1 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & LOW_BITS, (p0 >> 32) ^ c3 ^ k1, p0 & LOW_BITS
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW_BITS, (k1 + KEY_STEPS[1]) & LOW_BITS
    out[...] = np.stack([c0, c1, c2, c3], axis=1).ravel()[: words.size]
