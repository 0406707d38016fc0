"""The checkpoint of a run, with one of its own keys damaged: it resumes, or is refused with nothing changed."""

import functools
import io
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.errors import CheckpointError
from tests.checkpoint.nets import edited
from tests.fuzz.harness import fuzz
from tests.fuzz.test_checkpoints import ARRAYS, NUMBERS, altered
from tests.handlers.long_run import data, trainerOf
from tests.helpers import stateOf

ODD_VALUES = [-1, 0, 1, 625, 2**32, 2**62, np.inf, np.nan]


def fit(trainer, path):
    with np.errstate(all="ignore"):  # A rate that was damaged may be a valid one that diverges.
        trainer.fit(*data(24), 2, keepBest=True, schedule="cosine", checkpoint=path)


@functools.cache
def midway():
    with tempfile.TemporaryDirectory() as folder:
        fit(trainerOf(onBatchFinish=lambda x: x.optimizer.t == 4 and x.stop()), path := Path(folder, "run.hdf"))
        return path.read_bytes()


def resume(image):
    before = stateOf((trainer := trainerOf(2)).module)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "run.hdf")).write_bytes(image)
        try:
            fit(trainer, path)
        except CheckpointError:
            assert (stateOf(trainer.module), path.read_bytes()) == (before, image)
            raise


def damaged(random):
    with h5py.File(io.BytesIO(midway())) as file:
        file["run"].visit((keys := []).append)
        key = "run/" + random.choice([key for key in keys if hasattr(file["run"][key], "shape")])
        values = np.array(file[key])
    if random.random() < 0.3:
        values = random.choice(ARRAYS)
    elif key in ("run/settings", "run/algorithms"):
        values = np.frombuffer(altered(values.tobytes(), random, NUMBERS).encode(), np.uint8)
    elif key == "run/best":
        values = values[: random.randrange(len(values))]
    elif values.size:
        with np.errstate(all="ignore"):
            place = random.choice([random.randrange(values.size), -1, -2 % values.size])
            values.flat[place] = np.array(random.choice(ODD_VALUES)).astype(values.dtype)
    return edited(midway(), {key: values})


@pytest.mark.parametrize("examples", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_damage_to_the_state_of_a_run(examples, sandbox):
    assert sandbox.run(resume, midway()) is None

    @fuzz(examples)
    @given(st.randoms(use_true_random=True))
    def check(random):
        sandbox.run(resume, damaged(random))

    check()
