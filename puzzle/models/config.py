"""The settings in a published model's JSON files. Each is checked as it is read, and refused by its name."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import numpy as np

from puzzle.errors import CheckpointError

LARGEST_SIZE = 1 << 31
MOST_LAYERS = 1024


class Config:
    """A setting that is left out has the `default`. Only one whose default is None may be null."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.values, self._file = values, file

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"an integer from {least} to {most:,}")
        return value

    def sides(self, key: str, default: int) -> tuple[int, int]:
        """A height and a width, or one size for both."""
        value = self.values.get(key, default)
        sides = value if isinstance(value, list) and len(value) == 2 else [value] * 2
        height, width = (Config({key: side}, self._file).size(key) for side in sides)
        return height, width

    def layers(self, key: str, default: int) -> range:
        return range(self.size(key, default, most=MOST_LAYERS))

    def number(self, key: str, default: float | None = None) -> float:
        if not _isNumber(value := self.values.get(key, default)) or not value > 0:
            self.refuse(key, "a number above 0")
        return float(value)

    def share(self, key: str, default: float) -> float:
        if not _isNumber(value := self.values.get(key, default)) or not 0 <= value < 1:
            self.refuse(key, "a number of at least 0 and below 1")
        return float(value)

    def numbers(self, key: str) -> np.ndarray:
        value = self.values.get(key)
        if not all(map(_isNumber, value if isinstance(value, list) and value else [value])):
            self.refuse(key, "numbers")
        return np.array(value, float)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            self.refuse(key, "true or false")
        return value

    def choice(self, key: str, default: str | None, known: Collection[str]) -> str:
        if not isinstance(value := self.values.get(key, default), str) or value not in known:
            self.refuse(key, f"one of {', '.join(known)}")
        return value

    def section(self, key: str) -> "Config":
        if not isinstance(value := self.values.get(key) or {}, dict):
            self.refuse(key, "an object")
        return Config(value, f"{key} of {self._file}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def require(self, **usual: Any) -> None:
        """Of settings that would change the result, and that are not followed. None stands for any empty value."""
        for key, value in usual.items():
            if self.has(key) and (self.values[key] if value is None else self.values[key] != value):
                self.refuse(key, f"{'left out' if value is None else repr(value)}, as nothing else is supported")

    def refuse(self, key: str, wanted: str) -> NoReturn:
        got = f"got {self.values[key]!r:.80}" if key in self.values else "but it is missing"
        raise CheckpointError(f"{key} in {self._file} must be {wanted}, {got}")


def _isNumber(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 1 << 63)
