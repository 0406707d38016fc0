"""Random numbers on the device, from the counter-based generator Philox4x32-10."""

import math
import operator
import os
from contextvars import ContextVar
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.errors import ArrayError, PuzzleError
from puzzle.kernels.checks import floatType
from puzzle.kernels.dispatch import Tunable

WORD = np.dtype(np.uint32)
LOW_BITS = 0xFFFFFFFF
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
BLOCK_BYTES = 16
BLOCKS_ABREAST = 32  # As in src/philox.c, whose first block must be a multiple of it.


class Part(NamedTuple):
    """The samples that one process takes of a batch of `total`. Unless it `counts`, they only keep it in step."""

    first: int
    size: int
    total: int
    counts: bool = True

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.size)


# While it is set, a draw for some samples gives them what the draw for the whole batch would.
partOfBatch = ContextVar[Part | None]("partOfBatch", default=None)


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
            given = getattr(array, "dtype", type(array))
            raise ArrayError(f"fillInteger: expected a GPUArray of integers, got {given}")
        array.set(drawIntegers(self._key, self._nextDraw(), array.shape, array.dtype))

    def fillUniform(self, array: GPUArray, low: float = 0.0, high: float = 1.0) -> None:
        """Fill a float array, in logical order, with values spread evenly from `low` to `high`."""
        dtype = floatType("fillUniform", array)
        array.set(low + (high - low) * self._fractions(array.shape, _batchAxisOf(array.shape), dtype))

    def fillNormal(self, array: GPUArray, mean: float = 0.0, sigma: float = 1.0) -> None:
        """Fill a float array, in logical order, from a normal distribution."""
        dtype = floatType("fillNormal", array)
        axis = _batchAxisOf(array.shape) + 1
        radius, turn = self._fractions((2, *array.shape), axis, dtype)  # The method of Box and Muller.
        array.set(mean + sigma * np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn))

    def _fractions(self, shape: Shape, batchAxis: int, dtype: np.dtype) -> np.ndarray:
        """From 0 up to 1, with 24 bits whatever the type, so that a seed gives one noise in every precision."""
        words = drawIntegers(self._key, self._nextDraw(), shape, WORD, batchAxis)
        return (readable(words) >> 8).astype(np.promote_types(dtype, np.float32)) * 2.0**-24

    def _nextDraw(self) -> int:
        self._draws += 1
        return self._draws - 1


def drawIntegers(
    key: int, draw: GPUArray | int, shape: Shape, dtype: np.dtype, batchAxis: int | None = None
) -> GPUArray:
    """A generator's draw of that number. Each sample of the batch may take several places along `batchAxis`."""
    axis, part = _batchAxisOf(shape) if batchAxis is None else batchAxis, partOfBatch.get()
    if part is None or axis >= len(shape) or shape[axis] % part.size:
        return _values(key, draw, 0, shape, dtype)
    if math.prod(shape[:axis]) == 1:
        return _values(key, draw, math.prod(shape) * dtype.itemsize // part.size * part.first, shape, dtype)
    places = shape[axis] // part.size
    whole = _values(key, draw, 0, (*shape[:axis], places * part.total, *shape[axis + 1 :]), dtype)
    return whole[(slice(None),) * axis + (slice(places * part.first, places * part.span.stop),)].copy()


def drawWords(key: int, draw: GPUArray | int, firstWord: int, shape: Shape) -> GPUArray:
    return _values(key, draw, firstWord * WORD.itemsize, shape, WORD)


def _values(key: int, draw: GPUArray | int, firstByte: int, shape: Shape, dtype: np.dtype) -> GPUArray:
    groups, skipped = divmod(firstByte, BLOCKS_ABREAST * BLOCK_BYTES)
    first, size = skipped // dtype.itemsize, math.prod(shape)
    words = allocate((-(-(skipped + size * dtype.itemsize) // WORD.itemsize),), WORD)
    philox(words, key, draw, groups * BLOCKS_ABREAST)
    return words.view(dtype)[first : first + size].reshape(shape)


def _batchAxisOf(shape: Shape) -> int:
    """A guess. If it is wrong, the ranks still draw apart, but no longer as one process would."""
    part = partOfBatch.get()
    return shape.index(part.size) if part is not None and part.size in shape else 0


globalRng = RandomGenerator()


@Tunable
def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    """Words 4b to 4b + 3 are the output for the counter (firstBlock + b, stream), each half with its low word first."""
    out, stream = writable(words), int(float(stream)) if isinstance(stream, GPUArray) else stream
    blocks: np.ndarray = np.arange(-(-words.size // 4), dtype=np.uint64, like=out) + firstBlock
    c0, c1 = blocks & LOW_BITS, blocks >> 32
    c2, c3 = np.full_like(blocks, stream & LOW_BITS), np.full_like(blocks, stream >> 32)
    k0, k1 = key & LOW_BITS, key >> 32
    for _ in range(10):
        p0, p1 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & LOW_BITS, (p0 >> 32) ^ c3 ^ k1, p0 & LOW_BITS
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW_BITS, (k1 + KEY_STEPS[1]) & LOW_BITS
    out[...] = np.stack([c0, c1, c2, c3], axis=1).ravel()[: words.size]
