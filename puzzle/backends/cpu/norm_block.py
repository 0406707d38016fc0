"""Bindings of src/batch_norm.c, with its shortcut and clamp."""

from puzzle.backends.cpu.library import FLOAT, native
from puzzle.backends.cpu.norm import argumentsFor, run
from puzzle.core.array import GPUArray
from puzzle.kernels.layout import emptyChannelsLast
from puzzle.kernels.norm_block import Clamp


def runBlock(
    x: GPUArray,
    shortcut: GPUArray | None,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    clamp: Clamp | None,
) -> GPUArray:
    y = emptyChannelsLast(x.shape, FLOAT)
    arguments = argumentsFor(x, clamp, shortcut=shortcut, mean=mean, invStd=invStd, scale=scale, bias=bias)
    run(native().batchNormalize, arguments, y=y)
    return y


def runBlockBackward(
    x: GPUArray,
    y: GPUArray | None,
    dy: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    scale: GPUArray,
    bias: GPUArray,
    dscale: GPUArray,
    dbias: GPUArray,
    clamp: Clamp | None,
    measured: bool,
    hasShortcut: bool,
    mayOverwriteDy: bool,
) -> tuple[GPUArray, GPUArray | None]:
    arguments = argumentsFor(x, clamp, y=y, dy=dy, mean=mean, invStd=invStd, scale=scale, bias=bias)
    laidOut = arguments.arrays["dy"]
    spare = laidOut if mayOverwriteDy or laidOut is not dy else emptyChannelsLast(x.shape, FLOAT)
    passed = spare if hasShortcut and clamp else None
    run(native().batchNormSums, arguments, passed=passed, dscale=dscale, dbias=dbias)

    if passed is not None:
        arguments.dy, arguments.clamps = arguments.passed, False
    if not measured:
        arguments.dscale = arguments.dbias = None
    dx = emptyChannelsLast(x.shape, FLOAT) if hasShortcut and (spare is laidOut or clamp) else spare
    run(native().batchNormBackward, arguments, dx=dx)
    return dx, None if not hasShortcut else dy if passed is None else passed
