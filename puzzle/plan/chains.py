"""Joining elementwise steps into one, which is then one loop forward and one backward; and sparing copies."""

import itertools

from puzzle.ops.algebra.elementwise import add
from puzzle.ops.algebra.expression import Expression, Views
from puzzle.ops.algebra.recipe import NUMBER, Term
from puzzle.ops.op import Op
from puzzle.ops.pointwise import AddAll
from puzzle.ops.schedule import stretchesOf
from puzzle.plan.fuse import Step

ADDITION = Expression(add._alone)


def withSumsAsLayers(steps: list[Step], live: frozenset[int], sums: frozenset[int]) -> list[Step]:
    """`sums` are the results of each `+` that broadcasts nothing. One that joins no chain is fused as an `Add` is."""
    lone = {step.results[0] for step in chained(steps, live) if step.op is ADDITION} & sums
    return [step._replace(op=AddAll()) if lone.intersection(step.results) else step for step in steps]


def chained(steps: list[Step], live: frozenset[int]) -> list[Step]:
    """A joined step stands where the last of its members did."""
    links = {place for place, step in enumerate(steps) if _isElementwise(step.op)}
    if not links:
        return steps
    makers = {slot: place for place, step in enumerate(steps) for slot in step.results}
    # Another kind of op may write to an array that is given, as batch norm does, so no reader of one moves past it.
    barriers = list(itertools.accumulate(place not in links for place in range(len(steps))))
    movable = {n for n in links if all(slot in makers or term == NUMBER for slot, term in _given(steps[n]))}

    def mayJoin(place: int, end: int) -> bool:
        return {place, end} <= links and (barriers[place] == barriers[end] or place in movable)

    inputs = [[makers[slot] for slot in step.operands if slot in makers] for step in steps]
    stretches = stretchesOf(range(len(steps)), inputs.__getitem__, {makers[x] for x in live if x in makers}, mayJoin)
    return [_joined([steps[n] for n in places]) if places[-1] in links else steps[places[0]] for places in stretches]


def withViews(steps: list[Step], live: frozenset[int]) -> list[Step]:
    """What Python does not hold may be a view. An `Expression` takes any strides, but a layer would have to copy."""
    ofExpressions = {step.results[0] for step in steps if type(step.op) is Expression}
    readByLayers = {slot for step in steps if type(step.op) is not Expression for slot in step.operands}

    def viewing(step: Step) -> Step:
        forward: Views = "none" if step.results[0] in live else "dense" if step.results[0] in readByLayers else "any"
        follows = all(slot in ofExpressions or term == NUMBER for slot, term in _given(step))
        return step._replace(op=Expression(step.op.recipe, forward, "any" if follows else "dense"))

    return [viewing(step) if type(step.op) is Expression else step for step in steps]


def _isElementwise(op: Op) -> bool:
    return type(op) is Expression and getattr(op.recipe[-1][0], "formula", None) is not None


def _given(step: Step) -> list[tuple[int, Term]]:
    return list(zip(step.operands, step.op.recipe, strict=False))


def _joined(members: list[Step]) -> Step:
    made = {step.results[0] for step in members}
    given = {slot: term for step in members for slot, term in _given(step) if slot not in made}
    recipe, places = list(given.values()), {slot: place for place, slot in enumerate(given)}
    for step in members:
        own = [places[slot] for slot in step.operands]  # Where each of the step's terms is in the joined recipe.
        for make, attrs, inputs in step.op.recipe[len(own) :]:
            own.append(len(recipe))
            recipe.append((make, attrs, tuple(own[n] for n in inputs)))
        places[step.results[0]] = own[-1]
    stoodFor = tuple(place for step in members for place in step.members)
    return members[-1]._replace(op=Expression(tuple(recipe)), operands=tuple(given), members=stoodFor)
