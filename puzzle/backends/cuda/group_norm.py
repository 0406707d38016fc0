"""Bindings of src/group_norm.cu."""

from puzzle.backends.cuda.columns import chunksFor
from puzzle.backends.cuda.launch import blocksFor, kernel
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.dispatch import DOUBLE
from puzzle.kernels.layout import contiguous


def normalizeGroups(
    x: GPUArray, scale: GPUArray, bias: GPUArray, mean: GPUArray, invStd: GPUArray, epsilon: float
) -> GPUArray:
    return _byGroup("groupNorm", contiguous(x), contiguous(scale), contiguous(bias), epsilon, mean, invStd)


def normalizeGroupsBackward(
    x: GPUArray, dy: GPUArray, scale: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    x, dy, scale, mean, invStd = map(contiguous, (x, dy, scale, mean, invStd))
    samples, groups, maps, positions = x.shape
    blocks = blocksFor(x.size // samples)
    parts = allocate((chunksFor(samples, blocks), 2, x.size // samples), DOUBLE)
    sizes = samples, groups, maps * positions
    kernel("group_norm", "sumOverSamples")((blocks, len(parts)), *sizes, x, dy, mean, invStd, parts)
    kernel("columns", "finishGradients").byWarp(scale.size, parts, len(parts), positions, None, dscale, dbias)
    return _byGroup("groupNormBackward", x, dy, scale, mean, invStd)


def _byGroup(name: str, x: GPUArray, *args: GPUArray | float) -> GPUArray:
    (samples, groups, maps, positions), out = x.shape, allocate(x.shape, x.dtype)
    count = samples * groups
    kernel("group_norm", name)([blocksFor(count, 1)], count, groups, maps * positions, positions, x, *args, out)
    return out
