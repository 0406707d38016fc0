"""Bindings of src/recurrence.c."""

import ctypes
from collections.abc import Sequence
from typing import Any

from puzzle.backends.cpu.fused import loopOverFloats
from puzzle.backends.cpu.library import FLOAT, native, runWithWorkspace, source, structure, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray
from puzzle.core.recording import keep
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.layout import contiguous

Steps = structure("step row", "data")
Recurrence = structure("steps rows units gates depth transposed operands threads", "weights sequences loop")


def recur(
    weights: GPUArray,
    transposed: bool,
    states: GPUArray,
    sums: GPUArray,
    formula: ElementwiseKernel,
    inputs: Sequence[GPUArray],
    outputs: Sequence[GPUArray],
) -> Any:
    arrays, loop = [states, sums, *inputs, *outputs], loopOverFloats(formula)
    if loop is None or any(array.strides[1] != FLOAT.itemsize and array.shape[1] > 1 for array in arrays):
        return NotImplemented
    for array in (sums, *outputs):
        target(array)
    sequences = (Steps * len(arrays))(*map(_stepsOf, arrays))
    weights, (steps, features, rows), units = contiguous(weights), sums.shape, outputs[0].shape[1]
    sizes = steps, rows, units, features // units, states.shape[1], transposed, len(arrays) - 2, threadCount()
    pointers = source(weights), ctypes.addressof(sequences), ctypes.cast(loop, ctypes.c_void_p)
    keep(sequences)
    return runWithWorkspace(native().recur, Recurrence(*sizes, *pointers))


def _stepsOf(array: GPUArray) -> Any:
    step, _, row = (stride // FLOAT.itemsize for stride in array.strides)
    return Steps(step if len(array) > 1 else 0, row, source(array))
