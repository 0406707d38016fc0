"""Sums of the device's own arrays that do not drift.

Each term of a running float32 sum is rounded at the size of the total, so a million equal terms come out 1% off.
Short sums stay in float32, which is quicker, and long ones are taken in float64.
"""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from puzzle.core.array import Shape

LONGEST_RUN = 1024  # That many equal terms are within 2e-5 of their sum.
DEEPEST_PRODUCT = 4096  # BLAS keeps several sums for each result.


def sumType(dtype: np.dtype, terms: int) -> np.dtype:
    """The type in which to add up that many floats, one after another."""
    return np.promote_types(dtype, np.float32 if terms <= LONGEST_RUN else np.float64)


def summed(x: np.ndarray, axes: int | Shape, keepdims: bool = False) -> np.ndarray:
    """As `x.sum`, in any layout. Floats keep their type, and are rounded to it at the end."""
    axes = tuple([normalize_axis_index(axis, x.ndim) for axis in (axes if isinstance(axes, tuple) else [axes])])
    isShort = math.prod([x.shape[axis] for axis in axes]) <= LONGEST_RUN
    if x.dtype != np.float16 and (isShort or x.dtype != np.float32 or _isPairwise(x, axes)):
        return x.sum(axes, keepdims=keepdims)

    sums = x
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):  # An image is then two short sums.
        sums = sums.sum(axis, sumType(sums.dtype, x.shape[axis]), keepdims=True)
    shape = sums.shape if keepdims else tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return sums.reshape(shape).astype(x.dtype, copy=False)


def _isPairwise(x: np.ndarray, axes: Shape) -> bool:
    """NumPy adds by halves along what is innermost in memory."""
    return x.flags.c_contiguous and min(axes) == x.ndim - len(axes)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, for matrices or stacks of them."""
    if a.shape[-1] <= DEEPEST_PRODUCT:
        return a @ b
    runs = (slice(start, start + DEEPEST_PRODUCT) for start in range(0, a.shape[-1], DEEPEST_PRODUCT))
    sums = sum((a[..., run] @ b[..., run, :]).astype(np.float64) for run in runs)
    return sums.astype(np.result_type(a.dtype, b.dtype))  # type: ignore[union-attr]
