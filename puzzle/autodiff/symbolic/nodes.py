"""Graphs without shapes. Each node says how to make a node of the core, once the feeds have given the shapes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from puzzle.autodiff.advice import Settings
from puzzle.autodiff.array import Array
from puzzle.core.array import GPUArray, Shape, upload, valuesOf
from puzzle.errors import AutodiffError, NoGradientFuncError
from puzzle.ops.algebra import elementwise, functions, graph, reverse, structure

_serials = itertools.count()


class Node(graph.Arithmetic):
    """A value in a graph. Nodes take `+ - * / **` with each other and with numbers, and broadcast as in NumPy."""

    __array_ufunc__ = None  # A NumPy number on the left then defers to our operators.

    def __init__(self, name: str = "", inputs: Sequence[Node] = (), build: Callable[..., Any] | None = None) -> None:
        self.name, self.inputs, self._build = name, list(inputs), build
        self.op: Op | None = None
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _apply(self, row: graph.Row, *operands: Any) -> Node:
        def build(*inputs: graph.Node) -> graph.Node:
            result = row(*inputs)  # A comparison gives 0 and 1.
            return structure.astype(result, dtype=graph.asFloat(graph.promoted(*inputs)))

        return derived(row.name, build, *operands)

    def __iter__(self) -> NoReturn:
        raise AutodiffError(f"expected a list of nodes, got {self} alone")


class Variable(Node):
    """An input, whose value is fed to each run."""

    def __init__(self, name: str = "") -> None:
        super().__init__(name)


class Parameter(Node, Settings):
    """A weight. Each run takes its value from `const`, which optimizers update in place."""

    _fixedNames = ("serial",)

    def __init__(self, name: str, init: Any) -> None:
        super().__init__(name)
        isReady = isinstance(init, Array) or (isinstance(init, np.ndarray) and init.dtype.kind == "f")
        self.const: Any = init if isReady else np.array(valuesOf(init), np.float32)


class Op:
    """The base of an operation of your own. Calling one on nodes gives a node, which has `inputs` and `op`."""

    def __call__(self, *inputs: Node) -> Node:
        node = Node(type(self).__name__, list(map(asNode, inputs)))
        node.op = self
        return node

    def compute(self, node: Node, input_vals: list[np.ndarray], output_val: np.ndarray, use_numpy: bool = True) -> None:
        """Fill `output_val`. All are NumPy arrays, on a GPU too."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute")

    def gradient(self, node: Node, output_grad: Node) -> Sequence[Node]:
        """A node for each input."""
        raise NoGradientFuncError(f"{type(self).__name__} defines no gradient, but the gradient passes through it")

    def infer_shape(self, node: Node, input_shapes: list[Shape]) -> Shape:
        """The output's shape."""
        raise NotImplementedError(f"{type(self).__name__} does not define infer_shape")


def asNode(operand: Any) -> Node:
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, np.ndarray | Array):
        raise AutodiffError(
            "a graph is made of nodes and numbers; feed the array to a Variable, or make it a Parameter"
        )
    graph.number(operand)
    return Node(str(operand), (), lambda: graph.number(operand))


def derived(name: str, build: Callable[..., Any], *operands: Any) -> Node:
    return Node(name, list(map(asNode, operands)), build)


def gradients(output_node: Node, node_list: Iterable[Node]) -> list[Node]:
    """For each node, one for the gradient of the sum of `output_node`. An unrelated node's is zeros."""
    sources = list(node_list)
    together = derived("gradients", _ofSum, output_node, *sources)
    return [derived(f"gradient of {x.name}", functools.partial(_apart, n), together) for n, x in enumerate(sources)]


def _ofSum(output: graph.Node, *sources: graph.Node) -> list[graph.Node]:
    return reverse.gradients([output], [graph.constant(1.0, output)], sources)


def _apart(place: int, found: list[graph.Node]) -> graph.Node:
    """Equal gradients may be one node, or a constant, but a gradient may be asked of each."""
    node = found[place]
    return structure.identity(node if node.lazy else graph.leaf(node.array(), lazy=True))


def matmul(node_A: Node, node_B: Node, trans_A: bool = False, trans_B: bool = False) -> Node:
    """The matrix product, of the transposes where asked."""

    def product(a: graph.Node, b: graph.Node) -> graph.Node:
        return structure.matmul(functions.transpose(a) if trans_A else a, functions.transpose(b) if trans_B else b)

    return derived("matmul", product, node_A, node_B)


def reduce_sum(node: Node) -> Node:
    """The sum along axis 0."""
    return derived("reduce_sum", lambda x: functions.total(x, 0), node)


def broadcast_to(node: Node, like: Node) -> Node:
    """To the shape of another node."""
    return derived("broadcast_to", lambda x, model: functions.broadcast_to(x, model.shape), node, like)


def reshape(node: Node, newshape: Shape) -> Node:
    """One size may be -1."""
    return derived("reshape", lambda x: functions.reshape(x, newshape), node)


def tanh(node: Node) -> Node:
    """Of each element."""
    return derived("tanh", elementwise.tanh, node)


class Instance:
    """A graph with shapes: the core's node for each of ours, given those of the Variables and Parameters."""

    def __init__(self, leaves: dict[Node, graph.Node]) -> None:
        self._made: dict[Node, Any] = dict(leaves)

    def of(self, ends: Sequence[Node]) -> list[graph.Node]:
        for node in upstream(ends, lambda node: node not in self._made):
            inputs = [self._made[x] for x in node.inputs]
            if node.op is not None:
                self._made[node] = self._custom(node, node.op)(*inputs)
            elif node._build is None:
                raise AutodiffError(f"{node} has no value in the feed")
            else:
                made = node._build(*inputs)
                # Where an operation comes to nothing it still needs a node, as a gradient may be asked of it.
                self._made[node] = structure.identity(made) if any(made is x for x in inputs) else made
        return [self._made[node] for node in ends]

    def _custom(self, node: Node, op: Op) -> graph.Row:
        def infer(*inputs: graph.Node) -> graph.Form:
            shape = functions.asShape(op.infer_shape(node, [x.shape for x in inputs]))
            return shape, graph.asFloat(graph.promoted(*inputs))

        def kernel(*arrays: GPUArray) -> GPUArray:
            result = np.zeros(*infer(*map(graph.leaf, arrays)))
            op.compute(node, [array.get() for array in arrays], result, True)
            return upload(result, result.dtype)

        def vjp(made: graph.Node, gradient: graph.Node, wanted: list[int]) -> list[graph.Node]:
            shares = op.gradient(node, Node("output_grad", (), lambda: gradient))
            if len(shares) != len(node.inputs):
                raise AutodiffError(f"{node.name} has {len(node.inputs)} inputs, but gave {len(shares)} gradients")
            return self.of([asNode(shares[position]) for position in wanted])

        return graph.Row(node.name, infer, kernel, vjp)


def upstream(ends: Sequence[Node], follow: Callable[[Any], bool] = lambda node: True) -> list[Node]:
    return graph.inOrder(ends, follow)  # type: ignore[arg-type,return-value]
