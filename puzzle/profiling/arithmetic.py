"""How many operations a module's matrix products take, done the direct way."""

import math
from typing import Any

from puzzle.modules import RNN, GroupLinear, Linear, Module, MultiHeadAttention
from puzzle.modules.conv import ConvND
from puzzle.modules.deconv import DeconvND


def operationsOf(module: Module, updGrad: bool) -> tuple[int, int]:
    """Forward and backward, on the last input, for all that is inside it too. A multiply-add counts as two."""
    forward = backward = 0
    for _, inner in module._walk():
        if inner._inShapes is not None:
            withInput, withState, betweenArrays = (2 * count for count in _multiplyAdds(inner, inner._inShapes))
            learns = any(not var.frozen for var in inner.vars.values())
            forward += withInput + withState + betweenArrays
            backward += withInput * (learns + (updGrad or inner is not module))
            backward += withState * (learns + 1) + 2 * betweenArrays
    return forward, backward


def _multiplyAdds(module: Any, shape: Any) -> tuple[int, int, int]:
    """Of weights with the input; of weights with something computed inside; and of two such arrays."""
    if isinstance(module, ConvND | DeconvND):
        positions = (module.dataShapeFrom(shape) if isinstance(module, ConvND) else shape)[2:]
        return shape[0] * math.prod(positions) * module.W.size, 0, 0
    if isinstance(module, Linear) or (isinstance(module, GroupLinear) and module.useW):
        return math.prod(module.dataShapeFrom(shape)) * shape[-1], 0, 0
    if isinstance(module, RNN):
        steps, weights = shape[0] * shape[1], module.descRnn.stacked(module.W)
        first = sum(part.w.size for part in weights[: module.descRnn.directions])
        return steps * first, steps * (sum(part.w.size + part.r.size for part in weights) - first), 0
    if isinstance(module, MultiHeadAttention):
        queries, keys, _ = module._sources(shape)
        ofQueries, ofKeys = (math.prod(part) * module.size for part in (queries, keys))
        return ofQueries + 2 * ofKeys, ofQueries, 2 * math.prod(queries) * keys[1]
    return 0, 0, 0
