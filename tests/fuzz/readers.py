"""The checkpoint readers as the sandbox runs them. One that refuses a file must have changed nothing."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np

import puzzle
from puzzle.checkpoint import CheckpointError, build, loadSafetensors
from puzzle.optimizers import Adam
from tests.checkpoint.nets import small, step, tagger
from tests.helpers import stateOf


def taggedNet():
    puzzle.seed(0)
    (net := tagger()).setAttr("epoch", 3)
    return net


def trained(useGlobalState=False):
    puzzle.seed(0)
    net, optimizer = small(), Adam()
    optimizer.setupOn(net, useGlobalState=useGlobalState)
    step(net, optimizer, np.eye(2), np.ones((2, 3)))
    return optimizer


@contextlib.contextmanager
def allOrNothing(state):
    before = state()
    try:
        yield
    except CheckpointError:
        assert state() == before
        raise


def rebuild(image):
    puzzle.load(image)


def fillNet(image):
    net = tagger()
    with allOrNothing(lambda: stateOf(net)):
        net.load(image)


def fillOptimizer(image):
    (optimizer := Adam()).setupOn(small())

    def state():
        arrays = [array for state in optimizer._states.public.values() for array in state.values()]
        return repr(optimizer.getAttrDict()), [np.array(array).tobytes() for array in arrays]

    with allOrNothing(state):
        optimizer.load(image)


def fillFromSafetensors(content):
    net = small()
    with tempfile.TemporaryDirectory() as folder, allOrNothing(lambda: stateOf(net)):
        (path := Path(folder, "net.safetensors")).write_bytes(content)
        loadSafetensors(net, path)


def buildFrom(text):
    build(json.loads(text))


def readWithoutPuzzle(image):
    """All of the file through h5py alone, which tells a fault of the HDF5 library from one of ours."""
    with contextlib.suppress(Exception), h5py.File(io.BytesIO(image)) as file:
        keys = []
        with contextlib.suppress(Exception):
            file.visit(keys.append)
        for key in keys:
            with contextlib.suppress(Exception):
                file[key][()]
