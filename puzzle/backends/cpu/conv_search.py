"""Timing the convolution algorithms against each other."""

import functools
import time
from collections.abc import Callable

import numpy as np

from puzzle.backends.cpu.conv import chooseAlgorithm, workspaceBytes
from puzzle.core import settings
from puzzle.core.array import Shape, allocate, to_gpu
from puzzle.core.pool import memoryPool
from puzzle.kernels.conv import NO_WINNER, WINNER_TYPE, ConvAlgo, ConvBackward, ConvForward, Convolution
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import channelsLast, emptyChannelsLast
from puzzle.kernels.weight_cache import WeightCache

FEWEST_LAPS, MOST_LAPS, ENOUGH_SECONDS = 4, 40, 0.1
HOPELESS = 1.6  # An algorithm this many times slower than the best is not timed again.
MOST_PICTURE_MAPS = 4
USUAL_MEMLIMIT = 128 << 20  # Or what the fixed rule's choice needs: a mere trial must not set the process's peak.
HEAD_START = 1.08  # Of the fixed rule's choice, so that noise alone does not overturn it.


def tuneConvolution(
    shape: Shape, filters: Shape, conv: Convolution, dtype: np.dtype, memlimit: int | None, caches: bool
) -> tuple[ConvAlgo | None, ConvAlgo | None]:
    if len(conv.algorithms) == 1 or not settings.winograd:
        return None, None
    winners = _search(conv.imagesShape(shape), filters[0], conv.planar, memlimit, caches)
    memoryPool._joinIdle()  # The trials leave segments that were cut to their sizes, not to those of a step.
    return winners


@functools.lru_cache(maxsize=256)
def _search(
    shape: Shape, outMaps: int, conv: Convolution, memlimit: int | None, caches: bool
) -> tuple[ConvAlgo, ConvAlgo]:
    x = emptyChannelsLast(shape, SINGLE).fill(1)
    dy = emptyChannelsLast(conv.outputShape(shape, outMaps), SINGLE).fill(1)
    w = allocate((outMaps, shape[1] // conv.groups, *conv.window.size), SINGLE).fill(1)
    dw, kept = w.copy(), {algo: WeightCache() for algo in conv.algorithms if caches}
    mask = None
    if conv.pool:  # Only here does the time depend on values. They are not drawn from the user's generators.
        winners = np.random.default_rng(0).integers(NO_WINNER + conv.relu, size=dy.shape, dtype=WINNER_TYPE)
        mask = channelsLast(to_gpu(winners))

    def fastest(backward: bool, run: Callable[[ConvAlgo], object]) -> ConvAlgo:
        needs = {algo: workspaceBytes(shape, outMaps, conv, algo, backward) for algo in conv.algorithms}
        favourite = chooseAlgorithm(shape, outMaps, conv, backward)
        limit = max(USUAL_MEMLIMIT, needs[favourite]) if memlimit is None else max(memlimit, min(needs.values()))
        return _race([algo for algo in needs if needs[algo] <= limit], favourite, run)

    # So few maps are a picture, and a net's input gets no gradient.
    wantInput = shape[1] > MOST_PICTURE_MAPS
    return (
        fastest(False, lambda algo: ConvForward(x, w, None, conv, algo, kept.get(algo)).run()),
        fastest(True, lambda algo: ConvBackward(x, w, dy, conv, algo, mask, wantInput, dw).run()),
    )


def _race(entrants: list[ConvAlgo], favourite: ConvAlgo, run: Callable[[ConvAlgo], object]) -> ConvAlgo:
    best, end = dict.fromkeys(entrants, float("inf")), time.perf_counter() + ENOUGH_SECONDS
    for lap in range(MOST_LAPS):
        if len(entrants) == 1 or (lap >= FEWEST_LAPS and time.perf_counter() > end):
            break
        for algo in entrants:
            start = time.perf_counter()
            run(algo)
            best[algo] = min(best[algo], (time.perf_counter() - start) / (HEAD_START if algo == favourite else 1))
        if lap:  # The first lap pays for fresh pages.
            entrants = [algo for algo in entrants if best[algo] < HOPELESS * min(best.values())]
    return min(entrants, key=best.__getitem__)
