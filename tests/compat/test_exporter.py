"""ONNXExporter."""

import numpy as np
import onnx
import onnxruntime
import pytest

from puzzle import modules as m
from puzzle.containers import Graph
from puzzle.errors import ExportError
from tests.compat.support import installed
from tests.helpers import assertClose, chain, flat, normal, side

with installed():
    from PuzzleLib.Converter.ONNX.Exporter import ONNXExporter


def run(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def namesOf(values):
    return [value.name for value in values]


def classifier():
    block = chain(m.Conv2D(2, 3, 3, name="conv"), m.BatchNorm2D(3, name="bn"), m.AvgPool2D(3, 1, 1), name="block")
    return chain(block, m.MulAddConst(2, 1), m.Flatten(), m.Linear(12, 4, name="fc"), m.SoftMax(), name="net")


def test_each_export_writes_and_returns_its_own_net(rng, tmp_path):
    exporter, net, x = ONNXExporter(), classifier(), normal(rng, 5, 2, 4, 4)
    exporter.export(chain(m.Linear(1, 1), name="first"), (1, 1), tmp_path)
    model = exporter.export(net, x.shape, str(tmp_path))

    assert model == onnx.load(tmp_path / "net.onnx")
    assert (model.graph.name, namesOf(model.graph.input), namesOf(model.graph.output)) == ("net", ["data_0"], ["net.4"])
    assert all(name.startswith("net.") for name in namesOf(model.graph.initializer))
    assertClose(run(model, {"data_0": x})[0], net.predict(x))


def test_the_weights_may_be_left_as_inputs(rng, tmp_path):
    net, x = classifier(), normal(rng, 5, 2, 4, 4)
    weights = ONNXExporter().export(net, x.shape, tmp_path).graph.initializer
    model = ONNXExporter(exportWeights=False).export(net, x.shape, tmp_path)
    feed = {w.name: onnx.numpy_helper.to_array(w) for w in weights if w.name in namesOf(model.graph.input)}

    paths = "block.conv.W block.conv.b block.bn.scale block.bn.bias block.bn.mean block.bn.var fc.W fc.b"
    assert sorted(namesOf(model.graph.input)) == sorted(["data_0", *(f"net.{path}" for path in paths.split())])
    assert not model.graph.initializer
    assertClose(run(model, feed | {"data_0": x})[0], net.predict(x))


def test_each_output_is_named_for_the_module_that_made_it(rng, tmp_path):
    first = m.Linear(4, 2, name="in").node()
    graph = Graph(first, [m.Activation("relu", name="a").node(first), m.Dropout(name="b").node(first)], name="g")
    net, x = side(m.Split(1, (1, 3), name="cut"), graph, name="net"), [normal(rng, 3, 4), normal(rng, 3, 4)]
    model = ONNXExporter().export(net, [(3, 4), (3, 4)], tmp_path)

    assert namesOf(model.graph.output) == ["net.cut_0", "net.cut_1", "net.g.a", "net.g.b"]
    assertClose(np.hstack(run(model, {"data_0": x[0], "data_1": x[1]})), np.hstack(flat(net.predict(x))))


def test_a_net_that_does_not_take_the_shape_writes_nothing(tmp_path):
    with pytest.raises(ExportError, match=r"block\.conv"):
        ONNXExporter().export(classifier(), (1, 3, 4, 4), tmp_path)
    assert not list(tmp_path.iterdir())
