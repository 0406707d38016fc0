"""Rows as an op, which a trace plans like any other."""

import functools
from collections.abc import Sequence
from typing import Any

from puzzle.core.array import GPUArray
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.graph import Node, leaf
from puzzle.ops.algebra.recipe import GIVEN, Pull, Recipe, Term, evaluated, lazyNodes
from puzzle.ops.op import Op, Spec, Target

NUMBER: Term = (None, (("weak", True),), ())  # An operand that takes the type of the arrays that it meets.


class Expression(Op):
    """The last term of the recipe, whose given terms are the operands. Its backward pass is derived from the rows."""

    recipe: Recipe

    def infer(self, *operands: Spec) -> Spec:
        forms = tuple((n, *(((), SINGLE) if weak else x), weak) for (n, weak), x in self._placed(operands))
        y = lazyNodes(self.recipe, forms)[-1]
        return Spec(y.shape, y.dtype)

    def forward(self, *operands: GPUArray | float) -> tuple[GPUArray, dict[int, Node]]:
        known = {n: Node((), SINGLE, x, weak=True) if weak else leaf(x) for (n, weak), x in self._placed(operands)}
        (y,) = evaluated(self.recipe, known)
        y._storage.pinned = True  # Backward may need it.
        return y, known | {len(self.recipe) - 1: leaf(y)}

    def backward(self, known: dict[int, Node], dy: GPUArray, *targets: Target | None) -> None:
        wanted = [(n, target) for (n, _), target in self._placed(targets) if target and known[n].dtype.kind == "f"]
        seed = len(self.recipe)
        pull = Pull((seed - 1,), (seed,), tuple([place for place, _ in wanted]))
        found = evaluated((*self.recipe, GIVEN), known | {seed: leaf(dy)}, pull)
        for (_, target), gradient in zip(wanted, found, strict=True):
            target.put(gradient)

    def _placed(self, operands: Sequence[Any]) -> Any:
        return zip(_givenIn(self), operands, strict=True)


@functools.lru_cache(maxsize=4096)
def _givenIn(op: Expression) -> list[tuple[int, bool]]:
    """The place of each operand, and whether it is a number."""
    return [(place, term == NUMBER) for place, term in enumerate(op.recipe) if term[0] is None]
