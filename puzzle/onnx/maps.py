"""Rules for modules of (N, C, *spatial): convolutions, pooling, padding and resampling."""

from typing import Any

import numpy as np

from puzzle import modules as m
from puzzle.kernels.rearrange import Margins
from puzzle.modules.arrange import PadND
from puzzle.modules.conv import ConvND, DeconvND, FilterBank
from puzzle.modules.pool import AvgPoolND, MaxPoolND, PoolND
from puzzle.modules.resample import UpsampleND
from puzzle.onnx.builder import Builder, Tensor, Value


def conv(graph: Builder, module: ConvND, x: Tensor) -> Value:
    return _filtered(graph, "Conv", module, x)


def deconv(graph: Builder, module: DeconvND, x: Tensor) -> Value:
    """Runtimes disagree about an output padding of a whole stride or more, so that part becomes zeros in the input."""
    rest = [extra % stride for extra, stride in zip(module.postpad, module.stride, strict=True)][-module._rank :]
    return _filtered(graph, "ConvTranspose", module, _padded(graph, x, module._margins()), output_padding=rest)


def maxPool(graph: Builder, module: MaxPoolND, x: Tensor) -> Value:
    return graph.op("MaxPool", x, **_window(module, module.size))


def avgPool(graph: Builder, module: AvgPoolND, x: Tensor) -> Value:
    return graph.op("AveragePool", x, count_include_pad=int(bool(module.includePad)), **_window(module, module.size))


def globalAvgPool(graph: Builder, module: m.GlobalAvgPool, x: Tensor) -> Value:
    means = graph.op("GlobalAveragePool", x)
    return means if module.keepdims else graph.op("Flatten", means, axis=1)


def maxUnpool(graph: Builder, module: m.MaxUnpool2D, x: Tensor) -> Value:
    """ONNX's MaxUnpool is ambiguous where the windows do not cover the input, and a scatter is not."""
    pool = module.maxpool2d
    source = graph.inputOf[id(pool)]
    _, places = graph.opWithOutputs("MaxPool", 2, source, **_window(pool, pool.size))
    zeros = graph.op("ConstantOfShape", graph.unsqueeze(graph.op("Size", source), [0]))
    flat = graph.op("ScatterElements", zeros, graph.reshape(places, [-1]), graph.reshape(x, [-1]))
    return graph.reshapeLike(flat, source)


def pad(graph: Builder, module: PadND, x: Tensor) -> Value:
    if module.mode == m.PadMode.reflect:
        return graph.op("Pad", x, _pads(graph, module._margins()), mode="reflect")
    return _padded(graph, x, module._margins(), module.fillValue)


def depthConcat(graph: Builder, module: m.DepthConcat, parts: list[Tensor]) -> Value:
    if len({tuple(shape[2:] for shape in part.shapes) for part in parts}) == 1:
        return graph.op("Concat", *parts, axis=1)
    sizes = np.array([part.staticSizes(slice(2, None)) for part in parts])
    margins = [[(gap // 2, (gap + 1) // 2) for gap in gaps] for gaps in (sizes.max(axis=0) - sizes).tolist()]
    return graph.op("Concat", *(_padded(graph, x, own) for x, own in zip(parts, margins, strict=True)), axis=1)


def upsample(graph: Builder, module: UpsampleND, x: Tensor) -> Value:
    scales = graph.constant([1, 1, *[module.scale] * module._rank])
    if module.mode == m.UpsampleMode.linear:
        return graph.op("Resize", x, "", scales, mode="linear", coordinate_transformation_mode="align_corners")
    return graph.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def spatialTf(graph: Builder, module: m.SpatialTf, data: list[Tensor]) -> Value:
    images, theta = data
    size = module.shape[1:] if module.shape else images.staticSizes(slice(2, None))
    v, u = (np.arange(1 - count, count, 2) / max(count - 1, 1) for count in size)
    grid = np.stack(np.broadcast_arrays(u, v[:, None], np.ones(1))).reshape(3, -1)
    places = graph.op("Transpose", graph.op("MatMul", theta, graph.constant(grid)), perm=[0, 2, 1])
    return graph.op("GridSample", images, graph.reshape(places, [0, *size, 2]), align_corners=1)


def _filtered(graph: Builder, kind: str, module: FilterBank, x: Value, **attributes: Any) -> str:
    shape, rank = module._filters(), module._rank
    weights = [graph.weight(module, "W", (*shape[:2], *shape[-rank:]))]
    weights += [] if module.b is None else [graph.weight(module, "b", [-1])]
    attributes |= _window(module, shape)
    return graph.op(kind, x, *weights, group=module.groups, dilations=module.dilation[-rank:], **attributes)


def _window(module: FilterBank | PoolND, size: tuple[int, ...]) -> dict[str, Any]:
    axes = slice(-module._rank, None)
    return {"kernel_shape": size[axes], "strides": module.stride[axes], "pads": module.pad[axes] * 2}


def _padded(graph: Builder, x: Value, margins: Margins, fill: float = 0.0) -> Value:
    # ONNX Runtime folds a Pad of +0 into the pool after it, which changes the result or fails to load; -0 it leaves.
    return graph.op("Pad", x, _pads(graph, margins), fill or -0.0) if np.any(margins) else x


def _pads(graph: Builder, margins: Margins) -> str:
    before, after = zip(*margins, strict=True)
    return graph.integers([0, 0, *before, 0, 0, *after])
