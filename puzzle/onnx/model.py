"""Turning a finished graph into ONNX's protocol buffer."""

from typing import Any

import numpy as np

from puzzle.errors import ExportError
from puzzle.onnx.builder import Builder, Operator, Tensor
from puzzle.onnx.formulas import Column
from puzzle.onnx.pruning import pruned

# The first opset with LayerNormalization, and the IR version of its time: a later one only shuts out older runtimes.
OPSET, IR_VERSION = 17, 8
SIZE_LIMIT = 2**31 - 1


def assemble(onnx: Any, graph: Builder, name: str, outputs: dict[str, Tensor]) -> Any:
    """A ModelProto, with what the outputs need and nothing else."""
    helper = onnx.helper

    def typeCode(dtype: type) -> int:
        return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def node(operator: Operator) -> Any:
        attributes = {key: typeCode(x) if isinstance(x, type) else x for key, x in operator.attributes.items()}
        return helper.make_node(operator.kind, operator.inputs, operator.outputs, operator.outputs[0], **attributes)

    def declared(name: str, tensor: Tensor) -> Any:
        return helper.make_tensor_value_info(name, typeCode(tensor.dtype), _dimensions(name, tensor, graph.axes))

    operators, needed = pruned(_withOutputs(graph.operators, outputs), outputs)
    constants = {key: array for key, array in graph.constants.items() if key in needed}
    ends = [declared(x.name, x) for x in graph.inputs], [declared(key, x) for key, x in outputs.items()]
    model = helper.make_model(
        helper.make_graph([node(operator) for operator in operators], name, *ends),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="puzzle",
    )

    # Protobuf cannot even measure a message beyond its limit. 128 bytes are more than a tensor's header.
    size = model.ByteSize() + sum(array.nbytes + len(key.encode()) + 128 for key, array in constants.items())
    if size > SIZE_LIMIT:
        raise ExportError(
            f"the model would take {size / 2**30:.2f} GiB in float32, but an ONNX file holds less than 2 GiB; "
            "export the net in parts, such as net[:k] and net[k:]"
        )
    for key, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    return model


def _withOutputs(operators: list[Operator], outputs: dict[str, Tensor]) -> list[Operator]:
    """Values take their outputs' names. An input, or a value that is several outputs, goes through an Identity."""
    computed = {name for operator in operators for name in operator.outputs}
    names = {tensor.name: name for name, tensor in outputs.items() if tensor.name in computed}
    copies = [Operator("Identity", [x.name], [name], {}) for name, x in outputs.items() if names.get(x.name) != name]
    return [
        Operator(kind, [names.get(x, x) for x in given], [names.get(x, x) for x in made], attributes)
        for kind, given, made, attributes in operators + copies
    ]


def _dimensions(name: str, tensor: Tensor, axes: dict[str, Column]) -> list[int | str]:
    names = {sizes: axis for axis, sizes in axes.items()}
    return [
        sizes[0] if len(set(sizes)) == 1 else names.get(sizes, f"{name}_axis{axis}")
        for axis, sizes in enumerate(zip(*tensor.shapes, strict=True))
    ]
