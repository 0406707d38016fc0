"""Binding of src/transpose.c."""

from puzzle.device.array import GPUArray
from puzzle.device.recording import launch
from puzzle.kernels.cpu.library import native, source, target
from puzzle.kernels.cpu.threads import threadCount


def transposeMatrices(out: GPUArray, array: GPUArray, matrices: int, rows: int, columns: int) -> None:
    launch(native().transpose, target(out), source(array), matrices, rows, columns, threadCount())
