"""The machine's peak arithmetic and bandwidth, measured with none of either side's kernels."""

import ctypes
import functools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from puzzle.backends.cpu.library import compiler

TRIES = 8
STREAMED_FLOATS = 1 << 26  # In each of two arrays, which then fit no cache.


@functools.cache
def multiplyAdd() -> Callable[[int], int]:
    with tempfile.TemporaryDirectory() as folder:
        compiler().buildLibrary([Path(__file__).with_suffix(".c")], Path(folder, "peaks.so"))
        function = ctypes.CDLL(f"{folder}/peaks.so").multiplyAdd
    function.restype, function.argtypes = ctypes.c_long, [ctypes.c_long]
    return function


def bestRate(work: Callable[[int], int], threads: int) -> float:
    """`work` is given its thread's number, releases the GIL, and returns how much it did."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def operationsPerSecond(threads: int) -> float:
    loop = multiplyAdd()
    return bestRate(lambda _: loop(10_000_000), threads)


def bytesPerSecond(threads: int) -> float:
    """Of a += b, which is two reads and a write."""
    a, b = np.ones((2, threads, STREAMED_FLOATS // threads), np.float32)
    return bestRate(lambda thread: 3 * np.add(a[thread], b[thread], out=a[thread]).nbytes, threads)
