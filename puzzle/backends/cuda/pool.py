"""Bindings of src/pool.cu."""

from puzzle.backends.cuda.launch import kernel
from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.layout import channelsLast, emptyChannelsLast
from puzzle.kernels.pool import MASK_TYPE
from puzzle.kernels.window import Window


def poolMaxima(x: GPUArray, window: Window, outShape: Shape) -> tuple[GPUArray, GPUArray]:
    mask = emptyChannelsLast(outShape, MASK_TYPE)
    return _run("poolForward", x, outShape, mask, window), mask


def spreadMaxima(dy: GPUArray, mask: GPUArray, window: Window, inShape: Shape) -> GPUArray:
    return _run("poolBackward", dy, inShape, channelsLast(mask), window)


def poolMeans(x: GPUArray, window: Window, outShape: Shape, includePad: bool) -> GPUArray:
    return _run("poolForward", x, outShape, None, window, includePad)


def spreadMeans(dy: GPUArray, window: Window, inShape: Shape, includePad: bool) -> GPUArray:
    return _run("poolBackward", dy, inShape, None, window, includePad)


def _run(
    name: str, given: GPUArray, shape: Shape, mask: GPUArray | None, window: Window, includePad: bool = False
) -> GPUArray:
    result = emptyChannelsLast(shape, given.dtype)
    images, pooled = (given, result) if name == "poolForward" else (result, given)
    geometry = (*images.shape[2:], *pooled.shape[2:], *window.size, *window.stride, *window.pad)
    kernel("pool", name).overPacks(result.size, shape[1], channelsLast(given), result, mask, geometry, includePad)
    return result
