import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core.access import addressOf, readable
from puzzle.core.array import GPUArray
from puzzle.core.pool import MemoryPool
from puzzle.gpuarray import empty
from tests.helpers import runPython
from tests.systems import windowsLacks

pytestmark = pytest.mark.cpuOnly

MB = 1 << 20


def test_a_buffer_returns_only_when_its_last_view_dies():
    pool = MemoryPool()
    array = empty(8 * MB, np.uint8, pool)
    address, view = addressOf(array), readable(array[5:])[::2]

    del array
    assert pool.heldBytes == 0
    del view
    assert addressOf(empty(8 * MB, np.uint8, pool)) == address


@given(st.lists(st.integers(1 << 14, 3 * MB) | st.none(), max_size=40), st.randoms())
def test_live_buffers_never_overlap_and_all_come_back(requests, random):
    pool, live = MemoryPool(), []
    for size in requests:
        if size is not None:
            live.append(empty(size, np.uint8, pool))
        elif live:
            live.pop(random.randrange(len(live)))
        spans = sorted((addressOf(array), addressOf(array) + array.nbytes) for array in live)
        assert all(spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))

    live.clear()
    pool.freeHeld()
    assert pool.heldBytes == 0


def test_growing_sizes_do_not_pile_up():
    pool = MemoryPool()
    for size in range(5, 30):
        empty(size * MB, np.uint8, pool)

    assert pool.heldBytes < 30 * MB


def test_idle_memory_stays_within_the_limit():
    pool = MemoryPool(limit=12 * MB)
    arrays = [empty(5 * MB, np.uint8, pool) for _ in range(7)]
    arrays.clear()

    assert pool.heldBytes <= 12 * MB


def test_an_impossible_size_raises_and_the_pool_goes_on():
    pool = MemoryPool()
    with pytest.raises(MemoryError):
        empty(1 << 60, np.uint8, pool)

    assert empty(MB, np.uint8, pool).fill(3).get()[-1] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_widths_cost_no_more_memory_or_compiling_than_the_largest():
    script = """
        import sys
        import numpy as np
        from puzzle.backends.cpu.compiler import Compiler
        from puzzle.gpuarray import zeros
        from puzzle.modules import Conv2D

        conv = Conv2D(16, 16, 3, pad=1)
        for width in range(int(sys.argv[1]), 1032):
            conv.backward(conv(zeros((2, 16, 32, width))))
            Compiler.buildLibrary = None
        print(open("/proc/self/statm").read().split()[1])
    """
    everyWidth, largest = (int(runPython(script, first).stdout) * 4096 for first in (32, 1031))

    assert everyWidth - largest < 100 * MB


@windowsLacks("interval timers")
def test_interrupts_are_neither_lost_nor_harmful():
    script = """
        import random, signal, sys
        from puzzle.gpuarray import empty, memoryPool

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        kept = [empty(5000).fill(mark) for mark in range(8)]
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                while True:
                    mark = random.randrange(8)
                    kept[mark] = empty(random.randint(5000, 20000)).fill(mark)
            except KeyboardInterrupt:
                assert all((array.get() == mark).all() for mark, array in enumerate(kept))
        kept.clear()
        memoryPool.freeHeld()
        print(memoryPool.heldBytes)
    """
    assert runPython(script).stdout.strip() == "0"


def test_idle_segments_are_joined_once_and_live_arrays_stay():
    pool = MemoryPool()
    kept = GPUArray(5 << 20, np.uint8, pool).fill(7)
    scattered = [GPUArray(5 << 20, np.uint8, pool) for _ in range(3)]
    del scattered
    pool._joinIdle()
    held = pool.heldBytes
    pool._joinIdle()

    assert pool.heldBytes == held
    narrow, wide = (GPUArray(size << 20, np.uint8, pool).fill(1) for size in (1, 15))
    assert addressOf(wide) == pytest.approx(addressOf(narrow) + narrow.nbytes, abs=256)
    assert pool.heldBytes == 0
    assert (kept.get() == 7).all()


def test_the_untouched_end_of_a_roomy_segment_is_used_last():
    """Though it would fit better than the pages that have been used, it would add to the resident size."""
    pool = MemoryPool()
    scattered = [GPUArray(5 << 20, np.uint8, pool) for _ in range(3)]
    del scattered
    pool._joinIdle()
    first, divider = (GPUArray(size << 20, np.uint8, pool) for size in (20, 1))
    start = addressOf(first)
    del first

    assert addressOf(GPUArray(8 << 20, np.uint8, pool)) == start < addressOf(divider)


def test_joining_idle_segments_gives_way_when_memory_is_short(monkeypatch):
    def refuse(*_):
        raise MemoryError

    pool = MemoryPool()
    scattered = [GPUArray(5 << 20, np.uint8, pool) for _ in range(3)]
    del scattered
    with monkeypatch.context() as patch:
        patch.setattr(np, "empty", refuse)
        pool._joinIdle()

    assert pool.heldBytes == 0
    assert (GPUArray(5 << 20, np.uint8, pool).fill(7).get() == 7).all()
