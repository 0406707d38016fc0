"""Checks of constructor arguments. Each raises the caller's kind of error, naming the owner and the value."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np

from puzzle.errors import ModuleError, PuzzleError

E = TypeVar("E", bound=StrEnum)


def wholeNumber(owner: object, name: str, value: Any, least: int = 1, error: type[PuzzleError] = ModuleError) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise error(f"{owner}: {name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def realNumber(
    owner: object, name: str, value: Any, below: float = math.inf, error: type[PuzzleError] = ModuleError
) -> float:
    """A number from 0 up to, but not including, `below`."""
    if not isinstance(value, int | float | np.integer | np.floating) or not 0 <= value < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise error(f"{owner}: {name} must be a number of at least 0{limit}, got {value!r}")
    return float(value)


def anyNumber(owner: object, name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or math.isnan(value):
        raise ModuleError(f"{owner}: {name} must be a number, got {value!r}")
    return float(value)


def integer(owner: object, name: str, value: Any, error: type[PuzzleError] = ModuleError) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise error(f"{owner}: {name} must be an integer, got {value!r}")
    return int(value)


def integers(owner: object, name: str, values: Any) -> tuple[int, ...]:
    if not _isSequence(values):
        raise ModuleError(f"{owner}: {name} must be a sequence of integers, got {values!r}")
    return tuple(integer(owner, f"each of {name}", value) for value in values)


def several(
    owner: object, name: str, value: Any, count: int, least: int = 1, error: type[PuzzleError] = ModuleError
) -> tuple[int, ...]:
    """`count` integers, given one by one or as one for all."""
    values = value if _isSequence(value) else (value,) * count
    if len(values) != count:
        choice = {1: "", 2: " or a pair of them"}.get(count, f" or {count} of them")
        raise error(f"{owner}: {name} must be an integer{choice}, got {value!r}")
    return tuple(wholeNumber(owner, name, item, least, error) for item in values)


def perAxis(owner: object, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A window's geometry. Over one axis it is that of an image of height one, so it starts with `least`."""
    return (least,) * (rank == 1) + several(owner, name, value, rank, least)


def padding(owner: object, value: Any, rank: int) -> tuple[int, ...] | str:
    """A window's margins, as `perAxis` gives them; or "same", for which they depend on the input."""
    if not isinstance(value, str):
        return perAxis(owner, "pad", value, rank, least=0)
    if value not in ("same", "valid"):
        raise ModuleError(f"{owner}: pad must be 'same', 'valid' or integers of at least 0, got {value!r}")
    return value if value == "same" else padding(owner, 0, rank)


def oneOf(owner: object, name: str, value: Any, kind: type[E], error: type[PuzzleError] = ModuleError) -> E:
    try:
        return kind(value)
    except ValueError:
        raise error(f"{owner}: {name} must be one of {', '.join(kind)}, got {value!r}") from None


def _isSequence(value: Any) -> bool:
    return isinstance(value, Sequence) or np.ndim(value) > 0
