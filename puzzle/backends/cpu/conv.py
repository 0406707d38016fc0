"""Bindings of the convolutions in src/, and the rule that picks one."""

import ctypes
import functools
import math
from typing import Any

from puzzle.backends.cpu.library import BYTE, FLOAT, aligned, native, runWithWorkspace, source, structure, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core import settings
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.core.pool import CACHE_LINE
from puzzle.kernels.conv import WINNER_TYPE, ConvAlgo, Convolution
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast
from puzzle.kernels.vector import wherePositive
from puzzle.kernels.weight_cache import WeightCache, stampOf

Conv = structure(
    "images inMaps inH inW outMaps outH outW sizeH sizeW strideH strideW padH padW dilationH dilationW groups "
    "relu pool staged isPacked threads",
    "x w bias shortcut dy y dx dw dbias winners packed",
    "scale momentum",
)

FAMILIES = {
    "implicitGemm": "direct",
    "winograd": "winograd",
    "winogradStaged": "winograd",
    "winogradRows": "rows",
    "depthwise": "depthwise",
}
FEWEST_WINOGRAD_MAPS = 16
FEWEST_WINOGRAD_TILES = 16
FEWEST_ROWS_DEPTH = 24
FEWEST_ROWS_PIXELS = 1024
MOST_SPARSE_FILTERS = 32 * 32
MOST_PRIVATE_FILTERS = 128 * 128


def chooseAlgorithm(shape: Shape, outMaps: int, conv: Convolution, backward: bool) -> ConvAlgo:
    """The fixed rule, which depends on shapes and the thread count alone so that runs repeat."""
    images, inMaps = shape[:2]
    window, (outH, outW) = conv.window, conv.window.outputSize(*shape[2:])
    if backward and conv.pool and window.size == (5, 5) and inMaps * outMaps <= MOST_SPARSE_FILTERS:
        return ConvAlgo.implicitGemm  # It visits only the pooling's winners.
    if not _suitsTiles(images, min(inMaps, outMaps), outH, outW, conv):
        # A stripe of four rows takes six products for each band, and its transforms must be repaid by their depth.
        saves = 6 * conv.bands * -(-outH // 4) * 1.25 < window.size[0] * outH
        repaid = (
            conv.bands * window.size[1] * inMaps >= FEWEST_ROWS_DEPTH and images * outH * outW >= FEWEST_ROWS_PIXELS
        )
        return (
            ConvAlgo.winogradRows
            if ConvAlgo.winogradRows in conv.algorithms and saves and repaid
            else ConvAlgo.implicitGemm
        )

    threads = threadCount()
    imagesDivide = -images % threads <= images // 8  # Backward, a thread takes whole images.
    private = inMaps * outMaps <= MOST_PRIVATE_FILTERS and (imagesDivide or not backward)
    return ConvAlgo.winograd if private else ConvAlgo.winogradStaged


def _suitsTiles(images: int, maps: int, outH: int, outW: int, conv: Convolution) -> bool:
    if ConvAlgo.winograd not in conv.algorithms:
        return False
    size, axes = conv.window.size[0], zip((outH, outW), conv.window.dilation, strict=True)
    tilesPerImage = math.prod(-(-outputs // ((7 - size) * dilation)) * dilation for outputs, dilation in axes)

    # A tile takes 36 products where a pixel takes 9 or 25. The transforms must be repaid too: those of the
    # tiles by enough maps, and that of the filters by enough tiles.
    saves = 36 * tilesPerImage * 1.5 < size * size * outH * outW
    return saves and maps >= FEWEST_WINOGRAD_MAPS and images * tilesPerImage >= FEWEST_WINOGRAD_TILES


def algorithmName(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool) -> str:
    """What runs when `algo` is asked for."""
    if 1 < conv.groups == shape[1] == outMaps and not conv.pool:
        return "depthwise"
    return (algo or chooseAlgorithm(shape, outMaps, conv, backward)) if settings.winograd else ConvAlgo.implicitGemm


def _prepare(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool) -> tuple[str, Any]:
    """The prefix of the kernels' names, and their arguments."""
    family, sizes = _planned(shape, outMaps, conv, algo, backward, threadCount(), settings.winograd)
    return family, Conv.from_buffer_copy(sizes)


@functools.lru_cache(maxsize=1024)
def _planned(
    shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool, threads: int, winograd: bool
) -> tuple[str, Any]:
    """`winograd` is here so that the cache follows the switch."""
    name, window = algorithmName(shape, outMaps, conv, algo, backward), conv.window
    sizes = (*shape, outMaps, *window.outputSize(shape[2], shape[3]))
    geometry = (*window.size, *window.stride, *window.pad, *window.dilation, conv.groups)
    flags = bool(conv.relu), bool(conv.pool), name == ConvAlgo.winogradStaged, False
    return FAMILIES[name], Conv(*sizes, *geometry, *flags, threads)


def workspaceBytes(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo, backward: bool) -> int:
    family, arguments = _prepare(shape, outMaps, conv, algo, backward)
    arguments.dx = arguments.dw = int(backward)  # With no workspace they are only compared with NULL.
    return int(getattr(native(), family + ("Backward" if backward else "Forward"))(ctypes.byref(arguments), None))


def convolve(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    conv: Convolution,
    algo: ConvAlgo | None,
    cache: WeightCache | None,
    shortcut: GPUArray | None = None,
) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias = channelsLast(x), contiguous(w), None if bias is None else contiguous(bias)
    y = emptyChannelsLast(conv.outputShape(x.shape, w.shape[0]), FLOAT)
    winners = emptyChannelsLast(y.shape, WINNER_TYPE) if conv.pool else None

    family, arguments = _prepare(x.shape, w.shape[0], conv, algo, backward=False)
    arguments.x, arguments.w, arguments.bias = source(x), source(w), source(bias)
    arguments.y, arguments.winners, arguments.shortcut = source(y), source(winners), source(shortcut)
    kernel = getattr(native(), family + "Forward")
    if cache is None or family == "depthwise":
        runWithWorkspace(kernel, arguments)
        return y, winners

    packed = cache.find("packed", stamp := stampOf((family, conv.groups, conv.window), w))
    arguments.isPacked = packed is not None
    if packed is None:
        packed = allocate((getattr(native(), family + "PackedBytes")(ctypes.byref(arguments)) + CACHE_LINE,), BYTE)
    arguments.packed = aligned(packed)
    runWithWorkspace(kernel, arguments)
    cache.keep("packed", stamp, packed)
    return y, winners


def convolveOnto(
    x: GPUArray,
    w: GPUArray,
    bias: GPUArray | None,
    shortcut: GPUArray,
    conv: Convolution,
    algo: ConvAlgo | None,
    cache: WeightCache | None,
) -> Any:
    if algorithmName(x.shape, w.shape[0], conv, algo, backward=False) == "depthwise":
        return NotImplemented
    return convolve(x, w, bias, conv, algo, cache, channelsLast(shortcut))[0]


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
    images = None if dw is None else channelsLast(x)
    w, dy, trace = contiguous(w), channelsLast(dy), None if trace is None else channelsLast(trace)
    dx = emptyChannelsLast(x.shape, FLOAT) if wantInput else None

    family, arguments = _prepare(x.shape, w.shape[0], conv, algo, backward=True)
    if family == "depthwise" and conv.relu and trace is not None:
        dy = channelsLast(wherePositive(dy, trace))
    arguments.x, arguments.w, arguments.dy = source(images), source(w), source(dy)
    arguments.y = arguments.winners = source(trace)
    arguments.dx, arguments.dw, arguments.dbias = source(dx), target(dw), target(dbias)
    arguments.scale, arguments.momentum = scale, momentum
    runWithWorkspace(getattr(native(), family + "Backward"), arguments)
    return dx
