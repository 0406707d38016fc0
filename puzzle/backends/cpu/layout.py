"""Binding of src/transpose.c."""

from puzzle.backends.cpu.library import native, source, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray
from puzzle.core.recording import launch


def transposeMatrices(out: GPUArray, array: GPUArray, matrices: int, rows: int, columns: int) -> None:
    launch(native().transpose, target(out), source(array), matrices, rows, columns, threadCount())
