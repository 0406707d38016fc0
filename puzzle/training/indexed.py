"""Data that is asked for sample by sample, and put together into batches."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from puzzle.core.array import valuesOf
from puzzle.core.nesting import LISTS
from puzzle.errors import DatasetError

Read = Callable[[np.ndarray], Any]


class Samples:
    """Any `source` with `__len__` and `__getitem__` as data for the handlers, which shuffle and batch its items.

    An item is a tuple (data, label), or (input, ..., input, label); anything else is data with no label. Data and label
    are each an array, a number or a list of arrays, with the same shapes in every item. Where no label is wanted, it is
    dropped.

    Handlers wrap such objects themselves, as they do PyTorch's data sets. Only a list, or an object with `__iter__`,
    has to be wrapped by hand, since it would be taken for batches.
    """

    _readsAhead = False  # On another thread, the source's random draws would run ahead of a checkpoint.
    _isRagged = False  # The shapes in a batch depend on which samples it has.
    _givesLabels = False
    _stacksParts = False  # Unless it gives labels, an item whose parts have one shape is one array, as for NumPy.

    def __init__(self, source: Any) -> None:
        if not _isIndexable(source):
            raise DatasetError(f"{self}: expected an object with __len__ and __getitem__, got {type(source).__name__}")
        self._source, self._rows = source, np.arange(len(source))

    def __str__(self) -> str:
        return type(self).__name__

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[int(self._rows[index])]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples alone, as the other axes are not known before they are read."""
        return (len(self),)

    def _labelled(self) -> Self:
        """The same samples, in batches of [data, labels]."""
        twin = copy.copy(self)
        twin._givesLabels = True
        return twin

    def _part(self, chosen: np.ndarray) -> Self:
        part = copy.copy(self)
        part._rows = self._rows[chosen]
        return part

    def _reader(self, training: bool) -> Read:
        read = self._pairReader(training)
        return read if self._givesLabels else lambda rows: read(rows)[0]

    def _pairReader(self, training: bool) -> Read:
        """A function from rows to [data, labels]. The labels may be missing unless it `_givesLabels`."""

        def read(rows: np.ndarray) -> list[Any]:
            items = [self._split(self[row], row) for row in rows.tolist()]
            return [self._stacked(column, self._rows[rows]) for column in zip(*items, strict=True)]

        return read

    def _digest(self) -> object:
        """What tells these samples from others, without reading them."""
        return None

    def _split(self, item: Any, row: int) -> list[Any]:
        """[data, label], or [data]. Each is a copy, since a source may refill its arrays for the next item."""
        if self._stacksParts and not self._givesLabels and isinstance(item, LISTS) and not _areNumbers(item):
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                item = np.stack(list(map(valuesOf, item)))
        parts = [item]
        if isinstance(item, LISTS) if self._givesLabels else isinstance(item, tuple) and not _areNumbers(item):
            inputs = item[:-1] or item
            parts = [inputs[0] if len(inputs) == 1 else _Several(inputs), *item[len(inputs) :]]
        if self._givesLabels and len(parts) < 2:
            got = f"{type(item).__name__} as item {self._rows[row]}"
            raise DatasetError(f"{self}: without labels beside it, expected each item to be (data, label), got {got}")
        return [self._copied(part, row) for part in parts[: 1 + self._givesLabels]]

    def _copied(self, part: Any, row: int) -> Any:
        if isinstance(part, _Several) or (isinstance(part, LISTS) and any(getattr(x, "ndim", 0) for x in part)):
            return [self._copied(inner, row) for inner in part]
        try:
            return valuesOf(part).copy()
        except (ValueError, TypeError, RuntimeError) as error:
            got = f"item {self._rows[row]} has a {type(part).__name__}"
            raise DatasetError(f"{self}: expected arrays or numbers, as in (data, label), but {got}: {error}") from None

    def _stacked(self, parts: Sequence[Any], numbers: np.ndarray) -> Any:
        forms = [f"{len(part)} arrays" if isinstance(part, list) else part.shape for part in parts]
        for number, form in zip(numbers, forms, strict=True):
            if form != forms[0]:
                fault = f"item {numbers[0]} has {forms[0]} where item {number} has {form}"
                raise DatasetError(f"{self}: {fault}; give them one shape, or pad them with PaddedSequences")
        if isinstance(parts[0], list):
            return [self._stacked(column, numbers) for column in zip(*parts, strict=True)]
        return np.stack(parts)


class _Several(list[Any]):
    """A net's inputs, which stay apart even if they are plain numbers."""


class _Rows(Samples):
    """Of an object that a program may have meant as an array, which is how 0.1.0 read it."""

    _stacksParts = True

    def __str__(self) -> str:
        return "Samples"


def asDataset(data: Any, kind: type[Samples] = _Rows) -> Any:
    """`Samples` of what can only be meant as samples; anything else as it is."""
    if not _isIndexable(data) or isinstance(data, list | tuple | Samples):
        return data
    if (hasattr(data, "dtype") and hasattr(data, "shape")) or hasattr(data, "__array__") or callable(data):
        return data
    if isinstance(data, Sequence):  # NumPy reads one of plain rows as an array.
        return kind(data) if len(data) and isinstance(data[0], tuple) else data
    return data if isinstance(data, Iterable) else kind(data)


def _isIndexable(source: Any) -> bool:
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str | Mapping)


def _areNumbers(item: Sequence[Any]) -> bool:
    """Then it is a row of features."""
    return all(isinstance(part, int | float | np.generic) for part in item)
