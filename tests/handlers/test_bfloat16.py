import pickle

import numpy as np
import pytest

import puzzle
from puzzle.backends import cpu
from puzzle.core import settings
from puzzle.cost import CrossEntropy
from puzzle.datasets import loadDigits
from puzzle.errors import HandlerError
from puzzle.handlers import Calculator, Trainer, Validator
from puzzle.modules import Activation, Conv2D, Flatten, Linear, MaxPool2D, relu
from puzzle.optimizers import Adam
from puzzle.training import precision
from tests.helpers import chain
from tests.kernels.support import needBfloat16

pytestmark = pytest.mark.cpuOnly

images, labels = loadDigits()


@pytest.fixture
def processor(monkeypatch):
    """Call it with the obstacle that the processor shall have."""
    precision._hasBfloat16.cache_clear()
    yield lambda obstacle: monkeypatch.setattr(cpu, "bfloat16Obstacle", lambda: obstacle)
    precision._hasBfloat16.cache_clear()


@pytest.fixture
def capable(processor):
    needBfloat16()
    processor(None)


def newTrainer(mixedPrecision):
    puzzle.seed(1)
    net = chain(Conv2D(1, 16, 3, pad=1), Activation(relu), MaxPool2D(), Flatten(), Linear(256, 10))
    (optimizer := Adam(0.01)).setupOn(net)
    return Trainer(net, CrossEntropy(), optimizer, batchsize=32, mixedPrecision=mixedPrecision)


def weightsAfter(mixedPrecision):
    (trainer := newTrainer(mixedPrecision)).train(images[:192], labels[:192])
    return trainer.module[-1].W.get()


def test_a_net_learns_the_digits_and_stays_float32(capable):
    trainer = newTrainer("bfloat16")
    history = trainer.fit(images[300:], labels[300:], epochs=6, validation=(images[:300], labels[:300]))
    assert history["valAccuracy"][-1] > 0.94
    assert (trainer.module[-1].W.dtype, trainer.lossScale) == (np.float32, 1)


def test_replayed_steps_round_as_plain_ones_do(capable, monkeypatch):
    replayed = weightsAfter("bfloat16")
    assert 0 < np.median(np.abs(replayed - weightsAfter(False))) < 1e-3
    monkeypatch.setattr(settings, "replay", False)
    np.testing.assert_array_equal(replayed, weightsAfter("bfloat16"))


def test_inference_rounds_only_in_the_calls_that_ask(capable):
    net, data = newTrainer(False).module, images[:128]
    exact = net.predict(data, 32)
    rough = net.predict(data, 32, mixedPrecision="bfloat16")
    assert 0 < np.abs(rough - exact).max() < 0.02 * np.abs(exact).max()
    np.testing.assert_array_equal(net.predict(data, 32), exact)
    calculator = pickle.loads(pickle.dumps(Calculator(net, batchsize=32, mixedPrecision="bfloat16")))
    np.testing.assert_array_equal(calculator.calcFromHost(data), rough)
    validator = Validator(net, CrossEntropy(), batchsize=32, mixedPrecision="bfloat16")
    assert validator.validate(data, rough.argmax(axis=1)) == 0


def test_a_processor_without_it_is_named_once_and_runs_in_float32(processor, caplog):
    needBfloat16()
    processor("it is too old")
    for _ in range(2):
        np.testing.assert_array_equal(weightsAfter("bfloat16"), weightsAfter(False))
    assert caplog.messages == ['mixedPrecision="bfloat16": running in float32, because it is too old']


def test_resuming_in_another_precision_is_told(capable, tmp_path, caplog):
    newTrainer(False).fit(images[:64], labels[:64], checkpoint=tmp_path / "run.hdf")
    newTrainer("bfloat16").fit(images[:64], labels[:64], epochs=2, checkpoint=tmp_path / "run.hdf")
    assert "other precision" in caplog.text


def test_other_names_are_refused():
    with pytest.raises(HandlerError, match=r"'bf16', but it takes False or \"bfloat16\", or \"float16\""):
        newTrainer("bf16")
    with pytest.raises(HandlerError, match="for float16, call the net's calcMode"):
        Calculator(Linear(2, 2), mixedPrecision=True)
