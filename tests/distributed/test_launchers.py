"""What Slurm and Open MPI need, shown by their variables and by an `mpiexec` that only imitates theirs."""

import os

import pytest

from puzzle.distributed import grid, joining
from puzzle.errors import DistributedError
from puzzle.optimizers.ranks import ALONE
from tests.systems import windowsLacks


def test_a_task_of_srun_without_pmi_does_not_train_alone(monkeypatch):
    monkeypatch.setattr(joining, "isLaunched", lambda: False)
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert joining.world.__wrapped__() is ALONE

    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(DistributedError, match=r"4 tasks.*--mpi=pmix"):
        joining.world.__wrapped__()


@pytest.mark.parametrize(("cores", "warns"), [(1, True), (4, False), (8, False)])
def test_a_binding_that_leaves_cores_idle_is_told_of(cores, warns, monkeypatch, caplog):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8 if process else cores)), raising=False)
    joining._tellOfIdleCores()

    assert ("--bind-to none" in caplog.text) == warns


@pytest.mark.parametrize(("version", "oversubscribes"), [("mpiexec (Open MPI) 5.0.11", True), ("HYDRA build", False)])
@windowsLacks("Open MPI")
def test_only_open_mpi_is_told_to_oversubscribe(version, oversubscribes, tmp_path):
    (mpiexec := tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'\n")
    mpiexec.chmod(0o700)

    assert ("--oversubscribe" in grid._optionsFor(str(mpiexec))) == oversubscribes
