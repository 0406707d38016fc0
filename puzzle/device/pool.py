"""The pool that big buffers come from, so that a training step touches no fresh pages."""

import os
import threading
from bisect import bisect_left, insort
from collections import deque

import numpy as np

CACHE_LINE = 64
SMALLEST_SEGMENT = 4 << 20  # NumPy asks the system for huge pages from this size on.


class MemoryPool:
    """Hands out pieces of large segments, best fit first, and joins neighbours when they come back.

    Two rules bound it. Before it grows it gives up every segment that is wholly idle, so changing
    sizes do not pile up; and it gives such segments up whenever more than `limit` bytes are idle.
    With `limit = 0` every array gets memory of its own.
    """

    def __init__(self, limit: int = 4 << 30) -> None:
        self.limit = limit
        self._segments: dict[int, tuple[int, np.ndarray]] = {}  # start -> size, owner
        self._gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self._gapSizes: dict[int, int] = {}  # start -> size
        self._gapStarts: dict[int, int] = {}  # end -> start
        self._idle = 0
        self._returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    @property
    def heldBytes(self) -> int:
        """The bytes that the pool has and no array uses."""
        with self._lock:
            self._absorbReturned()
            return self._idle

    def freeHeld(self) -> None:
        """Give idle segments back to the system."""
        with self._lock:
            self._absorbReturned()
            self._dropIdleSegments()

    def _take(self, nbytes: int) -> tuple[int, int]:
        # An odd number of lines, so that arrays of equal size do not compete for the same cache sets.
        size = (-(-nbytes // CACHE_LINE) | 1) * CACHE_LINE
        with self._lock:
            self._absorbReturned()
            index = bisect_left(self._gaps, (size, 0))
            if index < len(self._gaps):
                room, start = self._gaps[index]
                self._removeGap(start)
            else:
                self._dropIdleSegments()
                room = max(size, SMALLEST_SEGMENT)
                owner = np.empty(room + 2 * CACHE_LINE, np.uint8)  # The slack also keeps segments apart.
                start = owner.ctypes.data + -owner.ctypes.data % CACHE_LINE
                self._segments[start] = room, owner
            if room > size:
                self._addGap(start + size, room - size)
        return start, size

    def _giveBack(self, piece: tuple[int, int]) -> None:
        # Finalisers call this, possibly in the middle of `_take`, so it must never wait for the lock.
        self._returned.append(piece)
        if self._lock.acquire(blocking=False):
            try:
                self._absorbReturned()
            finally:
                self._lock.release()

    def _absorbReturned(self) -> None:
        while self._returned:
            start, size = self._returned.popleft()
            if start + size in self._gapSizes:
                size += self._removeGap(start + size)
            if start in self._gapStarts:
                start = self._gapStarts[start]
                size += self._removeGap(start)
            self._addGap(start, size)
            if self._idle > self.limit:
                self._dropIdleSegments()

    def _dropIdleSegments(self) -> None:
        for start, (size, _) in list(self._segments.items()):
            if self._gapSizes.get(start) == size:
                self._removeGap(start)
                del self._segments[start]

    def _addGap(self, start: int, size: int) -> None:
        self._gapSizes[start] = size
        self._gapStarts[start + size] = start
        self._idle += size
        insort(self._gaps, (size, start))

    def _removeGap(self, start: int) -> int:
        size = self._gapSizes[start]
        del self._gaps[bisect_left(self._gaps, (size, start))]
        del self._gapSizes[start], self._gapStarts[start + size]
        self._idle -= size
        return size


class Lease:
    """A piece of the pool. NumPy keeps it as the base of every view, so it goes back when the last one dies."""

    __slots__ = ("__array_interface__", "address", "piece", "pool")

    def __init__(self, pool: MemoryPool, nbytes: int) -> None:
        self.piece: tuple[int, int] | None = None  # Stays None if memory runs out.
        self.pool = pool
        self.piece = pool._take(nbytes)
        self.address = self.piece[0]

    def asArray(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (self.address, False)}
        return np.asarray(self)

    def __del__(self) -> None:
        if self.piece is not None:
            self.pool._giveBack(self.piece)


memoryPool = MemoryPool()

if hasattr(os, "register_at_fork"):
    _lock = memoryPool._lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
