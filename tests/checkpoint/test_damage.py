"""One flipped bit in a file is an error, or changes nothing."""

import io

import h5py
import numpy as np
import pytest

import puzzle
from puzzle.cost import MSE
from puzzle.errors import CheckpointError
from puzzle.handlers import Trainer
from puzzle.modules import BatchNorm, Linear
from puzzle.optimizers import Adam
from tests.checkpoint.nets import small
from tests.helpers import chain, stateOf


def flipped(image, place, bit=0):
    damaged = bytearray(image)
    damaged[place] ^= 1 << bit
    return bytes(damaged)


def flipsInArrays(image):
    with h5py.File(io.BytesIO(image)) as file:
        keys = []
        file.visit(keys.append)
        arrays = [file[key] for key in keys if getattr(file[key], "shape", ()) and file[key].size]
        chunks = {array.name: array.id.get_chunk_info(0) for array in arrays}
    return {key: flipped(image, chunk.byte_offset + chunk.size // 3) for key, chunk in chunks.items()}


@pytest.mark.parametrize("compress", [None, "lzf", "gzip"])
def test_a_flip_in_weights_or_statistics_changes_nothing(compress):
    net, flips = small(), flipsInArrays(small().save(compress=compress))
    before = stateOf(net)
    for image in flips.values():
        with pytest.raises(CheckpointError, match="is damaged"):
            net.load(image)

    assert {"/params/0", "/attrs/.1.mean"} <= flips.keys()
    assert stateOf(net) == before


def test_a_flip_in_any_array_of_a_run_is_refused(tmp_path):
    def fit():
        (optimizer := Adam()).setupOn(net := Linear(2, 1))
        Trainer(net, MSE(), optimizer).fit(np.eye(2), np.ones((2, 1)), epochs=1, checkpoint=path)

    path = tmp_path / "run.hdf"
    fit()
    flips = flipsInArrays(path.read_bytes())
    for image in flips.values():
        path.write_bytes(image)
        with pytest.raises(CheckpointError, match="is damaged"):
            fit()

    assert {key.split("/")[1] for key in flips} == {"params", "optimizer.states", "run"}


@pytest.mark.parametrize("own", [False, True])
def test_a_flip_in_a_lone_number_is_refused(own):
    (optimizer := Adam(0.123)).setupOn(small())
    with h5py.File(stream := io.BytesIO(), "w") as file:
        optimizer.save(file)
    image = stream.getvalue() if own else optimizer.save()

    with pytest.raises(CheckpointError):
        optimizer.load(flipped(image, image.index(np.float64(0.123).tobytes()) + 6))


def test_a_flip_in_the_blueprint_is_refused():
    image = chain(BatchNorm(2, epsilon=0.125)).save(compress=None)

    with pytest.raises(CheckpointError, match="'blueprint' is damaged"):
        puzzle.load(flipped(image, image.index(b"0.125") + 2, bit=1))


def test_no_flip_in_names_shapes_or_types_gives_other_weights():
    net, twin = Linear(2, 2), Linear(2, 2)
    image = net.save(compress=None, withBlueprint=False)
    for place in np.flatnonzero(np.frombuffer(image, np.uint8))[::5]:
        try:
            twin.load(flipped(image, place, place % 8))
        except CheckpointError:
            continue
        assert stateOf(twin) == stateOf(net)


def test_weights_may_still_be_edited_in_place():
    with h5py.File(stream := io.BytesIO(Linear(1, 1).save(compress=None)), "r+") as file:
        file["params/0"][...] = 7

    assert puzzle.load(stream.getvalue()).W.get() == 7


@pytest.mark.parametrize("shape", [(1, 600_001), (3, 300_000), (701, 701)])
def test_chunks_waste_next_to_no_room(shape):
    net = Linear(*shape, useBias=False)
    image = net.save(compress=None)

    assert len(image) < 1.01 * net.W.nbytes
    assert stateOf(puzzle.load(image)) == stateOf(net)
