"""Pooling over one, two or three axes, on the two-dimensional kernels.

A volume is pooled within each depth, and then across the depths.
"""

import math

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels.layout import asImages, fromImages
from puzzle.kernels.pool import avgPool2d, avgPool2dBackward, maxPool2d, maxPool2dBackward
from puzzle.kernels.window import WindowND


def maxPool(x: GPUArray, window: WindowND) -> tuple[GPUArray, GPUArray, GPUArray | None]:
    """Return the maxima, the mask within each image, and for volumes the mask across the depths."""
    shapes = _Shapes(x.shape, window)
    y, mask = maxPool2d(asImages(x), window.plane)
    if window.depth is None:
        return fromImages(y, shapes.output), mask, None
    y, depthMask = maxPool2d(shapes.asColumns(y), window.depth)
    return y.reshape(shapes.output), mask, depthMask


def maxPoolBackward(
    dy: GPUArray, mask: GPUArray, depthMask: GPUArray | None, shape: Shape, window: WindowND
) -> GPUArray:
    shapes = _Shapes(shape, window)
    if window.depth is not None and depthMask is not None:
        dy = maxPool2dBackward(dy.reshape(depthMask.shape), depthMask, shapes.columns, window.depth)
        dy = dy.reshape(shapes.between)
    return fromImages(maxPool2dBackward(asImages(dy), mask, shapes.images, window.plane), shape)


def avgPool(x: GPUArray, window: WindowND, includePad: bool) -> GPUArray:
    shapes = _Shapes(x.shape, window)
    y = avgPool2d(asImages(x), window.plane, includePad)
    if window.depth is None:
        return fromImages(y, shapes.output)
    return avgPool2d(shapes.asColumns(y), window.depth, includePad).reshape(shapes.output)


def avgPoolBackward(dy: GPUArray, shape: Shape, window: WindowND, includePad: bool) -> GPUArray:
    shapes = _Shapes(shape, window)
    if window.depth is not None:
        dy = avgPool2dBackward(dy.reshape(*dy.shape[:3], shapes.columns[3]), shapes.columns, window.depth, includePad)
        dy = dy.reshape(shapes.between)
    return fromImages(avgPool2dBackward(asImages(dy), shapes.images, window.plane, includePad), shape)


class _Shapes:
    """`between` is a volume after the first pooling, and `columns` the same with one axis for its pixels."""

    def __init__(self, shape: Shape, window: WindowND) -> None:
        self.output = (*shape[:2], *window.outputSize(shape[2:]))
        self.images = (shape[0] * math.prod(shape[2:-2]), shape[1], *(1, *shape[2:])[-2:])
        self.between = (*shape[:3], *self.output[3:])
        self.columns = (*shape[:3], math.prod(self.output[3:]))

    def asColumns(self, images: GPUArray) -> GPUArray:
        return fromImages(images, self.between).reshape(self.columns)
