"""Arrays on the current device, and the functions that make them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from puzzle.core.array import GPUArray, to_gpu
from puzzle.core.exchange import asarray
from puzzle.core.pool import MemoryPool, memoryPool
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.kernels.rearrange import concatenate, split, tile
from puzzle.timing import timeKernel

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

__all__ = [
    "GPUArray",
    "RandomGenerator",
    "asarray",
    "concatenate",
    "empty",
    "globalRng",
    "memoryPool",
    "split",
    "tile",
    "timeKernel",
    "to_gpu",
    "zeros",
]


def empty(shape: int | Iterable[int], dtype: DTypeLike = np.float32, allocator: MemoryPool | None = None) -> GPUArray:
    """Return a C-contiguous array whose values are whatever the memory held."""
    return GPUArray(shape, dtype, allocator)


def zeros(shape: int | Iterable[int], dtype: DTypeLike = np.float32, allocator: MemoryPool | None = None) -> GPUArray:
    """Return a C-contiguous array of zeros."""
    return GPUArray(shape, dtype, allocator).fill(0)
