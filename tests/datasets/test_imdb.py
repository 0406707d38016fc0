import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle.datasets import DatasetError, IMDBLoader
from tests.datasets.data_files import TRAIN, WORDS, MakesFolder, namesIn, npyBytes, objects, writeImdb

INDEX = "imdb_word_index.json"


def load(folder, **options):
    return IMDBLoader(**options).load(folder, log=False)


def test_the_vocabulary_spells_out_each_review(tmp_path):
    writeImdb(tmp_path)
    data, labels, vocabulary = load(tmp_path)
    reviews = [(" ".join(vocabulary[row]), label) for row, label in zip(data, labels, strict=True)]

    assert (data.dtype, labels.dtype, data.shape, data.attrs["trainSize"]) == (np.int32, np.int32, (5, 6), 3)
    assert set(reviews[:3]) == {
        ("<pad> <start> the film was good", 1),
        ("<pad> <pad> <pad> <pad> <start> bad", 0),
        ("<start> the cliché was bad bad", 0),
    }
    assert set(reviews[3:]) == {("<pad> <pad> <pad> <start> good film", 1), ("<pad> " * 4 + "<start> cliché", 0)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"maxlen": 3}, [5, 6, 7]),
        ({"maxlen": 7, "padchar": -1}, [-1, -1, 1, 4, 5, 6, 7]),
        ({"numwords": 7, "skiptop": 5}, [0, 1, 2, 5, 6, 2]),
        ({"numwords": 7, "skiptop": 5, "oovchar": None, "maxlen": 4}, [0, 1, 5, 6]),
        ({"startchar": None, "indexFrom": 10}, [0, 11, 12, 13, 14]),
    ],
)
def test_each_setting_shapes_the_ids_even_beside_a_cache_of_others(options, expected, tmp_path):
    writeImdb(tmp_path)
    load(tmp_path)
    data, labels, vocabulary = load(tmp_path, **options)

    assert data[labels[:3].argmax()].tolist() == expected  # The one good review in training.
    assert data[:].max() < len(vocabulary) == options.get("numwords", 7 + options.get("indexFrom", 3))


def test_each_half_is_shuffled_without_the_global_generator(tmp_path):
    writeImdb(tmp_path, x_train=np.arange(1, 41)[:, None], y_train=np.arange(1, 41) % 2)
    state = np.random.get_state()[1].copy()
    data, labels, _ = load(tmp_path, indexFrom=10)
    words = data[:40, -1] - 10

    assert sorted(words) == list(range(1, 41)) != words.tolist()
    assert_array_equal(labels[:40], words % 2)
    assert_array_equal(np.random.get_state()[1], state)


def test_reviews_may_be_arrays(tmp_path):
    writeImdb(tmp_path)
    expected = load(tmp_path)[0][:]
    writeImdb(tmp_path, x_train=objects([np.array(review, np.int16) for review in TRAIN]))

    assert_array_equal(load(tmp_path)[0][:], expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("zipped", [False, True])
def test_the_index_is_read_as_editors_save_it(encoding, zipped, tmp_path):
    writeImdb(tmp_path)
    (tmp_path / INDEX).unlink()
    text = json.dumps({word: float(rank) for word, rank in WORDS.items()}, ensure_ascii=False, indent="\t")
    content = text.replace("\n", "\r\n").encode(encoding)
    (tmp_path / (INDEX + ".gz" * zipped)).write_bytes(gzip.compress(content) if zipped else content)

    assert load(tmp_path)[2][4:].tolist() == list(WORDS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"the": 1,\n}', "not JSON: .*line"),
        ('{"cliché": 1}'.encode("cp1252"), "not JSON: 'utf-8' codec"),
        (gzip.compress(b'{"the": 1}', mtime=0)[:-3], "is truncated"),
        (b'["the"]', "is not a word index"),
        (b'{"the": "1"}', "the rank of 'the' must be an integer .* got '1'"),
        (b'{"the": 1.5}', "got 1.5"),
        (b'{"the": 1, "a": 1}', "both 'the' and 'a' have the rank 1"),
    ],
)
def test_a_bad_index_is_named(content, message, tmp_path):
    writeImdb(tmp_path)
    (tmp_path / INDEX).write_bytes(content)

    with pytest.raises(DatasetError, match=f"{INDEX}.*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": np.array([1])}, "has 2 reviews, but y_test.npy has 1 labels"),
        ({"y_test": np.array([1, 2])}, "labels of 0 or 1, got 2"),
        ({"y_test": npyBytes(np.array([1, 0]))[:-1]}, r"15 bytes do not fit its shape \(2,\)"),
        ({"x_test": objects([[1], ["good"]])}, "Review 1 of x_test.npy .* not a list of integers"),
        ({"x_test": objects([[1], [-4]])}, "expected words from 0 .* got -4"),
        ({"x_test": np.array([1, 2])}, "is not an array of reviews"),
    ],
)
def test_bad_reviews_are_named_and_leave_no_cache(changes, message, tmp_path):
    writeImdb(tmp_path, **changes)

    with pytest.raises(DatasetError, match=message):
        load(tmp_path)
    assert namesIn(tmp_path) == ["imdb.npz", INDEX]


def test_a_pickle_cannot_run_code(tmp_path):
    writeImdb(tmp_path, x_test=objects([[1], MakesFolder(tmp_path / "ran")]))

    with pytest.raises(DatasetError, match=r"x_test.npy in .* is refused: it asks for '\w+\.mkdir'"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maxlen": 0}, "maxlen must be an integer of at least 1, got 0"),
        ({"numwords": 2}, r"numwords must exceed .* \(2\), got 2"),
        ({"indexFrom": 1 << 31}, "indexFrom must be at most"),
        ({}, r"has no imdb\.npz"),
    ],
)
def test_bad_settings_and_missing_files_are_named(options, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        load(tmp_path, **options)
