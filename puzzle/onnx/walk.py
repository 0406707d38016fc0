"""Following tensors through a net by their shapes alone, so that nothing in it runs or changes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from puzzle import modules as m
from puzzle.containers import Graph, Parallel, Sequential
from puzzle.errors import ExportError, ModuleError
from puzzle.modules.weighted import WeightedModule
from puzzle.onnx.builder import FIXING, Tensor, asText
from puzzle.onnx.rules import WIRING, knownClass, whyRefused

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
    if knownClass(module) is not None:
        for child, inner in _children(module, path):
            yield from refusals(child, inner)


class Walk:
    """One pass over a net that has no `refusals`. Its tensors have a shape for each of `batches`."""

    def __init__(self, batches: Sequence[int], visit: Visit) -> None:
        self._batches, self._visit = batches, visit
        self._pooled: dict[int, Tensor] = {}

    def through(self, module: m.Module, data: Any, path: str = "") -> Any:
        children = _children(module, path)

        def run(position: int, given: Any) -> Any:
            child, inner = children[position]
            return self.through(child, given, inner)

        try:
            if isinstance(module, Sequential):
                for position in range(len(children)):
                    data = run(position, data)
                return data
            if isinstance(module, Parallel | Graph):
                module.checkDataShape(_shapesAt(data, 0))
            if isinstance(module, Parallel):
                return [run(position, item) for position, item in enumerate(data)]
            if isinstance(module, Graph):
                return module._forward(data, run, lambda item: isinstance(item, list))
        except ModuleError as error:
            raise ExportError(f"cannot export {located(module, path)}: {_cause(module, error)}") from None

        try:
            return self._layer(module, data, path)
        except (ExportError, ModuleError) as error:
            raise ExportError(f"cannot export {located(module, path)}: {_cause(module, error)}") from None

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


def _children(module: m.Module, path: str) -> list[tuple[m.Module, str]]:
    """In the order that they run, with their paths."""
    if not isinstance(module, Sequential | Parallel | Graph):
        return []
    keys = {id(child): key for key, child in module.modules.items()}
    if isinstance(module, Graph):  # With `nodesOnly`, its modules are not among its children.
        named = [(node.module, keys.get(id(node.module), str(node.name))) for node, _ in module._steps]
    else:
        named = [(child, keys[id(child)]) for child in module.graph]
    return [(child, f"{path}.{key}" if path else key) for child, key in named]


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
