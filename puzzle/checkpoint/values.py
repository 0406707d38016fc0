"""Constructor arguments as JSON. What JSON lacks becomes an object with one key that starts with `$`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, to_gpu
from puzzle.core.foreign import NUMERIC_KINDS
from puzzle.errors import BlueprintError
from puzzle.registry import functionNamed, registeredName

Path = tuple[str, ...]

LARGEST_ARRAY = 1 << 16
MOST_NESTING = 32
# Two of C's types may share a name, as double and long double do on Windows. NumPy knows which one the name means.
TYPE_NAMES = {np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}


def encode(
    value: Any, paths: Mapping[int, Path], exact: bool, depth: int = 0, inFull: Callable[[Any], Any] | None = None
) -> Any:
    """`paths` has the net's modules by id. Tuples become lists, as in PuzzleLib, unless `exact`.

    It never fails: what cannot be stored is marked, since the weights must be saved all the same. A module outside
    the net is stored only if there is `inFull`, which gives its blueprint.
    """

    def inner(item: Any) -> Any:
        return encode(item, paths, exact, depth + 1, inFull)

    if depth > MOST_NESTING:
        return {"$missing": f"nested more than {MOST_NESTING} deep"}
    match value:
        case Enum() if not exact or isinstance(value, int | float | str):  # Any other differs from its value.
            return inner(value.value)
        case np.floating():
            return float(value)
        case np.bool() | np.integer() | np.str_():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case tuple() if exact and hasattr(value, "_fields"):
            pass  # A plain tuple would lack the names.
        case tuple() if exact:
            return {"$tuple": list(map(inner, value))}
        case list() | tuple() | range():
            return list(map(inner, value))
        case dict() if _isPlainObject(value):
            return {key: inner(item) for key, item in value.items()}
        case dict():
            return {"$dict": [[encode(key, paths, True, depth + 1), inner(item)] for key, item in value.items()]}
        case slice():
            return {"$slice": list(map(inner, (value.start, value.stop, value.step)))}
        case os.PathLike():
            return inner(os.fspath(value))
        case np.ndarray() | GPUArray() if _isPlainNumber(value.dtype) and value.size <= LARGEST_ARRAY:
            tag = "$deviceArray" if isinstance(value, GPUArray) else "$array"
            return {tag: [value.dtype.name, list(value.shape), np.asarray(value).ravel().tolist()]}
        case _ if inFull and hasattr(type(value), "getBlueprint") and id(value) not in paths:
            return {"$blueprint": inFull(value)}
    return _encodeReference(value, paths)


def _isPlainObject(value: dict[Any, Any]) -> bool:
    """The file's keys are sorted, so a dict in any other order must be stored as pairs."""
    return all(isinstance(key, str) and not key.startswith("$") for key in value) and list(value) == sorted(value)


def _isPlainNumber(dtype: np.dtype) -> bool:
    return dtype.kind in NUMERIC_KINDS and dtype.itemsize <= 8


def _encodeReference(value: Any, paths: Mapping[int, Path]) -> dict[str, Any]:
    if value is ...:
        return {"$ellipsis": None}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number | np.bool)):
        with contextlib.suppress(TypeError):  # An abstract type, such as np.floating, has no dtype.
            if np.dtype(value).kind in NUMERIC_KINDS + "c":
                return {"$dtype": np.dtype(value).name}
    if id(value) in paths:
        return {"$module": list(paths[id(value)])}
    if callable(value) and (name := registeredName(value)):
        return {"$function": name}
    if hasattr(value, "updateData") and not isinstance(value, type):
        return {"$missing": "a module outside the saved net"}
    if callable(value):
        return {"$missing": "a function or class with no registered name (see puzzle.register)"}
    return {"$missing": f"of type {type(value).__name__}, which a blueprint cannot hold"}


def dtypeNamed(name: Any) -> np.dtype:
    """NumPy's own parser would also make records and strings, of any size."""
    if not isinstance(name, str) or name not in TYPE_NAMES:
        raise BlueprintError(f"{name!r:.80} is not the name of a number type")
    return np.dtype(name)


def decode(value: Any, moduleAt: Callable[[Any], Any]) -> Any:
    """`moduleAt` gives the module at a path, or builds one from a blueprint of its own."""
    if isinstance(value, list):
        return [decode(item, moduleAt) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decode(item, moduleAt) for key, item in value.items()}

    match next(iter(value.items())):
        case "$tuple", list(items):
            return tuple(decode(items, moduleAt))
        case "$dict", list(pairs):
            return dict(decode(pairs, moduleAt))
        case "$slice", list(bounds):
            return slice(*decode(bounds, moduleAt))
        case "$array" | "$deviceArray" as tag, [str(dtype), list(shape), list(numbers)]:
            with np.errstate(all="raise", under="ignore"):
                values = np.array(numbers, dtypeNamed(dtype))
            array = to_gpu(values.reshape(shape))
            return array.get() if tag == "$array" else array
        case "$ellipsis", _:
            return ...
        case "$dtype", str(name):
            return dtypeNamed(name).type
        case "$module", list(path):
            return moduleAt(tuple(path))
        case "$blueprint", [dict(blueprint), dict(details)]:
            return moduleAt([blueprint, details])
        case "$function", str(name):
            return functionNamed(name)
        case "$missing", reason:
            raise BlueprintError(f"when the net was saved that was {reason}")
    raise BlueprintError(f"{value!r:.80} is no value that this release knows")
