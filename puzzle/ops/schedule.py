"""The two passes that a net's plan and a `Program` share: which steps are one loop, and when each value is spent."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

LONGEST_STRETCH = 100  # Bounds the time to compile one, and the number of its arguments.

Item = TypeVar("Item")


def stretchesOf(
    order: Sequence[Item],
    inputsOf: Callable[[Item], Iterable[Item]],
    kept: Container[Item],
    mayJoin: Callable[[Item, Item], bool],
) -> list[list[Item]]:
    """The groups that are one step each, in order. An item joins the stretch that has all its readers."""
    readers: dict[Item, set[Item]] = {}
    stretches: dict[Item, list[Item]] = {}  # By their last items.
    for item in reversed(order):
        end, *others = readers.get(item, [item])
        if others or item in kept or end is item or len(stretches[end]) == LONGEST_STRETCH or not mayJoin(item, end):
            end = item
        stretches.setdefault(end, []).append(item)
        for x in inputsOf(item):
            readers.setdefault(x, set()).add(end)
    return [members[::-1] for members in reversed(stretches.values())]


def spentAfter(uses: Sequence[Iterable[Item]], kept: Container[Item]) -> list[list[Item]]:
    """For each step, given the values that each uses, those that no later one does."""
    lastUses = {x: place for place, used in enumerate(uses) for x in used if x not in kept}
    spent: list[list[Item]] = [[] for _ in uses]
    for x, place in lastUses.items():
        spent[place].append(x)
    return spent
