"""Bindings of the convolutions in src/, and the rule that picks one."""

import functools
import math
from dataclasses import replace

from puzzle.backends.cpu.library import BYTE, INDEX, POINTER, Binding, aligned, function, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core import settings
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.core.pool import CACHE_LINE
from puzzle.kernels import conv as kernels
from puzzle.kernels.conv import WINNER_TYPE, ConvAlgo, ConvBackward, ConvForward, Convolution
from puzzle.kernels.dispatch import SINGLE, inBfloat16
from puzzle.kernels.layout import emptyChannelsLast
from puzzle.kernels.vector import wherePositive
from puzzle.kernels.weight_cache import stampOf
from puzzle.kernels.window import Window

CONV = Binding(
    "images inMaps inH inW outMaps outH outW sizeH sizeW strideH strideW padH padW dilationH dilationW groups "
    "relu pool staged bfloat16 isPacked",
    "x w bias shortcut dy y dx dw dbias winners packed",
    "scale momentum",
    images="x shortcut dy y winners",
)
PREFIXES = {"implicitGemm": "direct", "winogradStaged": "winograd", "winogradRows": "rows"}  # Where C's names differ.

FEWEST_WINOGRAD_MAPS = 16
FEWEST_WINOGRAD_TILES = 16
FEWEST_STRIPE_TERMS = 120
FEWEST_SAVED_PIXELS = 200  # The products of so many pay for transforming the filters.
MOST_PRIVATE_FILTERS = 128 * 128
MOST_SPARSE_FILTER_FLOATS = 256 * 1024  # As in src/sparse.h.
WINNER_COST = 2.2  # Of a product at a pooling's winner, which loads an operand where a dense one has it in a register.
LONG_WINDOW, LONG_WINNER_COST = 512, 1.95  # Over so many weights, finding the winner costs next to nothing.
TRANSFORM_COST = 9  # Of an element of a tile, in products.


def chooseAlgorithm(shape: Shape, outMaps: int, conv: Convolution, backward: bool) -> ConvAlgo:
    """The fixed rule, which depends on shapes and the thread count alone so that runs repeat.

    It counts the products that one image takes for one pair of maps.
    """
    (images, inMaps), window = shape[:2], conv.window
    (sizeH, sizeW), (outH, outW) = window.size, window.outputSize(shape[2:])
    direct, atWinners = sizeH * sizeW * outH * outW, math.inf
    if backward and conv.pool and inMaps * outMaps * sizeH * sizeW <= MOST_SPARSE_FILTER_FLOATS:
        cost = LONG_WINNER_COST if inMaps * sizeH * sizeW >= LONG_WINDOW else WINNER_COST
        atWinners = cost * direct / 4  # Implicit GEMM visits only those.
    if inBfloat16.get():
        direct //= 2  # An instruction does two products, but Winograd's stay in float32.

    if ConvAlgo.winograd in conv.algorithms:
        # A tile takes 36 products. The transforms must be repaid too: those of the tiles by enough maps, and that of
        # the filters by enough tiles.
        axes = zip((outH, outW), window.dilation, strict=True)
        tiles = math.prod(-(-outputs // ((7 - sizeH) * dilation)) * dilation for outputs, dilation in axes)
        repaid = min(inMaps, outMaps) >= FEWEST_WINOGRAD_MAPS and images * tiles >= FEWEST_WINOGRAD_TILES
        if repaid and 1.5 * 36 * tiles < direct:
            if atWinners < 36 * tiles * (1 + TRANSFORM_COST / inMaps + TRANSFORM_COST / outMaps):
                return ConvAlgo.implicitGemm
            # A thread takes whole images backward, and forward at least a strip of six tiles.
            divides = -images % threadCount() <= images // 8 if backward else images * tiles >= 6 * threadCount()
            private = inMaps * outMaps <= MOST_PRIVATE_FILTERS and divides
            return ConvAlgo.winograd if private else ConvAlgo.winogradStaged

    # The transforms of a stripe of four rows must be repaid by the depth of its products.
    byRows = conv.stripeProducts * -(-outH // 4) * sizeW * outW
    savedPixels = images * outH * outW * (1 - byRows / direct)
    repaid = conv.stripeProducts * sizeW * inMaps >= FEWEST_STRIPE_TERMS and savedPixels >= FEWEST_SAVED_PIXELS
    if ConvAlgo.winogradRows in conv.algorithms and repaid and byRows < min(direct / 1.25, atWinners / 1.05):
        return ConvAlgo.winogradRows
    return ConvAlgo.implicitGemm


def algorithmName(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool) -> str:
    """What runs when `algo` is asked for."""
    if 1 < conv.groups == shape[1] == outMaps and not conv.pool:
        return "depthwise"
    if algo is None and (upright := _upright(shape, conv)):
        shape, conv = upright
    return (algo or chooseAlgorithm(shape, outMaps, conv, backward)) if settings.winograd else ConvAlgo.implicitGemm


def _upright(shape: Shape, conv: Convolution) -> tuple[Shape, Convolution] | None:
    """A line is also an image of width one, with the same memory. Winograd's rows then run along it."""
    window = conv.window
    isLine = (shape[2], window.size[0], window.pad[0]) == (1, 1, 0)
    return _turned(shape, conv) if isLine and shape[1] >= FEWEST_WINOGRAD_MAPS else None


def _turned(shape: Shape, conv: Convolution) -> tuple[Shape, Convolution]:
    window = conv.window
    turned = Window(window.size[::-1], window.stride[::-1], window.pad[::-1], window.dilation[::-1])
    return (*shape[:2], shape[3], shape[2]), replace(conv, window=turned)


def _switches() -> tuple[int, ...]:
    return threadCount(), settings.winograd, inBfloat16.get()


@functools.lru_cache(maxsize=1024)
def _planned(
    shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo | None, backward: bool, *switches: int
) -> tuple[str, Shape]:
    """The prefix of the C functions' names, and the struct's indices. The cache follows the `switches`."""
    name = algorithmName(shape, outMaps, conv, algo, backward)
    if name == ConvAlgo.winogradRows and (upright := _upright(shape, conv)):
        shape, conv = upright
    elif name == "depthwise" and (shape[3], conv.window.size[1], conv.window.pad[1]) == (1, 1, 0):
        shape, conv = _turned(shape, conv)  # That kernel runs along rows.
    window = conv.window
    outputs, steps = window.outputSize(shape[2:]), (window.stride, window.pad, window.dilation)
    if name == "depthwise":
        down, across = map(_drawnTogether, shape[2:], outputs, window.size, *steps)
        steps = (down[0], across[0]), (down[1], across[1]), (down[2], across[2])
    sizes, geometry = (*shape, outMaps, *outputs), (*window.size, *sum(steps, ()), conv.groups)
    flags = bool(conv.relu), bool(conv.pool), name == ConvAlgo.winogradStaged, inBfloat16.get()
    return PREFIXES.get(name, name), (*sizes, *geometry, *flags)


def _drawnTogether(length: int, outputs: int, taps: int, stride: int, pad: int, dilation: int) -> Shape:
    """A stride, a pad and a dilation that read the same pixels across less padding, which depthwise.c lists."""

    def shortened(step: int, pad: int, reach: int) -> tuple[int, int]:
        """Of runs that start a step apart and `reach` further, at most one meets the axis if the step is long."""
        if step <= (enough := length + reach + 1):
            return step, pad
        before = max(0, -((reach - pad) // step))
        return enough, before * enough - min(before * step - pad, length)

    dilation, pad = shortened(dilation, pad, (outputs - 1) * stride)
    return *shortened(stride, pad, (taps - 1) * dilation), dilation


def workspaceBytes(shape: Shape, outMaps: int, conv: Convolution, algo: ConvAlgo, backward: bool) -> int:
    prefix, indices = _planned(shape, outMaps, conv, algo, backward, *_switches())
    kernel = function(prefix + ("Backward" if backward else "Forward"), INDEX, POINTER, POINTER)
    wanted = int(backward)  # With no workspace, pointers are only compared with NULL.
    return kernel(CONV.packed(*indices, False, x=1, dy=wanted, dx=wanted, dw=wanted), None)


@kernels.convolveImages.onCpu
def convolve(call: ConvForward) -> tuple[GPUArray, GPUArray | None]:
    x, w, bias, conv, algo, cache, shortcut = call
    prefix, indices = _planned(x.shape, len(w), conv, algo, False, *_switches())
    if prefix == "depthwise" and shortcut is not None:
        return NotImplemented
    y = emptyChannelsLast(conv.outputShape(x.shape, len(w)), SINGLE)
    winners = emptyChannelsLast(y.shape, WINNER_TYPE) if conv.pool else None
    fields = {"x": x, "w": w, "bias": bias, "shortcut": shortcut, "y": target(y), "winners": target(winners)}
    if cache is None or prefix == "depthwise":
        CONV(prefix + "Forward", *indices, False, **fields)
        return y, winners

    packed = cache.find("packed", stamp := stampOf((prefix, conv.groups, conv.window), w))
    if not (isPacked := packed is not None):
        size = function(prefix + "PackedBytes", INDEX, POINTER)(CONV.packed(*indices, False))
        packed = allocate((size + CACHE_LINE,), BYTE)
    CONV(prefix + "Forward", *indices, isPacked, packed=aligned(packed), **fields)
    cache.keep("packed", stamp, packed)
    return y, winners


@kernels.convolveImagesBackward.onCpu
def convolveBackward(call: ConvBackward) -> GPUArray | None:
    x, w, dy, conv, algo, mask, wantInput, dw, dbias, scale, momentum = call
    prefix, indices = _planned(x.shape, len(w), conv, algo, True, *_switches())
    if prefix == "depthwise" and conv.relu and mask is not None:
        dy = wherePositive(dy, mask)
    dx = emptyChannelsLast(x.shape, SINGLE) if wantInput else None
    read = {"x": None if dw is None else x, "w": w, "dy": dy, "winners" if conv.pool else "y": mask}
    written = {"dx": target(dx), "dw": target(dw), "dbias": target(dbias)}
    CONV(prefix + "Backward", *indices, False, scale=scale, momentum=momentum, **read, **written)
    return dx


# These only call tuned kernels, so as twins they are recorded as those calls.
kernels.convolveVolumes.onCpu(kernels.convolveByDepths)
kernels.convolveVolumesBackward.onCpu(kernels.convolveByDepthsBackward)
