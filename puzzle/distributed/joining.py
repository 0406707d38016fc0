"""Finding the other ranks, and sharing a host with them."""

import atexit
import collections
import functools
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from puzzle.core import settings
from puzzle.core.extras import importExtra
from puzzle.core.notices import warn
from puzzle.distributed.mpi import MpiCommunicator, letOutputThrough
from puzzle.errors import DistributedError
from puzzle.optimizers.ranks import ALONE, Communicator

OWNER = "puzzle.distributed.world"
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
LAUNCH_VARIABLES = (*SIZE_VARIABLES, "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")


@functools.cache
def world() -> Communicator:
    """All the processes that `mpiexec` started, for `Trainer(..., comm=world())`; without `mpiexec`, this one alone.

    From now on the ranks of a host share its cores, and an exception that nothing catches ends the whole job.
    """
    if isLaunched():
        _tellOfIdleCores()
        mpi = importExtra("mpi4py.MPI", OWNER)
        if mpi.COMM_WORLD.Get_size() > 1:
            return _join(mpi)
    _checkLoneRank()
    return ALONE


def _join(mpi: Any) -> MpiCommunicator:
    from puzzle.backends.cpu.threads import allowedCores, cgroupQuotas, threadCount

    comm = MpiCommunicator(mpi, importExtra("mpi4py.util.pkl5", OWNER).Intracomm(mpi.COMM_WORLD.Dup()))
    atexit.register(comm._leave)
    sys.excepthook = functools.partial(_reportAndAbort, comm, sys.excepthook)

    host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    masks = host.allgather(allowedCores())
    settings.mostThreads = shareOfCores(masks, host.Get_rank(), min(cgroupQuotas(), default=None))
    threadCount.cache_clear()
    host.Free()
    return comm


def _checkLoneRank() -> None:
    if claimed := [os.environ[name] for name in SIZE_VARIABLES if os.environ.get(name, "1") != "1"]:
        raise DistributedError(
            f"{OWNER}: {claimed[0]} ranks were started, but MPI sees this one alone; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    # Without PMI each task of `srun` takes itself for the only one. A batch script has SLURM_NTASKS, but not this.
    if (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
        raise DistributedError(
            f"{OWNER}: srun has started {tasks} tasks, but MPI sees this one alone; use `srun --mpi=pmix`, "
            "or the kind of PMI that your MPI library needs"
        )


def _tellOfIdleCores() -> None:
    """Open MPI binds each of up to two ranks to one core."""
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0" and hasattr(os, "sched_getaffinity"):
        own, launchers = (len(os.sched_getaffinity(process)) for process in (0, os.getppid()))
        if own * int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")) < launchers:
            warn(OWNER, f"Open MPI has bound this rank to {own} of {launchers} cores; use `mpiexec --bind-to none`")


def isLaunched() -> bool:
    return "mpi4py.MPI" in sys.modules or any(name in os.environ for name in LAUNCH_VARIABLES)


def shareOfCores(masks: Sequence[set[int]], rank: int, quota: int | None) -> int:
    """Each core counts in equal parts for the ranks that may use it, so cores that were bound to one are its own."""
    users = collections.Counter(core for mask in masks for core in mask)
    bySharers = collections.Counter(users[core] for core in masks[rank])
    cores = sum(count // sharers for sharers, count in bySharers.items())
    return max(1, cores if quota is None else min(cores, quota // len(masks)))


def _reportAndAbort(comm: MpiCommunicator, report: Any, *error: Any) -> None:
    report(*error)
    comm._abort()


@atexit.register
def _failLoudly() -> None:
    """Ranks that wait in `world` for one that has raised before it would wait for ever: MPICH heeds only a signal."""
    if hasattr(sys, "last_value") and os.environ.get("PMI_SIZE", "1") != "1" and "mpi4py.MPI" not in sys.modules:
        letOutputThrough()
        os.kill(os.getpid(), signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL)
