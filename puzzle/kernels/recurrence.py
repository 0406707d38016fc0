"""A loop through time in which each step is one product and one elementwise formula."""

from collections.abc import Sequence
from typing import NamedTuple

from puzzle.core.array import GPUArray, allocate, isContiguous, permuted
from puzzle.core.devices import CPU, currentDevice
from puzzle.kernels.dispatch import SINGLE, Tunable, tunedPathIsOn
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul


class Loop(NamedTuple):
    """Arrays are (T, features, N), and may be views of each other.

    Those of the formula all have H features, or are (1, H, N) to serve every step. `sums` has a multiple of H, and
    feature j of the formula reads only j, j + H, ...
    """

    states: GPUArray
    sums: GPUArray
    formula: ElementwiseKernel
    inputs: Sequence[GPUArray]
    outputs: Sequence[GPUArray]


def stepwise(sequence: GPUArray) -> GPUArray:
    """(T, N, features) as (T, features, N), in the memory order that suits `recur` here.

    The CPU's kernel takes it as it lies. For the others, a step's features are contiguous blocks, one for each gate.
    """
    view = permuted(sequence, (0, 2, 1))
    return view if _keepsFeaturesInnermost(sequence) else contiguous(view)


def emptySteps(steps: int, features: int, like: GPUArray) -> GPUArray:
    """As `stepwise` would give for data (T, N, ...) `like` that."""
    if _keepsFeaturesInnermost(like):
        return permuted(allocate((steps, like.shape[1], features), like.dtype), (0, 2, 1))
    return allocate((steps, features, like.shape[1]), like.dtype)


@Tunable
def recur(weights: GPUArray, transposed: bool, loop: Loop) -> None:
    """For each t: sums[t] += weights @ states[t - 1], unless t is 0; then outputs[t] = formula(inputs[t])."""
    states, sums, formula, inputs, outputs = loop
    for t in range(len(sums)):
        if t and isContiguous(total := sums[t]):
            matmul(weights, states[t - 1], total, transposeA=transposed, beta=1.0)
        elif t:
            total += matmul(weights, states[t - 1], transposeA=transposed)
        results = [array[t % len(array)] for array in outputs]
        formula(*(array[t % len(array)] for array in inputs), out=results)


def _keepsFeaturesInnermost(array: GPUArray) -> bool:
    return currentDevice() is CPU and array.dtype == SINGLE and tunedPathIsOn()
