"""What samples may come in. A holder whose meaning an array would lose is refused, with the way to convert it."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from puzzle.core.notices import warn
from puzzle.core.row_labels import columnsOf, reordered, warnOfOtherOrder
from puzzle.errors import DatasetError


def countSamples(owner: object, data: Any, labels: Any = None) -> int:
    lengths = [_lengthOf(owner, source) for source in ((data,) if labels is None else (data, labels))]
    if lengths[0] != lengths[-1]:
        raise DatasetError(f"{owner}: expected a label for each of {lengths[0]} samples, got {lengths[-1]}")
    if not lengths[0]:
        raise DatasetError(f"{owner}: expected at least one sample, got none")
    warnOfOtherOrder(owner, data, labels)
    return lengths[0]


def checkConvertible(owner: object, source: Any) -> None:
    _refuseSparse(owner, source)
    for part in source if isinstance(source, list | tuple) else (source,):
        if isinstance(part, np.ma.MaskedArray) and np.count_nonzero(part.mask):
            raise DatasetError(
                f"{owner}: a masked array's hidden values would be taken for data; "
                "call .filled(value), or leave those samples out"
            )


def withColumnsAlike(owner: object, datasets: Sequence[Any]) -> list[Any]:
    """Frames that have the columns of the first are given its order."""
    order = next(filter(None, map(columnsOf, datasets)), [])

    def arranged(dataset: Any) -> Any:
        if (names := columnsOf(dataset)) is None or names == order or len(names) != len(order):
            return dataset
        if (ordered := reordered(dataset, order, 1)) is not None:
            return ordered
        warn(owner, f"the columns {names!r:.200} are joined by position to {order!r:.200}; give them the same names")
        return dataset

    return list(map(arranged, datasets))


def _lengthOf(owner: object, source: Any) -> int:
    _refuseSparse(owner, source)
    try:
        if isinstance(source, Mapping | Set):
            raise TypeError
        return len(source)
    except TypeError:
        raise DatasetError(f"{owner}: expected an array or a list, got {type(source).__name__}") from None


def _refuseSparse(owner: object, source: Any) -> None:
    if hasattr(source, "toarray"):
        raise DatasetError(f"{owner}: expected a dense array, got a sparse {type(source).__name__}; call .toarray()")
