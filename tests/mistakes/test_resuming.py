"""A run says when its checkpoint is of other data, and the program's changed settings win or are reported."""

import h5py
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from puzzle import modules as m
from puzzle.cost import Abs, KLDivergence
from puzzle.gpuarray import to_gpu
from tests.helpers import chain, gain
from tests.mistakes.support import toldOnce, trainerOf

ONES = np.ones((4, 1))


@pytest.fixture
def fit(tmp_path):
    def run(epochs, trainer=None, data=ONES, labels=ONES, **options):
        trainer = trainer or trainerOf(gain(0))
        trainer.fit(data, labels, epochs, checkpoint=tmp_path / "run.hdf", **options)
        return trainer

    return run


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"data": -ONES}, "other data"),
        ({"labels": 2 * ONES}, "other labels"),
        ({"data": ONES[:2], "labels": ONES[:2]}, "other labels"),
        ({"validation": (ONES, -ONES)}, "other validation data"),
        ({"higherIsBetter": True}, "other higherIsBetter"),
    ],
)
@pytest.mark.parametrize("epochs", [2, 3])
def test_a_checkpoint_of_other_circumstances_is_told(change, word, epochs, fit, caplog):
    fit(2, validation=(ONES, ONES))
    fit(epochs, **{"validation": (ONES, ONES)} | change)

    assert toldOnce(caplog, word, "delete")


def test_another_cost_is_told(fit, caplog):
    fit(1), fit(2, trainerOf(gain(0), cost=Abs()))

    assert toldOnce(caplog, "other cost")
    fit(3, trainerOf(gain(0), cost=KLDivergence())), caplog.clear()
    fit(4, trainerOf(gain(0), cost=KLDivergence(normTarget=True)))
    assert toldOnce(caplog, "other cost")


def test_a_finished_run_says_that_it_takes_no_step_with_what_is_new(fit, tmp_path, caplog):
    fit(1), fit(1)
    assert not caplog.messages
    fit(1, trainerOf(gain(0), 0.5))
    assert toldOnce(caplog, "had finished", "new settings")

    (tmp_path / "run.hdf").unlink()
    fit(1, data=[(ONES, ONES)], labels=None), fit(1, data=[(-ONES, ONES)], labels=None)
    assert toldOnce(caplog, "had finished", "cannot be compared")


def test_data_on_disk_or_on_the_device_is_known_by_its_values(fit, tmp_path, caplog):
    fit(1), fit(2, data=to_gpu(ONES.astype(np.float32)), labels=ONES.astype(np.int8))
    with h5py.File(tmp_path / "data.hdf", "w") as file:
        assert float(fit(3, data=file.create_dataset("same", data=ONES)).module.W) == approx(0.271)
        assert not caplog.messages
        fit(4, data=file.create_dataset("other", data=-ONES))

    assert toldOnce(caplog, "other data")


def test_a_new_rate_wins_and_so_does_going_back(fit):
    for epochs, rate in enumerate([0.1, 0.001, 0.001, 0.1], 1):
        history = fit(epochs, trainerOf(gain(0), rate)).history

    assert history["learnRate"] == [0.1, 0.001, 0.001, 0.1]


def halve(trainer):
    trainer.optimizer.learnRate /= 2
    trainer.module[1].p /= 2


@pytest.mark.parametrize("isOneProcess", [False, True])
def test_what_callbacks_have_changed_stands_until_the_program_changes_it(isOneProcess, fit):
    def build(rate=0.1):
        return trainerOf(chain(gain(0), m.Dropout(0.4)), rate)

    trainer = fit(1, build(), callbacks=halve)
    fit(2, trainer if isOneProcess else build(), callbacks=halve)
    fit(3, build(), callbacks=halve)
    trainer = fit(4, build(0.2))

    assert (trainer.history["learnRate"], trainer.module[1].p) == ([0.1, 0.05, 0.025, 0.2], 0.05)


def test_a_rate_that_is_changed_between_two_calls_wins(fit):
    trainer = fit(1)
    trainer.optimizer.learnRate = 0.01

    assert fit(2, trainer).history["learnRate"] == [0.1, 0.01]


def test_a_layer_that_the_program_has_thawed_or_slowed_follows_the_program(fit):
    fit(1, trainerOf(chain(gain(1).freeze(), gain(0))))
    net = chain(gain(1), gain(0))
    net[1].getVar("W").learnRate = 0
    fit(2, trainerOf(net))

    assert [float(layer.W) for layer in net] == approx([1.009, 0.1])


def test_a_file_that_cannot_tell_who_changed_a_rate_reports_that_its_own_stands(fit, tmp_path, caplog):
    fit(1)
    with h5py.File(tmp_path / "run.hdf", "a") as file:
        del file["run/choices"]

    assert fit(2, trainerOf(gain(0), 0.001)).history["learnRate"] == [0.1, 0.1]
    assert toldOnce(caplog, "learnRate is 0.1")


def test_keeping_the_best_of_a_run_that_did_not_is_done_or_told(fit, tmp_path, caplog):
    worse = {"validation": (ONES, -ONES)}
    fit(1, **worse)
    assert float(fit(2, keepBest=True, **worse).module.W) == approx(0.1)

    (tmp_path / "run.hdf").unlink()
    fit(2, **worse), fit(3, keepBest=True, **worse)
    assert toldOnce(caplog, "without keepBest")
