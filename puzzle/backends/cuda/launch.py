"""Compiling and launching our kernels. CuPy checks no arguments, so they are packed by each kernel's declaration."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from puzzle.core.access import addressOf, checkPlaced, dataToRead, dataToWrite, isContiguous
from puzzle.core.array import GPUArray
from puzzle.core.recording import currentRecording, launch
from puzzle.errors import ArrayError
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.layout import isChannelsLast

SOURCE_FOLDER = Path(__file__).with_name("src")
THREADS, WARPS = 256, 8  # As in src/common.cuh.
WIDE = 4  # Elements in a pack, where sizes and addresses allow more than one.
MOST_BLOCKS = 8192  # Several times what the largest GPU holds at once.
TYPE_NAMES = {"Index": "int64", "float": "float32", "double": "float64", "__half": "float16"}
STRUCTS = {"Window", "Sizes"}
PARAMETER = re.compile(r"(const )?(Pack<)?(\w+)>? (\*?)(\w+)")

Packer = Callable[[Any], Any]


class Parameter(NamedTuple):
    name: str
    kind: str  # The type's name in the source; of the element, for a pointer.
    isPointer: bool
    isPacked: bool
    isWritten: bool


class Kernel:
    """One function of a source. It is compiled for each type T and width of pack when that is first needed."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        declared = re.split(r",\s*", source.partition(f"KERNEL {name}(")[2].partition(")")[0])
        parts = [PARAMETER.findall(text)[0] for text in declared]
        self.parameters = [
            Parameter(label, kind, bool(star), bool(pack), bool(star) and not const)
            for const, pack, kind, star, label in parts
        ]
        self._typedAt = [n for n, parameter in enumerate(self.parameters) if parameter.kind == "T"]
        self._packedAt = [n for n, parameter in enumerate(self.parameters[2:]) if parameter.isPacked]
        self._compiled: dict[tuple[np.dtype, int], tuple[Any, list[Packer]]] = {}

    def __call__(self, grid: Sequence[int], *args: Any, width: int = 1) -> None:
        """Arrays are GPUArrays or None, and a struct of Index fields is a tuple."""
        if len(args) != len(self.parameters):
            raise ArrayError(f"{self.name}: expected {len(self.parameters)} arguments, got {len(args)}")
        dtype = SINGLE
        for n in self._typedAt:
            if args[n] is not None:
                dtype = args[n].dtype
                break
        if (compiled := self._compiled.get((dtype, width))) is None:
            packers = [self._packer(parameter, dtype) for parameter in self.parameters]
            compiled = self._compiled[dtype, width] = cupy.RawKernel(self.code(dtype, width), self.name), packers
        function, packers = compiled
        launch(function, tuple(grid), (THREADS,), tuple(map(operator.call, packers, args)))

    def overPacks(self, size: int, columns: int, *args: Any) -> None:
        """For a kernel that starts with (count, packs), and gives a thread to each pack of `size` elements."""
        width = self.widthFor(columns, args)
        self([blocksFor(size // width)], size // width, columns // width, *args, width=width)

    def byWarp(self, count: int, *args: Any) -> None:
        """For a kernel that starts with a count, and gives a warp to each."""
        self([blocksFor(count, WARPS)], count, *args)

    def widthFor(self, columns: int, args: Sequence[Any]) -> int:
        """`args` are those after (count, packs)."""
        for n in self._packedAt:
            if (array := args[n]) is not None and addressOf(array) % (WIDE * array.dtype.itemsize):
                return 1
        return 1 if columns % WIDE else WIDE

    def code(self, dtype: np.dtype, width: int) -> str:
        header = "#include <cuda_fp16.h>\n" * (dtype == HALF or "__half" in self.source)
        return f"{header}typedef {typeName(dtype)} T;\n#define WIDTH {width}\n{_read('common.cuh')}{self.source}"

    def _packer(self, parameter: Parameter, dataType: np.dtype) -> Packer:
        """What turns an argument into the value that CuPy passes on."""
        if parameter.kind in STRUCTS:
            return lambda fields: np.array(fields, np.int64).view(_structOf(len(fields)))
        dtype = dataType if parameter.kind == "T" else np.dtype(TYPE_NAMES.get(parameter.kind, parameter.kind.lower()))
        if not parameter.isPointer:
            return _single if dtype == SINGLE else dtype.type
        access = dataToWrite if parameter.isWritten else dataToRead

        def pointer(array: GPUArray | None) -> Any:
            if array is None:
                return None
            if array.dtype != dtype or not (isContiguous(array) or isChannelsLast(array)):
                given = f"{array.dtype} with strides {array.strides}"
                raise ArrayError(f"{self.name}: {parameter.name} must be dense and {dtype}, got {given}")
            checkPlaced(array)
            data = access(array)
            # A recorded call must not hold the array, or its memory could not serve a later one.
            return data if currentRecording.get() is None else np.uint64(addressOf(array))

        return pointer


@functools.cache
def kernel(file: str, name: str) -> Kernel:
    return Kernel(_read(f"{file}.cu"), name)


def blocksFor(count: int, perBlock: int = THREADS) -> int:
    return min(-(-count // perBlock), MOST_BLOCKS)


def valueAndPointer(number: GPUArray | int) -> tuple[int, GPUArray | None]:
    """For a kernel that takes either. A graph gives a number that changes by pointer."""
    return (0, number) if isinstance(number, GPUArray) else (number, None)


def typeName(dtype: np.dtype) -> str:
    floats = {"float16": "__half", "float32": "float", "float64": "double"}
    return floats.get(dtype.name, dtype.name.capitalize())


@functools.cache
def _structOf(fields: int) -> np.dtype:
    return np.dtype([("fields", np.int64, fields)])


@np.errstate(over="ignore")
def _single(value: float) -> np.float32:
    return np.float32(value)


@functools.cache
def _read(name: str) -> str:
    return (SOURCE_FOLDER / name).read_text(encoding="utf-8")
