"""Convolution and max pooling on the toolkit's kernels, with their adjoints as rows, for higher derivatives."""

import math

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.kernels import pool
from puzzle.kernels.conv import ConvBackward, ConvForward, Convolution, convInputGradient
from puzzle.kernels.portable import portable
from puzzle.ops.algebra.graph import Form, Node, Row, define
from puzzle.ops.algebra.structure import withShape


def _convolvedForm(x: Node, w: Node, conv: Convolution) -> Form:
    if x.ndim != 4 or x.shape[1] != w.shape[1]:
        raise ValueError("expected images (N, C, H, W) and filters (K, C, rows, columns)")
    return (x.shape[0], w.shape[0], *conv.window.outputSize(x.shape[2:])), x.dtype


def _filterGradient(x: GPUArray, dy: GPUArray, conv: Convolution, shape: Shape) -> GPUArray:
    dw, unread = (allocate(shape, x.dtype).fill(0) for _ in range(2))
    ConvBackward(x, unread, dy, conv, wantInput=False, dw=dw).run()
    return dw


# The three are one form, linear in the images, the filters and the output's gradient.
convolve: Row = define(
    "conv2d",
    _convolvedForm,
    lambda x, w, conv: ConvForward(x, w, None, conv).run()[0],
    lambda g, y, x, w, conv: byImages(g, w, conv=conv, shape=x.shape),
    lambda g, y, x, w, conv: byFilters(x, g, conv=conv, shape=w.shape),
)
byImages: Row = define(
    "conv2d_by_images",
    withShape,
    lambda dy, w, conv, shape: convInputGradient(dy, w, shape, conv, None),
    lambda g, y, dy, w, conv, shape: convolve(g, w, conv=conv),
    lambda g, y, dy, w, conv, shape: byFilters(g, dy, conv=conv, shape=w.shape),
)
byFilters: Row = define(
    "conv2d_by_filters",
    withShape,
    _filterGradient,
    lambda g, y, x, dy, conv, shape: byImages(dy, g, conv=conv, shape=x.shape),
    lambda g, y, x, dy, conv, shape: convolve(x, g, conv=conv),
)


@portable
def _atWinners(x: np.ndarray, winners: np.ndarray) -> np.ndarray:
    planes, places = (array.reshape(*x.shape[:2], math.prod(array.shape[2:])) for array in (x, winners))
    return np.take_along_axis(planes, places, axis=2).reshape(winners.shape)


poolWinners = define(
    "pool_winners",
    lambda x, window: (pool.pooledShape(x.shape, window), pool.MASK_TYPE),
    lambda x, window: pool.pool(x, window, "max")[1],
)
atWinners: Row = define(
    "at_winners",
    lambda x, winners, window: (winners.shape, x.dtype),
    lambda x, winners, window: _atWinners(x, winners),
    lambda g, y, x, winners, window: toWinners(g, winners, window=window, shape=x.shape),
)
toWinners: Row = define(
    "to_winners",
    withShape,
    lambda dy, winners, window, shape: pool.poolBackward(dy, shape, window, "max", winners),
    lambda g, y, dy, winners, window, shape: atWinners(g, winners, window=window),
)
