"""Adding a fresh gradient or statistic to a running one."""

import numpy as np

from puzzle.device.array import GPUArray, readable, writable


def blendInto(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    """out = momentum * out + scale * fresh. With no momentum `out` is not read, as it may hold NaN."""
    update, values = (readable(fresh) if isinstance(fresh, GPUArray) else fresh).reshape(out.shape), writable(out)
    if scale == 1 and not momentum and update.dtype == values.dtype:
        values[...] = update
        return
    with np.errstate(all="ignore"):
        values[...] = momentum * values + scale * update if momentum else scale * update
