"""Reading maps on another grid: resampling each axis by a table, and affine warps."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, Shape, upload
from puzzle.errors import ArrayError
from puzzle.kernels.checks import floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.indexing import sumRuns
from puzzle.kernels.layout import emptyChannelsLast
from puzzle.kernels.portable import portable
from puzzle.kernels.sums import LONGEST_RUN, summed, sumType


class Taps:
    """A sparse matrix of `shape` (out, in), by rows: output `targets[k]` gets `weights[k]` times input `sources[k]`."""

    def __init__(self, shape: Shape, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(targets, kind="stable")
        order = order[weights[order] != 0]  # Zero times an infinity would be NaN.
        self.shape, self.targets, self.sources, self.weights = shape, targets[order], sources[order], weights[order]
        self.starts = np.searchsorted(self.targets, np.arange(shape[0] + 1))  # Each output's first tap, and the end.
        self.most = int(np.diff(self.starts).max(initial=0))
        self.singleWeights = self.weights.astype(np.float32)
        self._uploaded: dict[object, list[GPUArray]] = {}  # Kept here, as a CUDA graph may point to them.

    @functools.cached_property
    def adjoint(self) -> "Taps":
        return Taps(self.shape[::-1], self.sources, self.targets, self.weights)

    def appliedTo(self, x: np.ndarray, axis: int, device: object) -> np.ndarray:
        """For the arrays of that device. The result is C-contiguous."""
        if device not in self._uploaded:
            filled = np.unique(self.targets)
            tables = self.sources, self.weights, self.starts[filled], filled
            self._uploaded[device] = [upload(table, table.dtype) for table in tables]
        sources, weights, starts, filled = map(readable, self._uploaded[device])
        terms = x.take(sources, axis)
        terms *= weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
        sums = terms if self.most == 1 else sumRuns(terms, starts, axis)
        if len(filled) == self.shape[0]:
            return sums
        result = np.zeros_like(x, order="C", shape=(*x.shape[:axis], self.shape[0], *x.shape[axis + 1 :]))
        result.swapaxes(0, axis)[filled] = sums.swapaxes(0, axis)
        return result


@functools.lru_cache(maxsize=64)  # Few, since those of long lines are large.
def tapsOf(mode: str, coordinates: str, size: int, outSize: int, scale: float | None = None) -> Taps:
    """The `mode` is "nearest", "linear" or "mean". A `scale` spaces the outputs in place of outSize / size."""
    targets, shape = np.arange(outSize), (outSize, size)
    if mode == "nearest":
        return Taps(shape, targets, _nearest(coordinates, size, outSize, scale), np.ones(outSize))
    if mode == "mean":
        firsts = targets * size // outSize
        counts = -(-(targets + 1) * size // outSize) - firsts
        sources = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
        return Taps(shape, targets.repeat(counts), sources, 1 / counts.repeat(counts))

    if coordinates == "alignCorners" or outSize == size:  # As in PyTorch, no scale moves an axis that keeps its size.
        places = targets * (size - 1) / max(outSize - 1, 1)
    else:
        shift = 0.5 * (coordinates == "halfPixel")
        places = ((targets + shift) / scale if scale else (targets + shift) * size / outSize) - shift
    below, share = np.divmod(places.clip(0, size - 1), 1)
    sources = np.concatenate([below, below + 1]).astype(np.int64)  # One beyond the end has no weight, and is dropped.
    return Taps(shape, np.tile(targets, 2), sources, np.concatenate([1 - share, share]))


def _nearest(coordinates: str, size: int, outSize: int, scale: float | None) -> np.ndarray:
    """Many outputs lie just between two inputs. Rounding as PyTorch does, in float32, gives them its choice."""
    targets = np.arange(outSize)
    if coordinates == "alignCorners":
        span = max(outSize - 1, 1)
        return (targets * (size - 1) + span // 2) // span
    if scale and scale % 1 == 0:
        return targets // int(scale)
    step = np.float32(1 / scale) if scale else np.float32(size) / np.float32(outSize)
    places = (targets.astype(np.float32) + 0.5 * (coordinates == "halfPixel")) * step
    return np.minimum(places.astype(np.int64), size - 1)


def resample(x: GPUArray, axes: Sequence[Taps]) -> GPUArray:
    """Multiply each axis of the maps of (N, C, ...) by its matrix."""
    floatType("resample", x)
    if x.shape[2:] != (sizes := tuple(taps.shape[1] for taps in axes)) or not 1 <= len(axes) <= 3:
        raise ArrayError(f"resample: expected maps of {sizes}, over one to three axes, got shape {x.shape}")
    return resampleMaps(x, axes, (*x.shape[:2], *(taps.shape[0] for taps in axes)))


@Tunable
def resampleMaps(x: GPUArray, axes: Sequence[Taps], outShape: Shape) -> GPUArray:
    result = emptyChannelsLast(outShape, x.dtype)
    if result.size:
        isLong = max(taps.most for taps in axes) > LONGEST_RUN
        values = np.moveaxis(readable(x), 1, -1).astype(np.float64 if isLong else x.dtype, copy=False)
        for axis, taps in enumerate(axes, 1):
            values = taps.appliedTo(values, axis, x.device)
        writable(result)[...] = np.moveaxis(values, -1, 1)
    return result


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
    return np.moveaxis(dImages, 3, 1), summed(dPlace[:, :, None] * grid.T, 3)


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
    places = (theta[:, :, None] * grid).sum(axis=3)  # A CUDA graph could not hold CuPy's matmul.
    x, y = (places[:, 0] + 1) * ((width - 1) / 2), (places[:, 1] + 1) * ((height - 1) / 2)
    left, top = np.floor(x), np.floor(y)
    firstPixels = np.arange(count, like=x)[:, None] * (height * width)

    for row, down, downSlope in ((top, 1 - (y - top), -1), (top + 1, y - top, 1)):
        for column, across, acrossSlope in ((left, 1 - (x - left), -1), (left + 1, x - left, 1)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = firstPixels + row.astype(np.int64) * width + column.astype(np.int64)
            yield np.where(inside, index, -1), across, down, acrossSlope, downSlope
