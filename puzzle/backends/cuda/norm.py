"""Batch normalisation on src/columns.cu."""

from puzzle.backends.cuda.columns import sumChunks
from puzzle.backends.cuda.launch import kernel
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast


def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    x, maps = channelsLast(x), x.shape[1]
    rough, rows = allocate((maps,), SINGLE), x.size // maps
    kernel("columns", "sampleMeans").byWarp(maps, x, rows, rough)
    parts = sumChunks(x, None, rough, rough)
    kernel("columns", "finishMoments").byWarp(maps, parts, len(parts), rough, rows, mean, variance)


def normalize(x: GPUArray, *perMap: GPUArray) -> GPUArray:
    y = emptyChannelsLast(x.shape, x.dtype)
    kernel("columns", "normalize").overPacks(x.size, x.shape[1], channelsLast(x), *map(contiguous, perMap), y)
    return y


def sumGradients(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> None:
    parts = sumChunks(channelsLast(dy), channelsLast(x), None, contiguous(mean))
    kernel("columns", "finishGradients").byWarp(x.shape[1], parts, len(parts), 1, contiguous(invStd), dscale, dbias)


def normalizeBackward(x: GPUArray, dy: GPUArray, *perMap: GPUArray) -> GPUArray:
    dx, operands = emptyChannelsLast(x.shape, x.dtype), (channelsLast(x), channelsLast(dy), *map(contiguous, perMap))
    kernel("columns", "normalizeBackward").overPacks(x.size, x.shape[1], *operands, x.shape[1] / x.size, dx)
    return dx
