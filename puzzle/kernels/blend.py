"""Adding a fresh gradient or statistic to a running one."""

import numpy as np

from puzzle.device.array import GPUArray, readable, writable


@np.errstate(all="ignore")
def blendInto(out: GPUArray, fresh: GPUArray | np.ndarray, scale: float, momentum: float) -> None:
    """out = momentum * out + scale * fresh. With no momentum `out` is not read, as it may hold NaN."""
    update = scale * (readable(fresh) if isinstance(fresh, GPUArray) else fresh).reshape(out.shape)
    values = writable(out)
    values[...] = momentum * values + update if momentum else update
