"""Scaled dot-product attention with several heads, and the projections before it."""

import math
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ArrayError
from puzzle.kernels.attention import Dropping, Scoring, attend, attendBackward, fusedAttention, hiddenKeys, rotate
from puzzle.kernels.dispatch import bfloat16Products
from puzzle.kernels.indexing import writeRows
from puzzle.kernels.matrix import matmul
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.random import partOfBatch
from puzzle.ops.dense import Dense, DenseSaved, asMatrix, likeRows
from puzzle.ops.op import Op, Spec, Target, putEach


class Project(Op):
    """The queries, the keys and the values, each a `Dense` of the input that `sources` names.

    The operands are w and b of each, and then the inputs. It is one op so that the products themselves can sum
    the gradient of an input that several share.
    """

    sources: tuple[int, int, int]

    blendsInto = tuple(range(6))

    def infer(self, *operands: Any) -> list[Spec]:
        return [Dense().infer(*part) for part in self._parts(operands)]

    def forward(self, *operands: Any) -> tuple[list[GPUArray], list[DenseSaved]]:
        passes = [Dense().forward(*part) for part in self._parts(operands)]
        return [y for y, _ in passes], [saved for _, saved in passes]

    def backward(self, saved: list[DenseSaved], dy: list[GPUArray], *targets: Target | None) -> None:
        sums: dict[Target, GPUArray] = {}
        for part, gradient, (dx, dw, db) in zip(saved, dy, self._parts(targets), strict=True):
            Dense().backward(part, gradient, None, dw, db)
            if dx is not None:
                sums[dx] = matmul(asMatrix(gradient), part.w, sums.get(dx), transposeB=True, beta=float(dx in sums))
        for source, part in dict(zip(self.sources, saved, strict=True)).items():
            if (dx := targets[6 + source]) is not None:
                dx.put(likeRows(sums[dx], part.x))

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return sum(Dense()._multiplyAdds(y, *part) for y, part in zip(result, self._parts(operands), strict=True))

    def _parts(self, items: tuple[Any, ...]) -> list[tuple[Any, Any, Any]]:
        """(x, w, b) of each product."""
        return [(items[6 + source], items[2 * n], items[2 * n + 1]) for n, source in enumerate(self.sources)]


class AttendSaved(NamedTuple):
    scoring: Scoring
    v: GPUArray
    dropping: Dropping | None
    y: GPUArray
    softmaxes: GPUArray | None
    isFused: bool = False  # Then the arrays have not been widened, and the softmaxes are cuDNN's.


class Attend(Op):
    """(N, T, E) from queries (N, T, E), and keys and values (N, S, E), or narrower ones whose heads serve several.

    A mask is above one half where a query may see a key; `asFourAxes` of it broadcasts to (N, heads, T, S).
    A query that sees none gives zeros. A share `dropout` of the weights is zeroed, by the draw of a given number
    from the generator with this `key`. Its scores are float32 at least, since they soon overflow float16.

    In place of a mask there may be int32 `spans` (R, 4): each sequence's first query, number of queries, first key and
    number of keys, counted over all axes but the last. `causal` then aligns their ends. Each query lies in one span,
    and so does each key if there is a backward pass. That serves sequences without padding, and a cache of keys.
    `longest`, unless it is 0, promises that each span's keys are its queries, and no more than that many.
    """

    heads: int
    causal: bool = False
    dropout: float = 0.0
    key: int = 0
    longest: int = 0

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Any = None, draw: Any = None, spans: Any = None) -> Spec:
        size, width = q.shape[-1] // self.heads, k.shape[-1]
        if q.shape[-1] % self.heads or not width or q.shape[-1] % width or width % size or k.shape != v.shape:
            raise ArrayError(f"{self.heads} heads cannot attend from {q.shape} to keys {k.shape} and values {v.shape}")
        if spans is None and not (len(q.shape) == len(k.shape) == 3 and q.shape[0] == k.shape[0]):
            raise ArrayError(f"expected queries (N, T, E) and keys (N, S, E), got {q.shape} and {k.shape}")
        if spans is not None and (mask is not None or spans.shape[1:] != (4,) or spans.dtype != np.int32):
            raise ArrayError(f"expected int32 spans (R, 4) and no mask, got {spans.dtype} {spans.shape}")
        if mask is not None:
            full, given = (q.shape[0], self.heads, q.shape[1], k.shape[1]), asFourAxes(mask.shape)
            if given[3:] != full[3:] or any(n not in (1, m) for n, m in zip(given, full, strict=True)):
                raise ArrayError(f"expected a mask of shape {full}, or with ones before its last axis, got {given}")
        return Spec(q.shape, q.dtype)

    def forward(
        self,
        q: GPUArray,
        k: GPUArray,
        v: GPUArray,
        mask: GPUArray | None = None,
        draw: GPUArray | int | None = None,
        spans: GPUArray | None = None,
    ) -> tuple[GPUArray, AttendSaved]:
        hidden = None if mask is None else hiddenKeys(mask.reshape(asFourAxes(mask.shape)))
        scoring, dropping = Scoring(q, k, self.heads, self.causal, hidden, spans), None
        if draw is not None:
            dropping = Dropping(self.dropout, self.key, draw, _firstWord(scoring))
        if (fused := fusedAttention(scoring, dropping, self.longest)) is not None:
            y, softmaxes = fused.forward(v)
            return y, AttendSaved(scoring, v, dropping, y, softmaxes, isFused=True)
        scoring, v = scoring.widened(), widened(v)
        y, softmaxes = attend(scoring, v, dropping)
        return asType(y, q.dtype), AttendSaved(scoring, v, dropping, y, softmaxes)

    def backward(self, saved: AttendSaved, dy: GPUArray, *targets: Target | None) -> None:
        scoring, v, dropping, y, softmaxes, isFused = saved
        with bfloat16Products():  # A fused pass over float32 was within such a block, which may have ended.
            fused = fusedAttention(scoring, dropping, self.longest) if isFused else None
        if (gradients := fused and fused.backward(v, y, softmaxes, dy)) is None:
            softmaxes = None if isFused else softmaxes
            gradients = attendBackward(scoring.widened(), widened(v), dropping, widened(y), softmaxes, widened(dy))
        putEach(targets, (asType(gradient, dy.dtype) for gradient in gradients))

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return math.prod((2, *result.shape, operands[1].shape[-2]))


class Rotate(Op):
    """Rotary positions (Su et al., 2021): turns x (..., heads * size) by angles whose cos and sin are (..., size / 2).

    Feature i of a head is paired with feature i + size / 2. The angles get no gradient.
    """

    heads: int

    def infer(self, x: Spec, cos: Spec, sin: Spec) -> Spec:
        if not cos.shape == sin.shape == (*x.shape[:-1], x.shape[-1] / (2 * self.heads)):
            raise ArrayError(f"cannot turn {self.heads} heads of {x.shape} by angles of {cos.shape} and {sin.shape}")
        return x

    def forward(self, x: GPUArray, cos: GPUArray, sin: GPUArray) -> tuple[GPUArray, tuple[GPUArray, GPUArray]]:
        cos, sin = asType(cos, x.dtype), asType(sin, x.dtype)
        return rotate(x, cos, sin, 1), (cos, sin)

    def backward(self, saved: tuple[GPUArray, GPUArray], dy: GPUArray, dx: Target | None, *_: Target | None) -> None:
        if dx is not None:
            dx.put(rotate(dy, *saved, -1))


class WriteRows(Op):
    """Sets cache[rows] = x in place, and gives the cache. The caller checks the rows' range. It has no gradient."""

    _writesState = True

    def infer(self, cache: Spec, rows: Spec, x: Spec) -> Spec:
        if len(cache.shape) != 2 or x.shape[-1] != cache.shape[1] or math.prod(x.shape[:-1]) != math.prod(rows.shape):
            raise ArrayError(f"cannot write {x.shape} to {rows.shape} rows of a cache of {cache.shape}")
        return cache

    def forward(self, cache: GPUArray, rows: GPUArray, x: GPUArray) -> tuple[GPUArray, None]:
        writeRows(cache, rows, asType(x, cache.dtype))
        return cache, None


def _firstWord(scoring: Scoring) -> int:
    """A rank drops what one process would for its samples. With spans it cannot know that, and only draws apart."""
    if (part := partOfBatch.get()) is None:
        return 0
    if scoring.spans is not None or len(scoring.q) * scoring.heads % part.size:
        return part.first << 40
    return math.prod(scoring.q.shape[:2]) * scoring.heads * scoring.k.shape[1] // part.size * part.first


def asFourAxes(shape: Shape) -> Shape:
    return (shape[0], *[1] * (4 - len(shape)), *shape[1:]) if len(shape) > 1 else shape
