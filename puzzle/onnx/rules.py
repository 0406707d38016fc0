"""Which modules can be exported, and the rule that turns each into operators."""

import inspect
from collections.abc import Callable
from typing import Any

from puzzle import modules as m
from puzzle.containers import Container
from puzzle.onnx import arranging, maps, norms, pointwise, products, recurrent
from puzzle.onnx.builder import Builder

# Takes the module and its input, a Tensor or a list of them, and returns a Value or a list of them.
Rule = Callable[[Builder, Any, Any], Any]

# These only pass arrays on, and leave nothing in the graph.
WIRING = (m.Identity, m.Replicate, m.Select, m.ToList)

RULES: dict[type, Rule] = {
    m.Activation: pointwise.activation,
    m.Add: arranging.add,
    m.Cast: pointwise.cast,
    m.Concat: arranging.concat,
    m.CrossMapLRN: norms.crossMapResponse,
    m.DepthConcat: maps.depthConcat,
    m.Embedder: products.embedder,
    m.Flatten: arranging.flatten,
    m.Gelu: pointwise.gelu,
    m.GlobalAvgPool: maps.globalAvgPool,
    m.GroupLinear: products.groupLinear,
    m.GroupNorm: norms.groupNorm,
    m.InstanceNorm2D: norms.instanceNorm,
    m.KMaxPool: arranging.kMaxPool,
    m.LCN: norms.localContrast,
    m.LayerNorm: norms.layerNorm,
    m.Linear: products.linear,
    m.MapLRN: norms.mapResponse,
    m.MaxUnpool2D: maps.maxUnpool,
    m.Mul: arranging.mul,
    m.MulAddConst: pointwise.mulAddConst,
    m.MultiHeadAttention: products.attention,
    m.PRelu: pointwise.pRelu,
    m.RNN: recurrent.rnn,
    m.Reshape: arranging.reshape,
    m.SiLU: pointwise.siLU,
    m.Slice: arranging.sliced,
    m.SoftMax: pointwise.softMax,
    m.SpatialTf: maps.spatialTf,
    m.Split: arranging.split,
    m.SubtractMean: norms.subtractMean,
    m.Sum: arranging.sumOver,
    m.Tile: arranging.tile,
    **dict.fromkeys([m.AvgPool1D, m.AvgPool2D, m.AvgPool3D], maps.avgPool),
    **dict.fromkeys([m.BatchNorm, m.BatchNorm1D, m.BatchNorm2D, m.BatchNorm3D], norms.batchNorm),
    **dict.fromkeys([m.Conv1D, m.Conv2D, m.Conv3D], maps.conv),
    **dict.fromkeys([m.Deconv1D, m.Deconv2D, m.Deconv3D], maps.deconv),
    **dict.fromkeys([m.Dropout, m.Dropout2D, m.NoiseInjector, m.Penalty], pointwise.unchanged),
    **dict.fromkeys([m.MaxPool1D, m.MaxPool2D, m.MaxPool3D], maps.maxPool),
    **dict.fromkeys([m.MoveAxis, m.SwapAxes, m.Transpose], arranging.transpose),
    **dict.fromkeys([m.Pad1D, m.Pad2D], maps.pad),
    **dict.fromkeys([m.Upsample2D, m.Upsample3D], maps.upsample),
}

# The public methods that decide an output in eval mode. Any private one may.
FORWARD = ("__call__", "updateData", "dataShapeFrom", "evalMode")


def knownClass(module: m.Module) -> type[m.Module] | None:
    """The module's class, or its nearest base, that can be exported."""
    if isinstance(module, Container):
        base = next(cls for cls in type(module).__mro__ if vars(cls).get("_builtIn"))
        return None if type(module)._ownForward is None else base
    return next((cls for cls in type(module).__mro__ if cls in RULES or cls in WIRING), None)


def ruleFor(module: m.Module) -> Rule:
    return RULES[knownClass(module) or type(module)]


def whyRefused(module: m.Module) -> str | None:
    if (base := knownClass(module)) is None:
        return "has a forward pass in Python, for which there is no ONNX rule"
    # A container's `forward` is traced, whoever wrote it.
    traced = ("_ownForward", "dataShapeFrom") if isinstance(module, Container) and module._hasUsersForward else ()
    for name in (name for name in dir(base) if name not in traced):
        if name in FORWARD or (name.startswith("_") and not name.startswith("__")):
            original = inspect.getattr_static(base, name)
            if callable(original) and inspect.getattr_static(module, name) is not original:
                shown = "forward" if name == "_ownForward" else name
                return f"replaces {base.__name__}.{shown}, so its forward pass is unknown"
    return None
