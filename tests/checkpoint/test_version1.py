import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import puzzle
from puzzle.containers import Sequential
from puzzle.core.array import GPUArray
from puzzle.optimizers import Adam
from tests.checkpoint.nets import HERE, contentsOf, outputsOf, step, tagger, tiesOf

FOLDER = HERE / "version1"
OPTIONS = {"z": (1, [2.5]), "a": {3: slice(1, None)}, "rest": ..., "type": np.float16, "mask": np.eye(2, dtype=bool)}


@puzzle.register("version1.halve")
def halve(x):
    return x / 2


class Gate(Sequential):
    def __init__(self, body, function, weights, **options):
        super().__init__()
        self.append(body)
        self.body, self.function, self.weights, self.options = body, function, weights, options


@pytest.fixture(scope="module")
def arrays():
    with np.load(FOLDER / "tagger.npz") as file:
        return dict(file)


@pytest.fixture(params=["rebuilt", "filled"])
def net(request):
    if request.param == "rebuilt":
        return puzzle.load(FOLDER / "tagger.hdf")
    net = tagger()
    net.load(FOLDER / "tagger.hdf")
    return net


def test_the_net_still_loads(net, arrays):
    assert_allclose(*outputsOf(net, arrays["input"]), arrays["output"], rtol=0, atol=1e-5)
    assert tiesOf(net) == [["head.twins.one.W", "head.twins.other.W"]]
    assert net.getByName("words").getVocabulary() == {"a": 0, "猫": 1, "thé": 2}
    assert net.getByName("norm").numOfProps == 3
    assert (net.getAttr("epoch"), net.getAttr("note")) == (7, "déjà vu")
    assert net["head"].getAttr("val.losses").tolist() == [0.5, 0.25]


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize("saved", ["local", "global"])
def test_training_still_goes_on(net, arrays, saved, useGlobalState):
    optimizer = Adam()
    optimizer.setupOn(net, useGlobalState)
    optimizer.load(FOLDER / f"tagger.{saved}.hdf")
    step(net, optimizer, arrays["input"], arrays["target"])

    assert (optimizer.t, optimizer.alpha, optimizer.beta1) == (4, 0.01, 0.8)
    # The step moves the output by 0.4. This net's batch norm multiplies rounding, in which machines differ, by 200.
    assert_allclose(*outputsOf(net, arrays["input"]), arrays["outputAfterStep"], rtol=0, atol=3e-3)


def test_what_we_write_is_still_version_1(net):
    now, then = contentsOf(net.save()), contentsOf((FOLDER / "tagger.hdf").read_bytes())

    assert now.keys() == then.keys()
    assert_equal(now, then | {"blueprint": now["blueprint"]})  # Classes may gain arguments.


def test_tagged_arguments_still_mean_the_same():
    gate = puzzle.load(FOLDER / "arguments.hdf")

    assert (gate.body, gate.function, repr(gate.options)) == (gate[0], halve, repr(OPTIONS))
    assert (type(gate.weights), gate.weights.get().tolist()) == (GPUArray, [1, 2])
