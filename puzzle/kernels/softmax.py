"""Softmax over axis 1, and the losses that start with one."""

from typing import Any

import numpy as np

from puzzle.core.access import dataToRead, readable
from puzzle.core.array import GPUArray, to_gpu
from puzzle.core.devices import CPU
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect, floatType
from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.sums import summed

LABEL_TYPE = np.dtype(np.int32)


def softmax(x: GPUArray) -> GPUArray:
    _check("softmax", x)
    return normalizeExponents(x)


def softmaxBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    """Return the gradient of the input, given the output y."""
    expect("softmaxBackward", "dy", dy, y.shape, _check("softmaxBackward", y))
    return normalizeExponentsBackward(y, dy)


def crossEntropy(
    scores: GPUArray,
    labels: GPUArray,
    weights: GPUArray | None = None,
    scale: float = 1.0,
    *,
    factors: GPUArray | None = None,
    smoothing: float = 0.0,
) -> tuple[GPUArray, GPUArray]:
    """Return -weights[label] * log softmax(scores)[label] for each label, and -scale times its gradient.

    scores: (N, C, *spatial). labels: int32, (N, *spatial). weights: (C,). `factors` have the labels' shape and
    multiply the gradient; where one is 0, so is the loss. The share `smoothing` of each label goes to all classes.
    """
    dtype = _check("crossEntropy", scores)
    classes = scores.shape[1]
    expect("crossEntropy", "labels", labels, scores.shape[:1] + scores.shape[2:], LABEL_TYPE)
    if weights is not None:
        expect("crossEntropy", "weights", weights, (classes,), dtype)
    if factors is not None:
        expect("crossEntropy", "factors", factors, labels.shape, dtype)
    # The tuned kernels read nothing out of range whatever the labels, so neither a GPU nor a replay waits for this.
    if labels.device is CPU and dataToRead(labels).view(np.uint32).max(initial=0) >= classes:
        raise ArrayError(f"crossEntropy: labels must be from 0 to {classes - 1}")
    return scoreLabels(scores, labels, weights, factors, scale, smoothing)


def logSum(logs: np.ndarray) -> np.ndarray:
    """log(sum(exp(logs))) along the last axis, which is kept."""
    peak = logs.max(axis=-1, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    return peak + np.log(np.exp(logs - peak).sum(axis=-1, keepdims=True))


def logSoftmax(scores: np.ndarray) -> np.ndarray:
    gaps = scores - scores.max(axis=-1, keepdims=True)  # Beside a huge score, the logarithm would be rounded away.
    return gaps - logSum(gaps)


def _check(operation: str, x: GPUArray) -> np.dtype:
    dtype = floatType(operation, x)
    if x.ndim < 2 or x.shape[1] == 0:
        raise ArrayError(f"{operation}: expected an array of shape (N, C, ...) with C > 0, got {x.shape}")
    return dtype


@Tunable
def normalizeExponents(x: GPUArray) -> GPUArray:
    exponents = np.exp(readable(x) - readable(x).max(axis=1, keepdims=True))
    return to_gpu(exponents / summed(exponents, 1, keepdims=True))


@Tunable
def normalizeExponentsBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    probabilities, gradient = readable(y), readable(dy)
    return to_gpu(probabilities * (gradient - summed(probabilities * gradient, 1, keepdims=True)))


@Tunable
def scoreLabels(
    scores: GPUArray,
    labels: GPUArray,
    weights: GPUArray | None,
    factors: GPUArray | None,
    scale: float,
    smoothing: float,
) -> tuple[GPUArray, GPUArray]:
    shifted = readable(scores) - readable(scores).max(axis=1, keepdims=True)
    exponents, picks = np.exp(shifted), readable(labels)[:, None]
    total = summed(exponents, 1, keepdims=True)
    perClass = (-1, *[1] * (scores.ndim - 2))
    onLabel = (1 - smoothing) * (1 if weights is None else readable(weights)[picks])

    losses = onLabel * (np.log(total) - np.take_along_axis(shifted, picks, axis=1))
    onehot = picks == np.arange(scores.shape[1], like=picks).reshape(perClass)
    descent = onLabel * (onehot - exponents / total)
    if smoothing:
        onEach: Any = smoothing / scores.shape[1] * (1 if weights is None else readable(weights).reshape(perClass))
        losses += summed(onEach * (np.log(total) - shifted), 1, keepdims=True)
        descent += onEach - (smoothing if weights is None else onEach.sum()) * exponents / total
    if factors is not None:
        factor = readable(factors)[:, None]
        losses, descent = np.where(factor == 0, 0, losses), np.where(factor == 0, 0, factor * descent)
    return to_gpu(losses[:, 0]), to_gpu(float(scale) * descent)
