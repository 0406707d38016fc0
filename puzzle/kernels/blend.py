"""Adding a fresh gradient or statistic to a running one."""

import numpy as np

from puzzle.core.array import GPUArray, checkPlaced, copyInto, readable, writable
from puzzle.kernels.repeating import repeatable


def blendInto(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    """out = momentum * out + scale * fresh. With no momentum `out` is not read, as it may hold NaN."""
    if scale == 1 and not momentum and isinstance(fresh, GPUArray) and fresh.dtype == out.dtype:
        checkPlaced(out)
        checkPlaced(fresh)
        copyInto(out, fresh.reshape(out.shape))
    else:
        _blend(out, fresh, scale, momentum)


@repeatable
def _blend(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    update, values = (readable(fresh) if isinstance(fresh, GPUArray) else fresh).reshape(out.shape), writable(out)
    values[...] = momentum * values + scale * update if momentum else scale * update
