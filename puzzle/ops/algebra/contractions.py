"""`einsum` and its kin, as matrix products, so that they run on the tuned kernels."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from puzzle.ops.algebra.arranging import diagonal, flip, pad
from puzzle.ops.algebra.functions import asShape, broadcast_to, ravel, reshape, stack, total
from puzzle.ops.algebra.graph import Node, promoted
from puzzle.ops.algebra.indexing import along, gather, moveaxis, positions
from puzzle.ops.algebra.offering import offered, require
from puzzle.ops.algebra.structure import astype, matmul

Label = str | int  # A letter; or, for an axis under an ellipsis, its place from the right, which is negative.
Term = tuple[Node, list[Label]]

SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _reduced(term: Term, needed: Iterable[Label]) -> Term:
    """With the diagonal for a label that it has twice, and the sum for one that is not needed."""
    x, labels = term
    for label in dict.fromkeys(labels):
        while len(axes := [n for n, other in enumerate(labels) if other == label][:2]) == 2:
            require(x.shape[axes[0]] == x.shape[axes[1]], "einsum", f"the axes named {label!r} differ in size", x)
            x, labels = diagonal(x, 0, *axes), [*(other for n, other in enumerate(labels) if n not in axes), label]
    summed = [n for n, label in enumerate(labels) if label not in needed]
    return astype(total(x, summed), dtype=x.dtype) if summed else x, [label for label in labels if label in needed]


def _arranged(term: Term, order: Sequence[Label]) -> Node:
    x, labels = term
    return moveaxis(x, [labels.index(label) for label in order], range(x.ndim))


def _contracted(left: Term, right: Term, needed: set[Label]) -> Term:
    left, right = _reduced(left, {*needed, *right[1]}), _reduced(right, {*needed, *left[1]})
    shared = [label for label in left[1] if label in right[1]]
    batch, depth = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term[1] if label not in shared] for term in (left, right))
    sizes, others = (dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right))
    for label, size in others.items():
        fits = size == 1 or sizes.get(label, 1) in (1, size)
        name = label if isinstance(label, str) else "..."
        require(fits, "einsum", f"the axes named {name!r} differ in size", left[0], right[0])
        sizes[label] = sizes.get(label, 1) if size == 1 else size

    def asMatrices(term: Term, *groups: list[Label]) -> Node:
        groups = (batch, *groups) if batch else groups
        order = [label for group in groups for label in group]
        whole = broadcast_to(_arranged(term, order), [sizes[label] for label in order])
        return reshape(whole, [math.prod(sizes[label] for label in group) for group in groups])

    a, b, labels = asMatrices(left, rows, depth), asMatrices(right, depth, columns), batch + rows + columns
    if not depth:
        product = a * b
    elif batch and not rows and not columns:  # A stack of 1 x 1 products would be slow.
        product = astype(total(a * reshape(b, a.shape), -1), dtype=a.dtype)
    else:
        product = matmul(a, b)
    return reshape(product, [sizes[label] for label in labels]), labels


def _evaluated(terms: list[Term], result: list[Label]) -> Node:
    """Each time, the pair whose product has the fewest axes. So the order does not depend on the sizes."""
    dtype = promoted(*(x for x, _ in terms))
    terms = [(astype(x, dtype=dtype), labels) for x, labels in terms]

    def neededAfter(pair: tuple[int, int]) -> set[Label]:
        elsewhere = set(result).union(*(labels for n, (_, labels) in enumerate(terms) if n not in pair))
        return elsewhere & {*terms[pair[0]][1], *terms[pair[1]][1]}

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=lambda pair: len(neededAfter(pair)))
        product = _contracted(terms[pair[0]], terms[pair[1]], neededAfter(pair))
        terms = [product, *(term for n, term in enumerate(terms) if n not in pair)]
    return _arranged(_reduced(terms[0], result), result)


@offered
def einsum(subscripts: str, *operands: Node, optimize: Any = False) -> Node:
    """The order of the products is always chosen, whatever `optimize` says."""
    if not isinstance(subscripts, str):
        raise NotImplementedError("lists for subscripts")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def check(condition: Any, expectation: str) -> None:
        require(condition, f"einsum({subscripts!r})", expectation, *operands)

    def labelsIn(text: str, unnamed: int) -> list[Label]:
        check(SUBSCRIPTS.fullmatch(text), f"{text!r} may have only letters and one ellipsis")
        before, dots, after = text.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    check(len(texts := inputs.split(",")) == len(operands), f"it names {len(texts)} operands")
    terms = [(x, labelsIn(text, x.ndim - len(text) + 3)) for x, text in zip(operands, texts, strict=True)]
    check(all(x.ndim == len(labels) for x, labels in terms), "each operand needs one letter for each axis")
    counts = Counter(label for _, labels in terms for label in labels)
    once = sorted(label for label, count in counts.items() if count == 1 and isinstance(label, str))
    unnamed = sum(isinstance(label, int) for label in counts)
    result = labelsIn(output if arrow else "".join(["...", *once]), unnamed)
    check(not unnamed or -1 in result, "the result needs an ellipsis too")
    check(len(counts.keys() & result) == len(result), "the result's letters must differ, and be among the operands'")
    return _evaluated(terms, result)


@offered
def tensordot(a: Node, b: Node, axes: Any = 2) -> Node:
    pair = axes if isinstance(axes, tuple) else (range(-axes, 0), range(axes))
    ofA, ofB = (normalize_axis_tuple(asShape(chosen), x.ndim) for chosen, x in zip(pair, (a, b), strict=True))
    fits = [a.shape[n] for n in ofA] == [b.shape[n] for n in ofB]
    require(fits, "tensordot", f"the axes {ofA} and {ofB} differ in size", a, b)
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = [ofA[ofB.index(n)] if n in ofB else a.ndim + n for n in range(b.ndim)]
    return _evaluated([(a, left), (b, right)], [label for label in left + right if label not in ofA])


@offered
def inner(a: Node, b: Node) -> Node:
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


offered(lambda a, b: inner(ravel(a), ravel(b)), "vdot")


@offered
def vecdot(x1: Node, x2: Node, *, axis: int = -1) -> Node:
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    require(a.shape[-1] == b.shape[-1], "vecdot", "the vectors differ in length", x1, x2)
    return einsum("...i,...i", a, b)


@offered
def convolve(a: Node, v: Node, mode: str = "full") -> Node:
    fits = a.ndim == v.ndim == 1 and a.size and v.size and mode in ("full", "same", "valid")
    require(fits, "convolve", f"expected two vectors, and the mode 'full', 'same' or 'valid', got {mode!r}", a, v)
    a, v = (a, v) if a.size >= v.size else (v, a)
    margins = {"full": v.size - 1, "same": (v.size // 2, (v.size - 1) // 2), "valid": 0}
    padded = pad(a, margins[mode])
    starts = positions(along(padded, 0, slice(v.size - 1, None)), axis=0)
    return matmul(gather(padded, reshape(starts, (-1, 1)) + positions(v, axis=0)), flip(v))


@offered
def kron(a: Node, b: Node) -> Node:
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    outer = reshape(a, [n for size, _ in pairs for n in (size, 1)])
    return reshape(outer * reshape(b, [n for _, size in pairs for n in (1, size)]), [m * n for m, n in pairs])


@offered
def cross(a: Node, b: Node, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Node:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    if (a.shape[axisa], b.shape[axisb]) != (3, 3):
        raise NotImplementedError("vectors of another length than 3")
    u, v = ([along(x, n, k) for k in range(3)] for x, n in ((a, axisa), (b, axisb)))
    return stack(*(u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2] for k in range(3)), axis=axisc)
