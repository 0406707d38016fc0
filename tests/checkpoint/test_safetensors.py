import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.checkpoint import CheckpointError, loadSafetensors, saveSafetensors
from puzzle.models import loadLeNet
from tests.helpers import chain, normal, stateOf

files = pytest.importorskip("safetensors.numpy")


def tiedNet():
    net = chain(m.Linear(3, 3, name="é a"), chain(m.BatchNorm(3), m.Linear(3, 3), name="rest"))
    net["rest"][1].setVar("W", net[0].getVar("W"))
    return net


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_weights_statistics_and_counters_come_back(dtype, tmp_path, rng):
    net, twin, path = tiedNet(), tiedNet(), tmp_path / "net.safetensors"
    for each in (net, twin):
        each.calcMode(dtype)
    net(normal(rng, 5, 3))
    saveSafetensors(net, path)
    loadSafetensors(twin, path)

    stored = files.load_file(path)
    assert stateOf(twin) == stateOf(net)
    assert (stored["é a.W"].tobytes(), "rest.1.W" in stored) == (net[0].W.get().tobytes(), False)


def test_a_model_takes_such_a_file(tmp_path):
    saveSafetensors(net := loadLeNet(None), tmp_path / "lenet.safetensors")

    assert stateOf(loadLeNet(tmp_path / "lenet.safetensors")) == stateOf(net)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"rest.1.b": None}, r"it lacks 'rest\.1\.b'"),
        ({"other": np.ones(1)}, "no place for 'other'"),
        ({"rest.1.b": np.ones(4)}, r"is float64 \(4,\), but must be float32 \(3,\)"),
        ({"rest.1.b": np.ones(3, np.int8)}, "is int8"),
        ({"rest.1.b": np.full(3, 1e300)}, "too large for float32"),
        ({"rest.0.numOfProps": np.array(2**63, np.uint64)}, "values that int64 cannot hold"),
        ({"rest.0.numOfProps": np.array(-1)}, "must be at least 0, got -1"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(edit, message, tmp_path):
    saveSafetensors(tiedNet(), path := tmp_path / "net.safetensors")
    files.save_file({key: x for key, x in (files.load_file(path) | edit).items() if x is not None}, path)
    before = stateOf(net := tiedNet())

    with pytest.raises(CheckpointError, match=message):
        loadSafetensors(net, path)
    assert stateOf(net) == before


def test_bad_paths_and_other_files_are_named(tmp_path):
    (net := tiedNet()).save(tmp_path / "net.hdf")

    with pytest.raises(CheckpointError, match=r"net\.hdf': it is damaged, or not a safetensors file"):
        loadSafetensors(net, tmp_path / "net.hdf")
    with pytest.raises(CheckpointError, match="No such file"):
        loadSafetensors(net, tmp_path / "no/such.safetensors")
    with pytest.raises(CheckpointError, match="not a regular file"):
        saveSafetensors(net, tmp_path)


def test_the_two_formats_are_not_taken_for_each_other(tmp_path):
    net, path = puzzle.modules.Linear(2, 2), tmp_path / "net.safetensors"
    with pytest.raises(CheckpointError, match="call saveSafetensors"):
        net.save(path)

    saveSafetensors(net, path)
    with pytest.raises(CheckpointError, match="call loadSafetensors"):
        puzzle.load(path)
