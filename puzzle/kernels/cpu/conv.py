"""Bindings of the convolutions in src/, and the rule that picks one."""

import ctypes
from typing import Any

from puzzle.device.array import GPUArray, Shape
from puzzle.kernels.conv import WINNER_TYPE, ConvAlgo, Convolution
from puzzle.kernels.cpu.library import FLOAT, native, runWithWorkspace, source, structure, target
from puzzle.kernels.cpu.threads import threadCount
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast

Conv = structure(
    "images inMaps inH inW outMaps outH outW sizeH sizeW strideH strideW padH padW dilationH dilationW groups "
    "relu pool staged threads",
    "x w bias dy y dx dw dbias winners",
    "scale momentum",
)

FEWEST_WINOGRAD_MAPS = 16
FEWEST_WINOGRAD_TILES = 16
MOST_PRIVATE_FILTERS = 128 * 128


def chooseAlgorithm(shape: Shape, outMaps: int, conv: Convolution, backward: bool) -> ConvAlgo:
    """The fixed rule, which depends on shapes and the thread count alone so that runs repeat."""
    images, inMaps, height, width = shape
    outH, outW = conv.window.outputSize(height, width)
    tilesPerImage = -(-outH // 4) * -(-outW // 4)

    # A tile takes 36 products where a pixel takes 9. The transforms must be repaid too: those of the
    # tiles by enough maps, and that of the filters by enough tiles.
    saves = 36 * tilesPerImage * 1.5 < 9 * outH * outW
    repaid = min(inMaps, outMaps) >= FEWEST_WINOGRAD_MAPS and images * tilesPerImage >= FEWEST_WINOGRAD_TILES
    if ConvAlgo.winograd not in conv.algorithms or not (saves and repaid):
        return ConvAlgo.implicitGemm

    threads = threadCount()
    imagesDivide = -images % threads <= images // 8  # Backward, a thread takes whole images.
    private = inMaps * outMaps <= MOST_PRIVATE_FILTERS and (imagesDivide or not backward)
    return ConvAlgo.winograd if private else ConvAlgo.winogradStaged


def _prepare(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool) -> tuple[Any, Any]:
    algo = algo or chooseAlgorithm(shape, outMaps, conv, backward)
    window = conv.window
    sizes = (*shape, outMaps, *window.outputSize(shape[2], shape[3]))
    geometry = (*window.size, *window.stride, *window.pad, *window.dilation, conv.groups)
    arguments = Conv(
        *sizes, *geometry, bool(conv.relu), bool(conv.pool), algo == ConvAlgo.winogradStaged, threadCount()
    )
    family = "direct" if algo == ConvAlgo.implicitGemm else "winograd"
    return getattr(native(), family + ("Backward" if backward else "Forward")), arguments


def workspaceBytes(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo, backward: bool) -> int:
    kernel, arguments = _prepare(shape, outMaps, conv, algo, backward)
    arguments.dx = arguments.dw = int(backward)  # With no workspace they are only compared with NULL.
    return int(kernel(ctypes.byref(arguments), None))


def convolve(
    x: GPUArray, w: GPUArray, bias: GPUArray | None, conv: Convolution, algo: ConvAlgo | None
) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias = channelsLast(x), contiguous(w), None if bias is None else contiguous(bias)
    y = emptyChannelsLast(conv.outputShape(x.shape, w.shape[0]), FLOAT)
    winners = emptyChannelsLast(y.shape, WINNER_TYPE) if conv.pool else None

    kernel, arguments = _prepare(x.shape, w.shape[0], conv, algo, backward=False)
    arguments.x, arguments.w, arguments.bias = source(x), source(w), source(bias)
    arguments.y, arguments.winners = source(y), source(winners)
    runWithWorkspace(kernel, arguments)
    return y, winners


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

    kernel, arguments = _prepare(x.shape, w.shape[0], conv, algo, backward=True)
    arguments.x, arguments.w, arguments.dy = source(images), source(w), source(dy)
    arguments.y = arguments.winners = source(trace)
    arguments.dx, arguments.dw, arguments.dbias = source(dx), target(dw), target(dbias)
    arguments.scale, arguments.momentum = scale, momentum
    runWithWorkspace(kernel, arguments)
    return dx
