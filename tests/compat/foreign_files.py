"""Files of Caffe, as the protobuf library writes them, and of MXNet."""

import functools
import struct

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "number name type", with a star if it is repeated. Some are there only to be skipped.
MESSAGES = {
    "Shape": "1 dim int64*",
    "Blob": """1 num int32, 2 channels int32, 3 height int32, 4 width int32, 5 data float*, 6 diff float*,
        7 shape Shape, 8 double_data double*""",
    "Product": "1 num_output uint32, 6 transpose bool",
    "Layer": """1 name string, 2 type string, 3 bottom string*, 5 loss_weight float*, 7 blobs Blob*,
        117 inner_product_param Product""",
    "Oldest": "1 name string, 2 type string, 50 blobs Blob*",
    "Old": "1 layer Oldest, 4 name string, 5 type int32, 6 blobs Blob*",
    "Net": "1 name string, 2 layers Old*, 4 input_dim int32*, 100 layer Layer*",
}


@functools.cache
def caffeClass(name, packed=True):
    kinds, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    for message, fields in MESSAGES.items():
        added = file.message_type.add(name=message)
        for number, key, kind in map(str.split, fields.split(",")):
            label, kind = kinds.LABEL_REPEATED if "*" in kind else kinds.LABEL_OPTIONAL, kind.rstrip("*")
            field = added.field.add(name=key, number=int(number), label=label)
            if kind in MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
                field.options.packed = packed and label == kinds.LABEL_REPEATED and kind != "string"
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def blob(values, field="data"):
    return {"shape": {"dim": list(np.shape(values))}, field: np.ravel(values).tolist()}


def oldBlob(values):
    sizes = (1,) * (4 - values.ndim) + values.shape
    return dict(zip(["num", "channels", "height", "width"], sizes, strict=True), data=values.ravel().tolist())


def layer(name, kind, *arrays):
    return {"name": name, "type": kind, "blobs": list(map(blob, arrays))}


def mxnetBytes(arrays, magic=None, storage=0):
    content = struct.pack("<3Q", 0x112, 0, len(arrays))
    for array in arrays.values():
        if magic is not None:
            content += struct.pack("<I", magic) + struct.pack("<i", storage) * (magic != 0xF993FAC8)
        flag = ["float32", "float64", "float16", "uint8", "int32"].index(array.dtype.name)
        content += struct.pack(f"<I{array.ndim}{'I' if magic is None else 'q'}3i", array.ndim, *array.shape, 2, 1, flag)
        content += array.tobytes()
    keys = [struct.pack("<Q", len(key.encode())) + key.encode() for key in arrays]
    return content + struct.pack("<Q", len(arrays)) + b"".join(keys)


def symbolsOf(**kinds):
    return {"nodes": [{"op": op, "name": name, "inputs": []} for name, op in kinds.items()]}
