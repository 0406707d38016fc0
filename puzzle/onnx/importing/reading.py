"""From a file to a `Graph`, with everything checked that can be before the net runs."""

import inspect
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint.limits import Allowance
from puzzle.core.extras import importExtra
from puzzle.errors import CheckpointError
from puzzle.onnx.importing import branches
from puzzle.onnx.importing.graph import Graph
from puzzle.onnx.importing.net import Input
from puzzle.onnx.importing.operators import PARAMETERS, RULES, STANDARD, Node
from puzzle.onnx.pruning import pruned

OLDEST_OPSET, NEWEST_OPSET = 11, 29
LARGEST_FILE = 2**31 - 1  # Protobuf's limit.
MOST_AXES = 64
DOMAINS = ("", "ai.onnx")
TYPES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}
KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"  # PyTorch's note of what an initializer was.


class Reader:
    """Of one file. Its errors are `CheckpointError`s that do not name the file."""

    def __init__(self, path: Path) -> None:
        self._onnx, self._path = importExtra("onnx", "puzzle.onnx.load"), path
        if not path.is_file():
            raise CheckpointError("it is not a file" if path.exists() else "there is no such file")
        if (size := path.stat().st_size) > LARGEST_FILE:
            raise CheckpointError(f"its {size:,} bytes are past the limit of 2 GiB for an ONNX file")
        from google.protobuf.message import DecodeError  # It comes with onnx.

        try:
            self._model = self._onnx.ModelProto.FromString(path.read_bytes())
        except DecodeError as error:
            raise CheckpointError(f"it is damaged, or is not an ONNX file ({error})") from error
        self._opset = max((x.version for x in self._model.opset_import if x.domain in DOMAINS), default=0)
        if not self._model.graph.output or not self._model.opset_import:
            raise CheckpointError("it has no outputs or no opset, so it is cut short or is not an ONNX file")
        self._allowance, self._dataFiles = Allowance.ofFile(size, "bytes"), set[Path]()

    def graph(self, outputs: list[str]) -> Graph:
        """Only what these outputs, or else the file's own, are made of."""
        source = self._model.graph
        outputs = outputs or [value.name for value in source.output]
        branches.inlineBranches(source, self._onnx)
        self._checkWiring(outputs)
        protos, needed = pruned(source.node, outputs, lambda proto: (proto.input, proto.output))
        self._checkOperators(protos)

        arrays = {x.name: self._array(x) for x in source.initializer if x.name in needed}
        stored = {x.name for x in source.initializer}
        inputs = [self._input(x) for x in source.input if x.name not in stored]
        notes = [(x.name, y) for x in (*source.input, *source.value_info) for y in x.metadata_props]
        isWeight = {name: note.value == "PARAMETER" for name, note in notes if note.key == KIND_KEY}
        graph = Graph([], inputs, outputs, arrays, isWeight, self._allowance)
        for proto in protos:
            node = self._node(proto, needed)
            if node.operator == "Constant":
                ((kind, value),) = node.attributes.items()
                arrays[node.outputs[0]] = np.asarray(
                    value, np.float32 if "float" in kind else np.int64 if "int" in kind else None
                )
                if stored:  # Some exporters write even the weights as nodes.
                    isWeight[node.outputs[0]] = False
            else:
                graph.nodes.append(node)
        if any(node.operator == "SplitToSequence" and node.outputs[0] in outputs for node in graph.nodes):
            raise CheckpointError("an output is a sequence, and only tensors are supported")
        return graph

    def _checkWiring(self, outputs: list[str]) -> None:
        source = self._model.graph
        if source.sparse_initializer:
            raise CheckpointError("sparse initializers are not supported")
        known = {x.name for x in (*source.input, *source.initializer)}
        for node in source.node:
            if unknown := [name for name in node.input if name and name not in known]:
                raise CheckpointError(
                    f"a {node.op_type!r:.80} reads {unknown[0]!r:.200}, which nothing before it gives"
                )
            if again := [name for name in node.output if name and name in known]:
                raise CheckpointError(f"it has two values named {again[0]!r:.200}")
            known.update(filter(None, node.output))
        if not all(isinstance(name, str) and name for name in known):
            raise CheckpointError("it is damaged: the name of a value is not text")
        if unknown := [name for name in outputs if name not in known]:
            last = [node.output[0] for node in source.node[-8:] if node.output]
            raise CheckpointError(f"it has no value named {unknown[0]!r:.200}; its last ones are {last}")

    def _checkOperators(self, protos: list[Any]) -> None:
        names = {x.op_type if x.domain in DOMAINS else f"{x.domain}.{x.op_type}" for x in protos}
        names -= {f"{branches.DOMAIN}.{name}" for name in branches.RULES}
        if missing := sorted(map(str, names - {*STANDARD, "Constant"})):
            raise CheckpointError(f"it needs operators that are not supported: {', '.join(missing):.4000}")
        if self._opset > self._onnx.defs.onnx_opset_version():
            raise CheckpointError(f"its opset {self._opset} is newer than the installed onnx package knows")

        def version(name: str, opset: int) -> int:
            return self._onnx.defs.get_schema(name, opset).since_version if self._onnx.defs.has(name, opset) else 0

        inRange = min(max(self._opset, OLDEST_OPSET), NEWEST_OPSET)
        if changed := sorted(name for name in names if version(name, self._opset) != version(name, inRange)):
            fault = f"its opset {self._opset} is outside {OLDEST_OPSET} to {NEWEST_OPSET}"
            cure = "convert it with onnx.version_converter"
            raise CheckpointError(f"{fault}, and has another {', '.join(changed)}; {cure}")

    def _node(self, proto: Any, needed: set[str]) -> Node:
        outputs = [name if name in needed else "" for name in proto.output]
        while proto.op_type != "Split" and not outputs[-1]:
            outputs.pop()
        node = Node(proto.op_type, list(proto.input), outputs, {x.name: self._attribute(x) for x in proto.attribute})
        if proto.domain == branches.DOMAIN:
            return node
        context = self._onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self._onnx.IR_VERSION, {"": self._opset}
        proto.domain = ""
        try:
            if node.operator != "Constant":  # The checker would look for external data in the working folder.
                self._onnx.checker.check_node(proto, context)
                inspect.signature(RULES[node.operator]).bind_partial(*node.inputs, **node.attributes)
            elif len(node.attributes) != 1 or next(iter(node.attributes)).startswith("value_string"):
                raise TypeError("it must have one value, of numbers")
        except (self._onnx.checker.ValidationError, TypeError) as error:
            raise CheckpointError(f"{node} is malformed or not supported: {str(error).splitlines()[0]}") from error
        if node.operator == "Cast":
            node.attributes["to"] = self._typeName(node.attributes["to"], str(node))
        if "opset" in PARAMETERS.get(node.operator, ()):
            node.attributes["opset"] = self._opset
        return node

    def _attribute(self, proto: Any) -> Any:
        value = self._onnx.helper.get_attribute_value(proto)
        if isinstance(value, self._onnx.TensorProto):
            return self._array(value)
        items = [x.decode() if isinstance(x, bytes) else x for x in (value if isinstance(value, list) else [value])]
        if not all(isinstance(item, int | float | str) for item in items):
            raise CheckpointError(f"the attribute {proto.name!r:.80} is of a kind that is not supported")
        return items if isinstance(value, list) else items[0]

    def _typeName(self, code: int, holder: str) -> str:
        isKnown = code in self._onnx.helper.get_all_tensor_dtypes()
        name = self._onnx.helper.tensor_dtype_to_np_dtype(code).name if isKnown else f"number {code}"
        if name not in TYPES:
            raise CheckpointError(f"{holder} has the type {name}, which is not supported")
        return name

    def _input(self, proto: Any) -> Input:
        if not proto.type.HasField("tensor_type"):
            raise CheckpointError(f"its input {proto.name!r:.200} is not a tensor")
        form = proto.type.tensor_type
        sizes = [
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param or "any")
            for x in form.shape.dim
        ]
        return (
            proto.name,
            self._typeName(form.elem_type, f"its input {proto.name!r:.200}"),
            sizes if form.HasField("shape") else None,
        )

    def _array(self, tensor: Any) -> np.ndarray:
        """Nothing is allocated for a size that is only claimed."""
        label, shape = f"the tensor {tensor.name!r:.200}", tuple(tensor.dims)
        self._typeName(tensor.data_type, label)
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise CheckpointError(f"{label} cannot have the shape {shape!r:.200}")
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        isExternal = tensor.data_location == self._onnx.TensorProto.EXTERNAL
        place = self._placeOf(tensor, label, math.prod(shape) * dtype.itemsize) if isExternal else None
        self._allowance.spend(math.prod(filter(None, shape)) * dtype.itemsize, f"{label} of shape {shape}")
        try:
            if place is not None:
                return np.fromfile(place[0], dtype, math.prod(shape), offset=place[1]).reshape(shape)
            array: np.ndarray = self._onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise CheckpointError(f"{label} lacks the data for its shape {shape}: {error}") from error
        return array

    def _placeOf(self, tensor: Any, label: str, length: int) -> tuple[Path, int]:
        """The file and the offset of external data. In a hub's cache both files are links into one other folder."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = Path(entries.get("location", "")), int(entries.get("offset", 0))
        file = Path(os.path.realpath(self._path.parent / location))  # `resolve` raises on a loop of links.
        isBeside = file.is_relative_to(self._path.parent.resolve()) or file.parent == self._path.resolve().parent
        if location.is_absolute() or ".." in location.parts or not isBeside:
            raise CheckpointError(f"{label} has its data in {str(location)!r:.200}, which is outside the file's folder")
        if not file.is_file():
            raise CheckpointError(
                f"{label} has its data in {str(location)!r:.200}, which is missing; keep the two together"
            )
        size = file.stat().st_size
        if int(entries.get("length", length)) != length or not 0 <= offset <= size - length:
            fault = f"{label} needs {length:,} bytes from offset {offset:,} of {location.name!r}, which has {size:,}"
            raise CheckpointError(f"{fault}; that file is cut short, or belongs to another model")
        if file not in self._dataFiles:
            self._dataFiles.add(file)
            self._allowance.left += 4 * size  # Room for the copies that rewriting makes.
        return file, offset
