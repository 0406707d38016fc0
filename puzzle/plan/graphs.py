"""Turning a recording's calls into one CUDA graph.

Nothing executes under capture, and a step's Python can run only once. So a step is first recorded while it runs, as on
the CPU, and what is captured is a repetition of its calls. If that fails, nothing is lost but the graph.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from puzzle.core.console import warnOfSlowness
from puzzle.core.pool import Arena
from puzzle.core.recording import Recording

SHARE_OF_MEMORY = 8  # One in so many of a GPU's bytes is an arena's limit.


class GraphArena(Arena):
    """The memory that the graphs of one owner point into, on the current GPU."""

    def __init__(self) -> None:
        super().__init__(cupy.cuda.runtime.memGetInfo()[1] // SHARE_OF_MEMORY)
        self._stream = cupy.cuda.Stream(non_blocking=True)  # The default stream cannot be captured.
        # A block that is idle after a recording holds values between two of its calls, so capture must not get it.
        self._pool, self._capturePool = _privatePool(), _privatePool()

    @property
    def leasedBytes(self) -> int:
        return int(self._pool.used_bytes())

    def unleased(self, data: Any) -> Any:
        return data

    def allocating(self) -> Any:
        """Within this context, CuPy's arrays come from the arena."""
        return cupy.cuda.using_allocator(self._pool.malloc)

    def capture(self, recording: Recording) -> None:
        """Put the launch of one graph in the place of its calls, or leave it unsound."""
        try:
            graph = self._graphOf(recording.calls)
        except Exception as error:  # CuPy refuses a wait, a copy to or from the host, and its own libraries' calls.
            recording.isSound = False
            warnOfSlowness(f"a step cannot be captured as a CUDA graph, and goes on without one ({error})")
            return
        recording.kept += recording.calls  # They hold the kernels' code and cuDNN's plans.
        recording.calls = [graph.launch]

    @np.errstate(all="ignore")
    def _graphOf(self, calls: Sequence[Callable[[], object]]) -> Any:
        with self._stream, cupy.cuda.using_allocator(self._capturePool.malloc):
            try:
                self._stream.begin_capture()
                for call in calls:
                    call()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # After a wait this fails too, but does end the capture.
                    self._stream.end_capture()
                raise
            return self._stream.end_capture()


def _privatePool() -> Any:
    """Its blocks come from CuPy's usual pool, and are held even if it drops them, as it does when memory runs out."""
    blocks = []

    def allocate(nbytes: int) -> Any:
        blocks.append(block := cupy.get_default_memory_pool().malloc(nbytes))
        return block

    return cupy.cuda.MemoryPool(allocate)
