"""Small ONNX files, from the package's own text format."""

import numpy as np
import onnx
import onnx.parser


def model(text, opset=17, **arrays):
    """Each of the arrays is an initializer. Floats become float32."""
    made = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> net {text}')
    for name, array in arrays.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return made


def written(made, folder, **options):
    onnx.save(made, path := folder / "net.onnx", **options)
    return path
