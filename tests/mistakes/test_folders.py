"""An image folder that does not suit the net says so."""

import numpy as np
import pytest

from puzzle import modules as m
from puzzle.cost import CrossEntropy
from puzzle.datasets import ImageFolder
from puzzle.handlers import Calculator, Validator
from tests.helpers import chain
from tests.mistakes.support import toldOnce, trainerOf

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def root(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2), "white").save(tmp_path / name / "white.png")
    return tmp_path


@pytest.mark.parametrize("wrap", [lambda net: net, chain, lambda net: net[:1]])
def test_a_folder_that_normalises_otherwise_than_the_net_expects_is_told(wrap, root, caplog):
    net = chain(m.GlobalAvgPool())
    net.setAttr("mean", np.full(3, 0.5)), net.setAttr("std", np.full(3, 0.5))
    calculator = Calculator(wrap(net))
    assert calculator.calcFromHost(ImageFolder(root, 2, mean=0.5, std=0.5)) == pytest.approx(1)
    assert not caplog.messages
    calculator.calcFromHost(ImageFolder(root, 2))

    assert toldOnce(caplog, "mean=(0.5, 0.5, 0.5)", "ImageFolder")


def test_a_validation_folder_that_normalises_otherwise_is_told(root, caplog):
    trainer = trainerOf(chain(m.GlobalAvgPool(), m.Linear(3, 3)), cost=CrossEntropy())
    trainer.fit(ImageFolder(root, 2, mean=0.5), validation=ImageFolder(root, 2))

    assert toldOnce(caplog, "validation folder", "mean=(0.5, 0.5, 0.5)")


def test_a_checkpoint_of_other_pictures_or_another_normalisation_is_told(root, caplog):
    def fit(**options):
        trainer = trainerOf(chain(m.GlobalAvgPool(), m.Linear(3, 3)), cost=CrossEntropy())
        trainer.fit(ImageFolder(root, 2, **options), checkpoint=root / ".run.hdf")

    fit(), fit(mean=0.5)
    assert toldOnce(caplog, "other data")
    Image.new("RGB", (90, 90)).save(root / "a/white.png")
    fit()
    assert toldOnce(caplog, "other data")


def test_a_folder_that_numbers_the_classes_otherwise_than_in_training_is_told(root, caplog):
    trainerOf(net := chain(m.GlobalAvgPool(), m.Linear(3, 3)), cost=CrossEntropy()).train(ImageFolder(root, 2))
    (root / "b/white.png").unlink(), (root / "b").rmdir()
    Calculator(net).calcFromHost(ImageFolder(root, 2))
    assert not caplog.messages
    Validator(net, CrossEntropy()).validate(ImageFolder(root, 2))

    assert toldOnce(caplog, "class 1 was 'b'", "classes=")
