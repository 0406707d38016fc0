"""The settings that both a program and its callbacks may change, and whose values stand when a run is resumed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.core.notices import warn
from puzzle.errors import CheckpointError

Choices = dict[str, Any]

OWNER = "Trainer.fit"
MOST_LISTED = 3


def choicesOf(trainer: Any) -> Choices:
    """Each one's value, by a name that a user would recognise."""
    values = {key: getattr(holder, name) for key, holder, name in _places(trainer)}
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float | None) and value == value}


def settle(trainer: Any, given: Choices, stored: Choices | None, isSameProcess: bool) -> Choices:
    """Choose between what the program has `given` and what the file has just restored. Returns the new "opening".

    The file has the values that the program came with, as "opening", and the "latest". One that the program still
    comes with may have been changed by a callback since, so the latest stands. Any other is a new wish, and wins.
    """
    restored = choicesOf(trainer)
    if stored is None:  # An older file cannot tell the two apart.
        _report({key: restored[key] for key, value in given.items() if restored.get(key, value) != value})
        return given

    opening, latest = stored["opening"], stored["latest"]
    changed = {key: value for key, value in given.items() if opening.get(key, value) != value}
    if isSameProcess:  # Then the program holds the latest values, unless it has changed them.
        changed = {key: value for key, value in changed.items() if latest.get(key) != value}
        _report({key: value for key, value in latest.items() if key not in changed and given.get(key, value) != value})

    wanted = {key: value for key, value in latest.items() if key in given} | changed
    for key, holder, name in _places(trainer):
        if key in wanted and restored.get(key) != wanted[key]:
            assign = object.__setattr__ if name == "frozen" else setattr  # Or a module would freeze all that it holds.
            assign(holder, name, wanted[key])
    return given | {key: value for key, value in opening.items() if key in given} | changed


def checked(stored: Choices) -> Choices:
    parts = [stored.get(name) for name in ("opening", "latest")]
    if not all(isinstance(x, dict) and all(isinstance(v, int | float | None) for v in x.values()) for x in parts):
        raise CheckpointError("its choices are damaged")
    return stored


def _places(trainer: Any) -> Iterator[tuple[str, Any, str]]:
    """A name for each setting, the object that has it, and the attribute."""
    optimizer, net = trainer.optimizer, trainer.module
    yield from ((f"the optimizer's {name}", optimizer, name) for name in optimizer.getAttrDict() if name != "t")
    for path, module in net._walk():  # Options come before variables, whose rates some of them set.
        for name in ["frozen", *filter(module._isOption, list(vars(module)))]:
            yield f"{name} of the module {path!r}", module, name
    for var, paths in net.getVarTable().items():
        for name in ("learnRate", "momRate", "_wc", "frozen"):
            yield f"{name.lstrip('_')} of the variable {paths[0]!r}", var, name


def _report(standing: Choices) -> None:
    if standing:
        listed = ", ".join(f"{key} is {standing[key]}" for key in sorted(standing)[:MOST_LISTED])
        more = f", and {len(standing) - MOST_LISTED} more" * (len(standing) > MOST_LISTED)
        standIn = "the checkpoint's settings stand in place of the program's"
        warn(OWNER, f"{standIn}: {listed}{more}; a callback can change them")
