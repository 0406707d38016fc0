"""The twin of the matrix product: matmul.c, or thin.c for a few rows."""

import math
from typing import Any

from puzzle.backends.cpu.library import INDEX, POINTER, Binding, function, target
from puzzle.core.access import addressOf, isContiguous
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels import matrix
from puzzle.kernels.dispatch import SINGLE, inBfloat16
from puzzle.kernels.weight_cache import WeightCache, stampOf

MATMUL = Binding("matrices rows columns depth aTransposed bTransposed relu bfloat16", "a b bias c", "alpha beta")
THIN = Binding("rows columns depth isNarrow relu", "a b bias c", workspace=False)
NARROWING = Binding("columns depth columnStep depthStep", "b words", workspace=False)

MOST_DEPTH = 1 << 20  # The kernel adds up its blocks as floats, which would drift over more.
MOST_THIN_DEPTH = 1 << 15  # That one has no blocks.
FEWEST_ROUNDED_ROWS = 16  # Fewer do not repay rounding the other operand.


def bfloat16Obstacle() -> str | None:
    obstacles = {0: "this processor lacks AVX-512 BF16", -1: "the kernels for this processor have no AVX-512 BF16"}
    return obstacles.get(function("bfloat16Support", INDEX)())


def rounds(rows: int) -> bool:
    """Whether a product of so many rows takes bfloat16."""
    return rows >= FEWEST_ROUNDED_ROWS and inBfloat16.get()


@matrix.multiplyInto.onCpu
def multiplyInto(out: GPUArray, call: matrix.Product) -> Any:
    a, b, transposeA, transposeB, alpha, beta, bias, relu, cache = call
    if (depth := a.shape[-2 if transposeA else -1]) > MOST_DEPTH:
        return NotImplemented
    isPlain = out.ndim == 2 and not transposeA and (alpha, beta) == (1, 0) and depth <= MOST_THIN_DEPTH
    if isPlain and matrix.isThin(len(out), b.size):
        narrow = cache and _narrowed(b, transposeB, cache)
        if (isNarrow := narrow is not None) or transposeB:
            fields = {"a": a, "b": narrow if isNarrow else b, "bias": bias, "c": target(out)}
            return THIN("multiplyThin", *out.shape, depth, isNarrow, relu, **fields)
    sizes = math.prod(out.shape[:-2]), *out.shape[-2:], depth, transposeA, transposeB, relu
    return MATMUL("matmul", *sizes, rounds(out.shape[-2]), a=a, b=b, bias=bias, c=target(out), alpha=alpha, beta=beta)


def _narrowed(b: GPUArray, isTransposed: bool, cache: WeightCache) -> GPUArray | None:
    """The weights as bfloat16, if that holds them exactly, as it does those that were published so."""
    if (stamp := stampOf(isTransposed, b)) is None or not isContiguous(b):
        return None
    if (found := cache.find("narrow", stamp)) is None:
        sizes = (*b.shape, b.shape[1], 1) if isTransposed else (*b.shape[::-1], 1, b.shape[1])
        floats = function("narrowFloats", INDEX, POINTER)(NARROWING.packed(*sizes, b=addressOf(b)))
        found = allocate((floats,), SINGLE)
        if floats:
            NARROWING("narrow", *sizes, b=b, words=target(found))
        cache.keep("narrow", stamp, found)  # Only once it is whole, for Ctrl-C and for other threads.
    return found if found.size else None
