"""Rules for the norms."""

from collections.abc import Sequence

from puzzle import modules as m
from puzzle.modules.batch_norm import BatchNormND
from puzzle.modules.norm import LRN
from puzzle.onnx.builder import Builder, Tensor, Value


def batchNorm(graph: Builder, module: BatchNormND, x: Tensor) -> Value:
    state = (graph.weight(module, label, [-1]) for label in ("scale", "bias", "mean", "var"))
    return graph.op("BatchNormalization", x, *state, epsilon=float(module.epsilon))


def instanceNorm(graph: Builder, module: m.InstanceNorm2D, x: Tensor) -> Value:
    scale, bias = (graph.weight(module, label, [-1]) for label in ("scale", "bias"))
    return graph.op("InstanceNormalization", x, scale, bias, epsilon=float(module.epsilon))


def layerNorm(graph: Builder, module: m.LayerNorm, x: Tensor) -> Value:
    scale, bias = (graph.weight(module, label, module.size) for label in ("scale", "bias"))
    return graph.op("LayerNormalization", x, scale, bias, axis=-len(module.size), epsilon=float(module.epsilon))


def groupNorm(graph: Builder, module: m.GroupNorm, x: Tensor) -> Value:
    """GroupNormalization needs a later opset, but a group is an instance of a reshaped array."""
    ones, zeros = (graph.constant([value] * module.groups) for value in (1, 0))
    grouped = graph.reshape(x, [0, module.groups, -1])
    standard = graph.op("InstanceNormalization", grouped, ones, zeros, epsilon=float(module.epsilon))
    scale, bias = (graph.weight(module, label, [-1, *[1] * (x.ndim - 2)]) for label in ("scale", "bias"))
    return graph.op("Add", graph.op("Mul", graph.reshapeLike(standard, x), scale), bias)


def crossMapResponse(graph: Builder, module: m.CrossMapLRN, x: Tensor) -> Value:
    if module.N % 2 and min(module.alpha, module.beta, module.K) > 0:  # All that ONNX Runtime's LRN takes.
        constants = {"alpha": float(module.alpha), "beta": float(module.beta), "bias": float(module.K)}
        return graph.op("LRN", x, size=module.N, **constants)
    energy = _windowMeans(graph, graph.unsqueeze(graph.op("Mul", x, x), [1]), [module.N, 1, 1])
    return _divided(graph, module, x, graph.op("Squeeze", energy, graph.integers([1])))


def mapResponse(graph: Builder, module: m.MapLRN, x: Tensor) -> Value:
    return _divided(graph, module, x, _windowMeans(graph, graph.op("Mul", x, x), [module.N] * 2))


def localContrast(graph: Builder, module: m.LCN, x: Tensor) -> Value:
    size = [module.N] * 2

    def square(values: str) -> str:
        return graph.op("Mul", values, values)

    def meansInside(values: Value) -> str:
        return _windowMeans(graph, values, size, includePad=False)

    # A variance from two moments loses its digits to an offset, so each map's mean goes first.
    centred = graph.op("Sub", x, graph.op("GlobalAveragePool", x))
    spread = graph.op("Relu", graph.op("Sub", meansInside(square(centred)), square(meansInside(centred))))
    if module.includePad:
        spread = graph.op("Add", spread, square(graph.op("Sub", meansInside(x), _windowMeans(graph, x, size))))
    plane = graph.op("Concat", graph.integers([1, 1]), graph.op("Shape", x, start=2), axis=0)
    shareInside = _windowMeans(graph, graph.op("Expand", 1, plane), size)
    return _divided(graph, module, x, graph.op("Mul", spread, shareInside))


def subtractMean(graph: Builder, module: m.SubtractMean, x: Tensor) -> Value:
    return graph.op("Sub", x, _windowMeans(graph, x, module.size, module.includePad))


def _windowMeans(graph: Builder, x: Value, size: Sequence[int], includePad: bool = True) -> str:
    pads = [(extent - 1) // 2 for extent in size] + [extent // 2 for extent in size]
    return graph.op("AveragePool", x, kernel_shape=size, pads=pads, count_include_pad=int(bool(includePad)))


def _divided(graph: Builder, module: LRN, x: Tensor, energy: str) -> str:
    divisor = graph.op("Add", graph.op("Mul", energy, module.alpha), module.K)
    return graph.op("Mul", x, graph.op("Pow", divisor, -module.beta))
