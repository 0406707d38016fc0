"""What holds with no GPU. tests/cuda has the rest."""

import types

import numpy as np
import pytest

import puzzle
from puzzle.errors import ArrayError, DeviceError
from puzzle.gpuarray import asarray, to_gpu
from puzzle.kernels import matmul
from tests.helpers import runPython, tensor

pytestmark = pytest.mark.cpuOnly

NO_DRIVER = """
class CUDARuntimeError(RuntimeError): ...
def getDeviceCount(): raise CUDARuntimeError("cudaErrorInsufficientDriver")
cuda = runtime = __import__("sys").modules[__name__]
"""


@pytest.mark.parametrize(
    ("cupy", "setting", "outcome"),
    [
        ("raise ImportError(name='cupy')", None, "cpu"),
        (NO_DRIVER, None, "cpu"),
        ("raise SystemExit('imported')", "cpu", "cpu"),
        ("raise ImportError(name='cupy')", "cuda", "PUZZLE_DEVICE: there is no cuda:0: the extra `cuda` is not"),
        ("raise ImportError('libcudart')", "cuda", "CuPy cannot be imported (libcudart)"),
        (NO_DRIVER, "cuda:1", "no cuda:1: CUDA finds no usable GPU or driver (cudaErrorInsufficientDriver)"),
        (NO_DRIVER, "gpu", "PUZZLE_DEVICE: expected cpu, cuda or cuda:N, got 'gpu'"),
    ],
)
def test_the_cpu_is_the_default_but_never_a_fallback(cupy, setting, outcome, tmp_path):
    (tmp_path / "cupy.py").write_text(cupy)
    code = """
        import sys, puzzle
        assert "cupy" not in sys.modules
        sys.path.insert(0, sys.argv[1])
        try:
            print(puzzle.gpuarray.zeros(1).device)
        except puzzle.errors.DeviceError as error:
            print(error)
    """
    printed = runPython(code, tmp_path, PUZZLE_DEVICE=setting).stdout.strip()

    assert printed == outcome if outcome == "cpu" else outcome in printed


@pytest.mark.parametrize("index", [-1, "0", 0.0, True])
def test_a_gpus_number_is_checked(index):
    with pytest.raises(DeviceError, match="integer from 0"):
        puzzle.gpu(index)


def test_memory_is_shared_with_numpy_both_ways():
    theirs, ours = np.zeros((2, 3), np.float32), tensor([1, 2])
    asarray(theirs.T)[2, 0] = 5
    np.from_dlpack(ours)[0] = 7

    assert (theirs[0, 2], ours.get().tolist(), ours.version) == (5, [7, 2], None)
    assert not hasattr(ours, "__cuda_array_interface__")


def test_memory_is_shared_with_pytorch_both_ways():
    torch = pytest.importorskip("torch")
    theirs = torch.zeros(2, 3)
    torch.from_dlpack(asarray(theirs).fill(1))[0, 0] = 2

    assert theirs.sum() == 7


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: asarray([1]), "a list has no memory to share"),
        (lambda x: asarray(x.astype(">f4")), "another byte order"),
        (lambda x: asarray(x.astype(complex)), "got complex128"),
        (lambda x: asarray(np.broadcast_to(x, (3, 2, 2))).fill(0), "read-only"),
        (lambda x: matmul(asarray(x), to_gpu(x), asarray(x)), "shares memory"),
    ],
)
def test_what_cannot_be_shared_is_named(misuse, message):
    with pytest.raises(ArrayError, match=message):
        misuse(np.ones((2, 2), np.float32))


@pytest.mark.cpuOnly
def test_an_array_that_comes_in_through_dlpack_is_writable():
    """Before NumPy 2.2.5 it was not."""
    values = np.zeros(2)
    asarray(types.SimpleNamespace(__dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__)).fill(1)

    assert values.tolist() == [1, 1]
