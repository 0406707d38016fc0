"""An optimizer's hyperparameters and states, to and from a file's datasets."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.checkpoint.hdf import Contents, Reader, inFormOf
from puzzle.core.array import GPUArray
from puzzle.errors import CheckpointError
from puzzle.optimizers.states import GlobalStates, LocalStates, State, trainableByType

Change = tuple[State, str, np.ndarray]

PADDED_BYTES = 16  # PuzzleLib's GPU back ends start each variable of a flat state at a multiple of this.


def contentsOf(attrs: dict[str, Any], states: LocalStates, name: str) -> Contents:
    contents = Contents(groups=[f"{name}.attrs", f"{name}.states"])
    for key, value in attrs.items():
        contents.add(f"{name}.attrs/{key}", value)
    for owner, state in states.public.items():
        for key, value in state.items():
            contents.add(f"{name}.states/{owner}.{key}", value)
    for path, count in states.missed.items():
        contents.add(f"{name}.missed/{path}", np.int64(count))
    return contents


def readAttrs(file: Reader, current: dict[str, Any], name: str) -> dict[str, Any]:
    stored = file.under(f"{name}.attrs")
    if f"{name}.states" not in file:
        others = [other for other in file.optimizers() if "/" not in other]
        raise CheckpointError(f"it has no optimizer named {name!r}" + f", but has {others}" * bool(others))
    if set(stored) != set(current):
        raise CheckpointError(f"it is of another kind of optimizer, with {sorted(stored)} for {sorted(current)}")

    values = {key: inFormOf(current[key], file.array(f"{name}.attrs/{key}")) for key in current}
    for key, value in values.items():
        if isinstance(current[key], int | float) and not isinstance(value, int | float):
            raise CheckpointError(f"its {key} must be a number, got {value!r:.80}")
    return values | {"t": file.integer(f"{name}.attrs/t")}


def readMissed(file: Reader, states: LocalStates, name: str) -> dict[str, int]:
    return {path: file.integer(key) for path in states.variables if (key := f"{name}.missed/{path}") in file}


def loadStates(file: Reader, states: LocalStates, name: str) -> None:
    """Either way of keeping states loads into either. Everything is read and checked before anything is set."""
    group = f"{name}.states"
    stored, changes = file.namesByOwner(group), list[Change]()
    for dtype, variables in trainableByType(states.variables).items():
        # PuzzleLib's CPU back ends write the type as Python prints it.
        flat = next((owner for owner in (dtype.name, str(dtype.type)) if owner in stored), None)
        shared = states.packs[dtype].state if isinstance(states, GlobalStates) else {}
        own = {path: states.byPath[path] for path in variables}
        for path, state in own.items():
            if extra := [key for key in stored.get(flat or path, ()) if key not in state and key not in shared]:
                raise CheckpointError(f"it has a state {extra[0]!r} for {path!r}, which setupState does not make")
        if flat is None:
            changes += [_read(file, state, key, f"{group}/{path}") for path, state in own.items() for key in state]
        else:
            changes += _flatChanges(file, f"{group}/{flat}", [*own.values()], dtype)
        whole = [key for key in shared if key not in own[min(own)]]  # Kept once, rather than for each element.
        changes += [_read(file, shared, key, f"{group}/{flat or dtype.name}") for key in whole]

    for state, key, values in changes:
        if isinstance(state[key], GPUArray | np.ndarray):
            state[key][...] = values  # In place, since it may be a view of a flat state.
        else:
            state[key] = inFormOf(state[key], values)


def _flatChanges(file: Reader, owner: str, own: list[State], dtype: np.dtype) -> Iterator[Change]:
    for key in dict.fromkeys(key for state in own for key in state):
        holders = [state for state in own if key in state]
        if f"{owner}.{key}" in file and file.form(f"{owner}.{key}")[0] and hasattr(holders[0][key], "shape"):
            parts = _cut(file, f"{owner}.{key}", [state[key] for state in holders], dtype)
            yield from ((state, key, part) for state, part in zip(holders, parts, strict=True))
        else:
            yield from (_read(file, state, key, owner) for state in holders)


def _read(file: Reader, state: State, key: str, owner: str) -> Change:
    current, place = state[key], f"{owner}.{key}"
    shown = place.partition(".states/")[2]
    if place not in file:
        raise CheckpointError(f"it has no state {shown!r}, so it is of another net or optimizer")
    if isinstance(current, GPUArray | np.ndarray):
        return state, key, file.fitting(place, current.shape, current.dtype, f"the state {shown}")
    return state, key, file.array(place)


def _cut(file: Reader, key: str, arrays: list[GPUArray], dtype: np.dtype) -> list[np.ndarray]:
    """A flat state as the parts that belong to each variable."""
    sizes, unit = [array.size for array in arrays], PADDED_BYTES // dtype.itemsize
    padded = [size + -size % unit for size in sizes]
    steps = padded if not file.version and file.form(key)[0] == (sum(padded),) else sizes
    flat = file.fitting(key, (sum(steps),), arrays[0].dtype, f"the state {key.rpartition('/')[2]}")
    starts = itertools.accumulate(steps, initial=0)
    return [flat[start : start + array.size].reshape(array.shape) for start, array in zip(starts, arrays, strict=False)]
