"""Bindings of src/pool.c."""

import ctypes
from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, source, structure
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, Shape
from puzzle.core.recording import launch
from puzzle.kernels.layout import channelsLast, emptyChannelsLast
from puzzle.kernels.pool import MASK_TYPE
from puzzle.kernels.window import Window

Pool = structure(
    "images maps inH inW outH outW sizeH sizeW strideH strideW padH padW includePad threads", "in out mask"
)


def poolMaxima(x: GPUArray, window: Window, outShape: Shape) -> tuple[GPUArray, GPUArray]:
    y, mask = emptyChannelsLast(outShape, FLOAT), emptyChannelsLast(outShape, MASK_TYPE)
    _run(native().poolForward, channelsLast(x), y, mask, window)
    return y, mask


def spreadMaxima(dy: GPUArray, mask: GPUArray, window: Window, inShape: Shape) -> GPUArray:
    dx = emptyChannelsLast(inShape, FLOAT)
    _run(native().poolBackward, dx, channelsLast(dy), channelsLast(mask), window)
    return dx


def poolMeans(x: GPUArray, window: Window, outShape: Shape, includePad: bool) -> GPUArray:
    y = emptyChannelsLast(outShape, FLOAT)
    _run(native().poolForward, channelsLast(x), y, None, window, includePad)
    return y


def spreadMeans(dy: GPUArray, window: Window, inShape: Shape, includePad: bool) -> GPUArray:
    dx = emptyChannelsLast(inShape, FLOAT)
    _run(native().poolBackward, dx, channelsLast(dy), None, window, includePad)
    return dx


def _run(
    kernel: Any, images: GPUArray, pooled: GPUArray, mask: GPUArray | None, window: Window, includePad: bool = False
) -> None:
    sizes = (*images.shape, *pooled.shape[2:], *window.size, *window.stride, *window.pad, includePad, threadCount())
    launch(kernel, ctypes.byref(Pool(*sizes, source(images), source(pooled), source(mask))))
