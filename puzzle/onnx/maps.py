"""Rules for ops on (N, C, *spatial): convolutions, pooling, padding, warps and the norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.errors import ExportError
from puzzle.kernels.conv import Convolution
from puzzle.kernels.local_norm import Response
from puzzle.kernels.rearrange import Margins
from puzzle.kernels.window import Window
from puzzle.onnx.builder import Builder, Rules, Tensor, Value
from puzzle.ops.arrange import Pad
from puzzle.ops.conv import Conv, Deconv
from puzzle.ops.norm import BatchNorm, ContrastNorm, Rescale, ResponseNorm, Standardize, SubtractMeans
from puzzle.ops.op import Op
from puzzle.ops.pool import AvgPool, MaxPool, MeanOfMaps
from puzzle.ops.resample import Warp


class Unpool(Op):
    """What a `MaxUnpool2D` does, given its pool's input and its own. It is only ever exported."""

    window: Window


def deconv(graph: Builder, op: Deconv, x: Tensor, w: Tensor, b: Tensor | None) -> Value:
    """Runtimes disagree about an output padding of a whole stride or more, so that part becomes zeros in the input."""
    rest = [extra % stride for extra, stride in zip(op.postpad, op.geometry.window.stride, strict=True)]
    return _filtered(graph, "ConvTranspose", op.geometry, _padded(graph, x, op.margins), w, b, output_padding=rest)


def maxPool(graph: Builder, op: MaxPool, x: Tensor) -> Value:
    padded, attributes = _windowed(graph, op.window, x, -np.inf)
    return graph.op("MaxPool", padded, **attributes)


def avgPool(graph: Builder, op: AvgPool, x: Tensor) -> Value:
    window, (padded, attributes) = op.window, _windowed(graph, op.window, x)
    if op.includePad and window.ceil:  # The padding counts and the overhang does not, so only that is left to the pool.
        padded = _padded(graph, x, [(pad, pad) for pad in window.pad])
        attributes["pads"] = [pads - pad for pads, pad in zip(attributes["pads"], window.pad * 2, strict=True)]
    means = graph.op("AveragePool", padded, count_include_pad=int(op.includePad and not window.ceil), **attributes)
    if op.includePad or padded is x:
        return means
    inside = _paddedAsSame(graph, window, graph.op("Expand", 1, graph.op("Shape", x)))
    return graph.op("Div", means, graph.op("AveragePool", inside, **attributes))


def meanOfMaps(graph: Builder, op: MeanOfMaps, x: Tensor) -> Value:
    means = graph.op("GlobalAveragePool", x)
    return means if op.keepdims else graph.op("Flatten", means, axis=1)


def unpool(graph: Builder, op: Unpool, source: Tensor, x: Tensor) -> Value:
    """ONNX's MaxUnpool is ambiguous where the windows do not cover the input, and a scatter is not."""
    padded, attributes = _windowed(graph, op.window, source)
    if padded is not source:
        raise ExportError("its pool has pad='same' and a stride above its size, which needs maps of a fixed size")
    _, places = graph.opWithOutputs("MaxPool", 2, source, **attributes)
    zeros = graph.op("ConstantOfShape", graph.unsqueeze(graph.op("Size", source), [0]))
    flat = graph.op("ScatterElements", zeros, graph.reshape(places, [-1]), graph.reshape(x, [-1]))
    return graph.reshapeLike(flat, source)


def pad(graph: Builder, op: Pad, x: Tensor) -> Value:
    if op.fill is None:
        return graph.op("Pad", x, _pads(graph, op.margins), mode="reflect")
    return _padded(graph, x, op.margins, op.fill)


def warp(graph: Builder, op: Warp, images: Tensor, theta: Tensor) -> Value:
    size = op.size or images.sizes[2:]

    def spaced(count: Any) -> str:
        """From -1 to 1."""
        steps = graph.op("Mul", graph.op("Cast", graph.countTo(graph.integers(count)), to=np.float32), 2)
        last = graph.op("Sub", count, 1)
        return graph.op("Div", graph.op("Sub", steps, last), graph.op("Max", last, 1))

    planes = (spaced(size[1]), graph.unsqueeze(spaced(size[0]), [1]), 1)
    grid = graph.op("Concat", *(graph.op("Expand", plane, graph.integers([1, *size])) for plane in planes), axis=0)
    places = graph.op("Transpose", graph.op("MatMul", theta, graph.reshape(grid, [3, -1])), perm=[0, 2, 1])
    return graph.op("GridSample", images, graph.reshape(places, [0, *size, 2]), align_corners=1)


def batchNorm(graph: Builder, op: BatchNorm, x: Tensor, shortcut: None, *state: Tensor) -> Value:
    return graph.op("BatchNormalization", x, *(graph.weight(part, [-1]) for part in state), epsilon=float(op.epsilon))


def standardize(graph: Builder, op: Standardize, x: Tensor, scale: Tensor, bias: Tensor) -> Value:
    def weights(shape: Sequence[int]) -> list[str]:
        return [graph.weight(scale, shape), graph.weight(bias, shape)]

    shape, epsilon = x.sizes, float(op.epsilon)
    if op.groups is None:
        axis = max(axis for axis in range(-x.ndim, 0) if math.prod(shape[axis:]) == math.prod(scale.shapes[0]))
        if not op.centred:
            energy = graph.op("ReduceMean", graph.op("Mul", x, x), axes=list(range(axis, 0)))
            unit = graph.op("Div", x, graph.op("Sqrt", graph.op("Add", energy, epsilon)))
            return graph.op("Mul", unit, graph.weight(scale, shape[axis:]))
        return graph.op("LayerNormalization", x, *weights(shape[axis:]), axis=axis, epsilon=epsilon)
    if op.groups == shape[1] and x.ndim > 2:
        return graph.op("InstanceNormalization", x, *weights([-1]), epsilon=epsilon)

    # GroupNormalization needs a later opset, but a group is an instance of a reshaped array.
    ones, zeros = (graph.constant([value] * op.groups) for value in (1, 0))
    standard = graph.op("InstanceNormalization", graph.reshape(x, [0, op.groups, -1]), ones, zeros, epsilon=epsilon)
    factors, terms = weights([-1, *[1] * (x.ndim - 2)])
    return graph.op("Add", graph.op("Mul", graph.reshapeLike(standard, x), factors), terms)


def rescale(graph: Builder, op: Rescale, x: Tensor, mean: Tensor, std: Tensor) -> Value:
    shape = [-1, *[1] * (x.ndim - 1 - op.axis)]
    y = graph.op("Div", graph.op("Sub", x, graph.weight(mean, shape)), graph.weight(std, shape))
    return graph.op("Where", graph.op("IsNaN", x), 0, y) if op.fillNaN else y


def responseNorm(graph: Builder, op: ResponseNorm, x: Tensor) -> Value:
    rule, size = op.rule, op.rule.window.size
    if rule.window.axes != (1,):
        return _divided(graph, rule, x, _windowMeans(graph, graph.op("Mul", x, x), [size] * 2))
    if size % 2 and min(rule.alpha, rule.beta, rule.K) > 0:  # All that ONNX Runtime's LRN takes.
        return graph.op("LRN", x, size=size, alpha=float(rule.alpha), beta=float(rule.beta), bias=float(rule.K))
    energy = _windowMeans(graph, graph.unsqueeze(graph.op("Mul", x, x), [1]), [size, 1, 1])
    return _divided(graph, rule, x, graph.op("Squeeze", energy, graph.integers([1])))


def contrastNorm(graph: Builder, op: ContrastNorm, x: Tensor) -> Value:
    size = [op.rule.window.size] * 2

    def square(values: str) -> str:
        return graph.op("Mul", values, values)

    def meansInside(values: Value) -> str:
        return _windowMeans(graph, values, size, includePad=False)

    # A variance from two moments loses its digits to an offset, so each map's mean goes first.
    centred = graph.op("Sub", x, graph.op("GlobalAveragePool", x))
    spread = graph.op("Relu", graph.op("Sub", meansInside(square(centred)), square(meansInside(centred))))
    if op.includePad:
        spread = graph.op("Add", spread, square(graph.op("Sub", meansInside(x), _windowMeans(graph, x, size))))
    plane = graph.op("Concat", graph.integers([1, 1]), graph.op("Shape", x, start=2), axis=0)
    shareInside = _windowMeans(graph, graph.op("Expand", 1, plane), size)
    return _divided(graph, op.rule, x, graph.op("Mul", spread, shareInside))


def _filtered(
    graph: Builder, kind: str, geometry: Convolution, x: Value, w: Tensor, b: Tensor | None, **attributes: Any
) -> str:
    window = geometry.window
    filters, bias = graph.weight(w, (*w.shapes[0][:2], *window.size)), [graph.weight(b, [-1])] if b else []
    x, sliding = _windowed(graph, window, x)
    return graph.op(kind, x, filters, *bias, group=geometry.groups, dilations=window.dilation, **attributes, **sliding)


def _windowed(graph: Builder, window: Window, x: Value, fill: float = 0.0) -> tuple[Value, dict[str, Any]]:
    """An operator's input and attributes. `ceil` becomes more padding, as opsets and runtimes differ in ceil_mode."""
    attributes: dict[str, Any] = {"kernel_shape": window.size, "strides": window.stride}
    sizes = x.shape[2:] if isinstance(x, Tensor) else (None,) * len(window.size)
    if not window.same or all(size or stride == 1 for size, stride in zip(sizes, window.stride, strict=True)):
        before, after = zip(*window.margins(tuple(size or 1 for size in sizes)), strict=True)
        return x, attributes | {"pads": before + after}
    # ONNX Runtime's auto_pad takes no dilation, and shifts windows that leave gaps.
    if max(window.dilation) == 1 and all(a >= b for a, b in zip(window.size, window.stride, strict=True)):
        return x, attributes | {"auto_pad": "SAME_UPPER"}
    return _paddedAsSame(graph, window, x, fill), attributes


def _paddedAsSame(graph: Builder, window: Window, x: Value, fill: float = 0.0) -> str:
    """`Window.margins`, for the sizes that the model will meet."""
    strides, reaches = graph.integers([1, 1, *window.stride]), graph.integers(np.subtract([1, 1, *window.span], 1))
    lastStarts = graph.op("Mod", graph.op("Sub", graph.op("Shape", x), graph.integers(1)), strides)
    totals = graph.op("Max", graph.op("Sub", reaches, lastStarts), graph.integers(0))
    before = graph.op("Div", totals, graph.integers(2))
    return graph.op("Pad", x, graph.op("Concat", before, graph.op("Sub", totals, before), axis=0), fill or -0.0)


def _padded(graph: Builder, x: Value, margins: Margins, fill: float = 0.0) -> Value:
    # ONNX Runtime folds a Pad of +0 into the pool after it, which changes the result or fails to load; -0 it leaves.
    return (
        graph.op("Pad", x, _pads(graph, margins), fill or -0.0) if any(tuple(pair) != (0, 0) for pair in margins) else x
    )


def _pads(graph: Builder, margins: Margins) -> str:
    before, after = zip(*margins, strict=True)
    return graph.integers([0, 0, *before, 0, 0, *after])


def _windowMeans(graph: Builder, x: Value, size: Sequence[int], includePad: bool = True) -> str:
    pads = [(extent - 1) // 2 for extent in size] + [extent // 2 for extent in size]
    return graph.op("AveragePool", x, kernel_shape=size, pads=pads, count_include_pad=int(includePad))


def _divided(graph: Builder, rule: Response, x: Tensor, energy: str) -> str:
    divisor = graph.op("Add", graph.op("Mul", energy, rule.alpha), rule.K)
    return graph.op("Mul", x, graph.op("Pow", divisor, -rule.beta))


RULES: Rules = {
    Deconv: deconv,
    MeanOfMaps: meanOfMaps,
    Unpool: unpool,
    Pad: pad,
    Warp: warp,
    BatchNorm: batchNorm,
    Standardize: standardize,
    Rescale: rescale,
    ResponseNorm: responseNorm,
    ContrastNorm: contrastNorm,
    Conv: lambda graph, op, x, w, b, cache: _filtered(graph, "Conv", op.geometry, x, w, b),
    MaxPool: maxPool,
    AvgPool: avgPool,
    SubtractMeans: lambda graph, op, x: graph.op("Sub", x, _windowMeans(graph, x, [op.window.size] * 2, op.includePad)),
}
