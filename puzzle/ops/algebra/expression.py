"""Rows as an op, which a trace plans like any other."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from puzzle.core.array import GPUArray
from puzzle.core.storage import Storage
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import copied, isDense
from puzzle.kernels.rearrange import Piece
from puzzle.ops.algebra.graph import Node, leaf
from puzzle.ops.algebra.program import computed
from puzzle.ops.algebra.recipe import GIVEN, NUMBER, Recipe, lazyNodes
from puzzle.ops.algebra.structure import matmul, pick, stopGradient
from puzzle.ops.op import Op, Spec, Target

# Which arrays may be views of those that an op was given, rather than copies.
Views = Literal["none", "dense", "any"]


class Expression(Op):
    """The last term of the recipe, whose first terms are the operands. Its backward pass is derived from the rows.

    A fused plan allows it views, as its result and as the gradients that it passes back.
    """

    recipe: Recipe
    resultViews: Views = "none"
    gradientViews: Views = "none"

    @property
    def _passesGradient(self) -> bool:  # type: ignore[override]
        """A plain pass gives every child a gradient, if only of zeros."""
        return self.recipe[-1][0] is not stopGradient or self.gradientViews == "none"

    def infer(self, *operands: Spec) -> Spec:
        forms = [(n, (), SINGLE, True) if self.recipe[n] == NUMBER else (n, *x, False) for n, x in enumerate(operands)]
        y = lazyNodes(self.recipe, tuple(forms))[-1]
        return Spec(y.shape, y.dtype)

    def forward(self, *operands: GPUArray) -> tuple[GPUArray, dict[int, Node]]:
        terms = enumerate(zip(self.recipe, operands, strict=False))
        known = {n: Node((), SINGLE, x, weak=True) if term == NUMBER else leaf(x) for n, (term, x) in terms}
        (y,) = computed(self.recipe, known)
        if not _isAllowed(self.resultViews, y, _storagesOf(operands)):
            y = copied(y)
        y._storage.pinned = True  # Backward may need it.
        return y, known | {len(self.recipe) - 1: leaf(y)}

    def backward(self, known: dict[int, Node], dy: GPUArray, *targets: Target | None) -> None:
        wanted = {n: target for n, target in enumerate(targets) if target and known[n].dtype.kind == "f"}
        if self.recipe[-1][0] is pick and wanted:
            return wanted[0]._putPiece(Piece(dy, dict(self.recipe[-1][1])["index"], known[0].shape))
        result, seed = len(self.recipe) - 1, len(self.recipe)
        asked = (result,), (seed,), tuple(wanted)
        found = computed((*self.recipe, GIVEN), known | {seed: leaf(dy)}, asked)
        kept, passed = _storagesOf(node.value for node in known.values()), {dy._storage}
        for (place, target), gradient in zip(wanted.items(), found, strict=True):
            if gradient._storage in kept or not _isAllowed(self.gradientViews, gradient, passed):
                gradient = copied(gradient, like=known[place].array())  # That is the layout which its maker works in.
            gradient._storage.pinned |= not isDense(gradient)  # Nothing may be added onto a broadcast.
            passed.add(gradient._storage)
            target.put(gradient)
        return None

    def _copying(self) -> Op:
        return Expression(self.recipe, "none", self.gradientViews)

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return math.prod((*result.shape, operands[0].shape[-1])) if self.recipe[-1][0] is matmul else 0


def _isAllowed(views: Views, array: GPUArray, others: set[Storage]) -> bool:
    return views == "any" or (isDense(array) and (views == "dense" or array._storage not in others))


def _storagesOf(values: Iterable[Any]) -> set[Storage]:
    return {x._storage for x in values if isinstance(x, GPUArray)}
