"""The copies in bfloat16 that tensor cores are given. They exist only around a library's call."""

import functools

import cupy
import numpy as np

from puzzle.backends.cuda.launch import kernel
from puzzle.core.array import GPUArray
from puzzle.core.devices import Device, currentDevice
from puzzle.kernels.dispatch import SINGLE, inBfloat16
from puzzle.kernels.layout import emptyLike

BFLOAT16 = np.dtype(np.uint16)  # Its bits, since NumPy has no such type.
AMPERE = 80


def bfloat16Obstacle() -> str | None:
    """Why the current GPU cannot multiply in bfloat16, in words that follow "because"; None if it can."""
    if (level := _capabilityOf(currentDevice())) < AMPERE:
        return f"this GPU's compute capability is {level / 10}, and bfloat16 needs 8.0 (Ampere) or later"
    return None


def operandType(dtype: np.dtype) -> np.dtype:
    """That in which a product takes arrays of this type."""
    return BFLOAT16 if dtype == SINGLE and inBfloat16.get() and bfloat16Obstacle() is None else dtype


def converted(array: GPUArray, dtype: np.dtype) -> GPUArray:
    """A dense array itself if it has this type; else a copy in its layout, from float32 to bfloat16 or back."""
    if array.dtype == dtype:
        return array
    copy = emptyLike(array, dtype)
    kernel("bfloat16", "narrow" if dtype == BFLOAT16 else "widen").overPacks(array.size, array.size, array, copy)
    return copy


@functools.cache
def _capabilityOf(device: Device) -> int:
    """Such as 75 or 90. The device is the current one."""
    return int(cupy.cuda.Device().compute_capability)
