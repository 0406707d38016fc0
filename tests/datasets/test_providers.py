import multiprocessing
import os
import random

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.cost import MSE
from puzzle.datasets import DatasetError, Generator, Merger, Serial, Transformer
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD
from tests.helpers import gain, runPython

# Python 3.12 warns of any fork by a process with threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Scale(Transformer):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, batch, threadidx):
        data, labels = batch
        data *= self.factor
        return data, labels


def addIndex(batch, threadidx):
    return batch[0] + threadidx, batch[1]


def draw(batch, threadidx):
    return np.array([np.random.random(), random.random()])


def fail(batch, threadidx):
    raise KeyError("no such colour")


def die(batch, threadidx):
    os._exit(1)


def forget(batch, threadidx):
    batch += 1


def ragged(batch, threadidx):
    return np.zeros((1, threadidx + 1))


def chunk(provider, **options):
    provider.prepareData(**options)
    return provider.getData()


def test_serial_wraps_around_with_labels_of_the_right_shape(tmp_path):
    with h5py.File(tmp_path / "data.hdf", "w") as hdf:
        hdf["data"], hdf["labels"] = np.arange(10).reshape(5, 2), np.arange(5, dtype=np.int32)
        serial = Serial(hdf["data"], hdf["labels"])
        for size, rows in ((3, [0, 1, 2]), (3, [3, 4, 0]), (11, [1, 2, 3, 4, 0] * 2 + [1])):
            data, labels = chunk(serial, chunksize=size)

            assert (labels.dtype, labels.tolist()) == (np.int32, rows)
            assert_array_equal(data, hdf["data"][:][rows])


def test_workers_apply_the_transformers_in_turn_to_copies_and_end_with_the_block():
    source, others = np.arange(5), set(multiprocessing.active_children())
    with Serial(source, source, numofthreads=2) as serial:
        serial.addTransformer(Scale(10))
        serial.addTransformer(addIndex)
        data, labels = chunk(serial, chunksize=5)

        assert (data.tolist(), labels.tolist(), source.tolist()) == ([0, 10, 20, 31, 41], *[[0, 1, 2, 3, 4]] * 2)
        assert chunk(serial, chunksize=1)[0].tolist() == [0]
    assert set(multiprocessing.active_children()) <= others


def test_draws_differ_for_each_worker_and_chunk_and_follow_the_seed():
    runs = []
    with Generator(2) as generator:
        generator.addTransformer(draw)
        for seed in (1, 1, 2):
            puzzle.seed(seed)
            runs.append([*chunk(generator), *chunk(generator)])

    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 16


def test_spawned_workers_give_the_same_draws():
    code = """
        import multiprocessing, puzzle
        from tests.datasets.test_providers import chunk, draw
        multiprocessing.set_start_method("spawn")
        puzzle.seed(0)
        with puzzle.datasets.Generator(1) as generator:
            generator.addTransformer(draw)
            print(chunk(generator).tolist())
    """
    with Generator(1) as generator:
        generator.addTransformer(draw)

        assert runPython(code).stdout == f"{chunk(generator).tolist()}\n"


def test_a_merger_mixes_in_proportion_and_each_set_goes_on_where_it_stopped():
    merger = Merger([np.arange(4), np.arange(100, 110)], labelIds=[7, 9])
    data, labels = chunk(merger, ratios=[3, 1], chunksize=8, permutate=False)
    assert (data.tolist(), labels.tolist()) == ([0, 1, 2, 3, 0, 1, 100, 101], [7] * 6 + [9] * 2)

    data, labels = chunk(merger, chunksize=8)
    assert sorted(data) == [0, 1, 2, 3, 102, 103, 104, 105] != data.tolist()
    assert_array_equal(labels, np.where(data < 100, 7, 9).astype(np.int32), strict=True)


def test_random_shares_vary_about_the_ratios():
    merger = Merger([np.zeros(1), np.ones(1), np.full(1, np.nan)])
    counts = [chunk(merger, ratios=[3, 1, 0], chunksize=1000, randomize=True).sum() for _ in range(10)]

    assert len(set(counts)) > 1
    assert np.mean(counts) == pytest.approx(250, abs=20)


def test_batches_cover_the_data_once_in_every_epoch():
    batches = Serial(np.arange(7)).batches(batchsize=2, chunksize=5)

    assert [[batch.tolist() for batch in batches] for _ in range(2)] == [[[0, 1], [2, 3], [4, 5], [6]]] * 2


def test_a_trainer_learns_from_transformed_batches():
    net, optimizer, x = gain(0), SGD(0.2), np.linspace(-1, 1, 32, dtype=np.float32)[:, None]
    optimizer.setupOn(net)
    with Serial(x, 6 * x, numofthreads=2) as serial:
        serial.addTransformer(Scale(2))
        Trainer(net, MSE(), optimizer).fit(serial.batches(batchsize=4, chunksize=16), epochs=5)

    assert net.W.get().item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("transformer", "error", "message"),
    [
        (fail, KeyError, "no such colour"),
        (die, DatasetError, "a worker died"),
        (forget, DatasetError, "must return its batch, got None"),
        (ragged, DatasetError, "cannot be joined along axis 0"),
    ],
)
def test_a_transformers_fault_is_raised_and_the_provider_goes_on(transformer, error, message):
    with Serial(np.arange(4), numofthreads=2) as serial:
        serial.addTransformer(transformer)
        with pytest.raises(error, match=message):
            chunk(serial, chunksize=2)
        serial.transformers = [Transformer()]

        assert chunk(serial, chunksize=2).tolist() == [2, 3]


def test_a_transformer_that_cannot_be_sent_skips_no_samples():
    serial = Serial(np.arange(4))
    serial.addTransformer(lambda batch, threadidx: batch)

    with pytest.raises(DatasetError, match="define it at the top level"):
        serial.prepareData(3)
    assert serial.index == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Serial([1]).getData(), "call prepareData before getData"),
        (lambda: Serial([1], [1, 2]), "a label for each of 1 samples, got 2"),
        (lambda: Serial([1], numofthreads=0), "numofthreads must be an integer of at least 1"),
        (lambda: Serial([1]).prepareData(0), "chunksize must be an integer of at least 1"),
        (lambda: Serial([1]).addTransformer(Scale), "expected a Transformer object or a function"),
        (lambda: Generator().prepareData(), "add a transformer that makes the data"),
        (lambda: Generator().batches(), "how many chunks make an epoch"),
        (lambda: Merger([np.zeros((1, 2)), np.zeros((1, 3))]), r"one shape, got \[\(2,\), \(3,\)\]"),
        (lambda: Merger([[1], [2]], labelIds=[0]), "expected 2 labelIds"),
        (lambda: Merger([[1], [2]]).prepareData([1]), "expected 2 ratios"),
        (lambda: Merger([[1], [2]]).prepareData([1, -1]), "each ratio must be a number of at least 0"),
        (lambda: Merger([[1], [2]]).prepareData([0, 0]), "expected a ratio above 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(DatasetError, match=message):
        call()
