"""Two-dimensional convolution (cross-correlation), with the bias, ReLU and pooling that may be fused to it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, Shape, allocate, readable, to_gpu, writable
from puzzle.errors import ArrayError
from puzzle.kernels.blend import blendInto
from puzzle.kernels.checks import expect, expectOutput, expectPerMap, floatType
from puzzle.kernels.dispatch import tunable
from puzzle.kernels.sums import product
from puzzle.kernels.weight_cache import WeightCache
from puzzle.kernels.window import Window

NO_WINNER = 4  # As in cpu/src/conv.h.
POOL_WINDOW = Window((2, 2), (2, 2))
WINNER_TYPE = np.dtype(np.uint8)
MOST_PADDED_ELEMENTS = 1 << 40  # Keeps the sizes that native code computes far from overflow.
COLUMN_ELEMENTS = 1 << 22  # The portable version unfolds about this many elements at a time.


class ConvAlgo(StrEnum):
    """The tuned algorithms. All but the first take one group only.

    `winograd` and `winogradStaged` take 3x3 and 5x5 filters with stride 1. `winogradRows` takes those filters that
    are tall enough for their stride to gain by it.
    """

    implicitGemm = "implicitGemm"
    winograd = "winograd"  # Each thread takes tiles through all stages: for small filter banks.
    winogradStaged = "winogradStaged"  # The threads share each stage: for large ones.
    winogradRows = "winogradRows"  # Transforms down the image only: for few maps, large filters and strides.


@dataclass(frozen=True)
class Convolution:
    """A convolution's geometry, and what follows it: `relu`, and `pool` for a 2x2, stride 2 maximum."""

    window: Window
    groups: int = 1
    relu: bool = False
    pool: bool = False

    @functools.cached_property
    def algorithms(self) -> tuple[ConvAlgo, ...]:
        window, found = self.window, [ConvAlgo.implicitGemm]
        tiles = window.size in ((3, 3), (5, 5)) and window.stride == (1, 1)
        if self.groups == 1 and tiles and not (self.pool and window.dilation != (1, 1)):
            found += ConvAlgo.winograd, ConvAlgo.winogradStaged
        if self.groups == 1 and window.dilation[0] == 1 and 2 * self.bands <= window.size[0]:
            found.append(ConvAlgo.winogradRows)
        return tuple(found)

    @property
    def bands(self) -> int:
        """How many sets of three rows, a stride apart, cover a filter."""
        size, stride = self.window.size[0], self.window.stride[0]
        return sum(len(range(phase, size, 3 * stride)) for phase in range(min(size, stride)))

    @functools.lru_cache(maxsize=1024)  # noqa: B019  It is a value, and every pass asks.
    def outputShape(self, shape: Shape, outMaps: int) -> Shape:
        size = self.window.outputSize(shape[2], shape[3])
        return (shape[0], outMaps, *(POOL_WINDOW.outputSize(*size) if self.pool else size))


def allowWinograd(allowed: bool = True) -> None:
    """Let convolutions use Winograd's algorithm, which is faster but rounds more and spreads a NaN further.

    It is on at first and holds for the whole process. While it is off, a layer's own choice gives way too.
    """
    settings.winograd = bool(allowed)


def conv2d(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    conv: Convolution,
    algo: ConvAlgo | None = None,
    cache: WeightCache | None = None,
) -> tuple[GPUArray, GPUArray | None]:
    """Return the output for x (N, C, H, W) and w (K, C / groups, *size), and the trace that backward needs.

    The trace is the pooling windows' winners if `conv.pool`, else the output if `conv.relu`, else None.
    A `cache` keeps the filters as the algorithm needs them, for the next call.
    """
    _check("conv2d", x, w, conv, algo)
    if bias is not None:
        expectPerMap("conv2d", "bias", bias, w.shape[0], x.dtype)
    y, winners = convolve(x, w, bias, conv, algo, cache)
    return y, winners if conv.pool else y if conv.relu else None


def conv2dOnto(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    shortcut: GPUArray,
    conv: Convolution,
    algo: ConvAlgo | None = None,
    cache: WeightCache | None = None,
) -> GPUArray:
    """The output of `conv2d` with a shortcut added before the ReLU."""
    if conv.pool:
        raise ArrayError("conv2d: a shortcut cannot be fused with pooling")
    expect("conv2d", "shortcut", shortcut, _check("conv2d", x, w, conv, algo), x.dtype)
    if bias is not None:
        expectPerMap("conv2d", "bias", bias, w.shape[0], x.dtype)
    return convolveOnto(x, w, bias, shortcut, conv, algo, cache)


def conv2dBackward(
    x: GPUArray,
    w: GPUArray,
    dy: GPUArray,
    conv: Convolution,
    algo: ConvAlgo | None = None,
    *,
    trace: GPUArray | None = None,
    wantInput: bool = True,
    dw: GPUArray | None = None,
    dbias: GPUArray | None = None,
    scale: float = 1.0,
    momentum: float = 0.0,
) -> GPUArray | None:
    """Return the gradient of x if `wantInput`, and set dw and dbias to momentum * old + scale * gradient."""
    name = "conv2dBackward"
    shape = _check(name, x, w, conv, algo)
    expect(name, "dy", dy, shape, x.dtype)
    if conv.pool or conv.relu:
        expect(name, "trace", trace, shape, WINNER_TYPE if conv.pool else x.dtype)
    if dbias is not None:
        dw = allocate(w.shape, x.dtype).fill(0) if dw is None else dw  # The kernels compute the two together.
        expectPerMap(name, "dbias", dbias, w.shape[0], x.dtype)
        expectOutput(name, "dbias", dbias, x, w, dy, trace, dw)
    if dw is not None:
        expect(name, "dw", dw, w.shape, x.dtype)
        expectOutput(name, "dw", dw, x, w, dy, trace)
    return convolveBackward(x, w, dy, trace, conv, algo, bool(wantInput), dw, dbias, scale, momentum)


def _check(operation: str, x: GPUArray, w: GPUArray, conv: Convolution, algo: ConvAlgo | None) -> Shape:
    dtype = floatType(operation, x, 4)
    floatType(operation, w, 4)
    inMaps, outMaps, groups = x.shape[1], w.shape[0], conv.groups
    if min(groups, inMaps, outMaps) < 1 or inMaps % groups or outMaps % groups:
        raise ArrayError(f"{operation}: {inMaps} input and {outMaps} output maps do not divide into {groups} groups")
    expect(operation, "w", w, (outMaps, inMaps // groups, *conv.window.size), dtype)
    if algo is not None and algo not in conv.algorithms:
        raise ArrayError(f"{operation}: the algorithm must be one of {', '.join(conv.algorithms)} here, got {algo}")
    (padH, padW), (images, _, height, width) = conv.window.pad, x.shape
    if images * inMaps * (height + 2 * padH) * (width + 2 * padW) > MOST_PADDED_ELEMENTS:
        raise ArrayError(f"{operation}: data of shape {x.shape} with pad {conv.window.pad} exceeds 2**40 elements")
    return conv.outputShape(x.shape, outMaps)


@tunable
def convolve(
    x: GPUArray, w: GPUArray, bias: GPUArray | None, conv: Convolution, algo: ConvAlgo | None, cache: WeightCache | None
) -> tuple[GPUArray, GPUArray | None]:
    result = allocate((x.shape[0], w.shape[0], *conv.window.outputSize(*x.shape[2:])), x.dtype)
    y, filters = writable(result), _byGroup(w, conv)
    for images in _chunks(x, conv):
        y[images] = (filters @ _unfold(readable(x)[images], conv)).reshape(y[images].shape)
    if bias is not None:
        y += readable(bias).reshape(-1, 1, 1)
    if conv.relu:
        np.maximum(y, 0, out=y)
    if not conv.pool:
        return result, None

    windows = np.stack(list(POOL_WINDOW.taps(y)))
    best, winners = windows.max(axis=0), windows.argmax(axis=0).astype(WINNER_TYPE)
    return to_gpu(best), to_gpu(np.where(best > 0, winners, NO_WINNER) if conv.relu else winners)


@tunable
def convolveOnto(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    shortcut: GPUArray,
    conv: Convolution,
    algo: ConvAlgo | None,
    cache: WeightCache | None,
) -> GPUArray:
    y, _ = convolve(x, w, bias, replace(conv, relu=False), algo, cache)
    sums = writable(y)
    sums += readable(shortcut)
    if conv.relu:
        np.maximum(sums, 0, out=sums)
    return y


@tunable
def convolveBackward(
    x: GPUArray,
    w: GPUArray,
    dy: GPUArray,
    trace: GPUArray | None,
    conv: Convolution,
    algo: ConvAlgo | None,
    wantInput: bool,
    dw: GPUArray | None,
    dbias: GPUArray | None,
    scale: float,
    momentum: float,
) -> GPUArray | None:
    window, filters, gradient = conv.window, _byGroup(w, conv), readable(dy)
    if trace is not None and conv.pool:
        gradient = np.zeros_like(gradient, shape=(*dy.shape[:2], *window.outputSize(*x.shape[2:])))
        for position, tap in enumerate(POOL_WINDOW.taps(gradient)):
            tap[...] = np.where(readable(trace) == position, readable(dy), 0)
    elif trace is not None and conv.relu:
        gradient = np.where(readable(trace) > 0, gradient, 0)

    dx, filterSums = allocate(x.shape, x.dtype) if wantInput else None, np.zeros_like(filters)
    for images in _chunks(x, conv):
        part = gradient[images]
        grouped = part.reshape(len(part), *filters.shape[:2], -1)
        if dw is not None:
            columns = _unfold(readable(x)[images], conv)
            filterSums += product(_joinImages(grouped), _joinImages(columns).swapaxes(1, 2))
        if dx is not None:
            columns = (filters.swapaxes(1, 2) @ grouped).reshape(len(part), x.shape[1], -1, *part.shape[2:])
            padded = window.padded(np.zeros_like(readable(x)[images]))
            for index, tap in enumerate(window.taps(padded)):
                tap += columns[:, :, index]
            writable(dx)[images] = window.unpadded(padded)

    if dw is not None:
        blendInto(dw, filterSums, scale, momentum)
    if dbias is not None:
        blendInto(dbias, gradient.sum(axis=(0, 2, 3), dtype=np.float64), scale, momentum)
    return dx


def _byGroup(w: GPUArray, conv: Convolution) -> np.ndarray:
    """(groups, output maps of a group, elements of a window)"""
    return readable(w).reshape(conv.groups, w.shape[0] // conv.groups, -1)


def _unfold(images: np.ndarray, conv: Convolution) -> np.ndarray:
    """(images, groups, elements of a window, pixels)"""
    columns = np.stack(list(conv.window.taps(conv.window.padded(images))), axis=2)
    return columns.reshape(len(images), conv.groups, -1, columns.shape[3] * columns.shape[4])


def _joinImages(array: np.ndarray) -> np.ndarray:
    """(images, groups, rows, pixels) -> (groups, rows, images * pixels)"""
    return array.transpose(1, 2, 0, 3).reshape(*array.shape[1:3], -1)


def _chunks(x: GPUArray, conv: Convolution) -> Iterator[slice]:
    (height, width), (sizeH, sizeW) = conv.window.outputSize(*x.shape[2:]), conv.window.size
    step = max(1, COLUMN_ELEMENTS // (x.shape[1] * sizeH * sizeW * height * width))
    return (slice(start, start + step) for start in range(0, x.shape[0], step))
