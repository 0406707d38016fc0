"""Real jobs under mpiexec, on this host alone."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import puzzle
from puzzle.backends.cpu.threads import allowedCores, threadCount
from puzzle.distributed.grid import _optionsFor, findMpiexec
from tests.distributed import jobs
from tests.handlers import long_run
from tests.helpers import assertClose

pytestmark = [pytest.mark.cpuOnly, pytest.mark.skipif(not findMpiexec(), reason="needs the extra `mpi`")]

ROOT = Path(__file__).parents[2]
ON_THIS_HOST = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm", "HYDRA_IFACE": "lo"}
ON_THIS_HOST |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}

MPIEXEC = [findMpiexec(), *_optionsFor(findMpiexec())] if findMpiexec() else []
IS_OPEN_MPI = "--oversubscribe" in MPIEXEC


def run(*command, seconds=120):
    options = {"cwd": ROOT, "env": os.environ | ON_THIS_HOST, "stdin": subprocess.DEVNULL, "timeout": seconds}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


def launch(ranks, *arguments, **options):
    return run(*MPIEXEC, "-n", ranks, sys.executable, "-m", "tests.distributed.jobs", *arguments, **options)


def resultsOf(ranks, name, folder):
    job = launch(ranks, name, folder)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")
    return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return jobs.agreement(tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_give_the_weights_and_figures_of_one_process(ranks, alone, tmp_path):
    first, *others = resultsOf(ranks, "agreement", tmp_path)

    for name in alone.keys() - {"threads"}:
        assert all(np.array_equal(first[name], other[name]) for other in others), name
        if name not in ("norm", "overflowing"):  # A part has its own statistics, and larger gradients.
            np.testing.assert_allclose(first[name], alone[name], 1e-5, 0.02 if name == "mixed" else 1e-5, err_msg=name)
    assert np.isfinite([*first["norm"], *first["overflowing"]]).all()
    assert len(list((tmp_path / "log").iterdir())) == 1
    assert puzzle.load(tmp_path / "best.hdf").numOfParams() == jobs.convNet().numOfParams()
    if not {"PUZZLE_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys():
        assert first["threads"] == max(1, threadCount() // ranks)


def test_callbacks_and_errors_in_mid_epoch_find_what_one_process_would(tmp_path):
    (folder := tmp_path / "alone").mkdir()
    expected, found = jobs.readInMidEpoch(folder), resultsOf(3, "readInMidEpoch", tmp_path)

    assert found[-1].keys() == expected.keys()
    for name, values in (item for results in found for item in results.items()):
        np.testing.assert_allclose(values, expected[name], 0, 1e-5, err_msg=name)


def test_a_run_that_one_rank_has_stopped_resumes_bit_for_bit(tmp_path):
    straight = resultsOf(2, "scheduledRun", tmp_path)
    (folder := tmp_path / "stopped").mkdir()

    for stop in ((10, "SIGKILL"), (18, "SIGTERM")):
        assert launch(2, "scheduledRun", folder, *stop).returncode != 0

    assert resultsOf(2, "scheduledRun", folder) == straight == straight[::-1]


def test_a_fault_on_one_rank_is_raised_on_all(tmp_path):
    (messages, *rest), (lastMessages, *lastRest) = resultsOf(2, "caught", tmp_path)
    expected = [
        "DistributedError: rank 1 raised KeyError: 'key'",
        "DivergenceError: rank 1 raised .* NaN in the batch's data",
        "HandlerError: rank 1 raised .*epochs must be",
        r"DistributedError: .*same shapes of data, but rank 0 has \[\(16, .* rank 1 has \[\(15, ",
        "DistributedError: .*same batchsize, but rank 0 has 8 and rank 1 has 9",
        "DistributedError: .*same weights",
        "DistributedError: the ranks are out of step",
        "CheckpointError: .*not a regular file",
        "HandlerError: .*a handleBatch of your own",
    ]

    assert [(x, message) for x, message in zip(expected, messages, strict=True) if not re.match(x, message)] == []
    assert [x.partition(":")[0] for x in lastMessages] == ["KeyError", *(x.partition(":")[0] for x in expected[1:])]
    assert rest == lastRest == [0.5, "of rank 0"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", "ZeroDivisionError"),
        ("outside", "ZeroDivisionError"),
        ("unheard", "ZeroDivisionError"),
        ("early", "FileNotFoundError"),
        ("exit", "rank 1 raised SystemExit"),
        ("leave", "rank 1 has ended"),
        ("kill", "Killed"),
    ],
)
def test_the_job_ends_when_one_rank_fails(how, cause, tmp_path):
    job = launch(2, "fails", tmp_path, how, seconds=30)

    assert (job.returncode != 0, cause in job.stdout + job.stderr) == (True, True)


def test_a_job_resumes_bit_for_bit_after_a_kill_and_after_a_signal(tmp_path):
    def lines(folder, *arguments):
        return re.findall(r"^[0-9a-f]+$", launch(2, "longRun", tmp_path / folder, *arguments).stdout, re.MULTILINE)

    straight, killed = lines("a"), lines("b", 19, "SIGKILL")
    signalled, resumed = lines("b", 42, "SIGTERM"), lines("b")

    assert len(straight) == long_run.STEPS + 1
    assert int(killed[-1]) <= 19
    assert signalled + resumed == straight[16:]


def test_a_puzzlelib_grid_takes_the_first_weights_and_the_mean_gradient(tmp_path):
    (script := tmp_path / "grid.py").write_text(
        """
import sys
import numpy as np
from PuzzleLib.Grid import runGrid

def train(nodeinfo, folder, rate):
    from PuzzleLib.Backend import gpuarray
    from PuzzleLib.Modules import Linear
    from PuzzleLib.Optimizers import SGD

    layer, optimizer = Linear(1, 1, useBias=False), SGD(rate, nodeinfo=nodeinfo)
    layer.W.fill(10 + nodeinfo.index)
    optimizer.setupOn(layer, useGlobalState=True)
    layer(gpuarray.to_gpu(np.full((1, 1), 1 + 2 * nodeinfo.index, np.float32)))
    layer.backward(gpuarray.to_gpu(np.ones((1, 1), np.float32)))
    optimizer.update()
    figures = [layer.W.get().item(), nodeinfo.gridsize, nodeinfo.device, nodeinfo.meanValue(nodeinfo.index)]
    np.save(f"{folder}/{nodeinfo.index}.npy", figures)

runGrid(train, 2, sys.argv[1], devices=[3, 5], rate=0.25)
print("both are done")
"""
    )
    for launcher in ([], [*MPIEXEC, "-n", 2]):
        (folder := tmp_path / f"out {len(launcher)}").mkdir()
        job = run(*launcher, sys.executable, "-m", "puzzle.compat", script, folder)

        assert (job.returncode, job.stderr, job.stdout.count("both are done")) == (0, "", 2 if launcher else 1)
        assertClose([np.load(folder / f"{index}.npy") for index in (0, 1)], [[10.5, 2, 3, 0.5], [10.5, 2, 5, 0.5]])


@pytest.mark.skipif(not IS_OPEN_MPI or len(allowedCores()) < 2, reason="needs Open MPI and two cores")
def test_a_rank_that_open_mpi_binds_to_one_core_says_so():
    job = run(findMpiexec(), "-n", 1, sys.executable, "-c", "import puzzle; puzzle.distributed.world()")

    assert (job.returncode, "--bind-to none" in job.stderr) == (0, True)


@pytest.mark.skipif(os.cpu_count() > 16, reason="it would start too many processes")
def test_a_grid_may_have_more_nodes_than_cores():
    job = run(sys.executable, "-c", "import os, puzzle; puzzle.distributed.runGrid(id, os.cpu_count() + 1)")

    assert (job.returncode, job.stderr) == (0, "")


def test_a_node_that_fails_is_an_error_of_the_grid():
    program = "import puzzle; puzzle.distributed.runGrid(lambda node: node.meanValue(1 / node.index), 2)"
    job = run(sys.executable, "-c", program, seconds=30)

    assert re.search("ZeroDivisionError.*DistributedError: runGrid: a node failed", job.stderr, re.DOTALL)


def test_a_signal_to_the_script_of_a_grid_reaches_its_nodes_and_waits_for_them(tmp_path):
    program = """
import os, signal, sys, time, puzzle
from tests.handlers.long_run import data, trainerOf

def train(node, parent):
    def signalParent(trainer):
        if trainer.optimizer.t == 3 and not node.index:
            os.kill(parent, signal.SIGTERM)
        time.sleep(0.05)

    trainerOf(comm=node.comm, onBatchFinish=signalParent).fit(*data(800), 100, checkpoint=sys.argv[1])

puzzle.distributed.runGrid(train, 2, os.getpid())
"""
    job = run(sys.executable, "-c", program, tmp_path / "run.hdf", seconds=30)

    with h5py.File(tmp_path / "run.hdf") as file:
        assert (job.returncode, file["run/batches"][()] >= 3) == (143, True)
