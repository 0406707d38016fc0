import numpy as np
import onnxruntime
import pytest

import puzzle
from puzzle.containers import Model
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.modules import Linear
from puzzle.optimizers import Adam
from tests.helpers import assertClose

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path():
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


class FirstTokenClassifier(Model):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, Linear(384, 2)

    def forward(self, ids, mask, kinds):
        return self.head(self.encoder(ids, mask, kinds)[:, 0])


def padded(ids, rng):
    mask = (np.arange(ids.shape[1]) < rng.integers(4, ids.shape[1] + 1, (len(ids), 1))).astype(np.int64)
    return [ids * mask, mask, np.zeros_like(ids)]


def test_minilm_gives_what_onnx_runtime_does(path, rng):
    net, session = puzzle.onnx.load(path), onnxruntime.InferenceSession(path)

    for shape in ((3, 17), (1, 40)):
        inputs = padded(rng.integers(1000, 30000, shape), rng)
        assertClose(net.predict(inputs), session.run(None, dict(zip(net.inputNames, inputs, strict=True)))[0], 1e-4)
    assert net.numOfParams() == 22_565_376  # The encoder of the checkpoint, without its pooler.


def test_minilm_is_tuned_saved_and_exported(path, rng, tmp_path):
    labels = rng.integers(0, 2, 160)
    ids = np.where(labels[:, None], rng.integers(2000, 2010, (160, 8)), rng.integers(2010, 2020, (160, 8)))
    inputs, net = padded(np.insert(ids, 0, 101, 1), rng), FirstTokenClassifier(puzzle.onnx.load(path))
    before = {name: var.data.get() for name, var in net.encoder.vars.items()}
    optimizer = Adam(alpha=1e-4)
    optimizer.setupOn(net)

    Trainer(net, CrossEntropy(), optimizer, batchsize=8).train([x[:128] for x in inputs], labels[:128])

    held = [x[128:] for x in inputs]
    scores = net.predict(held)
    assert (scores.argmax(1) == labels[128:]).mean() > 0.9
    assert all((var.data.get() != before[name]).any() for name, var in net.encoder.vars.items())
    np.testing.assert_array_equal(puzzle.load(net.save()).predict(held), scores)
    puzzle.onnx.export(net, [("n", "t")] * 3, tmp_path / "tuned.onnx", inputTypes=[int] * 3)
    feeds = {f"input{n}": x for n, x in enumerate(held)}
    assertClose(onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, feeds)[0], scores, 1e-4)
