"""A cuBLAS handle of our own, through ctypes. cuBLAS allows its calls to be captured in a graph, but CuPy does not."""

import ctypes
import functools
import threading
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

from puzzle.core.devices import Device, currentDevice
from puzzle.errors import DeviceError

WORKSPACE_BYTES = 32 << 20  # Without a workspace of ours, cuBLAS would allocate within the graph.
MATRIX = c_void_p, c_int, c_int, c_longlong  # Its address, type, leading dimension and stride.
PARAMETERS = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (c_void_p, *[c_int] * 5, c_void_p, *MATRIX, *MATRIX, c_void_p, *MATRIX, *[c_int] * 3),
}


def gemmStridedBatched(*arguments: int) -> None:
    """Takes what follows the handle in cublasGemmStridedBatchedEx, and queues it on the current stream."""
    handle, workspace = _handleOf(currentDevice(), threading.get_ident())
    _call("cublasSetStream_v2", handle, cupy.cuda.get_current_stream().ptr)
    _call("cublasSetWorkspace_v2", handle, workspace.ptr, WORKSPACE_BYTES)  # Setting the stream has reset it.
    _call("cublasGemmStridedBatchedEx", handle, *arguments)


@functools.cache
def _handleOf(device: Device, thread: int) -> tuple[int | None, Any]:
    """The workspace is from no pool, and is never freed, as graphs point into it."""
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.addressof(handle))
    return handle.value, cupy.cuda.Memory(WORKSPACE_BYTES)


def _call(name: str, *arguments: int | None) -> None:
    if status := _function(name)(*arguments):
        raise DeviceError(f"{name} has failed with status {status}")


@functools.cache
def _function(name: str) -> Any:
    function = getattr(_library(), name)
    function.argtypes = PARAMETERS[name]
    return function


@functools.cache
def _library() -> Any:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
