"""Scaled dot-product attention, with several heads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.access import readable, writable
from puzzle.core.array import GPUArray, allocate, permuted
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.host_copy import hostValues
from puzzle.kernels.broadcast import sumOver
from puzzle.kernels.dispatch import Tunable, backendOf, tunedPathIsOn
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.portable import portable, widened
from puzzle.kernels.random import drawWords
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.kernels.vector import keepBelow


class Scoring(NamedTuple):
    """All that decides the weights. `hidden` has booleans over four axes, the last of them whole."""

    q: GPUArray
    k: GPUArray
    heads: int
    causal: bool
    hidden: GPUArray | None = None
    spans: GPUArray | None = None

    def widened(self) -> "Scoring":
        return self._replace(q=widened(self.q), k=widened(self.k))


class Dropping(NamedTuple):
    """Dropout of a `share` of the weights, which follow the words of a generator's draw from `firstWord` on.

    The order is (sequences, heads, queries, keys). Spans leave room as if each query had all the keys.
    """

    share: float
    key: int
    draw: GPUArray | int
    firstWord: int = 0

    @property
    def partition(self) -> int:
        return int((1 - self.share) * 0xFFFFFFFF)


class Piece(NamedTuple):
    """Sequences of one length, and their rows. The first query sees the keys before `future`, if it is causal."""

    sequences: int
    queries: slice
    keys: slice
    future: int = 1
    firstWord: int = 0

    def ofQueries(self, x: GPUArray) -> GPUArray:
        return self._rowsOf(x, self.queries)

    def ofKeys(self, x: GPUArray) -> GPUArray:
        return self._rowsOf(x, self.keys)

    def _rowsOf(self, x: GPUArray, rows: slice) -> GPUArray:
        return _rows(contiguous(x))[rows].reshape(self.sequences, -1, x.shape[-1])


@portable
def hiddenKeys(mask: np.ndarray) -> np.ndarray:
    return mask <= 0.5


@Tunable
def attend(scoring: Scoring, v: GPUArray, dropping: Dropping | None) -> tuple[GPUArray, GPUArray | None]:
    """Returns the result, and what a tuned backward pass needs in order to work out the weights again."""
    y = allocate(scoring.q.shape, v.dtype).fill(0)
    for piece in _piecesOf(scoring):
        weights = _weightsOf(scoring, piece)
        kept = _dropped(weights, dropping, piece)
        piece.ofQueries(y).set(_together(batchedMatmul(kept, _keysApart(v, scoring, piece)), scoring.heads))
    return y, None


@Tunable
def attendBackward(
    scoring: Scoring, v: GPUArray, dropping: Dropping | None, y: GPUArray, softmaxes: GPUArray | None, dy: GPUArray
) -> tuple[GPUArray, ...]:
    heads, size = scoring.heads, y.shape[-1] // scoring.heads
    dq, dk, dv = (allocate(x.shape, v.dtype).fill(0) for x in (scoring.q, scoring.k, v))
    for piece in _piecesOf(scoring):
        queries, gradient = (_apart(piece.ofQueries(x), heads) for x in (scoring.q, dy))
        keys, values = (_keysApart(x, scoring, piece) for x in (scoring.k, v))
        weights = _weightsOf(scoring, piece)
        dWeights = _dropped(batchedMatmul(gradient, values, transposeB=True), dropping, piece)
        dScores = softmaxBackward(_rows(weights), _rows(dWeights)).reshape(dWeights.shape)
        piece.ofQueries(dq).set(_together(batchedMatmul(dScores, keys, alpha=size**-0.5), heads))
        dKeys = batchedMatmul(dScores, queries, transposeA=True, alpha=size**-0.5)
        dValues = batchedMatmul(_dropped(weights, dropping, piece), gradient, transposeA=True)
        for whole, part in (dk, dKeys), (dv, dValues):
            byGroup = part.reshape(-1, y.shape[-1] // v.shape[-1], *part.shape[1:])
            piece.ofKeys(whole).set(_together(sumOver(byGroup, 1), v.shape[-1] // size))
    return dq, dk, dv


def fusedAttention(scoring: Scoring, dropping: Dropping | None, longest: int) -> Any:
    """cuDNN's `forward` and `backward` on tensor cores, if they serve these arrays in their type; else None."""
    device = currentDevice()
    isTuned = device is not CPU and tunedPathIsOn(device)
    return backendOf(device).sdpa.attentionFor(scoring, dropping, longest) if isTuned else None


def attentionWeights(scoring: Scoring) -> GPUArray:
    """(N, heads, T, S), for a batch without spans."""
    scoring = scoring.widened()
    shape = len(scoring.q), scoring.heads, scoring.q.shape[1], scoring.k.shape[1]
    pieces = [_weightsOf(scoring, piece).reshape(shape) for piece in _piecesOf(scoring)]
    return pieces[0] if pieces else allocate(shape, scoring.q.dtype)


@Tunable
def rotate(x: GPUArray, cos: GPUArray, sin: GPUArray, sign: int) -> GPUArray:
    """In each head, turn the pairs of features that lie half its size apart; back, if the sign is -1."""
    y, half = allocate(x.shape, x.dtype), cos.shape[-1]
    shape = cos.size // half, x.shape[-1] // (2 * half), 2, half
    old, new = readable(x).reshape(shape), writable(y).reshape(shape)
    cosines, sines = readable(cos).reshape(-1, 1, half), sign * readable(sin).reshape(-1, 1, half)
    new[:, :, 0] = old[:, :, 0] * cosines - old[:, :, 1] * sines
    new[:, :, 1] = old[:, :, 1] * cosines + old[:, :, 0] * sines
    return y


def _piecesOf(scoring: Scoring) -> Iterator[Piece]:
    if scoring.spans is None:
        yield from [Piece(len(scoring.q), slice(None), slice(None))] if scoring.q.size and scoring.k.size else []
        return
    for query, queries, key, keys in hostValues(scoring.spans).tolist():
        if queries and keys:
            firstWord = query * scoring.heads * (scoring.k.size // scoring.k.shape[-1])
            yield Piece(1, slice(query, query + queries), slice(key, key + keys), 1 + keys - queries, firstWord)


def _weightsOf(scoring: Scoring, piece: Piece) -> GPUArray:
    """(sequences * heads, T, S)"""
    q, k = _apart(piece.ofQueries(scoring.q), scoring.heads), _keysApart(scoring.k, scoring, piece)
    scores = batchedMatmul(q, k, transposeB=True, alpha=q.shape[2] ** -0.5)
    shape, hidden = (piece.sequences, scoring.heads, *scores.shape[1:]), None
    if scoring.causal:
        queries, keys = (np.arange(length, like=readable(q)) for length in shape[2:])
        hidden = keys >= queries[:, None] + piece.future
    if scoring.hidden is not None:
        hidden = readable(scoring.hidden) if hidden is None else readable(scoring.hidden) | hidden
    if hidden is not None:
        np.copyto(writable(scores).reshape(shape), -np.inf, where=hidden)
    weights = softmax(_rows(scores)).reshape(shape)
    if hidden is not None:
        np.copyto(writable(weights), 0, where=hidden.all(axis=-1, keepdims=True))
    return weights.reshape(scores.shape)


def _keysApart(x: GPUArray, scoring: Scoring, piece: Piece) -> GPUArray:
    """With each head as often as heads of queries use it."""
    group = scoring.q.shape[-1] // x.shape[-1]
    apart = _apart(piece.ofKeys(x), scoring.heads // group)
    return apart if group == 1 else _repeated(apart, group)


@portable
def _repeated(x: np.ndarray, times: int) -> np.ndarray:
    return x.repeat(times, axis=0)


def _apart(x: GPUArray, heads: int) -> GPUArray:
    """(N, T, E) -> (N * heads, T, E / heads)"""
    count, length, size = x.shape
    byHead = permuted(x.reshape(count, length, heads, size // heads), (0, 2, 1, 3))
    return byHead.copy().reshape(count * heads, length, size // heads)


def _together(x: GPUArray, heads: int) -> GPUArray:
    count, (length, size) = len(x) // heads, x.shape[1:]
    return permuted(x.reshape(count, heads, length, size), (0, 2, 1, 3)).copy().reshape(count, length, heads * size)


def _dropped(weights: GPUArray, dropping: Dropping | None, piece: Piece) -> GPUArray:
    if dropping is None:
        return weights
    words = drawWords(dropping.key, dropping.draw, dropping.firstWord + piece.firstWord, weights.shape)
    return keepBelow(weights, words, np.uint32(dropping.partition), 1 / (1 - dropping.share))


def _rows(array: GPUArray) -> GPUArray:
    return array.reshape(-1, array.shape[-1])


class Attention:
    """Only a name, which a layer that version 0.1.0 pickled after a pass needs in order to load."""
