"""Rules for normalisation."""

from typing import Any

import numpy as np

from puzzle.onnx.importing.values import Rules, Value, axisOf, filled, require, traced
from puzzle.ops.arrange import Reshape
from puzzle.ops.norm import Standardize


def trackedNorm(x: Value, *, index: int, net: Any) -> Value:
    """A BatchNormalization whose four arrays are stored. It is a layer, which keeps the running statistics."""
    norm, x = net.norms[index], traced(x)
    return norm(x) if x.ndim == 4 else norm(Reshape((0, 0, -1, 1))(x)).reshape(x.shape)


def batchNorm(x: Value, *arrays: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0) -> Value:
    """One whose statistics are computed, or whose new ones are outputs."""
    scale, bias, mean, var = arrays
    moved = []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        mean, var = moments = np.mean(x, axes), np.var(x, axes)
        moved = [momentum * old + (1 - momentum) * new for old, new in zip(arrays[2:], moments, strict=True)]
    gain, bias, mean = (y.reshape(-1, *[1] * (x.ndim - 2)) for y in (scale / np.sqrt(var + epsilon), bias, mean))
    return (x - mean) * gain + bias, *moved


def _overLastAxes(x: Value, scale: Value, bias: Value, axis: int, epsilon: float, centred: bool) -> Value:
    shape = x.shape[axisOf(axis, x.ndim) :]
    op, x = Standardize(epsilon, None, centred), traced(x)
    bias = filled(shape, 0, x.dtype) if bias is None and centred else bias
    if all((y.shape, y.dtype) == (shape, x.dtype) for y in (scale, bias) if y is not None):
        return op(x, traced(scale), traced(bias))
    y = op(x, traced(filled(shape, 1, x.dtype)), traced(filled(shape, 0, x.dtype)) if centred else None) * scale
    return y if bias is None else y + bias


def layerNorm(
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Value:
    y, axes = _overLastAxes(x, scale, bias, axis, epsilon, True), tuple(range(axisOf(axis, x.ndim), x.ndim))
    if outputs == 1:
        return y
    return y, np.mean(x, axes, keepdims=True), 1 / np.sqrt(np.var(x, axes, keepdims=True) + epsilon)


def rmsNorm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return _overLastAxes(x, scale, None, axis, epsilon, False)


def groupNorm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int = 21
) -> Value:
    maps = x.shape[1]
    require(num_groups > 0 and maps % num_groups == 0, f"{maps} maps do not divide into {num_groups} groups")
    if opset < 21:  # It had one scale and one bias for each group.
        scale, bias = (np.repeat(y, maps // num_groups) for y in (scale, bias))
    require(
        scale.shape == bias.shape == (maps,), f"{maps} maps cannot take a scale {scale.shape} and a bias {bias.shape}"
    )
    return Standardize(epsilon, num_groups)(traced(x), traced(scale), traced(bias))


def responseNorm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    maps = x.shape[1]
    before, after = min((size - 1) // 2, maps), min(size // 2, maps)
    squares = np.pad(x * x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    return x / (bias + alpha / size * sum(squares[:, n : n + maps] for n in range(before + after + 1))) ** beta


RULES: Rules = {
    "BatchNormalization": batchNorm,
    "LayerNormalization": layerNorm,
    "RMSNormalization": rmsNorm,
    "GroupNormalization": groupNorm,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: groupNorm(
        x, scale, bias, num_groups=x.shape[1], epsilon=epsilon
    ),
    "LRN": responseNorm,
}
