"""Reading images and volumes at other positions: enlarging, and affine warps."""

import itertools
from collections.abc import Iterator

import numpy as np

from puzzle.core.array import Shape
from puzzle.kernels.indexing import sumRuns
from puzzle.kernels.portable import portable
from puzzle.kernels.sums import product, summed, sumType


@portable
def upsampleNearest(x: np.ndarray, scale: int) -> np.ndarray:
    for axis in reversed(range(2, x.ndim)):
        x = x.repeat(scale, axis)
    return x


@portable
def upsampleNearestBackward(dy: np.ndarray, scale: int) -> np.ndarray:
    offsets = itertools.product(range(scale), repeat=dy.ndim - 2)
    first, *others = (dy[:, :, *(slice(start, None, scale) for start in starts)] for starts in offsets)
    dx = first.astype(sumType(dy.dtype, scale ** (dy.ndim - 2)), order="K")
    for part in others:
        dx += part
    return dx.astype(dy.dtype, copy=False)


@portable
def upsampleLinear(x: np.ndarray, scale: int) -> np.ndarray:
    """Linear along each axis in turn, with the corners aligned."""
    for axis in reversed(range(2, x.ndim)):
        below, share = _sources(x, axis, x.shape[axis], scale)
        above = np.minimum(below + 1, x.shape[axis] - 1)
        x = x.take(below, axis) * (1 - share) + x.take(above, axis) * share
    return x


@portable
def upsampleLinearBackward(dy: np.ndarray, scale: int) -> np.ndarray:
    for axis in range(2, dy.ndim):
        size = dy.shape[axis] // scale
        below, share = _sources(dy, axis, size, scale)
        starts = np.searchsorted(below, np.arange(size, like=below))  # Every source is below some output.
        dy, passedOn = (sumRuns(dy * weight, starts, axis) for weight in (1 - share, share))
        dy.swapaxes(0, axis)[1:] += passedOn.swapaxes(0, axis)[:-1]
    return dy


def _sources(like: np.ndarray, axis: int, size: int, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output along an axis, the source at or below it, and the share of the next one."""
    span = max(size * scale - 1, 1)
    below, remainder = np.divmod(np.arange(size * scale, like=like) * (size - 1), span)
    return below, (remainder / span).astype(like.dtype).reshape(-1, *[1] * (like.ndim - axis - 1))


@portable
def warp(images: np.ndarray, theta: np.ndarray, size: Shape) -> np.ndarray:
    """Sample (N, C, H, W) bilinearly at theta (N, 2, 3) times (u, v, 1), over a grid of `size` from -1 to 1."""
    pixels = _pixelRows(images)
    corners = _corners(images.shape, theta, _grid(theta, size))
    samples = sum(pixels[index] * (across * down)[..., None] for index, across, down, _, _ in corners)
    return np.moveaxis(np.reshape(samples, (len(images), *size, images.shape[1])), 3, 1)


@portable
def warpBackward(images: np.ndarray, theta: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of the images and of theta."""
    count, maps, height, width = images.shape
    pixels, grid = _pixelRows(images), _grid(theta, dy.shape[2:])
    gradient = np.moveaxis(dy, 1, 3).reshape(count, len(grid), maps)
    dPixels = np.zeros_like(pixels, sumType(pixels.dtype, len(grid)), order="C")  # All may sample one pixel.
    dPlace = np.zeros_like(theta, shape=(count, 2, len(grid)))

    for index, across, down, acrossSlope, downSlope in _corners(images.shape, theta, grid):
        elements = index[..., None] * maps + np.arange(maps, like=index)
        shares = (gradient * (across * down)[..., None]).astype(dPixels.dtype, copy=False)
        np.add.at(dPixels.reshape(-1), elements.ravel(), shares.ravel())
        pull = summed(pixels[index] * gradient, 2)
        dPlace[:, 0] += pull * down * (acrossSlope * (width - 1) / 2)
        dPlace[:, 1] += pull * across * (downSlope * (height - 1) / 2)
    dImages = dPixels[:-1].astype(pixels.dtype, copy=False).reshape(count, height, width, maps)
    return np.moveaxis(dImages, 3, 1), product(dPlace, grid)


def _pixelRows(images: np.ndarray) -> np.ndarray:
    """(N * H * W + 1, C), ending in a row of zeros that stands for everything outside."""
    rows = np.moveaxis(images, 1, 3).reshape(-1, images.shape[1])
    return np.concatenate([rows, np.zeros_like(rows, shape=(1, images.shape[1]))])


def _grid(like: np.ndarray, size: Shape) -> np.ndarray:
    """(u, v, 1) for each output pixel. A lone row or column lies in the middle."""
    v, u = (np.arange(1 - count, count, 2, dtype=like.dtype, like=like) / max(count - 1, 1) for count in size)
    return np.stack(np.broadcast_arrays(u, v[:, None], np.ones_like(u)), axis=2).reshape(-1, 3)


def _corners(
    shape: Shape, theta: np.ndarray, grid: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int, int]]:
    """For each of a sample's four pixels: its row in `_pixelRows`, its weight on each axis, and their slopes."""
    count, _, height, width = shape
    places = theta @ grid.T
    x, y = (places[:, 0] + 1) * ((width - 1) / 2), (places[:, 1] + 1) * ((height - 1) / 2)
    left, top = np.floor(x), np.floor(y)
    firstPixels = np.arange(count, like=x)[:, None] * (height * width)

    for row, down, downSlope in ((top, 1 - (y - top), -1), (top + 1, y - top, 1)):
        for column, across, acrossSlope in ((left, 1 - (x - left), -1), (left + 1, x - left, 1)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = firstPixels + row.astype(np.int64) * width + column.astype(np.int64)
            yield np.where(inside, index, -1), across, down, acrossSlope, downSlope
