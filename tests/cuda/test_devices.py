"""Choosing among devices, running out of memory, and timing."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import puzzle
from puzzle.cli import main
from puzzle.core import cuda, devices
from puzzle.core.host_copy import hostValues
from puzzle.cost import MSE
from puzzle.errors import ArrayError, DeviceError, PuzzleError
from puzzle.gpuarray import concatenate, empty, memoryPool, to_gpu, zeros
from puzzle.handlers import Calculator, Trainer
from puzzle.kernels import matmul
from puzzle.kernels.vector import add, takeRows
from puzzle.modules import Conv2D, Identity, Linear
from puzzle.optimizers import SGD
from tests.compat.support import installed
from tests.cuda.conftest import STANDS_IN
from tests.helpers import assertClose, chain, tensor

GPUS = devices.visibleGpus()[0]
OTHERS = ["cpu", pytest.param("cuda:1", marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs"))]


@pytest.fixture(params=OTHERS)
def other(request):
    return devices.deviceNamed(request.param)


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(devices, "_default", None)
    monkeypatch.delenv("PUZZLE_DEVICE")
    yield
    puzzle.gpu()._activate()


@pytest.mark.parametrize(
    ("setting", "name"), [("", "cuda:0"), ("cpu", "cpu"), (f"CUDA:{GPUS - 1}", f"cuda:{GPUS - 1}")]
)
def test_the_first_gpu_is_the_default_unless_the_variable_says_otherwise(setting, name, undecided, monkeypatch):
    monkeypatch.setenv("PUZZLE_DEVICE", setting)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(lambda: Conv2D(1, 1, 1)(np.ones((1, 1, 1, 1)))).result()

    assert str(result.device) == str(zeros(1).device) == name


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(DeviceError, match=f"there is no cuda:{GPUS}: CUDA shows only cuda:0"):
        puzzle.gpu(GPUS)


def test_a_block_chooses_the_device_and_arrays_keep_theirs(other):
    with other:
        there = tensor([[1, 2]])
        with puzzle.gpu():
            here = tensor([[3, 4]])
        assert matmul(there, there, transposeB=True).device is puzzle.currentDevice() is other

    results = [
        there + there,
        2 * there - np.ones((1, 2)),
        there.copy().fill(1),
        there.astype(int),
        there.reshape(2)[1:],
    ]
    assert {result.device for result in results} == {other}
    assert (here.device, add(here, to_gpu(there)).get().tolist()) == (puzzle.gpu(), [[4, 6]])
    there.set(here)
    assert (there.device, there.get().tolist()) == (other, [[3, 4]])
    assert repr(here) == "GPUArray([[3., 4.]], dtype=float32, device=cuda:0)"
    assert pickle.loads(pickle.dumps(other)) is other


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, net: x + zeros(x.shape),
        lambda x, net: add(zeros(x.shape), x),
        lambda x, net: add(x, x),
        lambda x, net: matmul(zeros(x.shape), x),
        lambda x, net: concatenate([zeros(x.shape), x], 0),
        lambda x, net: Identity()(x),
        lambda x, net: net(x.get()),
        lambda x, net: MSE()(zeros(x.shape), x),
        lambda x, net: Calculator(Identity()).calc(x),
        lambda x, net: SGD().setupOn(net),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_mixing_devices_is_an_error_that_names_both(mix, other, reverse):
    first, second = (other, puzzle.gpu())[:: -1 if reverse else 1]
    with first:
        x, net = zeros((2, 2)), chain(Linear(2, 2))
        add(x, x)
    with second, pytest.raises(PuzzleError, match=f"{first}.*{second}"):
        mix(x, net)


def test_a_copy_or_a_checkpoint_moves_a_net(other):
    net, x = chain(Conv2D(2, 3, 2)), np.arange(18).reshape(1, 2, 3, 3)
    expected = net(x).get()
    with other:
        for twin in copy.deepcopy(net), puzzle.load(net.save()):
            assert twin[0].W.device is other
            assertClose(twin(x), expected)


def test_floats_are_checked_on_the_device_of_the_integers_that_they_set(other):
    with other:
        integers, whole, broken = zeros(2, np.int32), tensor([1, 2]), tensor([1, 2.5])
    integers.set(whole)
    assert integers.get().tolist() == [1, 2]

    puzzle.gpu()._activate()
    with pytest.raises(ArrayError, match="int32 cannot hold"):
        integers.set(broken)


def test_a_mixed_trainer_may_be_built_outside_its_devices_block(other):
    with other:
        net, cost, optimizer = Linear(1, 1), MSE(), SGD()
        optimizer.setupOn(net)
    trainer = Trainer(net, cost, optimizer, mixedPrecision=True)
    assert trainer.lossScale == 2**15
    with other:
        trainer.train([[1]], [[100]])

    assert (trainer.lossScale, trainer.skippedSteps) == (2**14, 1)


@pytest.fixture
def pinned(monkeypatch):
    """Page-locked, and too large for the host to keep a copy of."""
    if not STANDS_IN:
        import cupyx

        return cupyx.empty_pinned(2 << 20, np.float32)
    from tests.cuda.stand_in import machine

    monkeypatch.setattr(machine, "pinned", [np.empty(2 << 20, np.float32)])
    return machine.pinned[0]


@pytest.mark.parametrize("largestStaged", [0, cuda.LARGEST_STAGED])
def test_a_pinned_array_may_be_refilled_once_it_is_sent(largestStaged, pinned, monkeypatch):
    monkeypatch.setattr(cuda, "LARGEST_STAGED", largestStaged)
    pinned.fill(1)
    target = empty(pinned.shape)
    target.set(pinned)
    results = [target, target * pinned, to_gpu(pinned)]
    pinned.fill(2)

    assert all((result.get() == 1).all() for result in results)


def test_only_a_very_large_array_waits_and_it_takes_no_pinned_buffer(events, monkeypatch):
    monkeypatch.setattr(cuda, "LARGEST_STAGED", 32)
    to_gpu(np.ones(4))
    assert (events["staged"], events["wait"]) == (1, 0)

    values = np.arange(6, dtype=">f8").reshape(2, 3).T
    result = zeros((3, 2)) + values
    assert (events["staged"], events["wait"]) == (1, 1)
    assert result.get().tolist() == values.tolist()


def test_a_batch_is_recalled_by_the_rows_that_it_was_taken_with():
    rows = np.array([2, 0])
    batch = takeRows(to_gpu([5, 6, 7]), rows)
    rows.fill(1)

    assert hostValues(batch).tolist() == [7, 5]


def test_running_out_of_memory_names_the_size_and_leaves_the_gpu_usable():
    with pytest.raises(MemoryError, match=r"cuda:0 has no room for 4,398,046,511,104 bytes more: .* MiB are free"):
        empty(1 << 40)

    assert float(zeros(()) + 1) == 1


def test_running_out_of_memory_frees_the_pool_and_tries_once_more(events, monkeypatch):
    from tests.cuda.stand_in import machine

    monkeypatch.setitem(machine.settings, "largestAllocation", 8)
    with pytest.raises(MemoryError):
        to_gpu(np.ones(3))
    assert events["free"] == 1

    monkeypatch.setattr(puzzle.gpu(), "_freeHeld", lambda: machine.settings.update(largestAllocation=24))
    assert to_gpu(np.ones(3)).nbytes == 24


def test_the_pool_gives_back_the_gpus_memory_too(events):
    memoryPool.freeHeld()

    assert events["free"] == events["free pinned"] == len(devices.opened)


def test_time_kernel_uses_events(events):
    assert puzzle.timeKernel(zeros, [4], looplength=3, log=False) > 0
    assert events["event"] == 2


def test_puzzlelib_programs_find_the_gpu_and_may_choose(undecided):
    with installed():
        from PuzzleLib import Config
        from PuzzleLib.Backend import gpuarray

        onDevice, onHost = gpuarray.timeKernel(zeros, [4], looplength=3, log=False)
        assert (Config.backend, onDevice > 0, onHost > 0) == (Config.Backend.cuda, True, True)
        Config.backend = Config.Backend.cpu
        assert zeros(1).device is puzzle.cpu()
        Config.deviceIdx, Config.backend = GPUS - 1, Config.Backend.cuda
        assert zeros(1).device is puzzle.gpu(GPUS - 1)
        with pytest.raises(Config.ConfigError, match=f"no cuda:{GPUS}"):
            Config.deviceIdx = GPUS


def test_info_names_the_gpu_and_its_libraries(capsys):
    main(["info"])
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())

    assert facts["device"].split()[0] == "cuda:0"
    assert (facts["cuDNN"].split(".")[0].strip(), int(facts["GPUs"])) == ("9", GPUS)
