"""PyCUDA, which has no wheel to compare with: an array that offers only its interface, and kernels on raw pointers."""

import types

import numpy as np

from tests.cuda.stand_in import library, machine
from tests.cuda.stand_in.arrays import ndarray
from tests.cuda.stand_in.kernels import RawKernel


class GPUArray:
    def __init__(self, values):
        self._array, self.shape, self.dtype = library.asarray(values, "C"), values.shape, values.dtype
        self.__cuda_array_interface__ = {**self._array.__cuda_array_interface__, "stream": None}
        self.get = self._array.get


class SourceModule:
    def __init__(self, source):
        self._source = source.replace("__global__", 'extern "C" __global__')

    def get_function(self, name):
        kernel = RawKernel(self._source, name)
        return lambda *args, block, grid: kernel(grid, block, tuple(map(_pointer, args)))


def _pointer(argument):
    if isinstance(argument, np.generic):
        return argument
    address, _ = argument.__cuda_array_interface__["data"]
    return ndarray(machine.at(address, 1, None, np.uint8))


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __path__=[])
    return module


_parts = {"autoprimaryctx": {}, "compiler": {"SourceModule": SourceModule}, "gpuarray": {"to_gpu": GPUArray}}
_modules = {name: _module(f"pycuda.{name}", **members) for name, members in _parts.items()}
MODULES = {module.__name__: module for module in (_module("pycuda", **_modules), *_modules.values())}
