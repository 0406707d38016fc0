"""Scaled dot-product attention, with several heads."""

import numpy as np

from puzzle.core.array import GPUArray, permuted, readable, writable
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.portable import portable
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.kernels.vector import multiply


@portable
def hiddenKeys(q: np.ndarray, keys: int, mask: np.ndarray | None, causal: bool) -> np.ndarray:
    """Booleans over four axes, the last of them whole. There is a mask of four axes, or it is causal, or both."""
    if mask is not None and not causal:
        return mask <= 0.5
    future = np.arange(keys, like=q) > np.arange(q.shape[1], like=q)[:, None]
    return future[None, None] if mask is None else (mask <= 0.5) | future


@Tunable
def attend(
    q: GPUArray, k: GPUArray, v: GPUArray, heads: int, hidden: GPUArray | None, kept: GPUArray | None
) -> tuple[GPUArray, GPUArray]:
    q, k, v = (_apart(x, heads) for x in (q, k, v))
    scores = batchedMatmul(q, k, transposeB=True, alpha=q.shape[2] ** -0.5)
    shape = (len(q) // heads, heads, *scores.shape[1:])
    if hidden is not None:
        np.copyto(writable(scores).reshape(shape), -np.inf, where=readable(hidden))
    weights = softmax(_rows(scores)).reshape(shape)
    if hidden is not None:
        np.copyto(writable(weights), 0, where=readable(hidden).all(axis=-1, keepdims=True))
    return weights, _together(batchedMatmul(_dropped(weights.reshape(scores.shape), kept), v), heads)


@Tunable
def attendBackward(
    q: GPUArray, k: GPUArray, v: GPUArray, weights: GPUArray, kept: GPUArray | None, dy: GPUArray
) -> tuple[GPUArray, ...]:
    heads = weights.shape[1]
    q, k, v, dy = (_apart(x, heads) for x in (q, k, v, dy))
    dWeights, gain = _dropped(batchedMatmul(dy, v, transposeB=True), kept), q.shape[2] ** -0.5
    dScores = softmaxBackward(_rows(weights), _rows(dWeights)).reshape(dWeights.shape)
    dq, dk = batchedMatmul(dScores, k, alpha=gain), batchedMatmul(dScores, q, transposeA=True, alpha=gain)
    dv = batchedMatmul(_dropped(weights.reshape(dScores.shape), kept), dy, transposeA=True)
    return tuple(_together(part, heads) for part in (dq, dk, dv))


def _apart(x: GPUArray, heads: int) -> GPUArray:
    """(N, T, E) -> (N * heads, T, E / heads)"""
    count, length, size = x.shape
    byHead = permuted(x.reshape(count, length, heads, size // heads), (0, 2, 1, 3))
    return byHead.copy().reshape(count * heads, length, size // heads)


def _together(x: GPUArray, heads: int) -> GPUArray:
    count, (length, size) = len(x) // heads, x.shape[1:]
    return permuted(x.reshape(count, heads, length, size), (0, 2, 1, 3)).copy().reshape(count, length, heads * size)


def _dropped(weights: GPUArray, kept: GPUArray | None) -> GPUArray:
    return weights if kept is None else multiply(weights, kept)


def _rows(array: GPUArray) -> GPUArray:
    return array.reshape(-1, array.shape[-1])


class Attention:
    """Only a name, which a layer that version 0.1.0 pickled after a pass needs in order to load."""
