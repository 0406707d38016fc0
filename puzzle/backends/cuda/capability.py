"""What the current GPU's tensor cores can do."""

import functools

import cupy

from puzzle.core.devices import Device, currentDevice

AMPERE = 80


def bfloat16Obstacle() -> str | None:
    """Why the current GPU cannot multiply in bfloat16, in words that follow "because"; None if it can."""
    if (level := computeCapability(currentDevice())) < AMPERE:
        return f"this GPU's compute capability is {level / 10}, and bfloat16 needs 8.0 (Ampere) or later"
    return None


@functools.cache
def computeCapability(device: Device) -> int:
    """Of the current GPU, which is given as the key of the cache. Such as 75 or 90."""
    return int(cupy.cuda.Device().compute_capability)
