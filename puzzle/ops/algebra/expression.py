"""Rows as an op, which a trace plans like any other."""

import math
from typing import Any

from puzzle.core.array import GPUArray
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.graph import Node, leaf
from puzzle.ops.algebra.program import evaluated
from puzzle.ops.algebra.recipe import GIVEN, NUMBER, Recipe, lazyNodes
from puzzle.ops.algebra.structure import matmul
from puzzle.ops.op import Op, Spec, Target


class Expression(Op):
    """The last term of the recipe, whose first terms are the operands. Its backward pass is derived from the rows."""

    recipe: Recipe

    def infer(self, *operands: Spec) -> Spec:
        forms = [(n, (), SINGLE, True) if self.recipe[n] == NUMBER else (n, *x, False) for n, x in enumerate(operands)]
        y = lazyNodes(self.recipe, tuple(forms))[-1]
        return Spec(y.shape, y.dtype)

    def forward(self, *operands: GPUArray) -> tuple[GPUArray, dict[int, Node]]:
        terms = enumerate(zip(self.recipe, operands, strict=False))
        known = {n: Node((), SINGLE, x, weak=True) if term == NUMBER else leaf(x) for n, (term, x) in terms}
        (y,) = evaluated(self.recipe, known, keepsLayouts=True)
        y._storage.pinned = True  # Backward may need it.
        return y, known | {len(self.recipe) - 1: leaf(y)}

    def backward(self, known: dict[int, Node], dy: GPUArray, *targets: Target | None) -> None:
        wanted = {n: target for n, target in enumerate(targets) if target and known[n].dtype.kind == "f"}
        result, seed = len(self.recipe) - 1, len(self.recipe)
        asked = (result,), (seed,), tuple(wanted)
        found = evaluated((*self.recipe, GIVEN), known | {seed: leaf(dy)}, asked, keepsLayouts=True)
        for target, gradient in zip(wanted.values(), found, strict=True):
            target.put(gradient)

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        return math.prod((*result.shape, operands[0].shape[-1])) if self.recipe[-1][0] is matmul else 0
