"""The files that a release wrote must load, and mean what they meant to it."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import puzzle
from puzzle import optimizers
from puzzle.checkpoint import loadSafetensors
from tests.released import FROZEN
from tests.released.saved.nets import AS_SAFETENSORS, NETS
from tests.released.saved.observing import evaluation, stateOf, stored, trainingPass
from tests.released.saved.training import HYPERPARAMETERS, STEPS, classifier, fit, regressor, takeSteps

# Of an array's largest value. Kernels and CPUs differ by their order of summing, which comes to a few millionths.
TOLERANCE = 1e-4


@pytest.fixture(params=["puzzle.load", "net.load"])
def load(request):
    def fill(path, build):
        net = build()
        net.load(path)
        return net

    return fill if request.param == "net.load" else lambda path, _: puzzle.load(path)


def assertAllNear(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert np.shape(actual[key]) == values.shape, key
        atol = TOLERANCE * max(abs(values).max(), 0.1)
        assert_allclose(actual[key], values, rtol=0, atol=atol, equal_nan=False, err_msg=key)


def ofNet(name, prefix):
    return stored(FROZEN / f"nets/{name}.npz", prefix)


@pytest.mark.parametrize("name", NETS)
def test_a_net_has_its_weights_ties_statistics_and_attributes(name, load):
    net = load(FROZEN / f"nets/{name}.hdf", NETS[name])

    assert_equal(stateOf(net), ofNet(name, "state"))
    assert net.getAttr("epoch") == 7


def test_an_embedder_has_its_words(load):
    net = load(FROZEN / "nets/sentences.hdf", NETS["sentences"])

    assert net["words"].getVocabulary() == {"a": 0, "猫": 1, "thé": 2, "b": 3}


@pytest.mark.usefixtures("eitherPath")
@pytest.mark.parametrize("name", NETS)
def test_a_net_gives_the_same_outputs_and_gradients(name, load):
    net = load(FROZEN / f"nets/{name}.hdf", NETS[name])
    inputs, gradients = (list(ofNet(name, prefix).values()) for prefix in ("inputs", "gradients"))

    assertAllNear(evaluation(net, inputs), ofNet(name, "evaluation"))
    assertAllNear(trainingPass(net, inputs, gradients), ofNet(name, "training"))


@pytest.mark.parametrize("name", AS_SAFETENSORS)
def test_safetensors_fill_a_net(name):
    pytest.importorskip("safetensors")
    net = NETS[name]()

    loadSafetensors(net, FROZEN / f"nets/{name}.safetensors")

    assert_equal(stateOf(net), ofNet(name, "state"))


@pytest.mark.usefixtures("eitherPath")
@pytest.mark.parametrize("loadedAs", ["local", "global"])
@pytest.mark.parametrize("savedAs", ["local", "global"])
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_an_optimizer_takes_the_same_further_steps(name, savedAs, loadedAs, load):
    folder = FROZEN / "optimizers"
    net, optimizer = load(folder / f"{name}.net.hdf", regressor), getattr(optimizers, name)()
    optimizer.setupOn(net, useGlobalState=loadedAs == "global")

    optimizer.load(folder / f"{name}.{savedAs}.hdf")
    takeSteps(net, optimizer, **stored(folder / "expected.npz", "batch"), count=STEPS)

    assert optimizer.t == 2 * STEPS
    assertAllNear(stateOf(net), stored(folder / "expected.npz", f"{name}.{savedAs}"))


@pytest.mark.usefixtures("eitherPath")
@pytest.mark.parametrize("start", ["fresh", "puzzle.load"])
def test_a_run_stopped_in_mid_epoch_ends_as_if_it_had_gone_on(start, tmp_path):
    checkpoint, expected = (
        shutil.copyfile(FROZEN / "run/stopped.hdf", tmp_path / "run.hdf"),
        FROZEN / "run/expected.npz",
    )
    net, batches = classifier() if start == "fresh" else puzzle.load(checkpoint), []

    history, last = fit(net, stored(expected, "samples"), checkpoint, batches.append)

    assert len(batches) == 13  # Of 25 in all.
    assertAllNear(history, stored(expected, "history"))
    assertAllNear(last, stored(expected, "last"))
    assertAllNear(stateOf(net), stored(expected, "best"))
