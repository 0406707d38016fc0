"""The kinds of data that handlers take."""

import threading
import tracemalloc
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.containers import Model, Parallel
from puzzle.cost import MSE
from puzzle.errors import CostError, HandlerError
from puzzle.handlers import Calculator, Handler, Validator, streams
from tests.handlers.test_handlers import trainerOf
from tests.helpers import assertClose, chain, normal, side, stateOf


class Recorder(Handler):
    def __init__(self, batchsize):
        super().__init__(m.Identity(), batchsize=batchsize)

    def handleBatch(self, batch, idx, state):
        state.append(batch)

    def batchesOf(self, data, random=True):
        self.handle(data, batches := [], random)
        return batches


def smallWindows(window, piece):
    return mock.patch.multiple(streams, MOST_LOADED_BYTES=0, WINDOW_BYTES=window, PIECE_BYTES=piece)


def inMemoryFile():
    return h5py.File("data", "w", driver="core", backing_store=False)


@pytest.mark.parametrize("kind", ["memmap", "hdf", "frame", "lists"])
def test_every_kind_of_array_trains_alike(kind, rng, tmp_path):
    x, y = normal(rng, 23, 3), rng.integers(2, size=23)

    def run(*data):
        puzzle.seed(0)
        trainerOf(net := chain(m.Linear(3, 2)), batchsize=5).fit(*data, 2, data)
        return stateOf(net)

    with inMemoryFile() as file:
        if kind == "memmap":
            np.save(tmp_path / "x.npy", x)
            data = np.load(tmp_path / "x.npy", mmap_mode="r"), y
        elif kind == "hdf":
            data = file.create_dataset("x", data=x), file.create_dataset("y", data=y)
        elif kind == "frame":
            pandas = pytest.importorskip("pandas")
            data = pandas.DataFrame(x, index=range(23, 0, -1)), pandas.Series(y, index=range(23, 0, -1), dtype="Int64")
        else:
            data = x.tolist(), y.tolist()
        assert run(*data) == run(x, y)


def test_frames_of_mixed_columns_work_and_text_is_named():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [True, False], "b": pandas.array([1, None]), "c": pandas.Categorical([5, 7])})
    calculator = Calculator(m.MulAddConst())

    np.testing.assert_array_equal(calculator.calcFromHost(frame), [[1, 1, 5], [0, np.nan, 7]])
    for column in (["x", "y"], pandas.Categorical(["x", "y"]), pandas.to_datetime(["2020", "2021"])):
        with pytest.raises(HandlerError, match="the column 'town' is not numeric"):
            calculator.calc(frame.assign(town=column))


@settings(max_examples=30)
@given(
    st.integers(1, 200), st.integers(1, 20), st.integers(8, 900), st.integers(1, 99), st.integers(0, 9), st.booleans()
)
def test_a_stream_gives_each_sample_once_with_its_own_label(count, size, window, piece, chunk, random):
    numbers = np.arange(count)
    with inMemoryFile() as file, smallWindows(window, piece):
        stored = file.create_dataset("x", data=numbers[:, None], chunks=(min(chunk, count), 1) if chunk else None)
        batches = Recorder(size).batchesOf([[stored, file.create_dataset("y", data=-numbers)], 2 * numbers], random)

    assert [len(label) for _, label in batches] == [min(size, count - i) for i in range(0, count, size)]
    assert all((x[:, 0] == -y).all() and (label == -2 * y).all() for (x, y), label in batches)
    seen = np.concatenate([label for _, label in batches]) // 2
    assert (sorted(seen) if random else list(seen)) == list(numbers)


def test_sorted_classes_on_disk_come_mixed_and_repeat_under_a_seed():
    def epochs(prefetch):
        puzzle.seed(3)
        recorder = Recorder(50)
        recorder.prefetch = prefetch
        return np.array([recorder.batchesOf(stored) for _ in range(2)])

    with inMemoryFile() as file, smallWindows(8000, 80):
        stored = file.create_dataset("x", data=np.arange(10_000))
        first = epochs(True)
        np.testing.assert_array_equal(first, epochs(False))

    assert min(len(set(batch // 1000)) for batch in first[0]) >= 6
    assert (first[0] != first[1]).mean() > 0.99


def test_a_stream_holds_a_few_windows_and_no_more(tmp_path):
    with h5py.File(tmp_path / "big.hdf", "w") as file, smallWindows(1 << 20, 1 << 14):
        data = file.create_dataset("x", data=np.ones((8000, 1000), np.float32))
        size, trainer = data.size, trainerOf(chain(m.Linear(1000, 2)), batchsize=32)
        trainer.train(data[:32], np.zeros(32))
        tracemalloc.start()
        trainer.train(data, np.zeros(8000))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

    assert (trainer.optimizer.t, peak < size) == (251, True)  # A quarter of its bytes.


def test_labels_on_disk_are_all_checked_before_the_first_step():
    with inMemoryFile() as file, smallWindows(64, 8):
        x, y = file.create_dataset("x", data=np.ones((99, 1))), file.create_dataset("y", data=[0] * 98 + [2])
        before = stateOf(net := chain(m.Linear(1, 2)))
        with pytest.raises(CostError, match="got 2"):
            trainerOf(net, batchsize=4).train(x, y, random=False)

    assert stateOf(net) == before


def test_batches_from_a_generator_that_refills_its_arrays(rng):
    x, y, net = [normal(rng, 21, 2), normal(rng, 21, 3)], normal(rng, 21, 5), chain(side(m.Linear(2, 2), m.Identity()))
    net.append(m.Concat(1))

    def batches(labelled):
        room = [np.empty_like(array[:3]) for array in (*x, y)]
        for first in range(0, 21, 3):
            for place, array in zip(room, (*x, y), strict=True):
                place[...] = array[first : first + 3]
            yield (room[:2], room[2]) if labelled else room[:2]

    assertClose(Calculator(net).calc(batches(False)), net(x))
    assert Validator(net, MSE()).validate(batches(True)) == pytest.approx(Validator(net, MSE()).validate(x, y))


@pytest.mark.parametrize("prefetch", [True, False])
def test_the_next_batch_is_fetched_while_this_one_is_worked_on(prefetch):
    asked, threads, wasEarly = threading.Event(), set(), []

    def batches():
        threads.add(threading.current_thread())
        yield np.ones((1, 1))
        asked.set()

    calculator = Calculator(m.MulAddConst(), lambda _: wasEarly.append(asked.wait(30 * prefetch)))
    calculator.prefetch = prefetch
    calculator.calc(batches())

    assert (wasEarly, threading.current_thread() in threads) == ([prefetch], not prefetch)


def test_a_pytorch_loader_is_an_iterable_of_batches(rng):
    torch = pytest.importorskip("torch")
    x, y, net = normal(rng, 10, 3), rng.integers(2, size=10), chain(m.Linear(3, 2))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, (x, y))), batch_size=4)
    trainer = trainerOf(net)
    history = trainer.fit(loader, epochs=2, validation=loader, schedule="cosine")

    assert trainer.optimizer.t == 6
    assert history["valLoss"][-1] == pytest.approx(trainer.cost(net(x), y)[0], rel=1e-5)


class Masked(Model):
    def forward(self, x, mask=None):
        return x if mask is None else x * mask


class Difference(Model):
    def forward(self, a, b):
        return a - b


def test_predict_drops_the_labels_of_a_pytorch_loader(rng):
    torch = pytest.importorskip("torch")
    a, b, y = normal(rng, 10, 3), normal(rng, 10, 3), rng.integers(2, size=10)
    linear, pair = chain(m.Linear(3, 2)), chain(Parallel([m.Identity(), m.Identity()]), m.Add())

    for net, parts, expected in [
        (linear, (a, y), linear.predict(a)),
        (linear, (a,), linear.predict(a)),
        (Masked(), (a, b), a),
        (Masked(), (a, b, y), a * b),
        (Difference(), (a, b), a - b),
        (Difference(), (a, b, y), a - b),
        (pair, (a, b), a + b),
        (pair, (a, b, y), a + b),
    ]:
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, parts)), batch_size=4)
        np.testing.assert_allclose(net.predict(loader), expected, atol=1e-6)


def failing():
    yield np.ones((2, 1)), [0, 1]
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (lambda: [np.ones((3, 1))], HandlerError, "expected labels beside the data"),
        (lambda: [iter([])], HandlerError, "got no batches; an iterator runs only once"),
        (lambda: [[np.ones((2, 1))]], HandlerError, r"batch 1: .* to be \(data, labels\), got ndarray"),
        (lambda: [[(np.ones((2, 1)), [0])]], HandlerError, "batch 1: .* same number of samples"),
        (lambda: [failing(), [0, 1]], HandlerError, "brings its own labels"),
        (lambda: [lambda: 3], HandlerError, "to return batches, got int"),
        (lambda: [failing], OSError, "the disk is gone"),
    ],
)
def test_bad_batches_are_named(data, error, message):
    with pytest.raises(error, match=message):
        trainerOf(chain(m.Linear(1, 2))).train(*data())
