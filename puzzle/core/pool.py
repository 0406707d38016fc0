"""The pool that big buffers come from, so that a training step touches no fresh pages."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from puzzle.core.devices import opened

CACHE_LINE = 64
SMALLEST_SEGMENT = 4 << 20  # NumPy asks the system for huge pages from this size on.
SLACK = 2 * CACHE_LINE  # For aligning a segment. It also keeps segments from being joined.
SMALLEST_UNLEASED = 64 << 10


class Lease:
    """A piece of the pool. NumPy keeps it as the base of every view, so it dies with the last of them."""

    __slots__ = ("__array_interface__", "__weakref__", "address", "pool")

    address: int
    pool: MemoryPool  # Keeps the segment alive.

    def asArray(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (self.address, False)}
        return np.asarray(self)


class Gaps:
    """Free ranges of addresses. Neighbours are joined."""

    def __init__(self) -> None:
        self.total = 0
        self.sizes: dict[int, int] = {}  # start -> size
        self._starts: dict[int, int] = {}  # end -> start
        self._bySize: list[tuple[int, int]] = []  # (size, start), sorted

    def add(self, start: int, size: int) -> None:
        if start + size in self.sizes:
            size += self.remove(start + size)
        if start in self._starts:
            start = self._starts[start]
            size += self.remove(start)
        if size:
            self.sizes[start], self._starts[start + size] = size, start
            self.total += size
            insort(self._bySize, (size, start))

    def remove(self, start: int) -> int:
        size = self.sizes.pop(start)
        del self._bySize[bisect_left(self._bySize, (size, start))], self._starts[start + size]
        self.total -= size
        return size

    def sizeBefore(self, end: int) -> int:
        return end - self._starts.get(end, end)

    def bestFit(self, size: int) -> int | None:
        index = bisect_left(self._bySize, (size, 0))
        return self._bySize[index][1] if index < len(self._bySize) else None


class Loan(NamedTuple):
    """Memory that is held only to save time. It is called back once the pool has leased more than `level` bytes."""

    giveBack: weakref.WeakMethod[Callable[[], None]]
    level: int


class MemoryPool:
    """Hands out pieces of large segments, best fit first.

    Two rules bound it. Before it grows it gives up every segment that is wholly idle, so changing
    sizes do not pile up; and it gives such segments up when it finds more than `limit` bytes idle.
    With `limit = 0` every array gets memory of its own.
    """

    def __init__(self, limit: int = 4 << 30) -> None:
        self.limit = limit
        self._segments: dict[int, tuple[int, np.ndarray | Lease]] = {}  # start -> size, owner
        self._leases: dict[weakref.ref[Lease], tuple[int, int]] = {}  # -> start, size
        self._expired: deque[weakref.ref[Lease]] = deque()
        self._lock = threading.Lock()
        self._leasedSoFar = self._leasesSoFar = self._leasedNow = 0  # Bytes, their count, and bytes again.
        self._loan: Loan | None = None
        # None while in use. If Ctrl-C cuts an update short it stays None, and is rebuilt from the leases.
        self._gaps: Gaps | None = Gaps()

    @property
    def heldBytes(self) -> int:
        """The bytes that the pool has and no array uses."""
        with self._lock:
            gaps = self._gaps = self._checkOutGaps()
            return gaps.total

    def freeHeld(self) -> None:
        """Give idle memory back to the system, that of the GPUs too."""
        self._callBack()
        with self._lock:
            gaps = self._checkOutGaps()
            self._dropIdleSegments(gaps)
            self._gaps = gaps
        for device in list(opened.values()):
            device._freeHeld()

    def _lend(self, giveBack: Callable[[], None], slack: int) -> None:
        """Call that method when `slack` more bytes are in use than now. It must take no lock."""
        with self._lock:
            self._gaps = self._checkOutGaps()
            self._loan = Loan(weakref.WeakMethod(giveBack), self._leasedNow + slack)

    def _callBack(self, unless: object = None) -> None:
        loan, self._loan = self._loan, None
        if loan is not None and (giveBack := loan.giveBack()) is not None and giveBack != unless:
            giveBack()

    def _joinIdle(self) -> None:
        """Trade scattered idle segments for a roomy one, whose gaps can join. Its untouched pages cost nothing."""
        with self._lock:
            gaps = self._checkOutGaps()
            idle = [size for start, (size, _) in self._segments.items() if gaps.sizes.get(start) == size]
            if sum(idle) > 1.25 * max(idle, default=0):
                with contextlib.suppress(MemoryError):  # Nothing needs that much yet.
                    self._addSegment(gaps, max(idle), room=2 * sum(idle))
            self._gaps = gaps

    def _lease(self, nbytes: int) -> Lease:
        # An odd number of lines, so that arrays of equal size do not compete for the same cache sets.
        size = (-(-nbytes // CACHE_LINE) | 1) * CACHE_LINE
        lease = Lease()
        with self._lock:
            gaps = self._checkOutGaps()
            if self._loan is not None and self._leasedNow + size > self._loan.level:
                self._callBack()
                self._gaps = gaps
                gaps = self._checkOutGaps()
            start = gaps.bestFit(size)
            if start is None:
                start = self._grow(gaps, size)
            gaps.add(start + size, gaps.remove(start) - size)
            # The callback is not Python code, where an interrupt would be swallowed or a lock deadlock.
            self._leases[weakref.ref(lease, self._expired.append)] = start, size
            self._leasedSoFar += size
            self._leasesSoFar += 1
            self._leasedNow += size
            self._gaps = gaps
        lease.address, lease.pool = start, self
        return lease

    def _gapFor(self, size: int) -> int:
        """The size of a lease that would fill the gap which suits best; 0 if none does."""
        with self._lock:
            gaps = self._gaps = self._checkOutGaps()
            start = gaps.bestFit(size)
            return 0 if start is None else ((gaps.sizes[start] // CACHE_LINE - 1) | 1) * CACHE_LINE

    def _checkOutGaps(self) -> Gaps:
        gaps, self._gaps = self._gaps, None
        if gaps is None:
            gaps = self._rebuildGaps()
        while self._expired:
            if piece := self._leases.pop(self._expired.popleft(), None):
                gaps.add(*piece)
                self._leasedNow -= piece[1]
        if gaps.total > self.limit:
            self._dropIdleSegments(gaps)
        return gaps

    def _rebuildGaps(self) -> Gaps:
        self._leases = {ref: piece for ref, piece in self._leases.items() if ref() is not None}
        gaps, pieces = Gaps(), sorted(self._leases.values())
        self._leasedNow = sum(size for _, size in pieces)
        for first, (room, _) in self._segments.items():
            end = first
            for start, size in pieces[bisect_left(pieces, (first, 0)) : bisect_left(pieces, (first + room, 0))]:
                gaps.add(end, start - end)
                end = start + size
            gaps.add(end, first + room - end)
        return gaps

    def _grow(self, gaps: Gaps, size: int) -> int:
        """A roomy segment is lengthened only when no gap will do, so that its far pages stay untouched."""
        for start, (length, owner) in self._segments.items():
            more = size - gaps.sizeBefore(start + length)
            if isinstance(owner, np.ndarray) and length + more <= owner.size - SLACK:
                self._segments[start] = length + more, owner
                gaps.add(start + length, more)
                return start + length + more - size
        return self._addSegment(gaps, max(size, SMALLEST_SEGMENT))

    def _addSegment(self, gaps: Gaps, size: int, room: int = 0) -> int:
        self._dropIdleSegments(gaps)
        owner = np.empty(max(size, room) + SLACK, np.uint8)
        start = owner.ctypes.data + -owner.ctypes.data % CACHE_LINE
        self._segments[start] = size, owner
        gaps.add(start, size)
        return start

    def _dropIdleSegments(self, gaps: Gaps) -> None:
        for start, (size, _) in list(self._segments.items()):
            if gaps.sizes.get(start) == size:
                gaps.remove(start)
                del self._segments[start]


class Arena(MemoryPool):
    """A pool that never gives memory back, since recorded calls point into it.

    One that `isOnLoan` takes all that it needs from the shared pool, which can have it dropped.
    """

    isOnLoan = False

    @property
    def totalBytes(self) -> int:
        return sum(size for size, _ in self._segments.values())

    @property
    def leasedBytes(self) -> int:
        return self.totalBytes - self.heldBytes

    def unleased(self, data: np.ndarray) -> np.ndarray:
        """For a recorded call: the same memory, which later calls may use again when `data` has died."""
        owner = data
        while isinstance(owner, np.ndarray):
            owner = owner.base  # type: ignore[assignment]
        if data.nbytes < SMALLEST_UNLEASED or not isinstance(owner, Lease) or owner.pool is not self:
            return data
        view = Lease()
        view.pool, view.__array_interface__ = self, data.__array_interface__
        return np.asarray(view)

    def _grow(self, gaps: Gaps, size: int) -> int:
        """It takes over a gap of the shared pool if it can, since the step before has left some that suit."""
        room = size if self.isOnLoan else memoryPool._gapFor(size)
        if not self.isOnLoan and not size <= room <= self.limit // 4:
            return super()._grow(gaps, size)
        lease = memoryPool._lease(room)
        self._segments[lease.address] = room, lease
        gaps.add(lease.address, room)
        start = gaps.bestFit(size)  # It may have joined a neighbour.
        assert start is not None
        return start

    def _dropIdleSegments(self, gaps: Gaps) -> None:
        pass


memoryPool = MemoryPool()

if hasattr(os, "register_at_fork"):
    _lock = memoryPool._lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
