"""The native library: built on first use, and called through ctypes."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.backends.cpu.cache import cacheFolder, loadLibrary, recallCompiler, rememberCompiler
from puzzle.backends.cpu.compiler import SOURCE_FOLDER, Compiler, CompilerError, findCompiler
from puzzle.core.array import GPUArray, addressOf, allocate, checkPlaced, countWrite
from puzzle.core.console import Outlet, sayAside, warnOfSlowness
from puzzle.core.pool import CACHE_LINE, MemoryPool, memoryPool
from puzzle.core.recording import currentRecording, launch

INDEX, POINTER = ctypes.c_int64, ctypes.c_void_p
BYTE = np.dtype(np.uint8)
FLOAT = np.dtype(np.float32)

KEPT_WORKSPACE = 4 << 20  # Each Python thread keeps this much, as small kernels would notice an allocation.
_perThread = threading.local()

WITH_WORKSPACE = (INDEX, [POINTER, POINTER])
WITHOUT_WORKSPACE = (None, [POINTER])
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "matmul": WITH_WORKSPACE,
    "groupNorm": WITH_WORKSPACE,
    "groupNormBackward": WITH_WORKSPACE,
    "directForward": WITH_WORKSPACE,
    "directBackward": WITH_WORKSPACE,
    "winogradForward": WITH_WORKSPACE,
    "winogradBackward": WITH_WORKSPACE,
    "depthwiseForward": WITH_WORKSPACE,
    "depthwiseBackward": WITH_WORKSPACE,
    "directPackedBytes": (INDEX, [POINTER]),
    "winogradPackedBytes": (INDEX, [POINTER]),
    "attend": WITH_WORKSPACE,
    "attendBackward": WITH_WORKSPACE,
    "recur": WITH_WORKSPACE,
    "rowsForward": WITH_WORKSPACE,
    "rowsBackward": WITH_WORKSPACE,
    "rowsPackedBytes": (INDEX, [POINTER]),
    "joinOrSplit": WITHOUT_WORKSPACE,
    "poolForward": WITHOUT_WORKSPACE,
    "poolBackward": WITHOUT_WORKSPACE,
    "softmax": WITHOUT_WORKSPACE,
    "softmaxBackward": WITHOUT_WORKSPACE,
    "crossEntropy": WITHOUT_WORKSPACE,
    "blendColumnSums": WITH_WORKSPACE,
    "batchMoments": WITH_WORKSPACE,
    "batchNormalize": WITH_WORKSPACE,
    "batchNormSums": WITH_WORKSPACE,
    "batchNormBackward": WITH_WORKSPACE,
    "transpose": (None, [POINTER, POINTER, INDEX, INDEX, INDEX, INDEX]),
    "philox": (None, [POINTER, INDEX, INDEX, ctypes.c_uint64, ctypes.c_uint64, POINTER, INDEX]),
    "runLoop": (None, [POINTER, POINTER, POINTER, INDEX, INDEX]),
}


@functools.cache
def compiler() -> Compiler:
    try:
        return findCompiler()
    except CompilerError as error:
        if recalled := recallCompiler(_sources(), str(error)):
            return recalled
        raise


@functools.cache
def native() -> ctypes.CDLL:
    library = loadLibrary(compiler(), sources := _sources(), _announceBuild)
    rememberCompiler(compiler(), sources)
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _sources() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCE_FOLDER.glob("*.c"))}


def _announceBuild() -> None:
    if Outlet(sys.stderr).isatty():
        future = "later runs will find them cached" if cacheFolder() else "set PUZZLE_CACHE_DIR to keep them"
        sayAside(f"puzzle: compiling the kernels for this CPU, which takes some seconds; {future}")


@functools.cache
def obstacle() -> str | None:
    """Why the native library cannot be had, which is also said once as a warning; None if it can."""
    try:
        native()
    except CompilerError as error:
        warnOfSlowness(f"puzzle is using its slower portable kernels, because {error}")
        return str(error)
    return None


def structure(indices: str, pointers: str, floats: str = "") -> Any:
    """The twin of a C struct that lists its Index fields, then its pointers, then its floats."""
    groups = ((indices, INDEX), (pointers, POINTER), (floats, ctypes.c_float))
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def source(array: GPUArray | None) -> int | None:
    """The pointer to an array that C will read."""
    return None if array is None else addressOf(array)


def target(array: GPUArray | None) -> int | None:
    """The pointer to an array that C will write."""
    if array is not None:
        checkPlaced(array)
        countWrite(array)
    return source(array)


def runWithWorkspace(kernel: Callable[[Any, int | None], int], arguments: ctypes.Structure) -> None:
    isRecorded = currentRecording.get() is not None
    pointer = ctypes.byref(type(arguments).from_buffer_copy(arguments) if isRecorded else arguments)
    size = kernel(pointer, None) + CACHE_LINE - 1
    workspace = getattr(_perThread, "workspace", None)
    if isRecorded or size > KEPT_WORKSPACE or memoryPool.limit == 0:
        workspace = allocate((size,), BYTE)
    elif workspace is None:
        workspace = _perThread.workspace = allocate((KEPT_WORKSPACE,), BYTE, MemoryPool())  # Pins no shared segment.
    launch(kernel, pointer, aligned(workspace))


def aligned(room: GPUArray) -> int:
    """The address of its first whole cache line."""
    start = addressOf(room)
    return start + -start % CACHE_LINE
