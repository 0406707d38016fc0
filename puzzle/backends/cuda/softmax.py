"""Bindings of src/softmax.cu. Channels-last, the classes of each position are one row."""

from puzzle.backends.cuda.columns import dense
from puzzle.backends.cuda.launch import kernel
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast


def normalizeExponents(x: GPUArray) -> GPUArray:
    return _run("softmax", x)


def normalizeExponentsBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    return _run("softmaxBackward", y, channelsLast(dy))


def scoreLabels(
    scores: GPUArray, labels: GPUArray, weights: GPUArray | None, scale: float
) -> tuple[GPUArray, GPUArray]:
    losses = allocate(labels.shape, scores.dtype)
    return losses, _run("crossEntropy", scores, contiguous(labels), dense(weights), scale, losses)


def _run(name: str, x: GPUArray, *args: GPUArray | float | None) -> GPUArray:
    result, classes = emptyChannelsLast(x.shape, x.dtype), x.shape[1]
    kernel("softmax", name).byWarp(x.size // classes, classes, channelsLast(x), *args, result)
    return result
