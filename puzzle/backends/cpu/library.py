"""The native library: brought by the wheel or built on first use, and called through ctypes."""

import ctypes
import functools
import sys
import threading
from typing import Any

import numpy as np

from puzzle.backends.cpu.cache import cacheFolder, loadLibrary, readSources, recallCompiler, rememberCompiler
from puzzle.backends.cpu.compiler import Compiler, CompilerError, findCompiler, isBuildAskedFor
from puzzle.backends.cpu.prebuilt import Prebuilt, loadPrebuilt
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.access import addressOf, countWrite
from puzzle.core.array import GPUArray, allocate
from puzzle.core.console import Outlet, sayAside, warnOfSlowness
from puzzle.core.pool import CACHE_LINE, MemoryPool, memoryPool
from puzzle.core.recording import currentRecording, launch
from puzzle.kernels.layout import channelsLast, contiguous

INDEX, POINTER = ctypes.c_int64, ctypes.c_void_p
BYTE = np.dtype(np.uint8)

# A compiler may read C and yet be unable to link it, or build for another architecture.
TRIAL = {"trial.c": '#include "common.h"\nEXPORT int trial(void) { return 0; }\n'}

KEPT_WORKSPACE = 4 << 20  # Each Python thread keeps this much, as small kernels would notice an allocation.
_perThread = threading.local()


def compiler() -> Compiler:
    if isinstance(found := _compilerOrAbsence(), str):
        raise CompilerError(found)
    return found


@functools.cache
def _compilerOrAbsence() -> Compiler | str:
    """A failure is kept too, or each new formula would repeat the search."""
    try:
        return findCompiler(lambda found: loadLibrary(found, TRIAL))
    except CompilerError as error:
        return recallCompiler(_sources(), str(error)) or str(error)


@functools.cache
def native() -> ctypes.CDLL:
    sources = _sources()
    if not isBuildAskedFor() and (prebuilt := loadPrebuilt(sources)):
        return prebuilt
    try:
        library = loadLibrary(compiler(), sources, _announceBuild)
    except CompilerError as error:
        if not (prebuilt := loadPrebuilt(sources)):
            raise
        warnOfSlowness(f"puzzle is using its prebuilt kernels in spite of CC or PUZZLE_CFLAGS, because {error}")
        return prebuilt
    rememberCompiler(compiler(), sources)
    return library


def vectorInstructions() -> str:
    """Those of the library that is running."""
    return library.vectorInstructions if isinstance(library := native(), Prebuilt) else compiler().vectorInstructions


@functools.cache
def function(name: str, result: Any, *parameters: Any) -> Any:
    """One of the library's, given its C types."""
    found = native()[name]
    found.restype, found.argtypes = result, parameters
    return found


def _sources() -> dict[str, str]:
    return readSources(".c")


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


class Binding:
    """Calls the C functions that take one struct, which lists its Index fields, `threads`, its pointers and its floats.

    Most also take a workspace, and report its size when given none. C reads the `images` among the arrays
    channels-last, and the others row-major.
    """

    def __init__(self, indices: str, pointers: str, floats: str = "", images: str = "", workspace: bool = True) -> None:
        groups = (f"{indices} threads", INDEX), (pointers, POINTER), (floats, ctypes.c_float)
        fields = [(name, kind) for names, kind in groups for name in names.split()]
        # Without slots, a misspelt field would be accepted, and the real one left NULL.
        self._struct = type("Arguments", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        self._images, self._hasWorkspace = images.split(), workspace

    def __call__(self, name: str, *indices: int, **fields: Any) -> None:
        """An array is laid out for C to read. One that C will write is given as its `target`."""
        inputs = []  # Copies must outlive the call.
        for field, value in fields.items():
            if isinstance(value, GPUArray):
                inputs.append(value := channelsLast(value) if field in self._images else contiguous(value))
                fields[field] = addressOf(value)
        arguments = self.packed(*indices, **fields)
        if self._hasWorkspace:
            kernel = function(name, INDEX, POINTER, POINTER)
            workspace = _workspace(kernel(arguments, None) + CACHE_LINE - 1)
            launch(kernel, arguments, aligned(workspace))
        else:
            launch(function(name, None, POINTER), arguments)

    def packed(self, *indices: int, **fields: float | None) -> Any:
        return ctypes.byref(self._struct(*indices, threadCount(), **fields))


def target(array: GPUArray | None) -> int | None:
    """The pointer to an array that C will write."""
    if array is None:
        return None
    countWrite(array)
    return addressOf(array)


def _workspace(size: int) -> GPUArray:
    if currentRecording.get() is not None or size > KEPT_WORKSPACE or memoryPool.limit == 0:
        return allocate((size,), BYTE)
    if not hasattr(_perThread, "workspace"):
        _perThread.workspace = allocate((KEPT_WORKSPACE,), BYTE, MemoryPool())  # Pins no shared segment.
    return _perThread.workspace


def aligned(room: GPUArray) -> int:
    """The address of its first whole cache line."""
    start = addressOf(room)
    return start + -start % CACHE_LINE
