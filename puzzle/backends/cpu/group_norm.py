"""Bindings of src/group_norm.c."""

from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, runWithWorkspace, source, structure, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.layout import contiguous

GroupNorm = structure(
    "samples groups maps positions threads", "x dy scale bias mean invStd out dscale dbias", "epsilon"
)


def normalizeGroups(
    x: GPUArray, scale: GPUArray, bias: GPUArray, mean: GPUArray, invStd: GPUArray, epsilon: float
) -> GPUArray:
    inputs = {"x": x, "scale": scale, "bias": bias}
    return _run(native().groupNorm, inputs, mean=target(mean), invStd=target(invStd), epsilon=epsilon)


def normalizeGroupsBackward(
    x: GPUArray, dy: GPUArray, scale: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    inputs = {"x": x, "dy": dy, "scale": scale, "mean": mean, "invStd": invStd}
    return _run(native().groupNormBackward, inputs, dscale=target(dscale), dbias=target(dbias))


def _run(kernel: Any, inputs: dict[str, GPUArray], **fields: float | None) -> GPUArray:
    inputs = {name: contiguous(array) for name, array in inputs.items()}
    out = allocate(inputs["x"].shape, FLOAT)
    pointers = {name: source(array) for name, array in inputs.items()}
    runWithWorkspace(kernel, GroupNorm(*out.shape, threadCount(), out=source(out), **pointers, **fields))
    return out
