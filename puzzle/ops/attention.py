"""Scaled dot-product attention with several heads, and the projections before it."""

from typing import Any, NamedTuple

from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.kernels.attention import attend, attendBackward, hiddenKeys
from puzzle.kernels.matrix import matmul
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.random import WORD, drawIntegers
from puzzle.ops.dense import Dense, DenseSaved, asMatrix, likeRows
from puzzle.ops.noise import Drop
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

    def _parts(self, items: tuple[Any, ...]) -> list[tuple[Any, Any, Any]]:
        """(x, w, b) of each product."""
        return [(items[6 + source], items[2 * n], items[2 * n + 1]) for n, source in enumerate(self.sources)]


class AttendSaved(NamedTuple):
    q: GPUArray
    k: GPUArray
    v: GPUArray
    weights: GPUArray
    kept: GPUArray | None  # Dropout's factors on the weights.


class Attend(Op):
    """(N, T, E) from queries (N, T, E), and keys and values (N, S, E).

    A mask is above one half where a query may see a key; `asFourAxes` of it broadcasts to (N, heads, T, S).
    A query that sees none gives zeros. A share `dropout` of the weights is zeroed, by the draw of a given number
    from the generator with this `key`. It computes in float32 at least, since scores soon overflow float16.
    """

    heads: int
    causal: bool = False
    dropout: float = 0.0
    key: int = 0

    def forward(
        self, q: GPUArray, k: GPUArray, v: GPUArray, mask: GPUArray | None = None, draw: GPUArray | int | None = None
    ) -> tuple[GPUArray, AttendSaved]:
        dtype, (q, k, v) = q.dtype, map(widened, (q, k, v))
        mask = None if mask is None else mask.reshape(asFourAxes(mask.shape))
        hidden = hiddenKeys(q, k.shape[1], mask, self.causal) if self.causal or mask is not None else None
        kept = None
        if draw is not None:
            shape = len(q) * self.heads, q.shape[1], k.shape[1]
            kept = Drop(self.dropout)(allocate(shape, q.dtype).fill(1), drawIntegers(self.key, draw, shape, WORD, 0))
        weights, y = attend(q, k, v, self.heads, hidden, kept)
        return asType(y, dtype), AttendSaved(q, k, v, weights, kept)

    def backward(self, saved: AttendSaved, dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, (asType(gradient, dy.dtype) for gradient in attendBackward(*saved, widened(dy))))


def asFourAxes(shape: Shape) -> Shape:
    return (shape[0], *[1] * (4 - len(shape)), *shape[1:]) if len(shape) > 1 else shape
