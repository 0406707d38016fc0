import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.datasets import DatasetError, permutateData, replicateData, splitData, validate
from puzzle.gpuarray import to_gpu
from puzzle.modules import Identity, Replicate

LABELS = np.repeat(np.int32([0, 1, 2]), [10, 20, 30])
DATA = np.arange(60)


@pytest.mark.parametrize(("uniformVal", "counts"), [(True, [2, 2, 2]), (False, [2, 4, 6])])
@pytest.mark.parametrize("form", [np.copy, list, lambda values: to_gpu(values.astype(np.int32))])
def test_a_split_keeps_every_sample_with_its_label(uniformVal, counts, form):
    data = form(DATA)
    train, val, trainLabels, valLabels = splitData(data, form(LABELS), validation=0.2, uniformVal=uniformVal)

    assert np.bincount(valLabels).tolist() == counts
    assert sorted([*train, *val]) == DATA.tolist() != [*train, *val]
    assert_array_equal(LABELS[[*train, *val]], [*trainLabels, *valLabels])
    assert_array_equal(np.asarray(data), DATA)


def test_without_labels_or_shuffling_the_first_samples_are_set_aside():
    train, val = splitData(np.arange(100), validation=0.29, permutation=False)

    assert (val.tolist(), train.tolist()) == (list(range(29)), list(range(29, 100)))


def test_a_split_follows_the_seed():
    splits = []
    for seed in (1, 1, 2):
        puzzle.seed(seed)
        splits.append(splitData(DATA)[1].tolist())

    assert splits[0] == splits[1] != splits[2]


@pytest.mark.parametrize("constantMemory", [False, True])
@pytest.mark.parametrize("form", ["array", "list", "hdf"])
def test_shuffling_moves_data_and_labels_alike_in_place(constantMemory, form, tmp_path):
    rows, order = np.stack([DATA, -DATA], 1), np.random.RandomState(0).permutation(60)
    with h5py.File(tmp_path / "data.hdf", "w") as hdf:
        data = {"array": rows.copy(), "list": list(rows), "hdf": hdf.create_dataset("data", data=rows)}[form]
        labels = LABELS.copy()
        np.random.seed(0)

        assert permutateData(data, labels, constantMemory)[0] is data
        assert_array_equal(data[:], rows[order])
        assert_array_equal(labels, LABELS[order])


def test_shuffling_changes_nothing_if_it_cannot_change_both():
    data = DATA.copy()

    with pytest.raises(DatasetError, match="can be changed in place, got a tuple"):
        permutateData(data, tuple(LABELS))
    assert_array_equal(data, DATA)


def test_balancing_repeats_each_sample_of_a_class_equally():
    data, labels = replicateData(DATA, LABELS)

    assert np.bincount(data).tolist() == [3] * 10 + [2] * 10 + [1] * 40
    assert_array_equal(labels, LABELS[data])
    assert_array_equal(replicateData(DATA, LABELS, permutation=False)[0][:60], DATA)


def test_validation_gives_precision_recall_and_accuracy(capsys):
    scores = np.eye(3, dtype=np.float32)[[0, 0, 1, 1, 1]]

    assert validate(Identity(), scores, [0, 0, 0, 1, 2], batchsize=2) == pytest.approx((2 / 3, 5 / 9, 3 / 5))
    assert not capsys.readouterr().out
    validate(Identity(), scores[:, :, None, None], [0, 0, 0, 1, 2], log=True)
    assert "(3 of 5)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: splitData(DATA, LABELS[1:]), "a label for each of 60 samples, got 59"),
        (lambda: splitData(DATA, validation=1), "validation must be .* below 1"),
        (lambda: splitData(DATA, LABELS, validation=0.05), "smallest has 10, leaves nothing .* uniformVal=False"),
        (lambda: splitData(DATA, LABELS, dim=2), "labels from 0 to 1, got 2"),
        (lambda: splitData(DATA, LABELS / 2), "one whole number as each sample's label"),
        (lambda: splitData([]), "at least one sample"),
        (lambda: splitData(iter(DATA)), "expected an array or a list"),
        (lambda: replicateData(DATA, np.eye(3)[LABELS]), r"float64 of shape \(60, 3\)"),
        (lambda: validate(Identity(), np.ones((2, 1), np.float32), [0, 1]), r"two or more classes, got \(2, 1\)"),
        (lambda: validate(Identity(), np.ones((2, 2), np.float32), [0, 2]), "labels from 0 to 1, got 2"),
        (lambda: validate(Identity(), np.float32([[0, 1], [np.nan, 0]]), [0, 1]), "NaN for sample 1"),
        (lambda: validate(Replicate(2), np.ones((2, 2), np.float32), [0, 1]), "one array of scores"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(DatasetError, match=message):
        call()
