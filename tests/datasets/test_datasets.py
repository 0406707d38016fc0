import gzip
import os
import struct

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.datasets import DatasetError, MnistLoader, loadDigits, mnist
from puzzle.datasets.mnist import readIdx
from tests.datasets.idx_files import TRAIN_SIZE, idxBytes, writeDigits

SAMPLE = idxBytes(np.arange(24).reshape(2, 3, 4))


def load(folder, **options):
    return MnistLoader(**options).load(folder, log=False)


def test_the_digits_are_all_there():
    images, labels = loadDigits()

    assert (images.shape, images.dtype, images.min(), images.max()) == ((1797, 1, 8, 8), np.float32, 0, 1)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.mark.parametrize(
    ("pattern", "zipped"),
    [
        ("{}-{}-idx{}-ubyte", False),
        ("{}-{}.idx{}-ubyte", False),
        ("{}-{}-idx{}-ubyte.gz", True),
        ("{}-{}.idx{}-ubyte.GZ", True),
        ("{}-{}-idx{}-ubyte.gz", False),
        ("{}-{}-idx{}-ubyte", True),
        ("emnist-digits-{}-{}-idx{}-ubyte", False),
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte", False),
    ],
)
def test_files_load_as_people_have_them(pattern, zipped, tmp_path):
    pixels, expected = writeDigits(tmp_path, pattern, zipped)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"resource fork")
    data, labels = load(tmp_path)

    assert (data.dtype, labels.dtype, data.attrs["trainSize"]) == (np.float32, np.int32, TRAIN_SIZE)
    assert_allclose(data[:], pixels[:, None] / 255, rtol=1e-6)
    assert_array_equal(labels[:], expected)


def test_the_cache_is_used_until_the_files_change(tmp_path, monkeypatch):
    writeDigits(tmp_path)
    load(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(mnist, "readSplits")
        held = load(tmp_path)

    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idxBytes(np.full(TRAIN_SIZE, 7)))
    os.utime(tmp_path / "train-labels-idx1-ubyte", (1, 1))
    loader = MnistLoader()
    assert (loader.load(tmp_path)[1][0], load(tmp_path)[1][0], held[1][0]) == (7, 7, 0)
    loader.clear()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_read_only_folder_is_left_alone(tmp_path, monkeypatch):
    writeDigits(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permission bits do not stop root.

    assert len(load(tmp_path)[0]) == 1797
    assert len(list(tmp_path.iterdir())) == 4


def test_another_programs_file_is_neither_read_nor_replaced(tmp_path):
    writeDigits(tmp_path)
    with h5py.File(tmp_path / "mnist.hdf", "w") as theirs:
        theirs["data"] = theirs["labels"] = [1]
    before, loader = (tmp_path / "mnist.hdf").read_bytes(), MnistLoader()

    assert len(loader.load(tmp_path)[0]) == 1797
    loader.clear()
    assert (tmp_path / "mnist.hdf").read_bytes() == before


def test_on_sample_makes_each_sample(tmp_path):
    pixels, _ = writeDigits(tmp_path)
    load(tmp_path)

    assert_array_equal(load(tmp_path, onSample=lambda flat: flat[:8])[0][:], pixels[:, 0])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-labels-idx1-ubyte", None, "has no train-labels-idx1-ubyte"),
        ("train-labels-idx1-ubyte", idxBytes(np.zeros(3)), "1500 images, but .* 3 labels"),
        ("t10k-images-idx3-ubyte", idxBytes(np.zeros((297, 2, 2))), r"\(8, 8\), but .* \(2, 2\)"),
        (
            "t10k-images-idx3-ubyte",
            SAMPLE[:-1],
            "t10k-images-idx3-ubyte is truncated: .* needs 24 bytes, and it has 23",
        ),
        ("t10k-images-idx3-ubyte", gzip.compress(SAMPLE)[:-3], "is truncated"),
        ("t10k-images-idx3-ubyte", b"", "is truncated"),
        ("t10k-images-idx3-ubyte", SAMPLE + b"x", "more than the 24 bytes"),
        ("t10k-images-idx3-ubyte", b"<html>403</html>", "is not an IDX file"),
        ("t10k-images-idx3-ubyte", SAMPLE[:4] + struct.pack(">3I", 2**31, 28, 28), "16 GiB"),
        ("kmnist-train-images-idx3-ubyte", SAMPLE, r"several data sets \(\*, kmnist-\*\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_and_leaves_no_cache(name, content, message, tmp_path):
    writeDigits(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)

    with pytest.raises(DatasetError, match=message):
        load(tmp_path)
    assert all("ubyte" in path.name for path in tmp_path.iterdir())


@given(st.booleans(), st.integers(0, 60), st.binary(max_size=3), st.booleans())
def test_a_mangled_file_gives_only_our_error(tmp_path, zipped, position, junk, cut):
    whole = gzip.compress(SAMPLE, mtime=0) if zipped else SAMPLE
    (tmp_path / "file").write_bytes(whole[:position] + junk + (b"" if cut else whole[position + len(junk) :]))
    try:
        assert readIdx(tmp_path / "file", 3).size == 24
    except DatasetError as error:
        assert str(tmp_path / "file") in str(error)  # noqa: PT017
