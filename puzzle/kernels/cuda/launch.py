"""Compiling and launching our kernels. CuPy checks no arguments, so they are packed by each kernel's declaration."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from puzzle.device.array import GPUArray, addressOf, isContiguous, readable, writable
from puzzle.errors import ArrayError
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.layout import isChannelsLast

SOURCE_FOLDER = Path(__file__).with_name("src")
THREADS, WARPS = 256, 8  # As in src/common.cuh.
WIDE = 4  # Elements in a pack, where sizes and addresses allow more than one.
MOST_BLOCKS = 8192  # Several times what the largest GPU holds at once.
TYPE_NAMES = {"Index": "int64", "float": "float32", "double": "float64", "__half": "float16"}
PARAMETER = re.compile(r"(const )?(Pack<)?(\w+)>? (\*?)(\w+)")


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
        self._compiled: dict[tuple[np.dtype, int], Any] = {}

    def __call__(self, grid: Sequence[int], *args: Any, width: int = 1) -> None:
        """Arrays are GPUArrays or None, and a struct of Index fields is a tuple."""
        pairs = list(zip(self.parameters, args, strict=True))
        dtype = next((arg.dtype for parameter, arg in pairs if parameter.kind == "T" and arg is not None), SINGLE)
        if (dtype, width) not in self._compiled:
            self._compiled[dtype, width] = cupy.RawKernel(self.code(dtype, width), self.name)
        self._compiled[dtype, width](tuple(grid), (THREADS,), tuple(self._packed(*pair, dtype) for pair in pairs))

    def overPacks(self, size: int, columns: int, *args: Any) -> None:
        """For a kernel that starts with (count, packs), and gives a thread to each pack of `size` elements."""
        width = self.widthFor(columns, args)
        self([blocksFor(size // width)], size // width, columns // width, *args, width=width)

    def byWarp(self, count: int, *args: Any) -> None:
        """For a kernel that starts with a count, and gives a warp to each."""
        self([blocksFor(count, WARPS)], count, *args)

    def widthFor(self, columns: int, args: Sequence[Any]) -> int:
        """`args` are those after (count, packs)."""
        packed = [x for parameter, x in zip(self.parameters[2:], args, strict=False) if parameter.isPacked]
        aligned = all(array is None or addressOf(array) % (WIDE * array.dtype.itemsize) == 0 for array in packed)
        return WIDE if aligned and columns % WIDE == 0 else 1

    def code(self, dtype: np.dtype, width: int) -> str:
        header = "#include <cuda_fp16.h>\n" * (dtype == HALF or "__half" in self.source)
        return f"{header}typedef {typeName(dtype)} T;\n#define WIDTH {width}\n{_read('common.cuh')}{self.source}"

    def _packed(self, parameter: Parameter, value: Any, dataType: np.dtype) -> Any:
        if isinstance(value, tuple):
            return np.array(value, np.int64).view(_structOf(len(value)))
        dtype = dataType if parameter.kind == "T" else _typeNamed(parameter.kind)
        if not parameter.isPointer:
            return _single(value) if dtype == SINGLE else dtype.type(value)
        if value is None:
            return None
        if value.dtype != dtype or not (isContiguous(value) or isChannelsLast(value)):
            raise ArrayError(f"{self.name}: {parameter.name} must be dense and {dtype}, got {_described(value)}")
        return writable(value) if parameter.isWritten else readable(value)


@functools.cache
def kernel(file: str, name: str) -> Kernel:
    return Kernel(_read(f"{file}.cu"), name)


def blocksFor(count: int, perBlock: int = THREADS) -> int:
    return min(-(-count // perBlock), MOST_BLOCKS)


def typeName(dtype: np.dtype) -> str:
    floats = {"float16": "__half", "float32": "float", "float64": "double"}
    return floats.get(dtype.name, dtype.name.capitalize())


@functools.cache
def _typeNamed(name: str) -> np.dtype:
    return np.dtype(TYPE_NAMES.get(name, name.lower()))


@functools.cache
def _structOf(fields: int) -> np.dtype:
    return np.dtype([("fields", np.int64, fields)])


@np.errstate(over="ignore")
def _single(value: float) -> np.float32:
    return np.float32(value)


def _described(array: GPUArray) -> str:
    return f"{array.dtype} with strides {array.strides}"


@functools.cache
def _read(name: str) -> str:
    return (SOURCE_FOLDER / name).read_text(encoding="utf-8")
