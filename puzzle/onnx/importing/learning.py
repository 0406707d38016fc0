"""Which of a file's arrays are weights. Most files do not say, so it follows from how each is used."""

import collections
from enum import IntEnum

import numpy as np

from puzzle.onnx.importing.graph import Graph
from puzzle.onnx.importing.operators import Node

LARGEST_WEIGHT = 1e4  # Masks that are added to scores have at least this.


class Use(IntEnum):
    """How much reason a place gives to think that an array in it learns."""

    NONE = 0
    ANGLE = 1  # It goes to a sine, so it may be a table of frequencies.
    TERM = 2  # It may as well be a scalar or a mask.
    WEIGHT = 3


# The inputs of each operator that are a layer's weights.
WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "PRelu", "RMSNormalization"), (1, 2)),
    **dict.fromkeys(
        ("LayerNormalization", "GroupNormalization", "InstanceNormalization", "BatchNormalization"), (1, 2)
    ),
    **dict.fromkeys(("RNN", "LSTM", "GRU"), (1, 2, 3)),
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1, 2)),
}
TERMS = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Gather": (0,), "Softmax": (0,), "Exp": (0,), "Sigmoid": (0,)}
# These hand on the elements of their first input.
MOVING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Cast"}
MOVING |= {"CastLike", "Gather", "Resize", "Pad", "Identity", "Switch"}


def weightsOf(graph: Graph, floats: list[str]) -> list[str]:
    """Exporters merge equal arrays, such as the biases of a new net, so each use of a constant vector gets a copy."""
    uses: dict[str, Use] = collections.defaultdict(lambda: Use.NONE, dict.fromkeys(graph.outputs, Use.TERM))
    places: list[tuple[Node, int]] = []
    for node in reversed(graph.nodes):
        for place, name in enumerate(node.inputs):
            use = _useOf(node, place, max(uses[output] for output in node.outputs if output))
            uses[name] = max(uses[name], use)
            x = graph.arrays.get(name)
            if x is not None and x.dtype.name in floats and graph.isWeight.get(name, _learns(x, use, node)):
                places.append((node, place))

    weights: dict[str, None] = {}
    readers = collections.Counter(name for node in graph.nodes for name in node.inputs)
    for node, place in reversed(places):
        x = graph.arrays[name := node.inputs[place]]
        if readers[name] > 1 and x.size == max(x.shape, default=1) and (x == x.flat[0]).all():
            readers[name] -= 1
            name = node.inputs[place] = graph.store(name, x)
        weights[name] = None
    return list(weights)


def _useOf(node: Node, place: int, ofResult: Use) -> Use:
    if node.operator in ("Sin", "Cos") or (ofResult is Use.ANGLE and node.operator in ("MatMul", "Mul", "Einsum")):
        return Use.WEIGHT if place == 2 else Use.ANGLE
    if node.operator in ("Concat", "Merge"):
        return min(ofResult, Use.TERM) or Use.TERM
    if place in WEIGHTS.get(node.operator, ()):
        return Use.WEIGHT
    handedOn = ofResult if node.operator in MOVING and place == 0 else Use.NONE
    return max(handedOn, Use.TERM if place in TERMS.get(node.operator, ()) else Use.NONE)


def _learns(x: np.ndarray, use: Use, node: Node) -> bool:
    if not x.size or use is Use.NONE:
        return False
    if (
        node.operator == "InstanceNormalization"
    ):  # PyTorch writes group norm, and one without weights, with ones and zeros.
        return not (x == x.flat[0]).all()
    if use is Use.WEIGHT:
        return x.ndim > 0
    isMatrix = x.size > max(x.shape, default=1)
    isMask = not (abs(x) < LARGEST_WEIGHT).all() or (x.any() and not x.all() and ((x == 0) | (x == 1)).all())
    return (isMatrix if use is Use.ANGLE else x.size > 1) and not isMask
