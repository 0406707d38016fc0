"""A dry trace of a net, whose stand-ins stand for tensors of the exported graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from puzzle import modules as m
from puzzle.containers import Container
from puzzle.core.nesting import mapArrays, shapesOf
from puzzle.errors import ExportError, ModuleError
from puzzle.modules.passes import Everything
from puzzle.modules.tracing import captureDry, partsIn
from puzzle.modules.weighted import WeightedModule
from puzzle.onnx.builder import FIXING, Tensor, asText
from puzzle.onnx.rules import WIRING, knownClass, whyRefused
from puzzle.ops.op import Op, Spec
from puzzle.plan.dry import DryTrace
from puzzle.plan.trace import NO_SEQUEL, Array, Sequel

# Takes a layer, its path and its input, and returns a name for its output, or a list of names.
Visit = Callable[[m.Module, str, Any], Any]


def leaves(nest: Any) -> list[Any]:
    return [leaf for item in nest for leaf in leaves(item)] if isinstance(nest, list) else [nest]


def mapLeaves(function: Callable[[Any], Any], nest: Any) -> Any:
    return [mapLeaves(function, item) for item in nest] if isinstance(nest, list) else function(nest)


def located(module: m.Module, path: str) -> str:
    return asText(f"{type(module).__name__} at '{path}'") if path else f"{type(module).__name__} (the net itself)"


def refusals(module: m.Module, path: str = "") -> Iterator[str]:
    """A sentence for each module that cannot be exported."""
    if (reason := whyRefused(module)) is not None:
        yield f"{located(module, path)} {reason}"
    for name, child in module._parts() if knownClass(module) is not None else ():
        yield from refusals(child, f"{path}.{name}" if path else name)


class Walk(DryTrace):
    """One pass over a net that has no `refusals`. Its tensors have a shape for each of `batches`.

    The containers' `forward` gives the wiring. Each layer is taken as a whole, since the rules are for layers.
    """

    def __init__(self, batches: Sequence[int], visit: Visit) -> None:
        super().__init__(forBackward=False)
        self.watched = Everything()
        self._batches, self._visit, self._refusal = batches, visit, ""
        self._tensors: dict[int, Tensor] = {}  # By slot.
        self._pooled: dict[int, Tensor] = {}

    def through(self, net: m.Module, data: Any) -> Any:
        self._paths = {id(module): path for path, module in partsIn(net)}
        return self._asTensors(captureDry(net, self._asStandIns(data), self))

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        raise ExportError(f"it applies {type(op).__name__}, for which there is no ONNX rule")

    def run(self, sequel: Sequel = NO_SEQUEL) -> NoReturn:
        raise ExportError("its forward reads values, so no one graph does what it does")

    def runWhole(self, module: m.Module, data: Any) -> Any:
        path = self._paths.get(id(module), type(module).__name__)
        try:
            if id(module) not in self._paths and (reason := whyRefused(module)):  # A `forward` may call any module.
                raise ExportError(f"it {reason}")
            if not isinstance(module, Container):
                return self._asStandIns(self._layer(module, self._asTensors(data), path))
            (knownClass(module) or Container).checkDataShape(module, shapesOf(data))
            return type(module)._ownForward(module, data)
        except MemoryError:
            raise
        except Exception as error:  # The containers around it will restate it, but it is the first that counts.
            self._refusal = self._refusal or f"cannot export {located(module, path)}: {_cause(module, error)}"
            raise ExportError(self._refusal) from None

    def _asStandIns(self, tensors: Any) -> Any:
        def standIn(tensor: Tensor) -> Array:
            array = Array(self, Spec(tensor.shape, np.dtype(tensor.dtype)))  # type: ignore[arg-type]
            self._tensors[array.slot] = tensor
            return array

        return mapLeaves(standIn, tensors)

    def _asTensors(self, arrays: Any) -> Any:
        return mapArrays(lambda array: self._tensors[array.slot], arrays)

    def _layer(self, module: m.Module, data: Any, path: str) -> Any:
        if isinstance(data, list) and not module._takesLists:
            raise ExportError(f"expected one array, got a list of {len(data)}")
        if isinstance(module, WeightedModule):
            module._requireVariables()
        shapes = self._outputShapes(module, data)
        if isinstance(module, WIRING):
            return _routed(module, data)
        if isinstance(module, m.MaxPool2D):
            self._pooled[id(module)] = data

        names = self._visit(module, path, data)
        if isinstance(shapes[0], list):
            return [Tensor(name, own) for name, own in zip(names, zip(*shapes, strict=True), strict=True)]
        return Tensor(names, tuple(shapes))

    def _outputShapes(self, module: m.Module, data: Any) -> list[Any]:
        shapes, failures = [], []
        for index, batch in enumerate(self._batches):
            try:
                shapes.append(self._outputShape(module, _shapesAt(data, index), index))
            except ModuleError as error:
                failures.append((batch, _cause(module, error)))
        if not failures:
            return shapes
        batch, cause = failures[0]
        if shapes:
            raise ExportError(f"it ties the net to certain batch sizes (with {batch}: {cause}); {FIXING}")
        raise ExportError(
            f"with a batch of {batch}, {cause}; if the net takes only another, {FIXING}" if len(failures) > 1 else cause
        )

    def _outputShape(self, module: m.Module, shape: Any, index: int) -> Any:
        if not isinstance(module, m.MaxUnpool2D):
            return module.dataShapeFrom(shape)
        # Its own `dataShapeFrom` would answer from the pool's last real pass.
        if (source := self._pooled.get(id(module.maxpool2d))) is None:
            raise ExportError("its MaxPool2D must run before it, in the net that is exported")
        pooled = module.maxpool2d.dataShapeFrom(source.shapes[index])
        module._expect(shape == pooled, f"{pooled}, like the output of its pool", shape)
        return source.shapes[index]


def _routed(module: m.Module, data: Any) -> Any:
    if isinstance(module, m.Replicate):
        return [data] * module.times
    if isinstance(module, m.Select):
        return data[module.index]
    return leaves(data) if isinstance(module, m.ToList) else data


def _shapesAt(data: Any, index: int) -> Any:
    return mapLeaves(lambda tensor: tensor.shapes[index], data)


def _cause(module: m.Module, error: Exception) -> str:
    return asText(str(error).removeprefix(f"{module}: "))
