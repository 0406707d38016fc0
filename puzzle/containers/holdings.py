"""Finding the layers in an object's attributes, and noticing when its lists and dicts have been edited."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from puzzle.modules.module import Module
from puzzle.modules.ownership import MOST_SEARCHED

HOLDERS = (list, tuple, dict)

Places = list[tuple[str, Module]]  # Each layer with its path, as often as it is held.


def placesIn(value: Any, path: str, views: list[Iterable[Any]], outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """The `Places` of a value. `views` gains a live view of each list and dict that could get a layer later."""
    if isinstance(value, Module):
        yield path, value
    elif isinstance(value, HOLDERS) and id(value) not in outer:
        keys, items = (value.keys(), value.values()) if isinstance(value, dict) else (range(len(value)), value)
        if len(value) > MOST_SEARCHED and not isinstance(next(iter(items)), Module):
            return
        views += [keys, items] if isinstance(value, dict) else [items]
        for key, item in zip(keys, items, strict=True):
            if isinstance(item, (Module, *HOLDERS)):
                yield from placesIn(item, f"{path}.{key}", views, (*outer, id(value)))


class Holdings:
    """What some attributes held at one time. It watches those very lists, so a copy of its owner has none."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._views: list[Iterable[Any]] = []
        found = {name: list(placesIn(value, name, self._views)) for name, value in attributes.items()}
        self.places: dict[str, Places] = {name: places for name, places in found.items() if places}
        self._lengths = list(map(operator.length_hint, self._views))
        self._items = list(itertools.chain(*self._views))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def isCurrent(self) -> bool:
        """Every step asks, so no Python runs for each item."""
        isSame = map(operator.is_, itertools.chain(*self._views), self._items)
        return list(map(operator.length_hint, self._views)) == self._lengths and all(isSame)
