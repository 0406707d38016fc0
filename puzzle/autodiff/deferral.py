"""Fusing the work of a tape over large arrays."""

from collections.abc import Sequence

from puzzle.core.array import GPUArray
from puzzle.kernels.dispatch import SINGLE
from puzzle.ops.algebra.elementwise import FEWEST_FOR_A_KERNEL
from puzzle.ops.algebra.graph import TABLE, Node, Tape, beforeWriting, inOrder
from puzzle.ops.algebra.recipe import GIVEN, Pull, Recipe, evaluated, recipeOf

LONGEST_TAPE = 500


def computePending(node: Node) -> None:
    """An array takes one kernel. What it is made of stays pending, as the reverse pass can work that out again."""
    with node.value.device:
        if node.size == 1 and node.op is not None:
            operands = [x.current() for x in node.inputs]
            node.value = node.op.compute(node.inputs, operands, node.attrs, node.shape, node.dtype)
        else:
            recipe, places = recipeOf(inOrder([node], lambda x: x.pending > 0))
            (node.value,) = evaluated(recipe, _known(places, recipe))
    node.pending, node.version = 0, node.value._storage.version
    node.value._storage.beforeChange = beforeWriting  # Other pending nodes may read it.


def fusedGradients(
    outputs: Sequence[Node], seeds: Sequence[Node | None], sources: Sequence[Node], tape: Tape
) -> list[GPUArray] | None:
    """As `gradients`; or None where fusing would not pay, or an outer tape needs each step."""
    taped, ends = inOrder(outputs, lambda node: tape in node.tapes), set(sources)
    steps = [node for node in taped if node not in ends]
    sizes = [node.size for node in steps if node.dtype == SINGLE]
    if len(steps) > LONGEST_TAPE or max(sizes, default=0) < FEWEST_FOR_A_KERNEL:
        return None
    if not {node.op for node in steps}.issubset(TABLE.values()):
        return None
    recipe, places = recipeOf(steps, [*sources, *outputs, *filter(None, seeds)])
    if any(node.isTraced for node in places):
        return None
    try:
        hash(recipe)
    except TypeError:  # An index has slices or arrays.
        return None
    pull = Pull(*(tuple(map(places.get, nodes)) for nodes in (outputs, seeds, sources)))  # type: ignore[arg-type]
    return evaluated(recipe, _known(places, recipe), pull)


def _known(places: dict[Node, int], recipe: Recipe) -> dict[int, Node]:
    """Those that have arrays already, or are not made within the recipe."""
    return {n: x for x, n in places.items() if recipe[n] is GIVEN or (x.version is not None and not x.pending)}
