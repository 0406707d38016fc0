"""The modules `cupy` and `cupy.cuda`, with those names of the real ones that puzzle may use."""

import ctypes
import importlib.machinery
import types
from time import perf_counter  # Bound here, since a GPU's clock does not follow a patch of the host's.

import cupy as real
import numpy as np
from cupy.cuda import cublas, runtime

from tests.cuda.stand_in import machine, pools, streams
from tests.cuda.stand_in.arrays import allocated, ndarray
from tests.cuda.stand_in.kernels import RawKernel

DATA_TYPES = {runtime.CUDA_R_16F: np.float16, runtime.CUDA_R_32F: np.float32, runtime.CUDA_R_16BF: np.uint16}


def mirror(original, constants="", **imitations):
    """A module that has only what is named here, all of which the original has too."""
    module = types.ModuleType(original.__name__)
    module.__spec__ = importlib.machinery.ModuleSpec(original.__name__, None)
    vars(module).update({name: getattr(original, name) for name in constants.split()})
    for name, imitation in imitations.items():
        genuine, isCalled = getattr(original, name), callable(imitation) and imitation is not ndarray
        setattr(module, name, machine.likeReal(genuine, imitation) if isCalled else imitation)
    return module


def empty(shape, dtype):
    return allocated(shape, dtype)


def asarray(source, order=None):
    if not isinstance(source, np.ndarray):
        description = source.__cuda_array_interface__
        machine.events["wait"] += description.get("stream") is not None
        return borrowed(types.SimpleNamespace(**description), source)
    assert order == "C"
    array = empty(source.shape, source.dtype.newbyteorder("="))
    machine.events["staged"] += not machine.isPinned(source.ctypes.data)
    machine.send(array.values, source)
    return array


def from_dlpack(source):
    assert source.__dlpack_device__()[0] == 2, "CuPy takes no CPU arrays through DLPack"
    return borrowed(source.__dlpack__(stream=1, max_version=(1, 0), copy=None), source)


def borrowed(description, lender):
    address, before = description.data[0], machine.current()
    machine.use(gpu := machine.find(address)[0])
    array = ndarray(machine.at(address, description.shape, description.strides, description.typestr), gpu)
    array.lender = lender
    machine.use(before)
    return array


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = machine.current() if device is None else device
        self.cublas_handle = 100 + self.id

    def __enter__(self):
        self._before = machine.current()
        self.use()

    def __exit__(self, *_):
        machine.use(self._before)

    def use(self):
        machine.use(self.id)

    def synchronize(self):
        machine.wait()


class Event:
    def record(self):
        machine.events["event"] += 1
        self._time, self._reached = perf_counter(), False

    def synchronize(self):
        machine.wait()
        self._reached = True


def get_elapsed_time(start, end):
    assert end._reached
    return 1000 * (end._time - start._time)


def gemmStridedBatchedEx(handle, *arguments):
    machine.refuseCublasInCapture()
    assert handle == Device().cublas_handle
    multiply(*arguments)


def multiply(flipA, flipB, m, n, k, alpha, *rest):
    """Column-major: c = alpha * op(a) op(b) + beta * c, where op(a) is m x k."""
    a, b, beta, c, (count, computeType, algo) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    assert algo == cublas.CUBLAS_GEMM_DEFAULT
    assert all(type(x) is int and 0 < x < 2**31 for x in (m, n, k, count))
    assert a[1] == b[1] == c[1] or (a[1] == b[1] == runtime.CUDA_R_16BF and c[1] == runtime.CUDA_R_32F)
    rounds = computeType == cublas.CUBLAS_COMPUTE_32F_FAST_TF32 and a[1] == runtime.CUDA_R_32F
    assert rounds or computeType == cublas.CUBLAS_COMPUTE_32F
    machine.events["gemm"] += 1

    def matrices(address, dataType, leading, step, rows, columns, flip=cublas.CUBLAS_OP_N):
        if flip == cublas.CUBLAS_OP_T:
            return matrices(address, dataType, leading, step, columns, rows).mT
        assert leading >= rows
        dtype = np.dtype(DATA_TYPES[dataType])
        return machine.at(address, (count, rows, columns), np.array([step, 1, leading]) * dtype.itemsize, dtype)

    @np.errstate(all="ignore")
    def work():
        left, right = map(asTF32 if rounds else numbersOf, (matrices(*a, m, k, flipA), matrices(*b, k, n, flipB)))
        out = matrices(*c, m, n)
        assert not np.shares_memory(out, left)
        assert not np.shares_memory(out, right)
        out[...] = alpha * np.matmul(left, right, dtype=np.float32) + (beta * out.astype(np.float32) if beta else 0)

    alpha, beta = (ctypes.c_float.from_address(x).value for x in (alpha, beta))
    machine.enqueue(work)


def asTF32(values):
    return (values.copy().view(np.uint32) & 0xFFFFE000).view(np.float32)


def numbersOf(stored):
    """uint16 stands for bfloat16."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored


def store(target, values):
    if target.dtype == np.uint16:
        fractions, exponents = np.frexp(values)
        values = np.ldexp(np.round(fractions * 256) / 256, exponents).astype(np.float32).view(np.uint32) >> 16
    target[...] = values


def freeAllBlocks():
    machine.events["free"] += 1


def freePinnedBlocks():
    machine.events["free pinned"] += 1


for imitation, original in (
    (Device(), real.cuda.Device),
    (Event, real.cuda.Event),
    (streams.Stream, real.cuda.Stream),
    (streams.Graph, real.cuda.Graph),
    (pools.MemoryPool, real.cuda.MemoryPool),
):
    assert all(hasattr(original, name) for name in dir(imitation) if not name.startswith("_"))
assert {"free_all_blocks", "malloc", "total_bytes"} <= set(dir(real.cuda.MemoryPool))
assert hasattr(real.cuda.PinnedMemoryPool, "free_all_blocks")

cuda = mirror(
    real.cuda,
    Device=Device,
    Event=Event,
    Memory=pools.malloc,
    MemoryPool=pools.MemoryPool,
    Stream=streams.Stream,
    using_allocator=pools.using_allocator,
    get_elapsed_time=get_elapsed_time,
    get_current_stream=lambda: types.SimpleNamespace(ptr=machine.stream()),
    memory=mirror(real.cuda.memory, "OutOfMemoryError"),
    pinned_memory=mirror(real.cuda.pinned_memory, is_memory_pinned=machine.isPinned),
    runtime=mirror(
        runtime,
        "CUDARuntimeError CUDA_R_16BF CUDA_R_16F CUDA_R_32F",
        getDeviceCount=lambda: machine.GPUS,
        getDeviceProperties=lambda device: {"name": b"Stand-in"},
        memGetInfo=lambda: (1 << 20, 80 << 30),
    ),
    cublas=mirror(
        cublas,
        "CUBLAS_OP_N CUBLAS_OP_T CUBLAS_COMPUTE_32F CUBLAS_COMPUTE_32F_FAST_TF32 CUBLAS_GEMM_DEFAULT",
        gemmStridedBatchedEx=gemmStridedBatchedEx,
    ),
)
cupy = mirror(
    real,
    "__version__",
    cuda=cuda,
    ndarray=ndarray,
    RawKernel=RawKernel,
    empty=empty,
    asarray=asarray,
    from_dlpack=from_dlpack,
    get_default_memory_pool=lambda: types.SimpleNamespace(
        free_all_blocks=freeAllBlocks, malloc=pools.malloc, total_bytes=lambda: 1
    ),
    get_default_pinned_memory_pool=lambda: types.SimpleNamespace(free_all_blocks=freePinnedBlocks),
)
MODULES = {"cupy": cupy, "cupy.cuda": cuda}
