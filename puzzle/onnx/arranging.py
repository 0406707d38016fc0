"""Rules for modules that reorder, cut, join and combine arrays. None of them needs to know where the batch is."""

import functools
from collections.abc import Sequence

from puzzle import modules as m
from puzzle.core.array import basicIndex
from puzzle.modules.arrange import Permutation
from puzzle.onnx.builder import Builder, Tensor, Value

FAR = 2**62  # Beyond the end of any axis.


def flatten(graph: Builder, module: m.Flatten, x: Tensor) -> Value:
    return x if x.ndim == 2 else graph.op("Flatten", x, axis=1)


def reshape(graph: Builder, module: m.Reshape, x: Tensor) -> Value:
    return graph.reshape(x, module.shape)


def transpose(graph: Builder, module: Permutation, x: Tensor) -> Value:
    order = list(module._order(x.ndim))
    return x if order == sorted(order) else graph.op("Transpose", x, perm=order)


def concat(graph: Builder, module: m.Concat, parts: list[Tensor]) -> Value:
    return graph.op("Concat", *parts, axis=module.axis % parts[0].ndim)


def split(graph: Builder, module: m.Split, x: Tensor) -> list[str]:
    sections = graph.integers(module.sections)
    return graph.opWithOutputs("Split", len(module.sections), x, sections, axis=module.axis % x.ndim)


def tile(graph: Builder, module: m.Tile, x: Tensor) -> Value:
    repeats = [module.times if axis == module.axis % x.ndim else 1 for axis in range(x.ndim)]
    return graph.op("Tile", x, graph.integers(repeats))


def add(graph: Builder, module: m.Add, terms: Sequence[Value]) -> Value:
    """Runtimes fuse an Add into the convolution before it more readily than a Sum."""
    return functools.reduce(lambda total, term: graph.op("Add", total, term), terms)


def mul(graph: Builder, module: m.Mul, factors: Sequence[Value]) -> Value:
    return functools.reduce(lambda product, factor: graph.op("Mul", product, factor), factors)


def sumOver(graph: Builder, module: m.Sum, data: Tensor | list[Tensor]) -> Value:
    x = data[0] if isinstance(data, list) else data
    axis = module.axis % x.ndim
    terms = graph.op("Mul", x, graph.unsqueeze(data[1], range(axis + 1, x.ndim))) if isinstance(data, list) else x
    return graph.op("ReduceSum", terms, graph.integers([axis]), keepdims=0)


def kMaxPool(graph: Builder, module: m.KMaxPool, x: Tensor) -> Value:
    axis = module.axis % x.ndim
    descending, _ = graph.opWithOutputs("TopK", 2, x, graph.integers([module.topk]), axis=axis)
    return sliceAlong(graph, descending, axis, slice(None, None, -1))


def sliced(graph: Builder, module: m.Slice, x: Tensor) -> Value:
    parts = basicIndex(module.slc)
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    result: Value = x
    axis = 0
    for part in parts:
        if part is ...:
            axis += skipped
        elif part is None:
            result, axis = graph.unsqueeze(result, [axis]), axis + 1
        elif isinstance(part, slice):
            result, axis = sliceAlong(graph, result, axis, part), axis + 1
        else:
            result = graph.op("Gather", result, graph.integers(part), axis=axis)
    return result


def sliceAlong(graph: Builder, x: Value, axis: int, part: slice) -> Value:
    """Python's slice, for an axis of any length."""

    def cut(x: Value, *bounds: int) -> str:
        start, stop, step = (max(-FAR, min(int(bound), FAR)) for bound in bounds)
        return graph.op("Slice", x, *(graph.integers([value]) for value in (start, stop, axis, step)))

    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if step < 0:  # Going backwards, ONNX moves a start that lies before the axis onto it, where Python gives nothing.
        x, step = cut(x, -1, -FAR, -1), -step
        start, stop = (None if bound is None else -1 - int(bound) for bound in (start, stop))
    isWhole = not start and stop is None and step == 1
    return x if isWhole else cut(x, start or 0, FAR if stop is None else stop, step)
