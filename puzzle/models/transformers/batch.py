"""Where the tokens of a batch lie. The layers see only rows of numbers, and all that concerns padding is here."""

import dataclasses
from typing import Any

import numpy as np

from puzzle.core.array import to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.errors import ModuleError
from puzzle.modules.layer import valuesToCheck
from puzzle.modules.tracing import DryTrace
from puzzle.ops.arrange import LookUp
from puzzle.ops.attention import Attend
from puzzle.ops.op import currentTrace
from puzzle.plan.trace import Array

PADDING = -1
LENGTH_STEP = 64


class Batch:
    """Sequences of one length, whose states are (N, T, E)."""

    def attend(self, op: Attend, q: Array, k: Array, v: Array, draw: int | None) -> Array:
        return op(q, k, v, None, draw)

    def unpacked(self, x: Array) -> Array:
        """As (N, T, E), with zeros at the padding."""
        return x

    def first(self, x: Array) -> Array:
        """The state (N, E) of each sequence's first token."""
        first: Array = x[:, 0]
        return first


class TextBatch(Batch):
    """Its `ids`, `segments` and `positions` have the shape of the states, less their last axis."""

    ids: Any
    segments: Any
    positions: Any
    ranks: Any  # (N, T): 1 for each text's first token, 2 for the next and so on, and 0 at the padding.

    def last(self, x: Array) -> Array:
        raise NotImplementedError

    def positionsFrom(self, offset: int) -> Any:
        return self.positions + offset if offset else self.positions


class Packed(TextBatch):
    """The states are (M, E), for the M ids that are not padding. So padding costs nothing."""

    def __init__(self, ids: np.ndarray, segments: np.ndarray | None = None) -> None:
        isToken = ids != PADDING
        self.counts, self.ranks = isToken.sum(axis=1), isToken.cumsum(axis=1) * isToken
        self._starts = self.counts.cumsum() - self.counts
        self._rows = np.where(isToken, self._starts[:, None] + self.ranks - 1, PADDING)
        self.ids, self.positions = ids[isToken], self.ranks[isToken] - 1
        self.segments = np.zeros_like(self.ids) if segments is None else segments[isToken]
        self._spans = integerInput(np.stack([self._starts, self.counts] * 2, axis=1))

    def attend(self, op: Attend, q: Array, k: Array, v: Array, draw: int | None) -> Array:
        if currentDevice() is not CPU:  # cuDNN takes a plan for each bound, so there should be few.
            op = dataclasses.replace(op, longest=-(-int(self.counts.max()) // LENGTH_STEP) * LENGTH_STEP)
        return op(q, k, v, None, draw, self._spans)

    def unpacked(self, x: Array) -> Array:
        return x.reshape(*self._rows.shape, -1) if len(x) == self._rows.size else self._lookUp(self._rows, x)

    def first(self, x: Array) -> Array:
        return self._lookUp(np.where(self.counts, self._starts, PADDING), x)

    def last(self, x: Array) -> Array:
        return self._lookUp(np.where(self.counts, self._starts + self.counts - 1, PADDING), x)

    def looksPaddedWith(self, filler: int) -> bool:
        """Whether no text has real padding, and some text starts or ends with two of this id."""
        if len(self.ids) != self._rows.size:
            return False
        isFiller = self.ids.reshape(self._rows.shape) == filler
        isPadded = (isFiller[:, :2].sum(axis=1) == 2) | (isFiller[:, -2:].sum(axis=1) == 2)
        return bool(isPadded.any() and not isFiller.all())

    def _lookUp(self, rows: np.ndarray, x: Array) -> Array:
        return LookUp()(integerInput(rows), x)


class Padded(TextBatch):
    """The states are (N, T, E), with a mask. This serves `summary` and export, where the ids have no values."""

    def __init__(self, ids: Any, segments: Any = None) -> None:
        self._isToken = ids >= 0
        self.ranks = self._isToken.astype(np.int32).cumsum(axis=1) * self._isToken
        self.ids, self.positions = ids, self.ranks - 1
        self.segments = self.ranks * 0 if segments is None else segments

    def attend(self, op: Attend, q: Array, k: Array, v: Array, draw: int | None) -> Array:
        return op(q, k, v, self._isToken, draw)

    def unpacked(self, x: Array) -> Array:
        return _kept(x, self._isToken)

    def first(self, x: Array) -> Array:
        first: Array = _kept(x, self.ranks == 1).sum(axis=1)
        return first

    def last(self, x: Array) -> Array:
        last: Array = _kept(x, self._isToken & (self.ranks == self.ranks.max(axis=1, keepdims=True))).sum(axis=1)
        return last


def batchOf(ids: Array, segments: Array | None, longest: int) -> TextBatch:
    """`longest` is the most tokens that a text may have."""
    if segments is not None and segments.shape != ids.shape:
        raise ModuleError(f"expected segments in the shape of the ids, {ids.shape}, got {segments.shape}")
    if isinstance(ids.trace, DryTrace) and ids.ndim == 2:
        return Padded(ids, segments)
    checkIdsForm(ids)
    batch = Packed(valuesToCheck(ids), None if segments is None else valuesToCheck(segments))
    if not len(batch.ids):
        raise ModuleError("expected some tokens, but all the ids are -1, which is padding")
    if np.add.reduceat(batch.segments != 1, np.flatnonzero(batch.positions == 0)).min() == 0:  # A text has only ones.
        raise ModuleError("its second input looks like a mask, but is for the segments of pairs; pad the ids with -1")
    if (count := batch.counts.max()) > longest:
        cure = "cut it with the tokenizer's maxLength"
        raise ModuleError(f"text {batch.counts.argmax()} has {count} tokens, but it takes at most {longest}; {cure}")
    return batch


def checkIdsForm(ids: Any) -> None:
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise ModuleError(f"expected integer ids of shape (N, T), as a tokenizer gives, got {ids.dtype} {ids.shape}")


def integerInput(values: np.ndarray) -> Array:
    """Integers from the host, as an input of the trace that several ops can share."""
    stand: Array = currentTrace.get().input(to_gpu(values.astype(np.int32)))
    return stand


def _kept(x: Array, where: Any) -> Array:
    kept: Array = x * where[:, :, None].astype(x.dtype)
    return kept
