"""Exporting a net, and comparing ONNX Runtime's answers with its own."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

import puzzle
from puzzle.core.nesting import mapArrays, shapesOf
from tests.helpers import flat
from tests.modules.cases import draw

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}


def exported(net, shape, **options):
    """The model, once the checker has inferred its shapes and found them to be the declared ones."""
    with tempfile.TemporaryDirectory() as folder:
        puzzle.onnx.export(net, shape, path := Path(folder, "net.onnx"), **options)
        model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return model


def started(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def answers(runtime, data):
    pairs = zip(runtime.get_inputs(), flat(data), strict=True)
    return runtime.run(None, {declared.name: array.astype(TYPES[declared.type]) for declared, array in pairs})


def assertAgrees(net, model, *batches, tolerance=1e-4):
    net.evalMode()
    runtime = started(model)
    for data in batches:
        for got, wanted, output in zip(answers(runtime, data), flat(net(data)), model.graph.output, strict=True):
            assert got.shape == wanted.shape
            sizes = zip(dimensions(output), got.shape, strict=True)
            assert all(isinstance(declared, str) or declared == size for declared, size in sizes)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def assertExports(net, shape, sizes=(1, 2, 5)):
    """Export with the batch where `shape` has None, and compare at several sizes."""
    rng = np.random.default_rng(0)
    model = exported(shaken(net, rng), shape)
    assertAgrees(net, model, *(draw(withBatch(shape, size), rng) for size in sizes))
    return model


def shaken(net, rng):
    """Biases of zero, scales of one and fresh statistics would hide a missing term."""
    for var in net.getVarTable():
        var.data.set(var.data.get() + rng.normal(0, 0.2, var.data.shape))
    for _, module in net._walk():
        if "var" in module.attrs:
            module.mean.set(rng.normal(0, 0.3, module.mean.shape))
            module.var.set(rng.uniform(0.5, 2, module.var.shape))
    return net


def withBatch(shape, size):
    return [withBatch(item, size) for item in shape] if isinstance(shape, list) else tuple(n or size for n in shape)


def resampled(data, size, axis, rng):
    """Another number of the same samples."""
    return mapArrays(lambda array: array.take(rng.integers(array.shape[axis], size=size), axis), data)


def exportedFor(net, data, **options):
    return exported(net, shapesOf(data), **options)


def dimensions(value):
    return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]


def operators(model):
    return [node.op_type for node in model.graph.node]
