"""What a trace keeps of each op that is applied. A step that recurs finds all its notes ready."""

import enum
import functools
from typing import Any, NamedTuple

import numpy as np

from puzzle.ops.op import Op, Spec
from puzzle.plan.fuse import NOTHING, Slots

NUMBER = Spec((), np.dtype(np.float64))

Noted = tuple[Op, Slots, Slots, np.dtype | None]  # An op, its operands, its results, and the first one's type.


class Role(enum.IntEnum):
    """What an operand is to a replay."""

    PENDING = 0  # An op of the trace will compute it.
    INPUT = 1  # Another array at each step.
    HOST_INPUT = 2  # What a user's module has given in place of a device array. It cannot be replayed.
    NUMBER = 3
    STATE = 4  # The same array at each step.
    CACHE = 5  # Any other object. What it holds depends on the versions of the weights.
    ABSENT = 6  # It is None.


class Note:
    """An op whose first new slot is `first`. Each operand comes as its form.

    That is (slot, spec, role) for a stand-in, (shape, dtype) for a device array, and the class of anything else.
    """

    def __init__(self, op: Op, first: int, *forms: Any) -> None:
        self.specs: list[Spec | None] = []  # Of the slots that it adds for operands.
        slots, specs, roles = [], [], []
        for form in forms:
            slot, spec, role = _described(form)
            if slot is None:
                slot = first + len(self.specs)
                self.specs.append(spec)
            slots.append(slot)
            specs.append(spec)
            roles.append(role)

        inferred = _inferred(op, *specs)
        self.givesList = type(inferred) is list
        self.results: list[Spec] = inferred if self.givesList else [inferred]
        results = tuple(range(first + len(self.specs), first + len(self.specs) + len(self.results)))
        self.noted: Noted = op, tuple(slots), results, self.results[0][1] if results else None
        self.given = [(slot, role) for slot, role in zip(slots, roles, strict=True) if role is not Role.PENDING]


noteOf = functools.lru_cache(maxsize=8192)(Note)


class Layout(NamedTuple):
    """Of the given operands of some notes: their slots, and which are what. An input counts once."""

    slots: Slots
    areInputs: list[bool]
    areNumbers: list[bool]
    areState: list[bool]
    isReplayable: bool
    areCached: list[bool]  # The state that a cache may be made from. It is empty if there is no cache.


@functools.lru_cache(maxsize=1024)
def layoutOf(notes: tuple[Note, ...]) -> Layout:
    given = [item for note in notes for item in note.given]
    slots, roles = tuple(slot for slot, _ in given), tuple(role for _, role in given)
    lastPlaces = {slot: place for place, slot in enumerate(slots)}
    return Layout(
        slots,
        areInputs=[role is Role.INPUT and lastPlaces[slot] == place for place, (slot, role) in enumerate(given)],
        areNumbers=[role is Role.NUMBER for role in roles],
        areState=[role in (Role.STATE, Role.CACHE) for role in roles],
        isReplayable=Role.HOST_INPUT not in roles and all(note.noted[0].replayable for note in notes),
        areCached=_cachedState(notes) if Role.CACHE in roles else [],
    )


def _cachedState(notes: tuple[Note, ...]) -> list[bool]:
    """A fused op may take in its neighbours' state, so only what an op writes at every step is left out."""
    return [role is Role.STATE and not note.noted[0]._writesState for note in notes for _, role in note.given]


def _described(form: Any) -> tuple[int | None, Any, Role]:
    """An operand's slot if it has one yet, its spec and its role."""
    if isinstance(form, tuple):
        return form if len(form) == 3 else (None, Spec(*form), Role.STATE)
    if form is type(None):
        return NOTHING, None, Role.ABSENT
    return (None, NUMBER, Role.NUMBER) if issubclass(form, float | int | np.number) else (None, None, Role.CACHE)


@functools.lru_cache(maxsize=8192)
def _inferred(op: Op, *specs: Any) -> Any:
    return op.infer(*(spec and Spec(*spec) for spec in specs))
