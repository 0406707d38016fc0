"""Scaled dot-product attention, with several heads."""

import numpy as np

from puzzle.device.array import GPUArray, permuted, readable, to_gpu, writable
from puzzle.kernels.checks import expect
from puzzle.kernels.dispatch import tunable
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.kernels.vector import multiply


class Attention:
    """One pass: `output` (N, T, E) from queries (N, T, E), and keys and values (N, S, E).

    `mask` broadcasts to (N, heads, T, S), and is above one half where a query may see a key. A query that
    sees none gives zeros. `kept` (N * heads, T, S) has dropout's factors on the `weights`, if there is any.
    It computes in float32 at least, since scores soon overflow float16.
    """

    def __init__(
        self, projections: list[GPUArray], heads: int, mask: GPUArray | None, causal: bool, kept: GPUArray | None
    ) -> None:
        self._dtype, self._kept = projections[0].dtype, kept
        self._q, self._k, self._v = q, k, v = [widened(x) for x in projections]
        self.weights, output = attend(q, k, v, heads, _hidden(q, k, mask, causal), kept)
        self.output = asType(output, self._dtype)

    def backward(self, dy: GPUArray) -> list[GPUArray]:
        """The gradients of the queries, keys and values."""
        expect("attention", "dy", dy, self.output.shape, self._dtype)
        gradients = attendBackward(self._q, self._k, self._v, self.weights, self._kept, widened(dy))
        return [asType(gradient, self._dtype) for gradient in gradients]


@tunable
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


@tunable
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


def _hidden(q: GPUArray, k: GPUArray, mask: GPUArray | None, causal: bool) -> GPUArray | None:
    """Booleans over four axes, the last of them whole."""
    hidden = None if mask is None else readable(mask) <= 0.5
    if causal:
        future = np.arange(k.shape[1], like=readable(q)) > np.arange(q.shape[1], like=readable(q))[:, None]
        hidden = future[None, None] if hidden is None else hidden | future
    return None if hidden is None else to_gpu(hidden)


def _rows(array: GPUArray) -> GPUArray:
    return array.reshape(-1, array.shape[-1])
