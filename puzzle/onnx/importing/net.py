"""The net that a file becomes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.checkpoint.values import dtypeNamed
from puzzle.containers import Model
from puzzle.core.array import GPUArray
from puzzle.errors import ExportError, ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.weight_cache import WeightCache
from puzzle.modules import BatchNorm2D, Linear
from puzzle.modules.layer import Layer
from puzzle.onnx.importing.branches import UNTAKEN
from puzzle.onnx.importing.operators import PARAMETERS, RULES, Node
from puzzle.onnx.importing.values import Value, asType, traced
from puzzle.ops.op import currentTrace
from puzzle.ops.schedule import spentAfter
from puzzle.variable import Variable

Input = tuple[str, str, Sequence[int | str] | None]  # Its name, type and shape, which has a name for each free axis.

FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, NotImplementedError)


class OnnxTables(Layer):
    """Holds the constants that are too large for a blueprint."""

    def __init__(self, forms: Sequence[tuple[Sequence[int], str]], name: str | None = None) -> None:
        super().__init__(name)
        for index, (shape, dtype) in enumerate(forms):
            reserveWeights(shape)
            self.setAttr(f"table{index}", zeros(tuple(shape), dtypeNamed(dtype)))


class Program:
    """What a net runs, apart from its state."""

    def __init__(self, nodes: Sequence[Sequence[Any]], outputs: Sequence[str], constants: Mapping[str, Any]) -> None:
        self.nodes, self.constants = [Node(*node) for node in nodes], dict(constants)
        self.spent = spentAfter([(*node.inputs, *node.outputs) for node in self.nodes], {"", *outputs})
        self.caches = [WeightCache() if "cache" in PARAMETERS[node.operator] else None for node in self.nodes]


class OnnxNet(Model):
    """A net that `puzzle.onnx.load` has read. It takes its `inputNames` in order, and gives its `outputNames`.

    `variableNames` has, by the name of each weight in the file, that of its variable. `norms` are its batch norms.
    `head` is None, or a module that gets its output.
    """

    _builtIn = False  # Its forward is traced as that of any Model is.
    _unshownArguments = ("nodes", "constants", "tables", "weights", "norms", "floats")

    def __init__(
        self,
        nodes: Sequence[Sequence[Any]],
        inputs: Sequence[Input],
        outputs: Sequence[str],
        constants: Mapping[str, np.ndarray],
        tables: Mapping[str, tuple[Sequence[int], str]],
        weights: Mapping[str, Sequence[int]],
        norms: Sequence[tuple[int, float, float]],
        floats: Sequence[str],
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._program, self._inputs = Program(nodes, outputs, constants), list(inputs)
        self._tableNames, self._floats = list(tables), list(floats)
        self.inputNames, self.outputNames = [name for name, *_ in inputs], list(outputs)
        self.tables = OnnxTables(list(tables.values())) if tables else None
        self.norms = [BatchNorm2D(maps, epsilon, factor, factor, sscale=0) for maps, epsilon, factor in norms]
        self.head: Linear | None = None
        self.variableNames: dict[str, str] = {}
        for key, shape in weights.items():
            reserveWeights(shape)
            self.variableNames[key] = self._freeName(key)
            self.setVar(self.variableNames[key], Variable(zeros(tuple(shape))))

    def forward(self, *data: Any) -> Any:
        program = self._program
        data = data if self._inputs else ()
        if len(data) != len(self._inputs):
            raise ModuleError(f"expected the inputs {self.inputNames}, got {len(data)} of them")
        values: dict[str, Value] = {"": None}
        values |= {form[0]: self._checked(x, *form) for x, form in zip(data, self._inputs, strict=True)}
        values |= {key: self.vars[name].data for key, name in self.variableNames.items()}
        values |= zip(self._tableNames, self.tables.attrs.values() if self.tables else (), strict=True)
        with np.errstate(all="ignore"):
            values |= {key: asType(x, self._typeFor(x.dtype.name)) for key, x in program.constants.items()}
            for node, spent, cache in zip(program.nodes, program.spent, program.caches, strict=True):
                values.update(self._applied(node, [values[name] for name in node.inputs], cache))
                for name in spent:  # A value that is still held is neither fused nor freed.
                    values.pop(name, None)
        if untaken := [name for name in self.outputNames if values[name] is UNTAKEN]:
            raise ModuleError(f"its output {untaken[0]!r} lies in a branch that this input does not take")
        results = [traced(values[name]) for name in self.outputNames]
        result = results[0] if len(results) == 1 else results
        return result if self.head is None else self.head(result)

    def _applied(self, node: Node, inputs: list[Value], cache: WeightCache | None) -> dict[str, Value]:
        if any(x is UNTAKEN for x in (inputs[-1:] if node.operator == "Merge" else inputs)):
            return dict.fromkeys(filter(None, node.outputs), UNTAKEN)
        inputs = [currentTrace.get().weight(x) if isinstance(x, GPUArray) else x for x in inputs]
        extras = {"outputs": len(node.outputs), "net": self, "cache": None if self.train else cache}
        wanted = {name: extra for name, extra in extras.items() if name in PARAMETERS[node.operator]}
        try:
            result = RULES[node.operator](*inputs, **node.attributes, **wanted)
        except ExportError:
            raise
        except FAULTS as error:
            raise ModuleError(f"in {node}: {error}") from error
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < len(node.outputs):
            raise ModuleError(f"in {node}: its outputs after the first {len(results)} are not supported")
        named = zip(node.outputs, results, strict=False)
        return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in named if name}

    def _checked(self, x: Value, name: str, dtype: str, shape: Sequence[int | str] | None) -> Value:
        """A fixed size may be built into the nodes, where another would give a wrong answer."""
        if not hasattr(x, "shape"):
            raise ModuleError(f"expected an array as {name!r}, got a list")
        sizes = x.shape if shape is None else shape
        if len(sizes) != x.ndim or any(isinstance(a, int) and a != b for a, b in zip(sizes, x.shape, strict=True)):
            cure = "to change a size that is a number, export the file with that axis free"
            raise ModuleError(f"expected {name!r} of shape ({', '.join(map(str, sizes))}), got {x.shape}; {cure}")
        wanted = self._typeFor(dtype)
        if x.dtype.kind == "f" != wanted.kind and not getattr(x.trace, "isDry", False):  # That has only shapes.
            raise ModuleError(f"expected {name!r} of type {wanted}, got {x.dtype}; use astype(np.{wanted})")
        return asType(x, wanted)

    def _typeFor(self, name: str) -> np.dtype:
        """The file's own type of floats follows `calcMode`."""
        return np.dtype(self.calctype) if name in self._floats else dtypeNamed(name)

    def _inputsNeeded(self) -> int:
        return len(self._inputs)

    def _inputTypes(self) -> list[np.dtype]:
        return [self._typeFor(dtype) for _, dtype, _ in self._inputs]

    def _freeName(self, key: str) -> str:
        """A variable is an attribute, and a dot in its name would make it a path."""
        name = stem = re.sub(r"\W+", "_", key, flags=re.ASCII).strip("_") or "weight"
        while name in self.vars or name in vars(self) or hasattr(Model, name):
            name = f"{stem}_{len(self.vars)}" if name == stem else f"{name}_"
        return name

    def trainMode(self) -> None:
        for cache in filter(None, self._program.caches):
            cache.clear()
        super().trainMode()
