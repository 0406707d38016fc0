"""What `export` promises about the net, the file and its errors."""

import os
import pickle
import re
import sys

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.errors import ExportError, MissingExtraError
from puzzle.gpuarray import empty
from puzzle.kernels.random import globalRng
from puzzle.onnx import export
from tests.helpers import ROOT, chain, normal, runPython, side, stateOf
from tests.onnx.runtime import assertAgrees, assertExports, exported, operators, shaken, started
from tests.systems import windowsLacks


class Doubler(m.Module):
    def updateData(self, data):
        self.data = data + data


class LoudLinear(m.Linear):
    def updateData(self, data):
        super().updateData(data + data)


class AlwaysDropping(m.Dropout):
    def evalMode(self):
        self.reset()


class Skipping(Sequential):
    def __call__(self, data):
        return data


def patched():
    layer = m.Gelu()
    layer.updateData = lambda data: setattr(layer, "data", data)
    return layer


def noisy():
    return chain(m.Conv2D(2, 3, 3), m.BatchNorm2D(3), m.Dropout(), m.NoiseInjector(), m.Flatten(), m.Linear(12, 2))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Doubler, "Doubler at 'block.odd' has a forward pass in Python"),
        (m.Glue, "Glue at 'block.odd' has a forward pass in Python"),
        (lambda: LoudLinear(3, 3), "LoudLinear at 'block.odd' replaces Linear.updateData"),
        (AlwaysDropping, "AlwaysDropping at 'block.odd' replaces Dropout.evalMode"),
        (Skipping, "Skipping at 'block.odd' replaces Sequential.__call__"),
        (patched, "Gelu at 'block.odd' replaces Gelu.updateData"),
    ],
)
def test_a_forward_pass_of_the_users_own_is_refused_by_class_and_path(build, reason, tmp_path):
    odd = build()
    odd.name = "odd"

    with pytest.raises(ExportError, match=re.escape(reason)):
        export(chain(m.Linear(3, 3), chain(odd, name="block")), (1, 3), tmp_path / "net.onnx")
    assert list(tmp_path.iterdir()) == []


def test_several_refused_modules_are_reported_together():
    with pytest.raises(ExportError, match=r"Doubler at '0'.*Doubler at '4'.*and 2 more$"):
        exported(chain(*(Doubler() for _ in range(7))), (1, 3))


def test_subclasses_that_keep_the_forward_pass_are_exported():
    class Clipped(m.Linear):
        def updateGrad(self, grad):
            self.grad = grad

    class Head(Sequential):
        def __init__(self):
            super().__init__()
            self.extend([Clipped(3, 3), m.Activation("relu")])

    assert operators(assertExports(Head(), (None, 3))) == ["Gemm", "Relu"]


def test_a_net_in_mid_step_and_the_generators_are_left_as_they_were(rng):
    def step(interruption):
        puzzle.seed(1)
        net, draws = noisy(), empty(4, np.uint32)
        output = net(data)
        interruption(net)
        net.backward(output)
        globalRng.fillInteger(draws)
        modes = [module.train for _, module in net._walk()]
        return pickle.dumps((stateOf(net), modes, net.grad.get(), draws.get(), np.random.random()))

    data = normal(rng, 3, 2, 4, 4)
    assert step(lambda net: exported(net, (1, 2, 4, 4))) == step(lambda net: None)


def test_the_model_is_the_same_in_either_mode():
    net = noisy()
    training = exported(net, (1, 2, 4, 4))
    net.evalMode()

    assert training == exported(net, (None, 2, 4, 4))
    assert operators(training) == ["Conv", "BatchNormalization", "Flatten", "Gemm"]


def test_a_net_is_exported_while_another_device_is_current():
    net = chain(m.RNN(3, 4, mode="lstm"), m.BatchNorm(4), m.Linear(4, 2))
    with puzzle.cpu():
        model = exported(net, (5, 1, 3))

    assert model == exported(net, (5, 1, 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-4)])
def test_other_precisions_become_float32(dtype, tolerance, rng):
    net = shaken(noisy(), rng)
    net.calcMode(dtype)

    assertAgrees(net, exported(net, (1, 2, 4, 4)), normal(rng, 3, 2, 4, 4), tolerance=tolerance)


def test_a_cast_to_float16_still_rounds():
    assertExports(chain(m.Cast("float32", "float16"), m.Cast("float16", "float32"), m.Gelu()), (None, 50))


def test_weights_beyond_float32_are_refused():
    net = m.Linear(2, 2)
    net.calcMode(np.float64)
    net.W.fill(1e300)

    with pytest.raises(ExportError, match="too large for float32"):
        exported(net, (1, 2))


def test_a_model_beyond_the_limit_of_protobuf_is_refused(monkeypatch):
    monkeypatch.setattr("puzzle.onnx.model.SIZE_LIMIT", 40_000)

    assert operators(exported(m.Linear(90, 100), (1, 90))) == ["Gemm"]
    with pytest.raises(ExportError, match="holds less than 2 GiB; export the net in parts"):
        exported(m.Linear(100, 100), (1, 100))


def test_names_are_only_text():
    names = ["input", "output", "../слой 字", "a\0b", "a\\x00b", "\udc80", "{0}%s'\"\n"]
    model = assertExports(chain(*(m.Linear(2, 2, name=name) for name in names), name="\udc80 net"), (None, 2))

    assert {"input.W", "../слой 字.W", "\\udc80.W"} <= {tensor.name for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    "shape", [(), 3, "1,3", (1, 0), (-1, 3), (1.0, 3), (True, 3), ("", 3), [(1, 3), 3], np.ones(2)]
)
def test_a_malformed_shape_is_explained(shape):
    with pytest.raises(ExportError, match="an input shape is positive whole numbers"):
        exported(m.Gelu(), shape)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: chain(m.Linear(3, 2, name="fc")), (1, 4), r"Linear at 'fc': expected .*\(N, 3\), got \(1, 4\)"),
        (m.Gelu, [(1, 3), (1, 3)], "expected one array, got a list of 2"),
        (lambda: side(m.Gelu(), m.Gelu()), (1, 3), "expected a list of 2"),
        (lambda: m.Linear(3, 2, empty=True), (1, 3), "empty=True"),
        (lambda: m.BatchNorm(3, empty=True), (1, 3), "empty=True"),
        (lambda: m.MaxUnpool2D(m.MaxPool2D()), (1, 1, 2, 2), "its MaxPool2D must run before it"),
        (lambda: chain(m.Gelu(), m.Embedder(3, 3, 3)), (1, 3), "indices must be an input"),
        (lambda: "net.hdf", (1, 3), "expected a module, got str; puzzle.load"),
    ],
)
def test_a_net_that_could_not_run_is_explained(build, shape, message):
    with pytest.raises(ExportError, match=message):
        exported(build(), shape)


def test_a_fixed_batch_needs_its_size():
    with pytest.raises(ExportError, match="a number for every size"):
        exported(m.Gelu(), (None, 3), fixedBatch=True)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "net.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)

    with pytest.raises(ExportError, match=r"cannot write .*net\.onnx.*No space left"):
        export(m.Gelu(), (1, 3), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_bad_path_is_explained(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "net.onnx", tmp_path, None):
        with pytest.raises(ExportError, match=r"cannot write|expected the path"):
            export(m.Gelu(), (1, 3), path)


@windowsLacks("pipes in the file system")
def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")

    with pytest.raises(ExportError, match="not a regular file"):
        export(m.Gelu(), (1, 3), path)
    assert path.is_fifo()


def test_the_path_may_start_at_home_and_name_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    export(m.Gelu(), (1, 3), "~/models/net.onnx")

    assert (tmp_path / "models" / "net.onnx").is_file()


def test_metadata_reaches_the_runtime():
    metadata = {"classes": '["café", "猫"]', "empty": ""}

    assert started(exported(m.Gelu(), (1, 3), metadata=metadata)).get_modelmeta().custom_metadata_map == metadata


@pytest.mark.parametrize("metadata", [["cat"], {"classes": ["cat"]}, {0: "cat"}, {"name": "\udcff"}])
def test_metadata_that_is_not_text_is_refused(metadata, tmp_path):
    with pytest.raises(ExportError, match="metadata must map text to text"):
        export(m.Gelu(), (1, 3), tmp_path / "net.onnx", metadata=metadata)
    assert not list(tmp_path.iterdir())


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)

    with pytest.raises(MissingExtraError, match=r"pip install .*\[onnx\]"):
        export(m.Gelu(), (1, 3), tmp_path / "net.onnx")


def test_importing_the_toolkit_does_not_import_onnx():
    assert runPython("import sys, puzzle.cli; print('onnx' in sys.modules)").stdout.strip() == "False"


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(block, page)

    np.testing.assert_allclose(page["logits"], page["net"](page["images"]).get(), atol=1e-4)
    np.testing.assert_allclose(page["states"], page["encoder"]([page["tokens"], page["mask"]]).get(), atol=1e-4)
