"""A module as one operation: its trace forward, and the reverse pass over that as the derivative."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.advice import Settings
from puzzle.autodiff.array import Array, nodeOf
from puzzle.core.array import GPUArray, Shape
from puzzle.core.nesting import arraysIn, mapArrays, pin, unpinned, zerosLike
from puzzle.errors import AutodiffError
from puzzle.kernels.layout import contiguous
from puzzle.modules import Module
from puzzle.modules.passes import capture
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.graph import Node, externalNode, leaf, undifferentiable
from puzzle.ops.algebra.stand_in import StandIn
from puzzle.ops.algebra.statistics import Statistics
from puzzle.ops.algebra.structure import astype, pick, reshape
from puzzle.ops.op import Op
from puzzle.plan.reverse import Reverse
from puzzle.plan.trace import Trace
from puzzle.variable import Variable

ALWAYS_LEARNING = ("affine", "learnable")  # Without these, some layers skip their variables' gradients.


class Function(Settings):
    """A module or container as a differentiable function of its input and weights: `f(x=..., fc_W=...)`.

    A weight's keyword is its path, with underscores for dots; one that is left out has the net's own values,
    which never change. The input is `x`, or positional; or `input_shapes` names several, which the net gets as a
    list. `is_train` chooses the mode of each call. A second derivative is an error.
    """

    def __init__(
        self, symbol: Module, input_shapes: Mapping[str, Shape] | None = None, name: str | None = None
    ) -> None:
        if not isinstance(symbol, Module):
            raise AutodiffError(f"Function: expected a module or a container, got {type(symbol).__name__}")
        self.module, self.name, self.is_train = symbol, name or symbol.name or type(symbol).__name__, True
        self._shapes = {key: tuple(shape) for key, shape in (input_shapes or {}).items()}

    def __repr__(self) -> str:
        return f"Function {self.name}"

    def get_params(self) -> dict[str, dict[str, Shape]]:
        """For each weight's keyword, its "shape"."""
        return {key: {"shape": var.data.shape} for key, var in self._weights().items()}

    def get_output_shapes(self) -> list[Shape]:
        """For the `input_shapes`."""
        if not self._shapes:
            raise AutodiffError(f"Function {self.name}: the output's shape needs input_shapes")
        shapes = self.module.dataShapeFrom(_lone(list(self._shapes.values())))
        return shapes if isinstance(shapes, list) else [shapes]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names, weights = list(self._shapes) or ["x"], self._weights()
        if unknown := kwargs.keys() - {*names, *weights}:
            raise AutodiffError(f"Function {self.name}: {min(unknown)!r} is none of {[*names, *weights]}")
        data = [*args, *(kwargs[name] for name in names if name in kwargs)]
        if not data or (self._shapes and len(data) != len(names)) or kwargs.keys() & names[: len(args)]:
            raise AutodiffError(f"Function {self.name}: expected the inputs {names}, each once and in that order")

        given = {var: self._weight(key, kwargs[key], var) for key, var in weights.items() if key in kwargs}
        if len(given) < len(kwargs.keys() & weights.keys()):
            raise AutodiffError(f"Function {self.name}: two of {list(kwargs)} are one tied weight; give it once")
        own = {var: nodeOf(var.data) for var in weights.values()}
        inputs, _ = self.module._knownColumns().aligned(self.module, "data", _lone(data))
        Statistics.count(self.name)
        return Call(self, mapArrays(self._input, inputs), own | given).outputs()

    def _weights(self) -> dict[str, Variable]:
        prefix = f"{self.module.name}_" if self.module.name and self.module._children() is None else ""
        pairs = [
            (prefix + path.replace(".", "_"), var) for var, paths in self.module.getVarTable().items() for path in paths
        ]
        if len(weights := dict(pairs)) < len(pairs):
            raise AutodiffError(f"Function {self.name}: two weights have one keyword among {list(weights)}; rename one")
        return weights

    def _weight(self, key: str, value: Any, var: Variable) -> Node:
        node = nodeOf(value, var.data.dtype)
        if node.shape != var.data.shape:
            raise AutodiffError(f"Function {self.name}: expected {key} of shape {var.data.shape}, got {node.shape}")
        return astype(node, dtype=var.data.dtype)

    def _input(self, value: Any) -> Node:
        dtype = np.dtype(self.module.calctype)
        node = nodeOf(value, dtype)
        return Array(astype(node, dtype=dtype) if node.dtype.kind == "f" else node)._node


class LearningTrace(Trace):
    """These variables get their gradients, whatever their modules' modes."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        super().__init__()
        self._learning = {id(var.data): var for var in variables}

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        self.weights = self._learning
        return super().apply(op, operands)

    def weight(self, array: GPUArray) -> Any:
        self.weights = self._learning
        return super().weight(array)


class Call:
    """One traced pass, which later ones leave as it is."""

    def __init__(self, function: Function, data: Any, weights: dict[Variable, Node]) -> None:
        self._net, self._name = function.module, function.name
        # Each has a view of its own, by which the trace tells it from another with the same values.
        self._weights = {var: contiguous(node.array()).reshape(node.shape) for var, node in weights.items()}
        self._inputs = [*arraysIn(data), *weights.values()]
        modules = [module for _, module in self._net._walk()]
        ours = [module for module in modules if module._builtIn]
        try:
            with self._lent({}), _setting(function.is_train, modules, ["train"]), _setting(True, ours, ALWAYS_LEARNING):
                trace = LearningTrace(weights)
                inputs = mapArrays(lambda node: trace.input(self._handed(node), node.dtype.kind == "f"), data)
                outputs = capture(self._net, inputs, trace)
                outputs = mapArrays(lambda x: x if isinstance(x, StandIn) else trace.input(x), outputs)
                self._result, self._tape = mapArrays(self._onDevice, trace.valuesOf(outputs)), trace.tape
        finally:
            self._net.reset()

        # A module that ran as a whole gets these attributes back for its backward pass, as no call has this number.
        # After a pass in eval mode, train mode gets the weights' gradients and `frozen` holds batch norm as it was.
        for state in [state for record in self._tape.records if record.op is None for _, state in record.saved.states]:
            state.update(_callNumber=-1, train=True, frozen=state["frozen"] or not state["train"])

        self._inSlots, self._outSlots = ([x.slot for x in arraysIn(nest)] for nest in (inputs, outputs))
        self._floats = [x for x in arraysIn(self._result) if x.dtype.kind == "f"]
        kept = {id(x): x for module in modules for x in module.attrs.values() if isinstance(x, GPUArray)}
        isTraced = any(node.isTraced for node in self._inputs)
        self._statistics = [(x, x.version, x.copy()) for x in kept.values() if isTraced]

    def outputs(self) -> Any:
        """Several are parts of one node, so that one backward pass serves them all."""
        parts = iter(self._parts(externalNode(self._name, _joined(self._floats), self._inputs, self._vjp)))
        return mapArrays(lambda x: Array(next(parts) if x.dtype.kind == "f" else leaf(x)), self._result)

    def _parts(self, whole: Node) -> list[Node]:
        if len(self._floats) == 1:
            return [whole]
        spans = itertools.pairwise(itertools.accumulate((x.size for x in self._floats), initial=0))
        pairs = zip([pick(whole, index=(slice(*span), ...)) for span in spans], self._floats, strict=True)
        return [astype(reshape(piece, shape=x.shape), dtype=x.dtype) for piece, x in pairs]

    def _onDevice(self, output: Any) -> GPUArray:
        """A user's code may give a NumPy array."""
        return nodeOf(output, np.dtype(self._net.calctype)).array() if isinstance(output, np.ndarray) else output

    def _handed(self, node: Node) -> Any:
        array = node.array()
        if array.dtype.kind in "iu":
            return array.get()  # From the host, integers suit both an Embedder and a Linear.
        pin(array)
        return unpinned(array) if self._net.inplace else array

    def _vjp(self, node: Node, gradient: Node, wanted: list[int]) -> list[Node]:
        for x in self._inputs:
            x.current()
        self._tape.checkGuarded()
        count, sums = len(self._inSlots), {var: zerosLike(weight) for var, weight in self._weights.items()}
        slots = {n: self._inSlots[n] for n in wanted if n < count}
        with self._earlierStatistics(), self._lent(sums):
            reverse = Reverse(self._tape, slots.values(), learns=wanted[-1] >= count, scale=-1, momentum=1)
            # A module's gradients are descent directions, which matters where it adds a term of its own.
            parts = iter(self._parts(leaf((-gradient).array())))
            for slot, output in zip(self._outSlots, arraysIn(self._result), strict=True):
                reverse.seed(slot, next(parts).array() if output.dtype.kind == "f" else zerosLike(output))
            reverse.run()
        shares = {n: -self._tape.onDevice(reverse.gradientOf(slot), slot) for n, slot in slots.items()}
        shares.update(enumerate(sums.values(), count))
        sources, cure = [gradient, *self._inputs], "write the layer with puzzle.autodiff.numpy for a second order"
        return [undifferentiable(f"the gradient of {self._name}", shares[n], sources, cure) for n in wanted]

    @contextlib.contextmanager
    def _lent(self, gradients: dict[Variable, GPUArray]) -> Iterator[None]:
        own = {var: (var.data, var.grad) for var in self._weights}
        try:
            self._net._rebind({var: (array, gradients.get(var)) for var, array in self._weights.items()})
            with _setting(False, own, ["frozen"]):
                yield
        finally:
            self._net._rebind(own)

    @contextlib.contextmanager
    def _earlierStatistics(self) -> Iterator[None]:
        """A later call may have moved running statistics, say."""
        moved = [(x, old, x.copy()) for x, version, old in self._statistics if version is None or x.version != version]
        try:
            for array, old, _ in moved:
                array.set(old)
            yield
        finally:
            for array, _, now in moved:
                array.set(now)


@contextlib.contextmanager
def _setting(value: bool, holders: Iterable[object], names: Sequence[str]) -> Iterator[None]:
    """For a while, those of these switches that they have, without the checks of an assignment."""
    earlier = [(state, name, state[name]) for state in map(vars, holders) for name in names if name in state]
    try:
        for state, name, _ in earlier:
            state[name] = value
        yield
    finally:
        for state, name, own in earlier:
            state[name] = own


def _joined(arrays: list[GPUArray]) -> GPUArray:
    if len(arrays) == 1:
        return arrays[0]
    return functions.concatenate(*map(leaf, arrays), axis=None).array() if arrays else GPUArray(0)


def _lone(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
