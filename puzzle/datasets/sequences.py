"""Sequences of different lengths as data for the handlers."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from puzzle.core.array import numbersIn
from puzzle.errors import DatasetError
from puzzle.training.indexed import Read, Samples


class PaddedSequences(Samples):
    """Sequences of any lengths. A handler shuffles them at each epoch, and pads each batch to its own longest.

    Each sequence is (T, ...), with a T of its own. The net gets [x, lengths]: x (N, T, ...) has `pad` past each end,
    and lengths (N,) are int32. Without `withLengths` it gets x alone.

    `labels` has one item for each sequence. Those with a label for each token, (T, ...), are padded with `ignore`.
    For integers it is -100 by default, to suit `CrossEntropy(ignore=-100, axis=-1)`. Floats and booleans by default
    come as [labels, weights], with zeros past each end in both, so that a cost such as `MSE` leaves the padding out.

    Without `labels`, `sequences` may hold (sequence, labels) tuples. A `Calculator` pads outputs for each token with
    zeros, up to the longest of all.
    """

    _isRagged = True

    def __init__(
        self,
        sequences: Iterable[Any],
        labels: Iterable[Any] | None = None,
        *,
        pad: float = 0,
        ignore: float | None = None,
        withLengths: bool = True,
    ) -> None:
        items = self._listed("sequences", sequences)
        if labels is None and all(isinstance(x, tuple) and len(x) == 2 and np.iterable(x[0]) for x in items):
            items, labels = [item[0] for item in items], [item[1] for item in items]
        self._sequences = self._arrays("sequence", items)
        for number, sequence in enumerate(self._sequences):
            if not sequence.ndim or not len(sequence):
                raise DatasetError(f"{self}: expected at least one token in sequence {number}, got {items[number]!r}")
        self._lengths = np.array([len(sequence) for sequence in self._sequences], np.int32)
        self._pad, self._withLengths = self._filler("pad", pad, self._sequences), bool(withLengths)

        self._labels = [] if labels is None else self._arrays("label", self._listed("labels", labels))
        if labels is not None and len(self._labels) != len(items):
            raise DatasetError(f"{self}: expected labels for each of {len(items)} sequences, got {len(self._labels)}")
        self._givesWeights = ignore is None and not all(array.dtype.kind in "iu" for array in self._labels)
        filler = ignore if ignore is not None else 0 if self._givesWeights else -100
        self._ignore = self._filler("ignore", filler, self._labels) if self._labelsEachToken() else None
        super().__init__(list(zip(self._sequences, self._labels, strict=True)) if self._labels else self._sequences)

    def _pairReader(self, training: bool) -> Read:
        if self._givesLabels and not self._labels:
            raise DatasetError(f"{self}: it has no labels; give them as PaddedSequences(sequences, labels)")

        def read(rows: np.ndarray) -> list[Any]:
            rows = self._rows[rows]
            tokens = _padded([self._sequences[row] for row in rows], self._pad)
            data = [tokens, self._lengths[rows]] if self._withLengths else tokens
            if not self._givesLabels:
                return [data]
            labels = [self._labels[row] for row in rows]
            if self._ignore is None:
                return [data, np.stack(labels)]
            padded, counts = _padded(labels, self._ignore), np.arange(tokens.shape[1]) < self._lengths[rows, None]
            return [data, [padded, counts] if self._givesWeights else padded]

        return read

    def _digest(self) -> object:
        return [zlib.crc32(array.tobytes()) for array in (*self._sequences, *self._labels)]

    def _listed(self, name: str, given: Any) -> list[Any]:
        if not isinstance(given, Iterable) and hasattr(given, "__len__"):  # It need not raise an IndexError at its end.
            given = [given[index] for index in range(len(given))]
        if not isinstance(given, Iterable) or not (items := list(given)):
            raise DatasetError(f"{self}: expected a list of {name}, with at least one, got {given!r:.80}")
        return items

    def _arrays(self, name: str, items: list[Any]) -> list[np.ndarray]:
        arrays = [numbersIn(f"{self}, {name} {number}", item, DatasetError) for number, item in enumerate(items)]
        for number, array in enumerate(arrays):
            if array.size and (array.ndim, array.shape[1:]) != (arrays[0].ndim, arrays[0].shape[1:]):
                fault = f"{name} 0 has the shape {arrays[0].shape}, and {name} {number} {array.shape}"
                raise DatasetError(f"{self}: {fault}; only their first axis may differ")
        return arrays

    def _labelsEachToken(self) -> bool:
        misfits = [row for row, labels in enumerate(self._labels) if labels.shape[:1] != (self._lengths[row],)]
        if misfits and len({labels.shape for labels in self._labels}) > 1:
            row = misfits[0]
            fault = f"sequence {row} has {self._lengths[row]} tokens, but {self._labels[row].size} labels"
            raise DatasetError(f"{self}: {fault}; give one for each token, or equally many for each sequence")
        return bool(self._labels) and not misfits

    def _filler(self, name: str, value: Any, arrays: list[np.ndarray]) -> np.ndarray:
        """The value, in a type that holds the arrays too. Small integers are widened, as -100 must fit."""
        dtype = np.result_type(*{array.dtype for array in arrays})
        dtype = dtype if dtype.kind == "f" or dtype == np.int32 else np.dtype(np.int64)
        fits = isinstance(value, int | float | np.number)
        if fits and dtype.kind != "f":
            fits = float(value).is_integer() and abs(value) <= np.iinfo(dtype).max
        if not fits:
            raise DatasetError(f"{self}: {name} must be a number that {dtype} can hold, got {value!r}")
        return np.array(value, dtype)


def _padded(arrays: Sequence[np.ndarray], filler: np.ndarray) -> np.ndarray:
    batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), filler)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch
