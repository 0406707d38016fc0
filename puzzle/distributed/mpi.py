"""A `Communicator` over mpi4py, in which no rank is left waiting for one that will not come."""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from puzzle import errors
from puzzle.core.access import addressOf, writable
from puzzle.core.array import GPUArray
from puzzle.core.console import Outlet, sayAside
from puzzle.core.devices import CPU
from puzzle.errors import DistributedError
from puzzle.optimizers.ranks import MOST_AT_ONCE, Communicator

T = TypeVar("T")

FAILED, ENDED = "a failure", "its end"
PATIENCE_SECONDS = 20  # Of a rank that has failed, for the others to come and hear of it.
FORWARDING_SECONDS = 1


class MpiCommunicator(Communicator):
    """Every exchange begins with one and the same collective call, a meeting, which can also carry bad news."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._takesGpuMemory = _isCudaAware(mpi)
        self._news: BaseException | None = None  # The last error that came of a meeting, and so is known to all.
        self._isMidway = False  # It stays set if an exchange is interrupted, after which no meeting is safe.
        self._leaver: int | None = None
        self._depth = 0  # Of `_together`.

    def broadcast(self, value: T) -> T:
        with self._exchange("a broadcast"):
            received: T = self._comm.bcast(value)
        return received

    def _allGather(self, purpose: str, value: Any = None) -> list[Any]:
        with self._exchange(purpose, value) as values:
            return values

    def _sum(self, flat: GPUArray) -> None:
        isDirect = flat.device is CPU or self._takesGpuMemory
        host = None if isDirect else flat.get()
        writable(flat)
        flat.device.synchronize()
        address, step = addressOf(flat) if host is None else host.ctypes.data, flat.dtype.itemsize
        kind = self._mpi.DOUBLE if flat.dtype == np.float64 else self._mpi.FLOAT
        with self._exchange(f"a sum of {flat.size} values"):
            for first in range(0, flat.size, MOST_AT_ONCE):
                count = min(MOST_AT_ONCE, flat.size - first)
                piece = self._mpi.buffer.fromaddress(address + first * step, count * step)
                self._comm.Allreduce(self._mpi.IN_PLACE, [piece, kind])
        if host is not None:
            flat.set(host)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            if self._depth == 1:
                self._allGather("the end of a call")
        except BaseException as error:
            if self._depth == 1 and error is not self._news and not self._isMidway and self._leaver is None:
                self._tell(error)
            raise
        finally:
            self._depth -= 1

    def _tell(self, error: BaseException) -> None:
        def giveUp() -> None:
            sayAside("".join(traceback.format_exception(error)).rstrip())
            self._abort()

        timer = threading.Timer(PATIENCE_SECONDS, giveUp)
        timer.start()
        try:
            self._gather(FAILED, (type(error).__name__, str(error)))
        finally:
            timer.cancel()

    def _leave(self) -> None:
        """As the process ends. MPI would wait for the other ranks, and they for this one."""
        if self._mpi.Is_finalized() or self._leaver is not None:
            return
        if self._isMidway:
            self._abort()
        self._gather(ENDED, None)

    def _abort(self) -> None:
        if not self._mpi.Is_finalized():
            letOutputThrough()
            self._mpi.COMM_WORLD.Abort(1)

    @contextlib.contextmanager
    def _exchange(self, purpose: str, value: Any = None) -> Iterator[list[Any]]:
        if self._isMidway or self._leaver is not None:
            cause = "an exchange was interrupted" if self._leaver is None else f"rank {self._leaver} has ended"
            raise DistributedError(f"the ranks cannot go on together, since {cause}")
        purposes, values = self._gather(purpose, value)
        if any(theirs != purpose for theirs in purposes):
            self._news = _errorFrom(purposes, values)
            raise self._news
        self._isMidway = True
        yield values
        self._isMidway = False

    def _gather(self, purpose: str, value: Any) -> tuple[list[str], list[Any]]:
        self._isMidway = True
        purposes, values = map(list, zip(*self._comm.allgather((purpose, value)), strict=True))
        self._isMidway = False
        if ENDED in purposes:
            self._leaver = purposes.index(ENDED)
        return purposes, values


def letOutputThrough() -> None:
    """Before the job is ended by force, when the launcher drops whatever it has not passed on yet."""
    Outlet(sys.stdout).flush()
    Outlet(sys.stderr).flush()
    time.sleep(FORWARDING_SECONDS)


def _errorFrom(purposes: list[str], values: list[Any]) -> Exception:
    """A MemoryError or one of our own keeps its class, so that a handler for it runs on every rank."""
    if FAILED in purposes:
        name, message = values[rank := purposes.index(FAILED)]
        foreign = MemoryError if name == "MemoryError" else DistributedError
        kind: type[Exception] = getattr(errors, name) if name in errors.__all__ else foreign
        return kind(f"rank {rank} raised {name}" + f": {message}" * bool(message))
    if ENDED in purposes:
        return DistributedError(f"rank {purposes.index(ENDED)} has ended, while this one still needs it")
    rank = next(rank for rank, purpose in enumerate(purposes) if purpose != purposes[0])
    return DistributedError(
        f"the ranks are out of step: rank 0 has come to {purposes[0]}, and rank {rank} to {purposes[rank]}; "
        "every rank must make the same calls, on the same data"
    )


def _isCudaAware(mpi: Any) -> bool:
    """MPICH and Open MPI both answer through this extension, which mpi4py does not wrap."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
