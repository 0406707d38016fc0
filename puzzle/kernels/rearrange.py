"""Moving elements without arithmetic: joining, cutting and padding; and the sums that reverse them."""

import itertools
from collections.abc import Sequence

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect
from puzzle.kernels.dispatch import SINGLE, Tunable
from puzzle.kernels.layout import emptyLike
from puzzle.kernels.portable import portable

Margins = Sequence[tuple[int, int]]  # (before, after) for each axis from 2 on.


def axisIndex(axis: int, ndim: int) -> int:
    """An axis as counted from the front."""
    if not -ndim <= axis < ndim:
        raise ArrayError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def withSize(shape: Shape, axis: int, size: int) -> Shape:
    axis = axisIndex(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def joinedShape(shapes: Sequence[Shape], axis: int) -> Shape:
    if len({withSize(shape, axis, 0) for shape in shapes}) != 1:
        raise ArrayError(f"expected shapes that differ only along axis {axis}, got {list(shapes)}")
    return withSize(shapes[0], axis, sum(shape[axis] for shape in shapes))


def splitShapes(shape: Shape, sizes: Sequence[int], axis: int) -> list[Shape]:
    if shape[axisIndex(axis, len(shape))] != sum(sizes) or min(sizes, default=0) < 0:
        raise ArrayError(f"expected {sum(sizes)} along axis {axis}, to cut it into {tuple(sizes)}, got shape {shape}")
    return [withSize(shape, axis, size) for size in sizes]


def concatenate(arrays: Sequence[GPUArray], axis: int, out: GPUArray | None = None) -> GPUArray:
    """Join arrays of one type along an axis."""
    shape = joinedShape([array.shape for array in arrays], axis)
    if out is None:
        out = emptyLike(arrays[0], arrays[0].dtype, shape)
    for array in arrays:
        expect("concatenate", "each array", array, array.shape, arrays[0].dtype)
    expect("concatenate", "out", out, shape, arrays[0].dtype)
    _copyParts(out, arrays, axisIndex(axis, out.ndim), False)
    return out


def split(array: GPUArray, sizes: Sequence[int], axis: int) -> list[GPUArray]:
    """Cut an array along an axis into copies of the given sizes."""
    parts = [emptyLike(array, array.dtype, shape) for shape in splitShapes(array.shape, sizes, axis)]
    _copyParts(array, parts, axisIndex(axis, array.ndim), True)
    return parts


def _copyParts(whole: GPUArray, parts: Sequence[GPUArray], axis: int, splits: bool) -> None:
    """Copying needs no arithmetic, so float16 is not widened for it."""
    version = joinOrSplit if whole.dtype == SINGLE else joinOrSplit.portable
    version(whole, parts, axis, splits)


@Tunable
def joinOrSplit(whole: GPUArray, parts: Sequence[GPUArray], axis: int, splits: bool) -> None:
    if not splits:
        np.concatenate([readable(part) for part in parts], axis, out=writable(whole))
        return
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))[:-1]
    for part, values in zip(parts, np.split(readable(whole), ends, axis), strict=True):
        writable(part)[...] = values


def tile(array: GPUArray, times: int, axis: int) -> GPUArray:
    """Repeat the whole array along an axis."""
    return concatenate([array] * times, axis)


def interior(padded: GPUArray, margins: Margins) -> GPUArray:
    """The view without the margins."""
    parts = [slice(before, size - after) for (before, after), size in zip(margins, padded.shape[2:], strict=True)]
    return padded[:, :, *parts]


def paddedShape(shape: Shape, margins: Margins) -> Shape:
    return (*shape[:2], *(size + before + after for (before, after), size in zip(margins, shape[2:], strict=True)))


@np.errstate(all="ignore")
def padConstant(x: GPUArray, margins: Margins, value: float = 0.0) -> GPUArray:
    padded = emptyLike(x, x.dtype, paddedShape(x.shape, margins)).fill(value)
    interior(padded, margins).set(x)
    return padded


def unpad(padded: GPUArray, margins: Margins) -> GPUArray:
    """A copy without the margins."""
    inner = interior(padded, margins)
    result = emptyLike(padded, padded.dtype, inner.shape)
    result.set(inner)
    return result


@portable
def padReflect(x: np.ndarray, margins: Margins) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), *margins], mode="reflect")


@portable
def padReflectBackward(dy: np.ndarray, margins: Margins) -> np.ndarray:
    for axis, (before, after) in enumerate(margins, 2):
        whole, size = dy.swapaxes(0, axis), dy.shape[axis] - before - after
        inner = whole[before : before + size].copy(order="K")
        inner[1 : before + 1] += whole[:before][::-1]
        inner[size - 1 - after : size - 1] += whole[before + size :][::-1]
        dy = inner.swapaxes(0, axis)
    return dy
