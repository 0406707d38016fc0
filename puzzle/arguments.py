"""Checks of constructor arguments. Each raises the caller's kind of error, naming the owner and the value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.errors import ModuleError, PuzzleError

__all__: list[str] = []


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


def pair(owner: object, name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """One integer for both axes of an image, or one for each."""
    values = value if isinstance(value, Sequence) or np.ndim(value) else (value, value)
    if len(values) != 2:
        raise ModuleError(f"{owner}: {name} must be an integer or a pair of them, got {value!r}")
    return wholeNumber(owner, name, values[0], least), wholeNumber(owner, name, values[1], least)
