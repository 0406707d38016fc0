"""What can be checked in one process, and so on every device."""

import sys
import threading
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core import devices
from puzzle.cost import CrossEntropy
from puzzle.distributed import DistributedError, NodeInfo, mpi, runGrid, world
from puzzle.distributed.joining import LAUNCH_VARIABLES, shareOfCores
from puzzle.errors import HandlerError, MissingExtraError
from puzzle.gpuarray import RandomGenerator, empty, to_gpu
from puzzle.handlers import Trainer
from puzzle.kernels.random import Part, partOfBatch
from puzzle.modules import Linear
from puzzle.optimizers import SGD
from puzzle.optimizers.ranks import Communicator
from puzzle.training.replicas import partOf
from tests.handlers.long_run import data, trainerOf


@pytest.fixture
def unlaunched(monkeypatch):
    for name in LAUNCH_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    world.cache_clear()
    yield
    world.cache_clear()


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 2))
def test_each_sample_counts_on_one_rank(total, size, fewest):
    parts = [partOf(total, types.SimpleNamespace(rank=rank, size=size), fewest) for rank in range(size)]
    sizes = [part.size for part in parts if part.counts]

    assert [row for part in parts if part.counts for row in range(total)[part.span]] == list(range(total))
    assert max(sizes) - min(sizes) <= 1
    assert min(part.size for part in parts) >= min(fewest, total)


@given(st.data(), st.integers(1, 9), st.integers(10, 700), st.sampled_from([np.uint8, np.uint16, np.uint32, np.int64]))
def test_a_part_draws_what_the_whole_batch_would(eitherPath, drawn, total, width, dtype):
    first = drawn.draw(st.integers(0, total - 1))
    part = Part(first, drawn.draw(st.integers(1, total - first)), total)

    for before in ((), (11,)):
        whole, mine = empty((*before, total, width), dtype), empty((*before, part.size, width), dtype)
        RandomGenerator(5).fillInteger(whole)
        token = partOfBatch.set(part)
        RandomGenerator(5).fillInteger(mine)
        partOfBatch.reset(token)
        np.testing.assert_array_equal(mine.get(), whole.get()[..., part.span, :])


@pytest.mark.parametrize(
    ("masks", "quota", "threads"),
    [
        ([range(16)] * 4, None, 4),
        ([range(9)] * 3, None, 3),
        ([range(2)] * 4, None, 1),
        ([range(6), range(6, 8)], None, 6),
        ([range(8), range(8), range(8, 16)], None, 4),
        ([range(64)] * 2, 4, 2),
    ],
)
def test_the_cores_of_a_host_are_shared(masks, quota, threads):
    assert shareOfCores(list(map(set, masks)), 0, quota) == threads


@pytest.mark.parametrize(
    ("setting", "place", "index"), [("", "0", 0), ("", "5", 1), ("cuda", "2", 2), ("cuda:3", "2", 3)]
)
def test_each_rank_of_a_host_gets_a_gpu_of_its_own(setting, place, index, monkeypatch):
    monkeypatch.setattr(devices, "visibleGpus", lambda: (4, None))
    monkeypatch.setattr(devices, "gpu", lambda index=0: index)
    monkeypatch.setenv("PUZZLE_DEVICE", setting)
    monkeypatch.setenv("MPI_LOCALRANKID", place)

    assert devices._initialDefault() == index


@pytest.mark.parametrize("isCudaAware", [False, True])
def test_arrays_are_blended_in_one_buffer_in_pieces_that_mpi_can_count(isCudaAware, monkeypatch):
    """The other rank is imitated: it adds 1 to each element. A real GPU's memory cannot be written so."""
    if isCudaAware and devices.currentDevice().kind == "cuda" and "tests.cuda.stand_in.plugin" not in sys.modules:
        pytest.skip("needs a CUDA-aware MPI")

    def addOne(_, message):
        (address, size), _ = message
        values = np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.float32) * (size // 4)).from_address(address))
        values += 1
        counts.append(len(values))

    library = types.SimpleNamespace(FLOAT=4, IN_PLACE=None, buffer=types.SimpleNamespace(fromaddress=lambda *x: x))
    peer = types.SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 2, allgather=lambda x: [x, x], Allreduce=addOne)
    monkeypatch.setattr(mpi, "_isCudaAware", lambda library: isCudaAware)
    monkeypatch.setattr(mpi, "MOST_AT_ONCE", 5)
    arrays, counts = [to_gpu(np.full((2, 3), 4, np.float32)), to_gpu(np.arange(2, dtype=np.float16))], []
    mpi.MpiCommunicator(library, peer)._allReduce(arrays, 0.5)

    assert ([array.get().ravel().tolist() for array in arrays], counts) == ([[3] * 6, [1, 1.5]], [5, 3])


def test_without_a_launcher_the_world_is_this_process_and_needs_no_extra(unlaunched, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    nodes = []
    runGrid(lambda node, *rest: nodes.append((node.index, node.gridsize, node.meanValue(3), *rest)), 1, "more")

    assert (world().rank, world().size, world().broadcast(7), nodes) == (0, 1, 7, [(0, 1, 3, "more")])


def test_under_a_launcher_the_missing_extra_is_named(unlaunched, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_SIZE", "2")

    with pytest.raises(MissingExtraError, match=r"\[mpi\]"):
        world()


def test_the_launcher_of_another_mpi_is_refused(unlaunched, monkeypatch):
    lonely = types.SimpleNamespace(COMM_WORLD=types.SimpleNamespace(Get_size=lambda: 1))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", lonely)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")

    with pytest.raises(DistributedError, match="4 ranks were started, but MPI sees this one alone"):
        world()


def onTwoNodes():
    trainer = trainerOf(optimizer=SGD(nodeinfo=NodeInfo(world())))
    trainer.optimizer.nodeinfo.gridsize = 2
    return trainer


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: trainerOf(comm=world), HandlerError, r"what puzzle.distributed.world\(\) returns"),
        (lambda: trainerOf(optimizer=SGD(nodeinfo=NodeInfo(world())), comm=world()), HandlerError, "no nodeinfo"),
        (lambda: onTwoNodes().fit(*data(), checkpoint="run.hdf"), HandlerError, "comm=nodeinfo.comm"),
        (lambda: runGrid(print, 0), DistributedError, "size must be"),
        (lambda: runGrid("train", 2), DistributedError, "expected a function"),
        (lambda: runGrid(print, 2, devices=[0]), DistributedError, "one device for each of 2 nodes"),
        (lambda: runGrid(print, 2, threading.Lock()), (DistributedError, MissingExtraError), "cannot be sent|needs"),
    ],
)
def test_misuse_is_named(misuse, error, message, unlaunched):
    with pytest.raises(error, match=message):
        misuse()


@pytest.mark.parametrize(("ignore", "exchanges"), [(None, 0), (0, 2)])
def test_ranks_ask_for_each_others_counts_only_if_samples_differ(ignore, exchanges):
    purposes = []

    class Echo(Communicator):
        size = 2

        def _allGather(self, purpose, value=None):
            purposes.append(purpose)
            return [value, value]

    (optimizer := SGD()).setupOn(net := Linear(2, 3))
    Trainer(net, CrossEntropy(ignore=ignore), optimizer, batchsize=4, comm=Echo()).train(np.ones((8, 2)), np.ones(8))

    assert (purposes.count("the count of a batch"), purposes.count("the end of a batch")) == (exchanges, 2)
