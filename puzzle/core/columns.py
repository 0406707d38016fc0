"""The names that a net's training data had, which arrays lose: a table's columns, and a folder's classes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.notices import warnOnce
from puzzle.core.row_labels import isPandas, reordered


class Columns:
    """`names` has a list for each table, under a key such as "data 0", and for the "classes". It never changes."""

    def __init__(self, names: Mapping[str, list[str]] | None = None) -> None:
        self.names = dict(names or {})

    def aligned(self, net: object, role: str, data: Any) -> tuple[Any, Columns]:
        """The data with its tables' columns in the known order, and what would be known after training on it."""
        names, places = dict(self.names), itertools.count()

        def align(table: Any) -> Any:
            key = f"{role} {next(places)}"
            if not isPandas(table):
                return table
            if key in names and (ordered := reordered(table, names[key], table.ndim - 1)) is not None:
                return ordered
            if table.ndim == 2:
                names[key] = self._compared(net, key, list(map(str, table.columns)))
            return table

        return mapArrays(align, data), Columns(names)

    def ofData(self) -> Columns:
        return Columns({key: names for key, names in self.names.items() if key.startswith("data")})

    def withClasses(self, net: object, classes: list[str]) -> Columns:
        """What would be known after training on labels that stand for these."""
        return Columns(self.names | {"classes": self._compared(net, "classes", list(map(str, classes)))})

    def _compared(self, net: object, key: str, given: list[str]) -> list[str]:
        known = self.names.get(key, given)
        # A table made from an array has only numbers for names, and they say nothing.
        if known != given and not (key != "classes" and (_areNumbered(known) or _areNumbered(given))):
            place, pair = next((n, x) for n, x in enumerate(itertools.zip_longest(known, given)) if x[0] != x[1])
            what = "class" if key == "classes" else "column"
            cure = "give the folder the classes= of that run" if key == "classes" else "they are taken by position"
            warnOnce(net, key, f"{what} {place} was {pair[0]!r} in training, but here it is {pair[1]!r}; {cure}")
        return known if key != "classes" and _areNumbered(given) and len(known) == len(given) else given


def hasColumns(data: Any) -> bool:
    return any(map(isPandas, arraysIn(data)))


def _areNumbered(names: list[str]) -> bool:
    return all(name == str(place) for place, name in enumerate(names))
