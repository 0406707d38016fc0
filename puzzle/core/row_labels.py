"""The labels that pandas gives to rows and columns, which an array has no place for."""

import sys
from collections.abc import Iterable
from typing import Any

from puzzle.core.notices import warn


def isPandas(source: Any) -> bool:
    """A frame or a Series. There can be none unless the program has imported pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame | pandas.Series)


def columnsOf(source: Any) -> list[Any] | None:
    return list(source.columns) if isPandas(source) and source.ndim == 2 else None


def reordered(table: Any, names: Iterable[object], axis: int) -> Any:
    """The table with that axis in the order of the names; None unless its labels, as text, are just those."""
    places = {str(label): place for place, label in enumerate(table.axes[axis])}
    wanted = list(map(str, names))
    if len(places) < table.shape[axis] or sorted(places) != sorted(wanted):
        return None
    return table if list(places) == wanted else table.take([places[name] for name in wanted], axis=axis)


def areInOtherOrder(first: Any, second: Any) -> bool:
    if not (isPandas(first) and isPandas(second)) or len(first) != len(second) or first.index.equals(second.index):
        return False
    return bool(first.index.isin(second.index).all() and second.index.isin(first.index).all())


def warnOfOtherOrder(owner: object, first: Any, second: Any) -> None:
    """pandas would pair their rows by label, and puzzle pairs them by position."""
    if areInOtherOrder(first, second):
        warn(
            owner,
            "its two arguments have the same index in different orders, and rows are paired by position; "
            "to pair them by index pass second.loc[first.index], or else second.to_numpy()",
        )
