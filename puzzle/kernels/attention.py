"""Scaled dot-product attention, with several heads."""

from collections.abc import Callable

import numpy as np

from puzzle.device.array import GPUArray, permuted, readable, writable
from puzzle.kernels.matrix import batchedMatmul
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.softmax import softmax, softmaxBackward


class Attention:
    """One pass: `output` (N, T, E) from queries (N, T, E), and keys and values (N, S, E).

    `mask` broadcasts to (N, heads, T, S), and is above one half where a query may see a key. A query that
    sees none gives zeros. `drop` is applied to the `weights`, and later to their gradient.
    """

    def __init__(
        self,
        projections: list[GPUArray],
        heads: int,
        mask: GPUArray | None,
        causal: bool,
        drop: Callable[[GPUArray], GPUArray],
    ) -> None:
        self._heads, self._drop, self._dtype = heads, drop, projections[0].dtype
        self._q, self._k, self._v = map(self._apart, projections)
        self._gain = self._q.shape[2] ** -0.5

        scores = batchedMatmul(self._q, self._k, transposeB=True, alpha=self._gain)
        shape = (len(projections[0]), heads, *scores.shape[1:])
        hidden = _hidden(readable(scores), mask, causal)
        if hidden is not None:
            np.copyto(writable(scores).reshape(shape), -np.inf, where=hidden)
        self.weights = softmax(_rows(scores)).reshape(shape)
        if mask is not None and hidden is not None:
            np.copyto(writable(self.weights), 0, where=hidden.all(axis=-1, keepdims=True))

        self._used = drop(self.weights.reshape(scores.shape))
        self.output = self._together(batchedMatmul(self._used, self._v))

    def backward(self, dy: GPUArray) -> list[GPUArray]:
        """The gradients of the queries, keys and values."""
        dy = self._apart(dy)
        dWeights = self._drop(batchedMatmul(dy, self._v, transposeB=True))
        dScores = softmaxBackward(_rows(self.weights), _rows(dWeights)).reshape(dWeights.shape)
        dq = batchedMatmul(dScores, self._k, alpha=self._gain)
        dk = batchedMatmul(dScores, self._q, transposeA=True, alpha=self._gain)
        return [self._together(part) for part in (dq, dk, batchedMatmul(self._used, dy, transposeA=True))]

    def _apart(self, x: GPUArray) -> GPUArray:
        """(N, T, E) -> (N * heads, T, E / heads), in float32 at least, since scores soon overflow float16."""
        count, length, size = x.shape
        byHead = permuted(widened(x).reshape(count, length, self._heads, size // self._heads), (0, 2, 1, 3))
        return byHead.copy().reshape(count * self._heads, length, size // self._heads)

    def _together(self, x: GPUArray) -> GPUArray:
        count, (length, size) = len(x) // self._heads, x.shape[1:]
        byPosition = permuted(x.reshape(count, self._heads, length, size), (0, 2, 1, 3)).copy()
        return asType(byPosition.reshape(count, length, self._heads * size), self._dtype)


def _hidden(scores: np.ndarray, mask: GPUArray | None, causal: bool) -> np.ndarray | None:
    hidden = None if mask is None else readable(mask) <= 0.5
    if causal:
        future = np.arange(scores.shape[2], like=scores) > np.arange(scores.shape[1], like=scores)[:, None]
        hidden = future if hidden is None else hidden | future
    return hidden


def _rows(array: GPUArray) -> GPUArray:
    return array.reshape(-1, array.shape[-1])
