"""Rules for fully connected layers, embeddings and attention."""

import numpy as np

from puzzle import modules as m
from puzzle.onnx.builder import Builder, Tensor, Value


def linear(graph: Builder, module: m.Linear, x: Tensor) -> Value:
    weights = graph.weight(module, "W")
    bias = [] if module.b is None else [graph.weight(module, "b", [-1])]
    if x.ndim == 2:
        return graph.op("Gemm", x, weights, *bias, transB=int(bool(module.transpose)))
    product = graph.op("MatMul", x, graph.op("Transpose", weights, perm=[1, 0]) if module.transpose else weights)
    return graph.op("Add", product, *bias) if bias else product


def groupLinear(graph: Builder, module: m.GroupLinear, x: Tensor) -> Value:
    def swapped(values: Value) -> Value:
        return values if module.batchDim else graph.op("Transpose", values, perm=[1, 0, 2])

    result = swapped(x)
    if module.useW:
        weights = graph.weight(module, "W")
        weights = graph.op("Transpose", weights, perm=[0, 2, 1]) if module.transpW else weights
        result = graph.op("MatMul", result, weights)
    if module.useBias:
        result = graph.op("Add", result, graph.weight(module, "b", [len(module.b), 1, -1]))
    if module.inmode == module.wmode == m.GroupMode.one:
        result = graph.op("Expand", result, graph.integers([module.groups, 1, 1]))
    return swapped(result)


def embedder(graph: Builder, module: m.Embedder, indices: Tensor) -> Value:
    """Gather reads -1 as the last row. A row of zeros there would keep the table from being shared with a Linear."""
    isPadding = graph.unsqueeze(graph.op("Less", indices, graph.integers(0)), [indices.ndim])
    return graph.op("Where", isPadding, 0, graph.op("Gather", graph.weight(module, "W"), indices))


def attention(graph: Builder, module: m.MultiHeadAttention, data: Tensor | list[Tensor]) -> Value:
    width = module.size // module.heads

    def projected(part: str, x: Value) -> str:
        product = graph.op("MatMul", x, graph.weight(module, f"W{part}"))
        return graph.op("Add", product, graph.weight(module, f"b{part}")) if module.useBias else product

    def byHead(part: str, x: Tensor, order: list[int]) -> str:
        return graph.op("Transpose", graph.reshape(projected(part, x), [0, 0, module.heads, width]), perm=order)

    queries, keys, values = module._sources(data)
    scores = graph.op("MatMul", byHead("q", queries, [0, 2, 1, 3]), byHead("k", keys, [0, 2, 3, 1]))
    scores = graph.op("Mul", scores, width**-0.5)

    allowed = None
    if module.causal:
        steps = graph.unsqueeze(graph.positions(queries, 1), [1])
        allowed = graph.op("LessOrEqual", graph.positions(keys, 1), steps)
    if module.masked and isinstance(data, list):
        mask = graph.unsqueeze(data[-1], range(1, 5 - data[-1].ndim))
        allowed = mask if allowed is None else graph.op("And", mask, allowed)

    if allowed is not None:  # Not -inf, which would make NaN of a position that sees nothing.
        scores = graph.op("Where", allowed, scores, float(np.finfo(np.float32).min))
    weights = graph.op("Softmax", scores, axis=3)
    if module.masked and allowed is not None:
        weights = graph.op("Where", allowed, weights, 0)
    mixed = graph.op("Transpose", graph.op("MatMul", weights, byHead("v", values, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return projected("o", graph.reshape(mixed, [0, 0, module.size]))
