"""Bindings of src/batch_norm.c."""

from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, runWithWorkspace, source, structure, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast
from puzzle.kernels.norm_block import Clamp

BatchNorm = structure(
    "rows maps clamps threads",
    "x shortcut dy invStd scale bias mean variance y passed dx dscale dbias",
    "low high slope",
)
WHOLE_ARRAYS = {"x", "shortcut", "dy", "y"}


def argumentsFor(x: GPUArray, clamp: Clamp | None = None, **read: GPUArray | None) -> Any:
    """With the arrays that C will read, in the layouts that it needs."""
    arguments = BatchNorm(x.size // x.shape[1], x.shape[1], clamp is not None, threadCount())
    arguments.low, arguments.high, arguments.slope = clamp or Clamp()
    arguments.arrays = {}
    for name, array in {"x": x, **read}.items():
        if array is not None:
            arguments.arrays[name] = laidOut = channelsLast(array) if name in WHOLE_ARRAYS else contiguous(array)
            setattr(arguments, name, source(laidOut))
    return arguments


def run(kernel: Any, arguments: Any, **written: GPUArray | None) -> None:
    for name, array in written.items():
        setattr(arguments, name, target(array))
    runWithWorkspace(kernel, arguments)


def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    run(native().batchMoments, argumentsFor(x), mean=mean, variance=variance)


def normalize(x: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, bias: GPUArray) -> GPUArray:
    y = emptyChannelsLast(x.shape, FLOAT)
    run(native().batchNormalize, argumentsFor(x, mean=mean, invStd=invStd, scale=scale, bias=bias), y=y)
    return y


def sumGradients(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> None:
    run(native().batchNormSums, argumentsFor(x, dy=dy, mean=mean, invStd=invStd), dscale=dscale, dbias=dbias)


def normalizeBackward(
    x: GPUArray, dy: GPUArray, mean: GPUArray, invStd: GPUArray, scale: GPUArray, dscale: GPUArray, dbias: GPUArray
) -> GPUArray:
    dx = emptyChannelsLast(x.shape, FLOAT)
    arguments = argumentsFor(x, dy=dy, mean=mean, invStd=invStd, scale=scale, dscale=dscale, dbias=dbias)
    run(native().batchNormBackward, arguments, dx=dx)
    return dx
