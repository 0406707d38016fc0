import contextlib
import itertools
import multiprocessing
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import puzzle
from puzzle import modules as m
from puzzle.datasets import ImageFolder
from puzzle.errors import CheckpointError, HandlerError
from puzzle.gpuarray import RandomGenerator
from puzzle.kernels.conv import ConvAlgo
from puzzle.optimizers import AdamW, MomentumSGD
from tests.handlers import long_run
from tests.handlers.long_run import data, outcomeOf, trainerOf
from tests.handlers.test_streams import inMemoryFile, smallWindows
from tests.helpers import stateOf
from tests.systems import INTERRUPTED, STOP_SIGNAL, windowsLacks

ROOT = Path(__file__).parents[2]


class Crash(Exception):
    pass


def crashAfter(batches):
    counter = itertools.count(1)

    def callback(trainer):
        if next(counter) == batches:
            raise Crash

    return callback


def straightAndResumed(path, fit, batches, make=trainerOf):
    """The second process starts from another seed, so all that it has in common with the first is in the file."""
    fit(straight := make(), None)
    with pytest.raises(Crash):
        fit(make(onBatchFinish=crashAfter(batches)), path)
    fit(resumed := make(seed=2), path)
    return outcomeOf(straight), outcomeOf(resumed)


@settings(max_examples=15)
@given(st.integers(1, 15), st.sampled_from([None, 1, 2, 5]), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_resumed_run_ends_bit_for_bit_as_a_straight_one(tmp_path_factory, batches, every, accumulate, mixed, onDisk):
    def fit(trainer, path):
        options = {"schedule": "cosine", "accumulate": accumulate, "keepBest": True, "validation": data(10)}
        trainer.fit(x, y, 3, **options, checkpoint=path, checkpointEvery=path and every)

    x, y = data(37)
    with inMemoryFile() as file, smallWindows(9000, 1500):
        x = file.create_dataset("x", data=x) if onDisk else x
        path = tmp_path_factory.mktemp("run") / "new folder" / "run.hdf"
        straight, resumed = straightAndResumed(path, fit, batches, lambda **x: trainerOf(mixedPrecision=mixed, **x))

    assert resumed == straight


def test_augmentation_and_generators_of_ones_own_go_on_where_they_were(tmp_path, rng):
    def make(**options):
        def drift(trainer):
            trainer.optimizer.learnRate *= 1 + (np.random.normal() + random.gauss(0, 1)) / 100
            crash(trainer)

        crash = options.pop("onBatchFinish", lambda trainer: None)
        random.seed(seed := options.get("seed", 1))
        trainer = trainerOf(onBatchFinish=drift, batchsize=4, **options)
        trainer.module[5].rng = RandomGenerator(seed)
        trainer.module.insert(m.Conv2D(3, 2, 1), 0)
        trainer.pictures = ImageFolder(tmp_path / "pictures", 8, smallestCrop=0.5, flip=True, seed=seed)
        return trainer

    def fit(trainer, path):
        trainer.fit(trainer.pictures, epochs=3, checkpoint=path, checkpointEvery=path and 1)

    for number in range(16):
        (folder := tmp_path / "pictures" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(folder / f"{number}.png")

    straight, resumed = straightAndResumed(tmp_path / "run.hdf", fit, 6, make)
    assert resumed == straight


def test_an_iterable_resumes_at_the_start_of_its_epoch(tmp_path, caplog):
    def batches():
        x, y = data(40)
        return [(x[rows], y[rows]) for rows in np.random.permutation(40).reshape(5, 8)]

    def fit(trainer, path):
        trainer.fit(batches, epochs=3, checkpoint=path, checkpointEvery=path and 1)

    straight, resumed = straightAndResumed(tmp_path / "run.hdf", fit, 8)

    assert resumed == straight
    assert "saved between epochs only" in caplog.text


def test_what_callbacks_changed_and_the_chosen_algorithms_are_kept(tmp_path):
    def change(trainer):
        trainer.module[1].freeze()
        trainer.module[6].vars["W"].learnRate, trainer.module[6].vars["W"].wc = 0.5, 0.25
        trainer.optimizer.learnRate = 0.003

    first = trainerOf()
    first.module[0].fwdAlgo, first.module[0].bwdFilterAlgo = ConvAlgo.winogradStaged, ConvAlgo.winograd
    first.fit(*data(), callbacks=change, checkpoint=tmp_path / "run.hdf")
    (second := trainerOf()).module.optimizeForShape((8, 2, 8, 8))
    second.fit(*data(), checkpoint=tmp_path / "run.hdf")
    conv, norm, var = second.module[0], second.module[1], second.module[6].vars["W"]

    assert (conv.fwdAlgo, conv.bwdDataAlgo, conv.bwdFilterAlgo) == ("winogradStaged", None, "winograd")
    assert (norm.frozen, norm.vars["scale"].frozen, conv.frozen) == (True, True, False)
    assert (var.learnRate, var.wc, second.optimizer.learnRate) == (0.5, 0.25, 0.003)


def test_a_finished_run_takes_no_step_until_it_gets_more_epochs(tmp_path):
    def run(epochs, path, **options):
        steps = []
        trainer = trainerOf(onBatchFinish=steps.append)
        trainer.fit(*data(16), epochs, data(20), keepBest=True, checkpoint=path and tmp_path / path, **options)
        return len(steps), outcomeOf(trainer)

    assert run(2, "a")[1] == run(2, None)[1]
    assert run(2, "a") == (0, run(2, None)[1])
    assert run(4, "a") == (4, run(4, None)[1])

    impatient = {"patience": 1, "monitor": "loss", "higherIsBetter": True}
    steps, outcome = run(50, "b", **impatient)
    assert steps < 100
    assert run(50, "b", **impatient) == (0, outcome)


@pytest.mark.parametrize(("accumulate", "iterable"), [(1, False), (2, False), (1, True)])
def test_stop_in_mid_epoch_is_a_pause(accumulate, iterable, tmp_path):
    def fit(trainer, path=None):
        given = [lambda: iter([data(8)] * 13)] if iterable else data()
        trainer.fit(*given, epochs=2, accumulate=accumulate, checkpoint=path)
        return outcomeOf(trainer)

    paused = trainerOf(
        onBatchFinish=lambda trainer: trainer.history.epochs and trainer.currBatch == 3 and trainer.stop()
    )
    fit(paused, tmp_path / "run.hdf")

    assert paused.currBatch == 2 + accumulate
    assert fit(trainerOf(2), tmp_path / "run.hdf") == fit(trainerOf())


@pytest.mark.parametrize("batches", [14, 17])
def test_a_batch_size_that_a_callback_has_changed_is_kept(batches, tmp_path):
    def fit(trainer, path):
        options = {"checkpoint": path, "checkpointEvery": path and 3}
        trainer.fit(*data(), 3, callbacks=lambda x: setattr(x, "batchsize", 2 * x.batchsize), **options)

    straight, resumed = straightAndResumed(tmp_path / "run.hdf", fit, batches)
    assert resumed == straight


def test_another_split_of_the_data_is_noticed(tmp_path, caplog):
    (x, y), path = data(), tmp_path / "run.hdf"
    trainerOf(onBatchFinish=lambda trainer: trainer.stop()).fit(x, y, checkpoint=path)
    with pytest.raises(CheckpointError, match=r"call puzzle\.seed before any random split"):
        trainerOf().fit(x[::-1], y[::-1], checkpoint=path)

    trainerOf().fit(x, y, checkpoint=path)
    assert not caplog.text
    trainerOf().fit(x[::-1], y[::-1], 2, checkpoint=path)
    assert "goes on with other labels" in caplog.text


def test_the_file_is_also_the_checkpoint_of_the_net(tmp_path):
    (trainer := trainerOf()).fit(*data(), checkpoint=tmp_path / "run.hdf")

    assert stateOf(puzzle.load(tmp_path / "run.hdf")) == stateOf(trainer.module)


def wider():
    trainer = trainerOf()
    trainer.module.append(m.Linear(3, 3))
    return trainer


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: trainerOf(batchsize=4), {}, "has batchsize=8, and this one 4"),
        (lambda: trainerOf(optimizer=MomentumSGD()), {}, "has optimizer='Adam'"),
        (lambda: trainerOf(optimizer=AdamW()), {}, "has optimizer='Adam'"),
        (lambda: trainerOf(mixedPrecision=True), {}, "has mixedPrecision=False"),
        (trainerOf, {"validation": data(9)}, "has columns="),
        (trainerOf, {"random": False}, "has random=True"),
        (wider, {}, "of another net"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(make, options, message, tmp_path):
    with pytest.raises(Crash):
        trainerOf(onBatchFinish=crashAfter(5)).fit(
            *data(), checkpoint=(path := tmp_path / "run.hdf"), checkpointEvery=2
        )
    trainer = make()
    before = stateOf(trainer.module), path.read_bytes()

    with pytest.raises(CheckpointError, match=f"run.hdf.*{message}"):
        trainer.fit(*data(), checkpoint=path, **options)
    assert (stateOf(trainer.module), path.read_bytes(), trainer.optimizer.t) == (*before, 0)


def test_a_file_of_another_kind_is_not_overwritten(tmp_path):
    (trainer := trainerOf()).module.save(tmp_path / "net.hdf")
    (tmp_path / "notes.txt").write_text("mine")
    trainerOf(2).fit(*data(), checkpoint=tmp_path / "run.hdf")
    with h5py.File(tmp_path / "run.hdf", "r+") as file:
        del file["optimizer.states"][next(iter(file["optimizer.states"]))]
    before = stateOf(trainer.module), {path: path.read_bytes() for path in tmp_path.iterdir()}

    for name, message in [
        ("net.hdf", "not the checkpoint of a run"),
        ("notes.txt", "not HDF5"),
        ("run.hdf", "no state"),
    ]:
        with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
            trainer.fit(*data(), checkpoint=tmp_path / name)
    assert (stateOf(trainer.module), {path: path.read_bytes() for path in tmp_path.iterdir()}) == before


def test_bad_options_are_named_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    for options, error, message in [
        ({"checkpoint": True}, HandlerError, "must be a path"),
        ({"checkpointEvery": 3}, HandlerError, "needs a path"),
        ({"checkpoint": tmp_path / "a", "checkpointEvery": 0}, HandlerError, "at least 1"),
        ({"checkpoint": tmp_path / "a", "keepBest": tmp_path / "a"}, HandlerError, "a file each"),
        ({"checkpoint": tmp_path}, CheckpointError, "regular file"),
        ({"checkpoint": tmp_path / "file" / "run.hdf"}, CheckpointError, "cannot save"),
    ]:
        with pytest.raises(error, match=message):
            (trainer := trainerOf()).fit(*data(), **options)
        assert trainer.optimizer.t == 0


def test_a_full_disk_raises_and_keeps_the_last_checkpoint(tmp_path):
    resource = pytest.importorskip("resource", reason="Windows lacks a limit on the size of files")
    limits, path, kept = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / "run.hdf", []

    def fillTheDisk(trainer):
        if trainer.optimizer.t == 10:
            kept.append(path.read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    (straight := trainerOf()).fit(*data())
    try:
        with pytest.raises(CheckpointError, match=r"cannot save .*run\.hdf.*too large"):
            trainerOf(onBatchFinish=fillTheDisk).fit(*data(), checkpoint=path, checkpointEvery=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (list(tmp_path.iterdir()), [path.read_bytes()]) == ([path], kept)
    (resumed := trainerOf(2)).fit(*data(), checkpoint=path)
    assert outcomeOf(resumed) == outcomeOf(straight)


@contextlib.contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, earlier)


def test_a_signal_in_validation_saves_and_then_reaches_the_programs_own_handler(tmp_path):
    def fit(trainer, path=None, interrupts=False):
        def spread(scores, labels):
            if interrupts and not trainer.module.train:
                signal.raise_signal(signal.SIGTERM)
            return scores.std()

        trainer.fit(*data(), 2, data(30), metrics=[spread], checkpoint=path)
        return outcomeOf(trainer)

    seen, steps = [], []
    with handling(signal.SIGTERM, lambda number, frame: seen.append(number)), pytest.raises(SystemExit, match="143"):
        fit(trainerOf(), tmp_path / "run.hdf", interrupts=True)

    assert fit(trainerOf(2, onBatchFinish=steps.append), tmp_path / "run.hdf") == fit(trainerOf())
    assert (seen, len(steps)) == ([signal.SIGTERM], 13)


def test_a_signal_waits_for_the_validation_of_an_iterables_epoch(tmp_path):
    def spread(scores, labels):
        if not trainer.module.train:
            signal.raise_signal(signal.SIGINT)
        return 0

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        (trainer := trainerOf()).fit([data(8)], None, 5, [data(8)], metrics=[spread], checkpoint=tmp_path / "run.hdf")
    with h5py.File(tmp_path / "run.hdf") as file:
        assert file["run/history"].shape[1] == 1


@pytest.mark.cpuOnly
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@windowsLacks("fork")
def test_a_forked_child_can_still_be_terminated(tmp_path):
    def startAndEnd(trainer):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])).start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    codes = []
    trainerOf().fit(*data(8), 3, callbacks=startAndEnd, checkpoint=tmp_path / "run.hdf")
    assert codes == [-signal.SIGTERM] * 3


def test_a_second_ctrl_c_does_not_wait(tmp_path, monkeypatch):
    def insist(trainer):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the callback went on")

    monkeypatch.setattr("puzzle.training.interrupts.SAME_REQUEST_SECONDS", -1)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainerOf(onBatchFinish=insist).fit(*data(), checkpoint=tmp_path / "run.hdf")


@pytest.mark.cpuOnly
def test_a_run_in_another_thread_is_saved_too(tmp_path):
    thread = threading.Thread(target=lambda: trainerOf().fit(*data(), 2, checkpoint=tmp_path / "run.hdf"))
    thread.start()
    thread.join()

    assert trainerOf().fit(*data(), checkpoint=tmp_path / "run.hdf").epochs == 2


def start(*arguments):
    command = [sys.executable, "-m", "tests.handlers.long_run", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    *steps, digest = start(tmp_path_factory.mktemp("straight") / "run.hdf").communicate()[0].split()
    assert len(steps) == long_run.STEPS
    return digest


@pytest.mark.cpuOnly
@pytest.mark.parametrize(("name", "status"), [("SIGINT", INTERRUPTED), (STOP_SIGNAL.name, 128 + STOP_SIGNAL)])
def test_a_signal_loses_no_step(name, status, digest, tmp_path):
    interrupted = start(tmp_path / "run.hdf", 17, name)
    before, after = interrupted.communicate()[0].split(), start(tmp_path / "run.hdf").communicate()[0].split()

    assert (interrupted.returncode, before[-1], after[0], after[-1]) == (status, "17", "18", digest)


@pytest.mark.cpuOnly
def test_twenty_kills_change_nothing_and_repeat_few_steps(digest, tmp_path):
    moments, reached, repeats = random.Random(0), 0, []
    for _ in range(20):
        process = start(tmp_path / "run.hdf")
        lines = [process.stdout.readline() for _ in range(moments.randint(1, 5))]
        time.sleep(moments.uniform(0, 0.004))  # Into a step, or into a save.
        process.kill()
        lines += process.stdout.readlines()
        process.communicate()
        if steps := [int(line) for line in lines if 0 < len(line) < 10]:
            repeats.append(reached + 1 - steps[0])
            reached = steps[-1]

    assert start(tmp_path / "run.hdf").communicate()[0].split()[-1] == digest
    assert (len(repeats) >= 10, 0 < max(repeats) <= long_run.EVERY) == (True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.hdf"]
