"""libcublas, as ctypes shows it. The real library must export each function, and its header gives the parameters."""

import ctypes
import re
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from tests.cuda.stand_in import library, machine

_handles = {}


def declaredTypes(name):
    header = Path(find_nvidia_header_directory("cublas"), "cublas_api.h").read_text()
    parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\);", header, re.DOTALL)[1].split(",")
    kinds = {r"\*|Handle_t|Stream_t": ctypes.c_void_p, "long long": ctypes.c_longlong, "size_t": ctypes.c_size_t}
    return [next((kind for mark, kind in kinds.items() if re.search(mark, x)), ctypes.c_int) for x in parameters]


class Function:
    argtypes = ()

    def __init__(self, imitation):
        self._imitation, self._declared = imitation, declaredTypes(imitation.__name__)

    def __call__(self, *arguments):
        assert list(self.argtypes) == self._declared
        self._imitation(*(kind(value).value or 0 for kind, value in zip(self.argtypes, arguments, strict=True)))
        return 0


class Library:
    def __init__(self, real):
        for imitation in cublasCreate_v2, cublasSetStream_v2, cublasSetWorkspace_v2, cublasGemmStridedBatchedEx:
            assert hasattr(real, imitation.__name__)
            setattr(self, imitation.__name__, Function(imitation))


def cublasCreate_v2(place):
    _handles[handle := (1 << 40) + len(_handles)] = {"gpu": machine.current(), "stream": 0, "workspace": None}
    ctypes.c_void_p.from_address(place).value = handle


def cublasSetStream_v2(handle, stream):
    _handles[handle].update(stream=stream, workspace=None)


def cublasSetWorkspace_v2(handle, address, size):
    machine.at(address, size, None, "uint8")
    _handles[handle]["workspace"] = address


def cublasGemmStridedBatchedEx(handle, *arguments):
    gpu, stream, workspace = _handles[handle].values()
    assert (gpu, stream) == (machine.current(), machine.stream())
    assert workspace is not None, "cuBLAS would allocate a workspace for itself"
    machine.enqueue(lambda: machine.find(workspace))
    library.multiply(*arguments)
