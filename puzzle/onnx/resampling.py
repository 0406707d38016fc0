"""Rules for resizing, adaptive pooling and pixel shuffle. None of them needs maps of a fixed size."""

import numpy as np

from puzzle.onnx.builder import Builder, Rules, Tensor, Value
from puzzle.ops.resample import Resample, Shuffle

COORDINATES = {"halfPixel": "half_pixel", "alignCorners": "align_corners", "asymmetric": "asymmetric"}


def resample(graph: Builder, op: Resample, x: Tensor, like: Tensor | None = None) -> Value:
    """ONNX's Resize serves where rounding cannot make it differ. Otherwise the model works out each axis's taps."""
    attributes = {"mode": op.mode, "coordinate_transformation_mode": COORDINATES[op.coordinates]}
    if op.mode == "nearest" and op.scale and op.coordinates != "alignCorners" and not np.any(np.mod(op.scale, 1)):
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return graph.op("Resize", x, "", graph.constant([1, 1, *op.scale]), **attributes)
    if op.mode == "linear" and op.scale and all(map(_isPlainScale, op.scale)):
        return graph.op("Resize", x, "", graph.constant([1, 1, *op.scale]), **attributes)
    if op.mode == "mean" and set(op.size) == {1}:
        return graph.op("GlobalAveragePool", x)

    sizes = graph.op("Shape", x, start=2)
    outSizes = _outputSizes(graph, op, sizes) if like is None else graph.op("Shape", like, start=2)
    if op.mode == "linear" and (not op.scale or op.coordinates == "alignCorners"):
        return graph.op(
            "Resize", x, "", "", graph.op("Concat", graph.op("Shape", x, end=2), outSizes, axis=0), **attributes
        )
    y: Value = x
    for axis in range(2, x.ndim):
        size, outSize = (graph.op("Gather", both, graph.integers(axis - 2)) for both in (sizes, outSizes))
        if op.mode == "mean":
            order = [x.ndim - 1 if n == axis else axis if n == x.ndim - 1 else n for n in range(x.ndim)]
            means = graph.op("MatMul", graph.op("Transpose", y, perm=order), _meanWeights(graph, size, outSize))
            y = graph.op("Transpose", means, perm=order)
            continue
        step = _step(graph, op, axis, size, outSize)
        if op.mode == "nearest":
            y = graph.op("Gather", y, _nearest(graph, op, size, outSize, step), axis=axis)
        else:
            below, above, share = _neighbours(graph, op, size, outSize, step)
            low, high = (graph.op("Gather", y, places, axis=axis) for places in (below, above))
            share = graph.reshape(share, [-1, *[1] * (x.ndim - axis - 1)])
            y = graph.op("Add", graph.op("Mul", low, graph.op("Sub", 1, share)), graph.op("Mul", high, share))
    return y


def shuffle(graph: Builder, op: Shuffle, x: Tensor) -> Value:
    rank, scale = x.ndim - 2, op.scale
    if rank == 2 and not op.gathers:
        return graph.op("DepthToSpace", x, blocksize=scale, mode="CRD")
    block, stretch = graph.integers([1, scale**rank, *[1] * rank]), graph.integers([1, 1, *[scale] * rank])
    factors, divisors = (block, stretch) if op.gathers else (stretch, block)
    common = graph.op("Div", graph.op("Shape", x), divisors)  # The lesser of each size, before and after.
    order = np.array(op.order(rank))
    source = np.array([0, 1, *[x.ndim] * rank, *range(2, x.ndim)])[order if op.gathers else slice(None)]
    split = graph.op("Gather", graph.op("Concat", common, graph.integers([scale]), axis=0), graph.integers(source))
    moved = graph.op(
        "Transpose", graph.op("Reshape", x, split), perm=(order.argsort() if op.gathers else order).tolist()
    )
    return graph.op("Reshape", moved, graph.op("Mul", common, factors))


def _isPlainScale(scale: float) -> bool:
    """It is exact in float32, and unless it is 1, it leaves no axis of several cells at its size."""
    return scale % 2**-8 == 0 and not 1 < scale < 1.5


def _outputSizes(graph: Builder, op: Resample, sizes: str) -> str:
    if op.scale:
        scaled = graph.op("Mul", graph.op("Cast", sizes, to=np.float64), graph.constant(op.scale, np.float64))
        return graph.op("Cast", scaled, to=np.int64)
    wanted = graph.integers([0 if size is None else size for size in op.size])
    return graph.op("Where", graph.op("Equal", wanted, graph.integers(0)), sizes, wanted) if None in op.size else wanted


def _step(graph: Builder, op: Resample, axis: int, size: str, outSize: str) -> str:
    """From one output to the next, in inputs."""
    if not op.scale:
        return graph.op("Div", *(graph.op("Cast", count, to=np.float32) for count in (size, outSize)))
    step = graph.constant(1 / op.scale[axis - 2])
    return step if op.mode == "nearest" else graph.op("Where", graph.op("Equal", size, outSize), 1, step)


def _scaledPlaces(graph: Builder, op: Resample, outSize: str, step: str) -> str:
    targets = graph.op("Cast", graph.countTo(outSize), to=np.float32)
    return graph.op("Mul", graph.op("Add", targets, 0.5) if op.coordinates == "halfPixel" else targets, step)


def _nearest(graph: Builder, op: Resample, size: str, outSize: str, step: str) -> str:
    one, two = graph.integers(1), graph.integers(2)
    last = graph.op("Sub", size, one)
    if op.coordinates != "alignCorners":
        return graph.op("Min", graph.op("Cast", _scaledPlaces(graph, op, outSize, step), to=np.int64), last)
    span = graph.op("Max", graph.op("Sub", outSize, one), one)
    places = graph.op("Add", graph.op("Mul", graph.countTo(outSize), last), graph.op("Div", span, two))
    return graph.op("Div", places, span)


def _neighbours(graph: Builder, op: Resample, size: str, outSize: str, step: str) -> tuple[str, str, str]:
    """For each output, the inputs at or below it and at or above it, and the share of the second."""
    places = graph.op("Sub", _scaledPlaces(graph, op, outSize, step), 0.5 * (op.coordinates == "halfPixel"))
    places = graph.op("Clip", places, 0, graph.op("Sub", graph.op("Cast", size, to=np.float32), 1))
    below, above = (graph.op("Cast", graph.op(rounding, places), to=np.int64) for rounding in ("Floor", "Ceil"))
    return below, above, graph.op("Sub", places, graph.op("Floor", places))


def _meanWeights(graph: Builder, size: str, outSize: str) -> str:
    """(in, out). An input is in an output's window if the two overlap, when both axes are stretched to in * out."""
    inputs, outputs = graph.op("Mul", graph.countTo(size), outSize), graph.op("Mul", graph.countTo(outSize), size)
    lead = graph.op("Sub", graph.unsqueeze(inputs, [1]), outputs)
    overlaps = graph.op("And", graph.op("Less", lead, size), graph.op("Greater", lead, graph.op("Neg", outSize)))
    counted = graph.op("Cast", overlaps, to=np.float32)
    return graph.op("Div", counted, graph.op("ReduceSum", counted, graph.integers([0])))


RULES: Rules = {Resample: resample, Shuffle: shuffle}
