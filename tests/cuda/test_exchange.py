"""Other libraries' GPU arrays go in and come out without a copy."""

import runpy

import cupy
import numpy as np
import pytest

import puzzle
from puzzle.core.access import overlap
from puzzle.cost import CrossEntropy
from puzzle.errors import ModuleError
from puzzle.gpuarray import asarray, to_gpu
from puzzle.handlers import Trainer
from puzzle.modules import Conv2D, Embedder, Identity, Linear
from puzzle.optimizers import SGD
from tests.cuda.conftest import STANDS_IN
from tests.helpers import ROOT, chain, normal


class Interface:
    """Offers only what PyCUDA's arrays do."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": None}


class Dlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def onGpu(values):
    return cupy.asarray(values, order="C")


@pytest.mark.parametrize("offer", [lambda array: array, Interface, Dlpack])
def test_an_array_comes_in_with_its_strides_and_shares_writes(offer):
    theirs = onGpu(np.arange(12, dtype=np.float16).reshape(3, 4)).T[1:]
    ours = asarray(offer(theirs))
    ours[0, 2] = -1

    assert (ours.ptr, ours.strides, ours.device, ours.version) == (theirs.data.ptr, (2, 8), puzzle.gpu(), None)
    assert ours.get().tolist() == theirs.get().tolist() == [[1, 5, -1], [2, 6, 10], [3, 7, 11]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.s_[:3], np.s_[2:], True),
        (np.s_[:3], np.s_[3:], False),
        (np.s_[4:1:-1], np.s_[:3], True),
        (np.s_[:2:-1], np.s_[:3], False),
        (np.s_[2:2], np.s_[:], False),
    ],
)
def test_overlap_is_seen_between_arrays_that_came_in_separately(first, second, expected):
    theirs = onGpu(np.arange(6.0))
    one, other = asarray(Interface(theirs))[first], asarray(Interface(theirs[second]))

    assert overlap(one, other) is overlap(other, one) is expected


def test_writing_over_a_source_that_came_in_separately_reads_it_first():
    theirs = onGpu(np.arange(5.0))
    head, tail = asarray(Interface(theirs[:-1])), asarray(Interface(theirs[1:]))
    tail += head
    assert theirs.get().tolist() == [0, 1, 3, 5, 7]

    tail.set(head)
    assert theirs.get().tolist() == [0, 0, 1, 3, 5]


@pytest.mark.parametrize("take", [cupy.asarray, cupy.from_dlpack])
def test_a_channels_last_result_goes_out_and_stops_being_trusted(take, rng):
    ours = Conv2D(1, 3, 1)(normal(rng, 2, 1, 2, 2))
    theirs = take(ours)
    theirs[1, 2] = 7

    assert (ours.version, theirs.strides, theirs.data.ptr) == (None, ours.strides, ours.ptr)
    assert ours.get()[1, 2].tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize("offer", [lambda array: array, Interface])
def test_modules_costs_and_handlers_take_them_as_they_are(offer, rng):
    x, labels = onGpu(normal(rng, 6, 2)), onGpu(np.arange(6) % 2)
    net, cost, optimizer = chain(Linear(2, 2)), CrossEntropy(), SGD(0.5)
    optimizer.setupOn(net)
    before = cost(net(offer(x)), offer(labels))[0]
    net.backward(offer(x))
    Trainer(net, cost, optimizer).train(offer(x), offer(labels))

    assert cost(net(x), labels)[0] < before
    assert Identity()([offer(x)])[0].ptr == x.data.ptr != to_gpu(offer(x)).ptr
    assert Embedder(2, None, 3)(offer(labels)).shape == (6, 3)
    with puzzle.cpu(), pytest.raises(ModuleError, match="on cuda:0, but the current device is cpu"):
        Identity()(offer(x))


@pytest.mark.skipif(STANDS_IN, reason="needs a real GPU")
def test_pytorch_tensors_go_both_ways():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    tensor = torch.ones(2, 3, device="cuda")
    back = torch.from_dlpack(Identity()(tensor))

    assert back.data_ptr() == tensor.data_ptr()
    assert torch.from_dlpack(asarray(tensor) * 2).sum().item() == 12


def test_the_pycuda_example_has_right_gradients_and_learns(capsys):
    pytest.importorskip("pycuda")
    runpy.run_path(str(ROOT / "examples/pycuda_module.py"), run_name="__main__")
    *_, verdict, error = capsys.readouterr().out.splitlines()

    assert verdict == "Passed."
    assert float(error.split()[1]) < 0.01
