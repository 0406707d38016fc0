"""Data sets of samples, padded sequences, pictures with masks, and a share held out."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.cost import BCE, MSE, CrossEntropy
from puzzle.datasets import ImageFolder, ImagesWithMasks, PaddedSequences, Samples
from puzzle.errors import DatasetError, HandlerError
from puzzle.handlers import Calculator, Trainer, Validator
from puzzle.optimizers import SGD
from tests.handlers import long_run
from tests.handlers.test_streams import inMemoryFile, smallWindows
from tests.helpers import chain, side, stateOf

Image = pytest.importorskip("PIL.Image")


class Items:
    def __init__(self, *columns, noise=0):
        self.columns, self.noise = columns, noise

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        first, *others = (column[index] for column in self.columns)
        first = first + np.float32(np.random.normal(0, self.noise)) if self.noise else first
        return (first, *others) if others else first


class Spy(Trainer):
    """Keeps the batches, and trains nothing."""

    def __init__(self, batchsize):
        (optimizer := SGD()).setupOn(net := m.Linear(1, 1))
        super().__init__(net, MSE(), optimizer, batchsize=batchsize)

    def batchesOf(self, data, **options):
        self._seen = []
        self.train(data, **options)
        return self._seen

    def handleBatch(self, batch, idx, state):
        self._seen.append(batch)


def trainerOf(net, cost, **options):
    (optimizer := SGD(0.1)).setupOn(net)
    return Trainer(net, cost, optimizer, **options)


def tensorDataset(x, y):
    torch = pytest.importorskip("torch")
    return torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))


@pytest.mark.parametrize(
    "wrap",
    [Items, lambda x, y: Samples(list(zip(x, y, strict=True))), pytest.param(tensorDataset, marks=pytest.mark.slow)],
)
def test_a_data_set_gives_what_its_arrays_do(wrap):
    x, y = long_run.data(30)
    (ofArrays := long_run.trainerOf()).fit(x, y, 2, validation=0.3)
    (ofItems := long_run.trainerOf()).fit(items := wrap(x, y), epochs=2, validation=0.3)
    net = ofItems.module

    assert stateOf(net) == stateOf(ofArrays.module)
    assert ofItems.history["valLoss"] == ofArrays.history["valLoss"]
    assert Validator(net, CrossEntropy()).validate(items) == Validator(net, CrossEntropy()).validate(x, y)
    np.testing.assert_array_equal(Calculator(net).calcFromHost(items), Calculator(net).calc(x).get())
    np.testing.assert_array_equal(Calculator(net).calc(Items(x)).get(), Calculator(net).calc(x).get())


def test_items_may_have_several_inputs_or_their_labels_beside_them():
    x, y = long_run.data(9)
    (([first, second], labels),) = Spy(9).batchesOf(Items(x, 2 * y, y), random=False)
    ((data, beside),) = Spy(9).batchesOf(Items(x), target=y, random=False)

    for found, expected in [(first, x), (second, 2 * y), (labels, y), (data, x), (beside, y)]:
        np.testing.assert_array_equal(found, expected)


def test_a_data_set_that_draws_resumes_within_an_epoch(tmp_path):
    def run(name, stopAt=None):
        trainer = long_run.trainerOf(onBatchFinish=lambda t: t.optimizer.t == stopAt and t.stop())
        trainer.fit(Items(*long_run.data(40), noise=1), epochs=2, validation=0.2, checkpoint=tmp_path / name)
        return long_run.outcomeOf(trainer)

    run("stopped", stopAt=6)
    assert run("stopped") == run("whole")


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (Items(np.ones((3, 1))), DatasetError, r"each item to be \(data, label\), got ndarray"),
        (Items([[1], [1, 2]], [0, 1]), DatasetError, r"item 0 has \(1,\) where item 1 has \(2,\).*PaddedSequences"),
        (Items([[1]], ["cat"]), DatasetError, "item 0 has a str"),
        (Items([], []), HandlerError, "at least one sample"),
        ([(np.ones(1), 0)], HandlerError, r"give them as puzzle.datasets.Samples\(source\)"),
        ([([[1, 2], [3]], [0, 1])], HandlerError, "For different lengths, use PaddedSequences"),
        (PaddedSequences([[1]]), DatasetError, "it has no labels"),
    ],
)
def test_a_bad_data_set_is_explained(data, error, message):
    with pytest.raises(error, match=message):
        Spy(2).batchesOf(data, random=False)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 5), st.sampled_from([np.uint8, np.float32]))
def test_each_sequence_comes_once_padded_to_its_batchs_longest(lengths, batchsize, dtype):
    sequences = [np.full(length, number, dtype) for number, length in enumerate(lengths)]
    seen = []
    padded = PaddedSequences(
        sequences, [s + 1 for s in sequences], pad=-1, ignore=-100 if dtype is np.float32 else None
    )
    for (x, sizes), labels in Spy(batchsize).batchesOf(padded):
        isToken = np.arange(sizes.max()) < sizes[:, None]
        np.testing.assert_array_equal(x, np.where(isToken, x[:, :1], -1))
        np.testing.assert_array_equal(labels, np.where(isToken, x + 1, -100))
        seen += zip(x[:, 0].tolist(), sizes.tolist(), strict=True)
    assert sorted(seen) == list(enumerate(lengths))


def test_sequences_are_shuffled_anew_and_may_have_one_label_each():
    data, spy = PaddedSequences([([n] * (1 + n % 3), n) for n in range(20)], withLengths=False), Spy(20)
    ((x, first),), ((_, second),) = spy.batchesOf(data), spy.batchesOf(data)

    assert x[:, 0].tolist() == first.tolist() != second.tolist()


@pytest.mark.parametrize("method", ["calc", "calcFromHost"])
def test_outputs_for_each_token_are_padded_to_the_longest_of_all(method):
    data = PaddedSequences([np.float32(x) for x in ([1, 2], [3], [4, 5, 6], [7], [8])])
    tokens, lengths = getattr(Calculator(side(m.Identity(), m.MulAddConst(1, 0)), batchsize=2), method)(data)
    tokens, lengths = (x.get() if method == "calc" else x for x in (tokens, lengths))

    assert tokens.tolist() == [[1, 2, 0], [3, 0, 0], [4, 5, 6], [7, 0, 0], [8, 0, 0]]
    assert lengths.tolist() == [2, 1, 3, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "at least one"),
        ([[[1], []]], {}, "at least one token in sequence 1"),
        ([[["a"]]], {}, "sequence 0.*text"),
        ([[np.ones((2, 3)), np.ones((2, 4))]], {}, "only their first axis may differ"),
        ([[[1], [2]], [0]], {}, "labels for each of 2 sequences, got 1"),
        ([[[1], [2, 3, 4]], [[0], [0, 1]]], {}, "sequence 1 has 3 tokens, but 2 labels"),
        ([[[1]]], {"pad": 0.5}, "pad must be a number that int64 can hold"),
        ([[np.int32([1])]], {"pad": 2**40}, "pad must be a number that int32 can hold"),
    ],
)
def test_bad_sequences_are_explained(arguments, options, message):
    with pytest.raises(DatasetError, match=message):
        PaddedSequences(*arguments, **options)


def blocks(rng, count):
    """Masks of 0 and 5, and pictures that are white just where their masks are 5."""
    masks = 5 * rng.integers(2, size=(count, 4, 6), dtype=np.uint8).repeat(12, 1).repeat(12, 2)
    return 51 * masks[:, None], masks


def test_a_mask_is_cropped_and_flipped_with_its_picture_and_never_blended(rng):
    options = {"randomCrop": True, "smallestCrop": 0.3, "flip": True, "grey": True, "mean": 0, "std": 1}
    data, spy = ImagesWithMasks(*blocks(rng, 8), (30, 40), **options), Spy(8)
    ((pictures, masks),), ((_, again),) = (spy.batchesOf(data, random=False) for _ in range(2))

    assert (pictures.shape, masks.shape, masks.dtype) == ((8, 1, 30, 40), (8, 30, 40), np.int32)
    assert np.unique(masks).tolist() == [0, 5]
    assert ((pictures[:, 0] > 0.5) == (masks == 5)).mean() > 0.99
    assert (masks != again).mean() > 0.2
    np.testing.assert_array_equal(data[3][1], data[3][1])


@pytest.mark.parametrize(
    ("mode", "values"), [("P", None), ("L", {0: 0, 255: 5}), ("RGB", {(0, 0, 0): 0, (255, 0, 9): 5})]
)
def test_folders_pair_up_by_name(mode, values, rng, tmp_path):
    pictures, masks = blocks(rng, 3)
    folders = tmp_path / "images", tmp_path / "masks"
    for folder in folders:
        folder.mkdir()
    for name, picture, mask in zip("abc", pictures, masks, strict=True):
        Image.fromarray(picture[0]).save(folders[0] / f"{name}.bmp")
        (stored := Image.fromarray(mask)).putpalette([0] * 15 + ([255] * 3 if mode == "L" else [255, 0, 9]))
        stored.convert(mode).save(folders[1] / f"{name}.png")
    data = ImagesWithMasks(*folders, (48, 72), values=values)

    np.testing.assert_array_equal([mask for _, mask in data], masks)
    np.testing.assert_array_equal(data[1][0], ImageFolder(tmp_path, (48, 72))[1])
    history = trainerOf(m.Conv2D(3, 6, 1), CrossEntropy()).fit(data, epochs=2, validation=0.3)
    assert history["valLoss"][1] < history["valLoss"][0]

    with pytest.raises(DatasetError, match=r"a\.png (is in colour|has \d+, which is not among)"):
        ImagesWithMasks(*folders, values={0: 0})[0]
    (folders[1] / "b.png").unlink()
    with pytest.raises(DatasetError, match=r"b\.bmp has no file of its name"):
        ImagesWithMasks(*folders)


def test_a_mask_of_another_size_and_pixels_that_would_be_clipped_are_refused():
    with pytest.raises(DatasetError, match="float64 pixels from 0 to 1, got 9 to 9 in picture 0"):
        ImagesWithMasks(np.full((1, 3, 4, 4), 9.0), np.ones((1, 4, 4)))[0]
    with pytest.raises(DatasetError, match="the mask 0 is 5x4, but its picture 4x4"):
        ImagesWithMasks(np.ones((1, 3, 4, 4)), np.ones((1, 4, 5)))[0]


@pytest.mark.parametrize("holder", ["array", "device", "map", "hdf"])
def test_a_share_is_held_out_from_all_over_and_alike_whatever_the_seed(holder, tmp_path):
    def labelsSeen(seed, x):
        def note(_, labels):
            seen[net.train] += labels[:, 0].tolist()
            return 0

        puzzle.seed(seed)
        seen, net = {True: [], False: []}, chain(m.MulAddConst(1, 0), m.Linear(1, 1))
        net[1].W.fill(1)
        net[1].b.fill(0)
        assert trainerOf(net, MSE(), batchsize=7).fit(x, values, validation=0.2, metrics=[note])["valLoss"] == [0]
        return sorted(seen[True]), seen[False]

    np.save(tmp_path / "x.npy", values := np.arange(50, dtype=np.float32)[:, None])
    with inMemoryFile() as file, smallWindows(40, 8):
        holders = {"array": values, "device": puzzle.gpuarray.to_gpu(values)}
        holders |= {"map": np.load(tmp_path / "x.npy", "r"), "hdf": file.create_dataset("x", data=values)}
        trained, held = labelsSeen(1, holders[holder])

    assert (trained, held) == labelsSeen(2, values)
    assert (len(held), sorted(trained + held)) == (10, list(range(50)))
    assert min(held) < 15 < 35 < max(held)


def test_no_share_is_held_out_of_batches():
    with pytest.raises(HandlerError, match="cannot be held out of an iterable"):
        long_run.trainerOf().fit([long_run.data(8)], validation=0.2)


def test_parts_of_one_shape_are_still_stacked_where_no_label_is_wanted():
    x, net = np.arange(12, dtype=np.float32).reshape(4, 3), m.Identity()
    pairs, stacked = Items(x, -x), np.stack([x, -x], axis=1)

    np.testing.assert_array_equal(Calculator(net).calc(pairs).get(), stacked)
    np.testing.assert_array_equal(Calculator(net).calcFromHost(Items([[row, -row] for row in x])), stacked)
    np.testing.assert_array_equal(Spy(4).batchesOf(pairs, target=x, random=False)[0][0], stacked)
    for withoutLabels in (
        net.predict(pairs),
        *(Calculator(net).calcFromHost(y) for y in (Samples(pairs), Items(x, x[:, 0]))),
    ):
        np.testing.assert_array_equal(withoutLabels, x)


def test_a_ready_batch_may_have_several_inputs_before_its_labels():
    a, b, labels = np.ones((2, 3)), np.zeros((2, 1)), np.arange(2)
    (((first, second), last),) = Spy(2).batchesOf([(a, b, labels)])

    assert [x.tolist() for x in (first, second, last)] == [x.tolist() for x in (a, b, labels)]


def test_one_sample_without_its_batch_axis_is_told_how_to_get_one():
    with pytest.raises(HandlerError, match=r"x\[None\]"):
        m.Linear(3, 2).predict(np.ones(3))


@pytest.mark.parametrize("cost", [MSE, BCE])
def test_the_padding_of_targets_that_are_no_classes_counts_for_nothing(cost, rng):
    sequences = [rng.normal(size=(length, 3)) for length in (1, 4, 2)]
    targets = [x[:, 0] > 0 if cost is BCE else x[:, 0] for x in sequences]
    twin = copy.deepcopy(net := m.Linear(3, 1))
    padded = trainerOf(net, cost()).fit(PaddedSequences(sequences, targets, withLengths=False), metrics=["mae"])
    joined = trainerOf(twin, cost()).fit(np.concatenate(sequences), np.concatenate(targets), metrics=["mae"])

    np.testing.assert_allclose(net.W.get(), twin.W.get(), atol=1e-6)
    assert [*padded["loss"], *padded["mae"]] == pytest.approx([*joined["loss"], *joined["mae"]], rel=1e-5)
