"""Moving elements without arithmetic: joining, cutting and padding; and the sums that reverse them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape, allocate, basicIndex
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect
from puzzle.kernels.dispatch import SINGLE, Tunable
from puzzle.kernels.layout import copied, copyStrided, emptyLike, fill

Margins = Sequence[tuple[int, int]]  # (before, after) for each of the last axes.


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


def paddedShape(shape: Shape, margins: Margins) -> Shape:
    kept = len(shape) - len(margins)
    return *shape[:kept], *(size + sum(pair) for size, pair in zip(shape[kept:], margins, strict=True))


def pad(x: GPUArray, margins: Margins, value: float | None = 0.0) -> GPUArray:
    """With margins of that value, or with None of a mirror image."""
    padded = emptyLike(x, x.dtype, paddedShape(x.shape, margins))
    copyStrided(_interior(padded, margins), x)
    for margin, mirrored in _marginsOf(padded, margins):
        with np.errstate(all="ignore"):
            copyStrided(margin, mirrored) if value is None else fill(margin, value)
    return padded


def unpad(padded: GPUArray, margins: Margins, mirrors: bool = False) -> GPUArray:
    """A copy without the margins. If they are `mirrors`, they are first added to what they show, in `padded` itself."""
    for margin, mirrored in reversed(_marginsOf(padded, margins)) if mirrors else ():
        copyStrided(mirrored, margin, adds=True)
    return copied(_interior(padded, margins))


def _interior(padded: GPUArray, margins: Margins) -> GPUArray:
    return padded[..., *[slice(before, -after or None) for before, after in margins]]


def _marginsOf(padded: GPUArray, margins: Margins) -> list[tuple[GPUArray, GPUArray]]:
    """Views of each margin, and of what a mirror would show there. That of a later axis takes in the corners."""
    views = []
    for place, (before, after) in enumerate(margins):
        part, later = _interior(padded, margins[place + 1 :]), [slice(None)] * (len(margins) - place - 1)
        for side, width in (part, before), (part[..., ::-1, *later], after):
            views += [(side[..., :width, *later], side[..., 2 * width : width : -1, *later])] * (width > 0)
    return views


class Piece(NamedTuple):
    """Values that stand at some `place` in an array of zeros of that `shape`, as the gradient of a slice does."""

    values: GPUArray
    place: tuple[Any, ...]  # An index of integers, slices, None and at most one ellipsis.
    shape: Shape


def assembled(pieces: Sequence[Piece], onto: GPUArray | None = None) -> GPUArray:
    """The sum of pieces of one shape and type. They may be added `onto` an array, which is then the result."""
    values, _, shape = pieces[0]
    copies = 0  # How many of the pieces meet nothing that is there already.
    if onto is None:
        onto = emptyLike(values, values.dtype, shape) if values.ndim == len(shape) else allocate(shape, values.dtype)
        copies = len(pieces)
        if not _coverOnce(pieces):
            onto, copies = fill(onto, 0), 1
    for place, piece in enumerate(pieces):
        copyStrided(onto[piece.place], piece.values, adds=place >= copies)
    return onto


def _coverOnce(pieces: Sequence[Piece]) -> bool:
    """As the parts of a split do. It is tried on an array that has only the axes that some piece cuts."""
    shape = pieces[0].shape
    if sum(piece.values.size for piece in pieces) != math.prod(shape):
        return False
    cuts = [_partForEachAxis(piece.place, len(shape)) for piece in pieces]
    areWhole = [all(part == slice(None) for part in parts) for parts in zip(*cuts, strict=True)]
    covered = np.zeros([1 if isWhole else size for isWhole, size in zip(areWhole, shape, strict=True)], bool)
    for cut in cuts:
        covered[cut] = True
    return bool(covered.all())


def _partForEachAxis(index: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    parts = [part for part in basicIndex(index) if part is not None]
    place = parts.index(...)
    return *parts[:place], *[slice(None)] * (ndim + 1 - len(parts)), *parts[place + 1 :]
