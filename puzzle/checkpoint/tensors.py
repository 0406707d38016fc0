"""Weights alone, in the safetensors format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint.former_names import namedToFit
from puzzle.checkpoint.hdf import explaining, openRegular
from puzzle.checkpoint.protocol import Saved
from puzzle.core.array import GPUArray
from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.errors import CheckpointError

TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1"}
TYPES |= {"U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?"}
MOST_LISTED = 4


def saveSafetensors(net: Saved, path: str | os.PathLike[str]) -> None:
    """Write a net's variables, running statistics and counters, atomically. The net's structure is not stored.

    The keys are dotted paths, as `getVar` takes them. A tied variable is stored under its first.
    """
    tensors = {key: array.get() for key, array in _arraysOf(net).items()}
    for key, (module, name) in _countersOf(net).items():
        tensors[key] = np.array(module._savedCounters()[name], np.int64)
    content = importExtra("safetensors.numpy", "saveSafetensors").save(tensors)
    with explaining(net, "save", path):
        writeAtomically(Path(path), content)


def loadSafetensors(net: Saved, path: str | os.PathLike[str]) -> None:
    """Fill a net from a file with the keys that `saveSafetensors` writes: all of it, or nothing."""
    tensors = readTensors(net, path)
    named = namedToFit(net, lambda named: _arraysOf(named).keys() <= tensors.keys())
    fill(named, tensors, f"{net}: cannot load {os.fspath(path)!r}")


def readTensors(user: object, path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    library = importExtra("safetensors", user)
    with explaining(user, "load", path), openRegular(Path(path).expanduser()) as file:
        try:
            stored = library.deserialize(file.read())
        except library.SafetensorError as error:
            raise CheckpointError(f"it is damaged, or not a safetensors file ({error})") from error
        return {key: valuesOf(key, tensor).reshape(tensor["shape"]) for key, tensor in stored}


def valuesOf(key: str, tensor: Mapping[str, Any]) -> np.ndarray:
    if tensor["dtype"] == "BF16":  # The upper half of a float32.
        return (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    if tensor["dtype"] not in TYPES:
        raise CheckpointError(f"{key!r} is of the type {tensor['dtype']}, which NumPy lacks")
    return np.frombuffer(tensor["data"], TYPES[tensor["dtype"]])


@np.errstate(all="ignore")  # A warning about some NaN, raised as an error, would leave the net half filled.
def fill(net: Saved, tensors: Mapping[str, np.ndarray], failure: str) -> None:
    arrays, counters = _arraysOf(net), _countersOf(net)
    if missing := [key for key in arrays if key not in tensors]:
        raise CheckpointError(f"{failure}: it lacks {listed(missing)}")
    if spare := sorted(tensors.keys() - arrays.keys() - counters.keys()):
        raise CheckpointError(f"{failure}: the net has no place for {listed(spare)}")
    for key, values in tensors.items():
        like: Any = arrays.get(key, np.int64(0))
        shape, dtype = like.shape, like.dtype
        if values.shape != shape or (values.dtype.kind == "f") != (dtype.kind == "f"):
            raise CheckpointError(f"{failure}: {key!r} is {values.dtype} {values.shape}, but must be {dtype} {shape}")
        if dtype.kind != "f" and (values.astype(dtype) != values).any():
            raise CheckpointError(f"{failure}: {key!r} has values that {dtype} cannot hold")
        if key not in arrays and values < 0:
            raise CheckpointError(f"{failure}: the counter {key!r} must be at least 0, got {values}")
        if dtype.kind == "f" and float(abs(values[np.isfinite(values)]).max(initial=0)) > float(np.finfo(dtype).max):
            raise CheckpointError(f"{failure}: {key!r} has values that are too large for {dtype}")

    for key, array in arrays.items():
        array.set(tensors[key])
    for key, (module, name) in counters.items():
        module._restoreCounters({name: int(tensors[key])} if key in tensors else {})


def listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:MOST_LISTED])) + f" and {len(keys) - MOST_LISTED} more" * (len(keys) > MOST_LISTED)


def _arraysOf(net: Saved) -> dict[str, GPUArray]:
    arrays: dict[str, GPUArray] = {}
    seen: set[int] = set()
    for path, module in net._walk():
        for name, array in ({name: var.data for name, var in module.vars.items()} | module.attrs).items():
            if isinstance(array, GPUArray) and id(array) not in seen:
                seen.add(id(array))
                if arrays.setdefault(key := _keyOf(path, name), array) is not array:
                    raise CheckpointError(f"{net}: two arrays would share the key {key!r}")
    return arrays


def _countersOf(net: Saved) -> dict[str, tuple[Saved, str]]:
    return {_keyOf(path, name): (module, name) for path, module in net._walk() for name in module._counters}


def _keyOf(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
