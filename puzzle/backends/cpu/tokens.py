"""The twins of attention, and of the work on rows around it: attention.c and rows.c."""

from typing import Any

import numpy as np

from puzzle.backends.cpu.library import Binding, target
from puzzle.backends.cpu.products import rounds
from puzzle.core.access import isContiguous
from puzzle.core.array import GPUArray, allocate, to_gpu
from puzzle.kernels import attention, indexing
from puzzle.kernels.attention import Dropping, Scoring
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import contiguous

ATTENTION = Binding(
    "sequences queryRows keyRows heads keyHeads size causal hiddenSequence hiddenHead hiddenQuery "
    "partition key firstWord bfloat16",
    "q k v dy spans hidden draw softmaxes y dq dk dv",
    "keptGain",
)
LOOKUP = Binding("tableRows count width isWide", "indices table rows", "scale momentum", workspace=False)
ROTATION = Binding("rows heads half", "x cos sin y", "sign", workspace=False)


@attention.attend.onCpu
def attend(scoring: Scoring, v: GPUArray, dropping: Dropping | None) -> tuple[GPUArray, GPUArray | None]:
    q = scoring.q
    y, softmaxes = allocate(q.shape, SINGLE), allocate((2, scoring.heads, q.size // q.shape[-1]), SINGLE)
    _runAttention("attend", scoring, dropping, v=v, y=target(y), softmaxes=target(softmaxes))
    return y, softmaxes


@attention.attendBackward.onCpu
def attendBackward(
    scoring: Scoring, v: GPUArray, dropping: Dropping | None, y: GPUArray, softmaxes: GPUArray | None, dy: GPUArray
) -> Any:
    if softmaxes is None:
        return NotImplemented
    dq, dk, dv = (allocate(x.shape, SINGLE) for x in (scoring.q, scoring.k, v))
    written = {"dq": target(dq), "dk": target(dk), "dv": target(dv)}
    _runAttention("attendBackward", scoring, dropping, v=v, y=y, softmaxes=softmaxes, dy=dy, **written)
    return dq, dk, dv


def _runAttention(name: str, scoring: Scoring, dropping: Dropping | None, **fields: Any) -> None:
    q, k, heads, causal, hidden, spans = scoring
    steps = [0, 0, 0]
    if hidden is not None:
        hidden = contiguous(hidden)
        steps = [stride if size > 1 else 0 for size, stride in zip(hidden.shape[:3], hidden.strides, strict=False)]
    words = (0, 0, 0) if dropping is None else (dropping.partition, dropping.key, dropping.firstWord)
    if dropping is not None:
        draw = dropping.draw if isinstance(dropping.draw, GPUArray) else to_gpu(float(dropping.draw))
        fields |= {"draw": draw, "keptGain": 1 / (1 - dropping.share)}
    size, rows = q.shape[-1] // heads, (q.size // q.shape[-1], k.size // k.shape[-1])
    sizes = len(q if spans is None else spans), *rows, heads, k.shape[-1] // size, size, causal, *steps
    ATTENTION(name, *sizes, *words, rounds(rows[0] // sizes[0]), q=q, k=k, hidden=hidden, spans=spans, **fields)


@attention.rotate.onCpu
def rotate(x: GPUArray, cos: GPUArray, sin: GPUArray, sign: int) -> GPUArray:
    y, half = allocate(x.shape, SINGLE), cos.shape[-1]
    ROTATION("rotate", cos.size // half, x.shape[-1] // (2 * half), half, x=x, cos=cos, sin=sin, y=target(y), sign=sign)
    return y


@indexing.lookUp.onCpu
def lookUp(table: GPUArray, indices: GPUArray) -> Any:
    if not _suits(table, indices):
        return NotImplemented
    rows = allocate((*indices.shape, table.shape[1]), SINGLE)
    LOOKUP("lookUp", *_sizes(table, indices), indices=indices, table=table, rows=target(rows))
    return rows


@indexing.lookUpBackward.onCpu
def lookUpBackward(dy: GPUArray, indices: GPUArray, dtable: GPUArray, scale: float, momentum: float) -> Any:
    if not _suits(dtable, indices):
        return NotImplemented
    fields = {"indices": indices, "table": target(dtable), "rows": dy, "scale": scale, "momentum": momentum}
    return LOOKUP("lookUpBackward", *_sizes(dtable, indices), **fields)


@indexing.writeRows.onCpu
def writeRows(table: GPUArray, indices: GPUArray, rows: GPUArray) -> Any:
    if not _suits(table, indices):
        return NotImplemented
    return LOOKUP("writeRows", *_sizes(table, indices), indices=indices, table=target(table), rows=rows)


def _suits(table: GPUArray, indices: GPUArray) -> bool:
    return table.dtype == SINGLE and isContiguous(table) and indices.dtype in (np.int32, np.int64)


def _sizes(table: GPUArray, indices: GPUArray) -> tuple[int, ...]:
    return len(table), indices.size, table.shape[1], indices.dtype == np.int64
