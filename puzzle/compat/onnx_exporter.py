"""`Converter.ONNX`: `puzzle.onnx.export`, with the names that PuzzleLib gives to inputs, outputs and weights."""

import os
import re
from pathlib import Path
from typing import Any

from puzzle.containers import Graph, Parallel, Sequential
from puzzle.core.extras import importExtra
from puzzle.core.nesting import leaves
from puzzle.modules import Module
from puzzle.modules.tracing import shapeTraceOf

CONSTANT = re.compile(r"(.*\.)?constant(_\d+)?")  # What the exporter calls the numbers that are no weights.


class ONNXExporter:
    """`validate` runs ONNX's checker. Without `exportWeights`, the weights are further inputs."""

    def __init__(self, validate: bool = True, exportWeights: bool = True) -> None:
        self.validate, self.exportWeights = validate, exportWeights

    def export(self, net: Module, inshape: Any, savepath: str | os.PathLike[str]) -> Any:
        """Write `<savepath>/<net.name>.onnx` for inputs of exactly this shape, or these, and return its ModelProto."""
        from puzzle.onnx.builder import asText
        from puzzle.onnx.exporter import modelOf, writeModel

        onnx = importExtra("onnx", "ONNXExporter")
        model = modelOf(net, inshape, fixedBatch=True)
        graph, root = model.graph, asText(net.name or "")

        names = {weight.name: f"{root}.{weight.name}" for weight in graph.initializer}
        names |= {given.name: f"data_{number}" for number, given in enumerate(graph.input)}
        names |= zip((made.name for made in graph.output), map(asText, _outputNames(net, inshape)), strict=True)
        _rename(graph, names)
        if not self.exportWeights:
            _takeWeightsOut(onnx, graph)
        if self.validate:
            onnx.checker.check_model(model)
        writeModel(model, Path(savepath, f"{net.name}.onnx"))
        return model


def _outputNames(net: Module, inshape: Any) -> list[str]:
    """The path of the module that makes each. Several from one module are numbered."""
    shapes, paths = shapeTraceOf(net, inshape).shapes, {id(module): path for path, module in net._walk()}
    names = []
    for maker in _lastModules(net):
        path = f"{net.name or ''}.{paths[id(maker)]}" if maker is not net else net.name or "output"
        count = len(leaves(shapes[id(maker)][1]))
        names += [path] if count == 1 else [f"{path}_{number}" for number in range(count)]
    return names


def _lastModules(module: Module) -> list[Module]:
    last: list[Module] = []
    if module._hasStockWiring() and isinstance(module, Sequential | Parallel):
        last = module.graph if isinstance(module, Parallel) else module.graph[-1:]
    elif module._hasStockWiring() and isinstance(module, Graph):
        last = [node.module for node in module.outputs]
    return [inner for child in last for inner in _lastModules(child)] or [module]


def _rename(graph: Any, names: dict[str, str]) -> None:
    for value in (*graph.initializer, *graph.input, *graph.output):
        value.name = names[value.name]
    for node in graph.node:
        for values in node.input, node.output:
            values[:] = [names.get(name, name) for name in values]


def _takeWeightsOut(onnx: Any, graph: Any) -> None:
    for tensor in graph.initializer:
        if CONSTANT.fullmatch(tensor.name):
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.ClearField("initializer")
