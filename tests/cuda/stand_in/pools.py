"""CuPy's allocators. A pool knows nothing of graphs: it hands a freed block out again at once."""

import collections
import contextlib
import threading
import weakref

import cupy as real
import numpy as np

from tests.cuda.stand_in import machine

_thread = threading.local()


class Block:
    """A `MemoryPointer`, which the arrays on it hold. When it dies, `release` gets its buffer."""

    def __init__(self, buffer, release):
        self.buffer, self._release = buffer, release

    def __del__(self):
        self._release(self.buffer)

    @property
    def ptr(self):
        return machine.expose(self.asArray(0, np.uint8), machine.current())

    def asArray(self, shape, dtype, strides=None):
        return np.ndarray(shape, dtype, self.buffer, self.buffer.first, strides)


class MemoryPool:
    def __init__(self, allocator):
        self._allocator, self._idle, self._used = allocator, collections.defaultdict(list), collections.Counter()

    def malloc(self, size):
        idle, pool = self._idle[size], weakref.ref(self)
        try:
            whole = idle.pop() if idle else self._allocator(size)
        except real.cuda.memory.OutOfMemoryError:
            self._idle.clear()
            whole = self._allocator(size)
        self._used[size] += 1

        def release(_):
            if (owner := pool()) is not None:
                owner._used[size] -= 1
                owner._idle[size].append(whole)

        return Block(whole.buffer, release)

    def used_bytes(self):
        return sum(size * count for size, count in self._used.items())


def malloc(size):
    """The default pool's. Any use of a block after its death is a failure."""
    if size > machine.settings["largestAllocation"]:
        raise real.cuda.memory.OutOfMemoryError(size, 0)
    return Block(machine.guarded(size), lambda buffer: setattr(buffer, "isFreed", True))


def allocator():
    return getattr(_thread, "allocator", malloc)


@contextlib.contextmanager
def using_allocator(replacement):
    before, _thread.allocator = allocator(), replacement
    try:
        yield
    finally:
        _thread.allocator = before
