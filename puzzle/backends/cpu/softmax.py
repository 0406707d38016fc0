"""Bindings of src/softmax.c. Channels-last, the classes of each position are one row."""

import ctypes
from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, source, structure
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, allocate
from puzzle.core.recording import launch
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast

Softmax = structure("rows classes threads", "x dy weights labels y dx losses", "scale")


def normalizeExponents(x: GPUArray) -> GPUArray:
    y = emptyChannelsLast(x.shape, FLOAT)
    _run(native().softmax, y, x=channelsLast(x), y=y)
    return y


def normalizeExponentsBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    dx = emptyChannelsLast(y.shape, FLOAT)
    _run(native().softmaxBackward, dx, y=channelsLast(y), dy=channelsLast(dy), dx=dx)
    return dx


def scoreLabels(
    scores: GPUArray, labels: GPUArray, weights: GPUArray | None, scale: float
) -> tuple[GPUArray, GPUArray]:
    losses, dx = allocate(labels.shape, FLOAT), emptyChannelsLast(scores.shape, FLOAT)
    scores, labels, weights = channelsLast(scores), contiguous(labels), None if weights is None else contiguous(weights)
    _run(native().crossEntropy, dx, scale, x=scores, labels=labels, weights=weights, losses=losses, dx=dx)
    return losses, dx


def _run(kernel: Any, result: GPUArray, scale: float = 1.0, **arrays: GPUArray | None) -> None:
    classes = result.shape[1]
    pointers = {name: source(array) for name, array in arrays.items()}
    launch(kernel, ctypes.byref(Softmax(result.size // classes, classes, threadCount(), scale=scale, **pointers)))
