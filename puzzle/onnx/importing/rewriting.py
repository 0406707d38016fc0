"""Turning what exporters have spelt out back into the layers that it came from."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.onnx.importing.graph import Graph
from puzzle.onnx.importing.operators import RULES, Node
from puzzle.onnx.importing.recurrent import GATES, packed

Found = dict[str, str]

# A pattern is an operator with the patterns of its inputs; or a number; or a letter, which stands for one value.
GATE = [("Add", ("Erf", scaled), 1) for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))]
CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
TANH_GATE = [("Add", ("Tanh", ("Mul", ("Add", "x", ("Mul", x, 0.044715)), math.sqrt(2 / math.pi))), 1) for x in CUBES]
CENTRED = ("Sub", "x", ("ReduceMean", "x"))
DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", CENTRED, 2)), "e"))
LAYER_NORM = ("Add", ("Mul", ("Div", CENTRED, DEVIATION), "w"), "b")
ACTIVATIONS = [
    *(
        (pattern, "Gelu", {"approximate": kind})
        for kind, gates in (("none", GATE), ("tanh", TANH_GATE))
        for gate in gates
        for pattern in (("Mul", ("Mul", a, b), c) for a, b, c in (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x")))
    ),
    (("Mul", "x", ("Sigmoid", "x")), "Swish", {}),
]
REARRANGING = ("Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Transpose")


def rewrite(graph: Graph) -> None:
    _skipIdentities(graph)
    rewriter = Rewriter(graph)
    graph.nodes = [rewriter.simplified(node) for node in graph.nodes]
    graph.prune()


def _skipIdentities(graph: Graph) -> None:
    sources: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs[:] = [sources.get(name, name) for name in node.inputs]
        if node.operator == "Identity":
            sources[node.outputs[0]] = node.inputs[0]


class Rewriter:
    """A node that takes others in leaves them in place, for any other reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._arrays, self._producers = graph, graph.arrays, graph.producers()
        self._readers = collections.Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
        self._packed: dict[tuple[str, ...], str] = {}
        self._norms: dict[tuple[Any, ...], int] = {}

    def simplified(self, node: Node) -> Node:
        if node.operator in GATES:
            return self._withPackedWeights(node)
        if node.operator == "BatchNormalization":
            return self._asLayer(node)
        result = node.outputs[0]
        for pattern, operator, attributes in ACTIVATIONS if node.operator == "Mul" else ():
            for found in self._matches(pattern, result, {}):
                return Node(operator, [found["x"]], node.outputs, dict(attributes))
        for found in self._matches(LAYER_NORM, result, {}):
            e, w, b = (self._arrays.get(found[letter]) for letter in "ewb")
            if e is not None and w is not None and b is not None and (e.size, w.ndim, b.ndim) == (1, 1, 1):
                return Node("LayerNormalization", [found[x] for x in "xwb"], node.outputs, {"epsilon": float(e.item())})
        for side in (0, 1) if node.operator == "Add" else ():
            product, bias = self._producers.get(node.inputs[side]), node.inputs[1 - side]
            isBias = bias in self._arrays and self._arrays[bias].ndim == 1 and self._readers[node.inputs[side]] == 1
            if isBias and product is not None and product.operator == "MatMul":
                return self._linear([*product.inputs, bias], node.outputs)
        return self._linear(node.inputs, node.outputs) if node.operator == "MatMul" else node

    def _linear(self, inputs: list[str], outputs: list[str]) -> Node:
        x, w, *bias = inputs
        flip = self._producers.get(w)
        if flip is not None and flip.operator == "Transpose" and flip.attributes.get("perm") == [1, 0]:
            return Node("MatMul", [x, flip.inputs[0], *bias], outputs, {"transB": 1})
        return Node("MatMul", inputs, outputs, {})

    def _matches(self, pattern: Any, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield found | {pattern: name}
        elif not isinstance(pattern, tuple):
            x = self._arrays.get(name)
            if x is not None and x.shape in ((), (1,)) and math.isclose(x.item(), pattern, rel_tol=1e-6):
                yield found
        elif (node := self._producers.get(name)) is not None and node.operator == pattern[0]:
            attributes = {key: value for key, value in node.attributes.items() if (key, value) != ("keepdims", 1)}
            if attributes != ({"axes": [-1]} if node.operator == "ReduceMean" else {}):
                return
            for first, *others in (node.inputs, node.inputs[::-1])[: 1 + (node.operator in ("Add", "Mul"))]:
                for partial in self._matches(pattern[1], first, found):
                    yield from self._matches(pattern[2], others[0], partial) if others else [partial]

    def _asLayer(self, node: Node) -> Node:
        arrays = [self._arrays[name] for name in node.inputs[1:] if name in self._arrays]
        if len(node.outputs) > 1 or [x.shape for x in arrays] != [(arrays[0].size if arrays else 0,)] * 4:
            return node
        options = node.attributes.get("epsilon", 1e-5), node.attributes.get("momentum", 0.9)
        # Exporters merge equal arrays, so only statistics that differ along the maps show a layer that is used twice.
        key = (*node.inputs[1:], *options) if (arrays[2] != arrays[2][:1]).any() else (*node.outputs,)
        if key not in self._norms:
            self._graph.allowance.spend(16 * arrays[0].size, str(node))
            self._norms[key] = len(self._graph.norms)
            self._graph.norms.append((arrays, *options))
        return Node("TrackedNorm", node.inputs[:1], node.outputs, {"index": self._norms[key]})

    def _withPackedWeights(self, node: Node) -> Node:
        """As one variable, in the op's order, so that no step has to rearrange them."""
        names = tuple(filter(None, node.inputs[1:4]))
        parts = [self._constant(name) for name in names]
        if any(part is None for part in parts):
            return node
        if names not in self._packed:
            self._packed[names] = self._graph.store(names[0], packed(node.operator, *parts))
        attributes = {"hidden_size": parts[1].shape[2]} | node.attributes
        return Node(
            node.operator, [node.inputs[0], self._packed[names], "", "", *node.inputs[4:]], node.outputs, attributes
        )

    def _constant(self, name: str) -> Any:
        """The value, if it is only stored arrays rearranged; else None."""
        node = self._producers.get(name)
        if name not in self._arrays and node is not None and node.operator in REARRANGING:
            del self._producers[name]  # So each is tried once.
            inputs = [self._constant(source) for source in node.inputs]
            if all(x is not None or not source for x, source in zip(inputs, node.inputs, strict=True)):
                self._graph.allowance.spend(
                    sum(x.nbytes for x in inputs) if node.operator == "Concat" else 0, str(node)
                )
                self._arrays[name] = np.asarray(RULES[node.operator](*inputs, **node.attributes))
        return self._arrays.get(name)
