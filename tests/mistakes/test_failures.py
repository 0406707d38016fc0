"""An overflow is called by its name, and neither it nor a lack of memory or of a terminal breaks the trainer."""

import io
import sys

import numpy as np
import pytest

from puzzle import modules as m
from puzzle.errors import DivergenceError, PuzzleError
from puzzle.gpuarray import empty
from puzzle.handlers import Calculator
from tests.helpers import chain, gain, side, tensor
from tests.mistakes.support import ONE, ZERO, toldOnce, trainerOf


@pytest.mark.parametrize("form", [np.array, tensor])
@pytest.mark.parametrize(("weight", "x"), [(1, 1e5), (300, 300), (1e5, 1)])
def test_an_overflow_of_float16_is_named_with_its_limit(weight, x, form):
    with pytest.raises(DivergenceError, match=r"float16.*65504") as caught:
        trainerOf(gain(weight), mixedPrecision=True).fit(form([[x]]), ZERO)

    assert weight > 300 or "lower rate" not in str(caught.value)


@pytest.mark.parametrize(("weight", "x"), [(1, 1e39), (1e30, 1e30)])
def test_an_overflow_of_float32_is_named_too(weight, x):
    with pytest.raises(DivergenceError, match=r"float32.*3.4028e\+38"), np.errstate(all="ignore"):
        trainerOf(gain(weight)).fit(x * ONE, ZERO)


@pytest.mark.cpuOnly
@pytest.mark.parametrize(("weight", "x"), [(1, 1e5), (300, 300)])
def test_an_epoch_of_train_that_overflows_is_told(weight, x, caplog):
    trainer = trainerOf(gain(weight), mixedPrecision=True)
    trainer.train(x * ONE, ZERO), trainer.train(x * ONE, ZERO)

    assert toldOnce(caplog, "float16", "65504")


@pytest.mark.cpuOnly
def test_other_overflows_of_float16_are_told(caplog):
    trainerOf(gain(1), mixedPrecision=True).fit(ONE, 3e5 * ONE, 2)
    assert toldOnce(caplog, "no weight has changed", "65504")

    (net := gain(300)).calcMode(np.float16)
    Calculator(net).calc(300 * ONE)
    assert toldOnce(caplog, "float16", "65504")


def closed():
    (stream := io.StringIO()).close()
    return stream


@pytest.mark.parametrize("progress", [None, True])
@pytest.mark.parametrize("stream", [lambda: None, closed])
def test_fit_trains_without_a_terminal(stream, progress, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream()), patch.setattr(sys, "stdout", stream())
        trainerOf(net := gain(1)).fit(ONE, ZERO, progress=progress)

    assert float(net.W) == pytest.approx(0.9)


class Greedy(m.Identity):
    def updateData(self, data):
        self.data = empty(2**57) if len(data) > 1 else data


class GreedyBackward(m.Identity):
    def updateGrad(self, grad):
        self.grad = empty(2**57) if len(grad) > 1 else grad


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("layer", [Greedy, GreedyBackward])
def test_running_out_of_memory_is_a_memory_error_and_a_smaller_batch_then_trains(layer, fuse):
    net = chain(gain(1), m.Replicate(1), side(chain(layer())), m.Select(0))
    trainer, batch = trainerOf(net, fuse=fuse), (np.ones((2, 1)), np.zeros((2, 1)))
    with pytest.raises(MemoryError, match="Greedy") as caught:
        trainer.train(*batch)
    trainer.batchsize = 1
    trainer.train(*batch)

    assert not isinstance(caught.value, PuzzleError)
    assert float(net[0].W) == pytest.approx(0.81)


@pytest.mark.parametrize("run", [lambda net, x: net(x), lambda net, x: Calculator(net).calc(x)])
def test_so_it_is_without_training(run):
    with pytest.raises(MemoryError):
        run(chain(Greedy()), np.ones((2, 1)))
