"""Joining elementwise steps into one, which is then one loop forward and one for each gradient."""

import itertools

from puzzle.ops.algebra.expression import NUMBER, Expression
from puzzle.ops.algebra.program import isPointwise, stretchesOf
from puzzle.ops.algebra.recipe import Term
from puzzle.plan.fuse import Step


def chained(steps: list[Step], live: frozenset[int]) -> list[Step]:
    """A joined step stands where the last of its members did."""
    links = {place for place, step in enumerate(steps) if _isLink(step)}
    if not links:
        return steps
    makers = {slot: place for place, step in enumerate(steps) for slot in step.results}
    # Another kind of op may write to an array that is given, as batch norm does, so no reader of one moves past it.
    barriers = list(itertools.accumulate(place not in links for place in range(len(steps))))

    def mayJoin(place: int, end: int) -> bool:
        return {place, end} <= links and (barriers[place] == barriers[end] or _readsOnly(steps[place], makers))

    inputs = [[makers[slot] for slot in step.operands if slot in makers] for step in steps]
    stretches = stretchesOf(range(len(steps)), inputs.__getitem__, {makers[x] for x in live if x in makers}, mayJoin)
    return [_joined([steps[n] for n in stretches[end]]) if end in links else steps[end] for end in sorted(stretches)]


def _isLink(step: Step) -> bool:
    return type(step.op) is Expression and isPointwise(step.op.recipe[-1][0])


def _readsOnly(step: Step, slots: dict[int, int]) -> bool:
    """Numbers aside."""
    given = [term for term in step.op.recipe if term[0] is None]
    return all(slot in slots or term == NUMBER for slot, term in zip(step.operands, given, strict=True))


def _joined(members: list[Step]) -> Step:
    recipe: list[Term] = []
    places: dict[int, int] = {}  # In the recipe, of each slot.
    operands: list[int] = []
    for step in members:
        slots, own = iter(step.operands), list[int]()
        for make, attrs, inputs in step.op.recipe:
            if make is None and (slot := next(slots)) in places:
                own.append(places[slot])
                continue
            if make is None:
                places[slot] = len(recipe)
                operands.append(slot)
            own.append(len(recipe))
            recipe.append((make, attrs, tuple(own[n] for n in inputs)))
        places[step.results[0]] = own[-1]
    last, stoodFor = members[-1], tuple(place for step in members for place in step.members)
    return Step(Expression(tuple(recipe)), tuple(operands), last.results, last.dtype, stoodFor)
