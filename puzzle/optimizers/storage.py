"""An optimizer's hyperparameters and states, to and from a file's datasets."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.checkpoint.hdf import Contents, Reader
from puzzle.device.array import GPUArray
from puzzle.errors import CheckpointError
from puzzle.optimizers.states import GlobalStates, LocalStates, State

Change = tuple[State, str, np.ndarray]

PADDED_BYTES = 16  # PuzzleLib's GPU back ends start each variable of a flat state at a multiple of this.


def contentsOf(attrs: dict[str, Any], states: LocalStates, name: str) -> Contents:
    contents = Contents(groups=[f"{name}.attrs", f"{name}.states"])
    for key, value in attrs.items():
        contents.add(f"{name}.attrs/{key}", value)
    for owner, state in states.public.items():
        for key, value in state.items():
            contents.add(f"{name}.states/{owner}.{key}", value)
    return contents


def readAttrs(file: Reader, current: dict[str, Any], name: str) -> dict[str, Any]:
    stored = file.under(f"{name}.attrs")
    if f"{name}.states" not in file:
        others = [key.removesuffix(".states") for key in file.keys if key.endswith(".states") and "/" not in key]
        raise CheckpointError(f"it has no optimizer named {name!r}" + f", but has {others}" * bool(others))
    if set(stored) != set(current):
        raise CheckpointError(f"it is of another kind of optimizer, with {sorted(stored)} for {sorted(current)}")

    values = {key: _plain(file.array(f"{name}.attrs/{key}"), current[key]) for key in current}
    for key, value in values.items():
        if isinstance(current[key], int | float) and not isinstance(value, int | float):
            raise CheckpointError(f"its {key} must be a number, got {value!r:.80}")
    return values | {"t": file.integer(f"{name}.attrs/t")}


def loadStates(file: Reader, states: LocalStates, name: str) -> None:
    """Either way of keeping states loads into either. Everything is read and checked before anything is set."""
    groups = _pathsByType(states).items()
    changes = [change for dtype, paths in groups for change in _changes(file, f"{name}.states", states, dtype, paths)]
    for state, key, values in changes:
        if isinstance(state[key], GPUArray):
            state[key].set(values)
        else:
            state[key] = _plain(values, state[key])


def _changes(file: Reader, group: str, states: LocalStates, dtype: np.dtype, paths: list[str]) -> Iterator[Change]:
    """For the variables of one type."""
    own = [states.byPath[path] for path in paths]
    whole = states.packs[dtype].state if isinstance(states, GlobalStates) else own[0]
    for key in whole:
        # PuzzleLib's CPU back ends write the type as Python prints it.
        flat = [place for owner in (dtype.name, dtype.type) if (place := f"{group}/{owner}.{key}") in file]
        if not all(key in state for state in own):
            yield _read(file, whole, key, f"{group}/{dtype.name}.{key}" if not flat else flat[0])
        elif flat and isinstance(whole[key], GPUArray):
            parts = _cut(file, flat[0], [state[key] for state in own], dtype)
            yield from ((state, key, part) for state, part in zip(own, parts, strict=True))
        else:
            yield from (
                _read(file, state, key, f"{group}/{path}.{key}") for path, state in zip(paths, own, strict=True)
            )


def _read(file: Reader, state: State, key: str, place: str) -> Change:
    current, shown = state[key], place.partition("/")[2]
    if place not in file:
        raise CheckpointError(f"it has no state {shown!r}, so it is of another net or optimizer")
    if isinstance(current, GPUArray):
        return state, key, file.fitting(place, current.shape, current.dtype, f"the state {shown}")
    return state, key, file.array(place)


def _pathsByType(states: LocalStates) -> dict[np.dtype, list[str]]:
    paths: dict[np.dtype, list[str]] = {}
    for path, var in sorted(states.variables.items()):
        if var.grad is not None:
            paths.setdefault(var.data.dtype, []).append(path)
    return paths


def _cut(file: Reader, key: str, arrays: list[GPUArray], dtype: np.dtype) -> list[np.ndarray]:
    """A flat state as the parts that belong to each variable."""
    sizes, unit = [array.size for array in arrays], PADDED_BYTES // dtype.itemsize
    padded = [size + -size % unit for size in sizes]
    steps = padded if file.form(key)[0] == (sum(padded),) else sizes
    flat = file.fitting(key, (sum(steps),), arrays[0].dtype, f"the state {key.rpartition('/')[2]}")
    starts = itertools.accumulate(steps, initial=0)
    return [flat[start : start + array.size].reshape(array.shape) for start, array in zip(starts, arrays, strict=False)]


def _plain(values: np.ndarray, like: Any) -> Any:
    return values if isinstance(like, np.ndarray) else values.tolist()
