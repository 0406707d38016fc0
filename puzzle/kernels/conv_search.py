"""Timing the convolution algorithms against each other."""

import functools
import time
from collections.abc import Callable

import numpy as np

from puzzle import settings
from puzzle.device.array import Shape, allocate
from puzzle.device.devices import CPU, currentDevice
from puzzle.kernels.conv import ConvAlgo, Convolution, conv2d, conv2dBackward
from puzzle.kernels.conv_nd import ConvolutionND
from puzzle.kernels.dispatch import DOUBLE, SINGLE, tunedPathIsOn, tunedVersion
from puzzle.kernels.layout import emptyChannelsLast
from puzzle.kernels.weight_cache import WeightCache

ROUNDS = 4
HOPELESS = 1.6  # An algorithm this many times slower than the best is not timed again.


def tuneConvolution(
    shape: Shape, filters: Shape, conv: ConvolutionND, dtype: np.dtype, memlimit: int | None, caches: bool
) -> tuple[ConvAlgo | None, ConvAlgo | None]:
    """`fastestAlgorithms` for a layer. A GPU has plans instead, and keeps the winners itself."""
    if dtype == DOUBLE or 0 in shape or not tunedPathIsOn():
        return None, None
    if currentDevice() is CPU:
        return fastestAlgorithms(conv.imagesShape(shape), filters[0], conv.planar, memlimit, caches)
    tunedVersion("cuda", "conv_nd", "timePlans")(shape, filters, conv, dtype, memlimit)
    return None, None


def fastestAlgorithms(
    shape: Shape, outMaps: int, conv: Convolution, memlimit: int | None = None, caches: bool = False
) -> tuple[ConvAlgo | None, ConvAlgo | None]:
    """The fastest float32 algorithms, forward and backward, among those with at most `memlimit` bytes of workspace.

    If none fits, the one that needs least. None where there is nothing to choose from. With `caches`, the
    forward pass is timed as in eval mode, where the filters are transformed only once.
    """
    if len(conv.algorithms) == 1 or 0 in shape or not settings.winograd or not tunedPathIsOn():
        return None, None
    return _search(shape, outMaps, conv, memlimit, caches)


@functools.lru_cache(maxsize=256)
def _search(
    shape: Shape, outMaps: int, conv: Convolution, memlimit: int | None, caches: bool
) -> tuple[ConvAlgo, ConvAlgo]:
    # The time does not depend on the values, so nothing is drawn from the user's random generators.
    x = emptyChannelsLast(shape, SINGLE).fill(1)
    dy = emptyChannelsLast(conv.outputShape(shape, outMaps), SINGLE).fill(1)
    w = allocate((outMaps, shape[1] // conv.groups, *conv.window.size), SINGLE).fill(1)
    dw, kept = w.copy(), {algo: WeightCache() for algo in conv.algorithms if caches}

    def affordable(backward: bool) -> list[ConvAlgo]:
        measure = tunedVersion("cpu", "conv", "workspaceBytes")
        needs = {algo: measure(shape, outMaps, conv, algo, backward) for algo in conv.algorithms}
        return [algo for algo in needs if memlimit is None or needs[algo] <= max(memlimit, min(needs.values()))]

    return (
        _race(affordable(False), lambda algo: conv2d(x, w, None, conv, algo, kept.get(algo))),
        _race(affordable(True), lambda algo: conv2dBackward(x, w, dy, conv, algo, dw=dw)),
    )


def _race(entrants: list[ConvAlgo], run: Callable[[ConvAlgo], object]) -> ConvAlgo:
    best = dict.fromkeys(entrants, float("inf"))
    for lap in range(ROUNDS):
        if len(entrants) == 1:
            break
        for algo in entrants:
            start = time.perf_counter()
            run(algo)
            best[algo] = min(best[algo], time.perf_counter() - start)
        if lap:  # The first lap pays for fresh pages.
            entrants = [algo for algo in entrants if best[algo] < HOPELESS * min(best.values())]
    return min(entrants, key=best.__getitem__)
