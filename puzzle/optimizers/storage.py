"""An optimizer's hyperparameters and states, to and from a file's datasets."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from puzzle.checkpoint.former_names import formerPath
from puzzle.checkpoint.hdf import Reader, inFormOf, write
from puzzle.core.array import GPUArray
from puzzle.errors import CheckpointError
from puzzle.modules.module import Module
from puzzle.optimizers.states import GlobalStates, LocalStates, State, trainableByType

PADDED_BYTES = 16  # PuzzleLib's GPU back ends start each variable of a flat state at a multiple of this.


def save(target: Any, attrs: dict[str, Any], states: LocalStates, name: str) -> bytes | None:
    items = [(f"{name}.attrs/{key}", value) for key, value in attrs.items()]
    for owner, state in states.public.items():
        items += [(f"{name}.states/{owner}.{key}", value) for key, value in state.items()]
    items += [(f"{name}.missed/{path}", np.int64(count)) for path, count in states.missed.items()]
    if isinstance(states, GlobalStates):  # Nothing else tells whose paths gave a flat state its order.
        items.append((f"counters/{name}.order", np.int64(_digest(states.variables))))
    return write(target, items, groups=[f"{name}.attrs", f"{name}.states"])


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


def loadStates(file: Reader, states: LocalStates, name: str, net: Module) -> None:
    """Either way of keeping states loads into either. Everything is read and checked before anything is set."""
    paths = _pathsByStoredName(file, states, name, net)
    missed = {path: file.integer(key) for at, path in paths.items() if (key := f"{name}.missed/{at}") in file}
    changes = list(_storedValues(file, states, f"{name}.states", paths))
    for state, key, values in changes:
        if isinstance(state[key], GPUArray | np.ndarray):
            state[key][...] = values  # In place, since it may be a view of a flat state.
        else:
            state[key] = inFormOf(state[key], values)
    states.missed = missed


def _pathsByStoredName(file: Reader, states: LocalStates, name: str, net: Module) -> dict[str, str]:
    """A variable goes by its path, unless the file was written when the net's modules had other names."""
    former = {formerPath(net, path): path for path in states.variables}
    owners = file.namesByOwner(f"{name}.states").keys()
    if (order := f"counters/{name}.order") in file:
        isFormer = file.integer(order) == _digest(former)
    else:  # Either it names the variables, or it is flat and from release 0.1.0 or PuzzleLib.
        isFormer = bool(file.version) and not owners & (states.variables.keys() - former.keys())
    return former if isFormer else {path: path for path in states.variables}


def _digest(paths: Iterable[str]) -> int:
    return zlib.crc32(ascii(sorted(paths)).encode())


def _storedValues(
    file: Reader, states: LocalStates, group: str, ownPaths: dict[str, str]
) -> Iterator[tuple[State, str, np.ndarray]]:
    stored = file.namesByOwner(group)
    for dtype, paths in trainableByType({at: states.variables[path] for at, path in ownPaths.items()}).items():
        # PuzzleLib's CPU back ends write the type as Python prints it.
        flat = next((owner for owner in (dtype.name, str(dtype.type)) if owner in stored), None)
        shared = states.packs[dtype].state if isinstance(states, GlobalStates) else {}
        holders: dict[str, dict[str, State]] = {}  # For each key, the variables' states that have it.
        for path in paths:
            state = states.byPath[ownPaths[path]]
            if extra := [key for key in stored.get(flat or path, ()) if key not in state and key not in shared]:
                raise CheckpointError(f"it has a state {extra[0]!r} for {path!r}, which setupState does not make")
            for key in state:
                holders.setdefault(key, {})[path] = state

        for key, own in holders.items():
            current, whole = [state[key] for state in own.values()], f"{group}/{flat}.{key}"
            if flat and whole in file and file.form(whole)[0] and hasattr(current[0], "shape"):
                values = _cut(file, whole, current, dtype)
            else:
                values = [_read(file, f"{group}/{flat or path}.{key}", state[key]) for path, state in own.items()]
            yield from zip(own.values(), itertools.repeat(key), values)
        for key in shared:
            if key not in holders:  # It is kept once, rather than for each element.
                yield shared, key, _read(file, f"{group}/{flat or dtype.name}.{key}", shared[key])


def _read(file: Reader, key: str, current: Any) -> np.ndarray:
    shown = key.partition(".states/")[2]
    if key not in file:
        raise CheckpointError(f"it has no state {shown!r}, so it is of another net or optimizer")
    if isinstance(current, GPUArray | np.ndarray):
        return file.fitting(key, current.shape, current.dtype, f"the state {shown}")
    return file.array(key)


def _cut(file: Reader, key: str, arrays: list[GPUArray], dtype: np.dtype) -> list[np.ndarray]:
    """A flat state as the parts that belong to each variable."""
    sizes, unit = [array.size for array in arrays], PADDED_BYTES // dtype.itemsize
    padded = [size + -size % unit for size in sizes]
    steps = padded if not file.version and file.form(key)[0] == (sum(padded),) else sizes
    flat = file.fitting(key, (sum(steps),), arrays[0].dtype, f"the state {key.rpartition('/')[2]}")
    starts = itertools.accumulate(steps, initial=0)
    return [flat[start : start + array.size].reshape(array.shape) for start, array in zip(starts, arrays, strict=False)]
