"""The twins of attention in float32, whose memory grows only with the length, and of rotary positions."""

from typing import Any

from puzzle.backends.cuda.columns import dense
from puzzle.backends.cuda.launch import blocksFor, kernel, valueAndPointer
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels import attention
from puzzle.kernels.attention import Dropping, Scoring
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import contiguous

SIDE = 64  # As in src/attention.cu.


@attention.attend.onCuda
def attend(scoring: Scoring, v: GPUArray, dropping: Dropping | None) -> tuple[GPUArray, GPUArray | None]:
    if (q := scoring.q).dtype != SINGLE:
        return NotImplemented
    y, softmaxes = allocate(q.shape, SINGLE), allocate((_rowsOf(q), scoring.heads, 2), SINGLE)
    _overTiles("attend", q, scoring, v, dropping, y, softmaxes)
    return y, softmaxes


@attention.attendBackward.onCuda
def attendBackward(
    scoring: Scoring, v: GPUArray, dropping: Dropping | None, y: GPUArray, softmaxes: GPUArray | None, dy: GPUArray
) -> tuple[GPUArray, ...]:
    if (q := scoring.q).dtype != SINGLE:
        return NotImplemented
    if softmaxes is None:
        y, softmaxes = attend(scoring, v, dropping)
    dy, means = contiguous(dy), allocate((_rowsOf(q), scoring.heads), SINGLE)
    kernel("attention", "meanGradients").byWarp(means.size, q.size // means.size, contiguous(y), dy, means)
    dq, dk, dv = (allocate(x.shape, SINGLE) for x in (q, v, v))
    _overTiles("queryGradients", q, scoring, v, dropping, softmaxes, means, dy, dq)
    _overTiles("keyGradients", v, scoring, v, dropping, softmaxes, means, dy, dk, dv)
    return dq, dk, dv


@attention.rotate.onCuda
def rotate(x: GPUArray, cos: GPUArray, sin: GPUArray, sign: int) -> GPUArray:
    y, pairs, half = allocate(x.shape, x.dtype), x.size // 2, cos.shape[-1]
    arrays = map(contiguous, (x, cos, sin))
    kernel("tokens", "rotate")([blocksFor(pairs)], pairs, x.shape[-1] // (2 * half), half, *arrays, sign, y)
    return y


def maskSteps(hidden: GPUArray | None) -> list[int]:
    """Of a C-contiguous mask, over sequences, heads and queries."""
    return [0 if hidden is None or hidden.shape[axis] == 1 else hidden.strides[axis] for axis in range(3)]


def _overTiles(name: str, tiled: GPUArray, scoring: Scoring, v: GPUArray, drop: Dropping | None, *rest: Any) -> None:
    """The grid suits sequences of the mean length in `tiled`, as only the GPU knows the spans."""
    q, k, hidden, spans = contiguous(scoring.q), contiguous(scoring.k), dense(scoring.hidden), dense(scoring.spans)
    sequences, size = len(q if spans is None else spans), q.shape[-1] // scoring.heads
    sizes = sequences, _rowsOf(q), _rowsOf(k), scoring.heads, k.shape[-1] // size, size, scoring.causal
    words = (0, 0) if drop is None else (drop.partition, drop.firstWord)
    draw = (0.0, 0, 0, None) if drop is None else (1 / (1 - drop.share), drop.key, *valueAndPointer(drop.draw))
    grid = blocksFor(sequences * tiled.shape[-1] // size, 1), blocksFor(_rowsOf(tiled), sequences * SIDE)
    problem = (*sizes, *maskSteps(hidden), *words), q, k, contiguous(v), spans, hidden, *draw
    kernel("attention", name)(grid, *problem, *rest, width=1 if size <= SIDE else 2)


def _rowsOf(x: GPUArray) -> int:
    return x.size // x.shape[-1]
