import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.datasets import Cifar10Loader, DatasetError
from tests.datasets.data_files import (
    MakesFolder,
    cifarBatches,
    cifarFiles,
    namesIn,
    python2Pickle,
    tarBytes,
    writeFiles,
)
from tests.systems import NO_SUCH_FILE

ARCHIVE, LAST = "cifar-10-python.tar.gz", "cifar-10-batches-py/test_batch"
BATCHES = [batch for _, batch in sorted(cifarBatches().items())]
PIXELS = np.concatenate([batch["data"] for batch in BATCHES])
LABELS = [label for batch in BATCHES for label in batch["labels"]]


def load(path, **options):
    return Cifar10Loader(**options).load(path, log=False)


@pytest.mark.parametrize(
    ("name", "packing", "given"),
    [
        (ARCHIVE, "gz", ""),
        (ARCHIVE, "gz", ARCHIVE),
        (ARCHIVE, "", ""),
        ("cifar-10-python.tar", "", ""),
        (None, None, ""),
        (None, None, "cifar-10-batches-py"),
    ],
)
def test_the_training_set_comes_first_however_the_files_are_kept(name, packing, given, tmp_path):
    writeFiles(tmp_path, {name: tarBytes(cifarFiles(), packing)} if name else cifarFiles())
    before = namesIn(tmp_path)
    data, labels = load(tmp_path / given)

    assert (data.dtype, labels.dtype, data.attrs["trainSize"]) == (np.float32, np.int32, 10)
    assert_allclose(data[:], PIXELS.reshape(12, 3, 32, 32) / 255 * 2 - 1, atol=1e-6)
    assert labels[:].tolist() == LABELS
    assert [name.rpartition("/")[2] for name in namesIn(tmp_path) if name not in before] == ["cifar10.hdf"]


@pytest.mark.filterwarnings("ignore")  # NumPy deprecates the names that it wrote under Python 2.
def test_the_tests_python_2_pickle_is_one_that_python_reads():
    assert_array_equal(pickle.loads(python2Pickle(BATCHES[0]), encoding="latin1")["data"], BATCHES[0]["data"])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("labelsAs", [list, np.array, lambda x: list(np.array(x)), lambda x: np.array(x, ">i2")])
def test_batches_that_python_3_saved_again_load_too(protocol, labelsAs, tmp_path):
    def dump(batch):
        return pickle.dumps({b"data": np.asfortranarray(batch["data"]), "labels": labelsAs(batch["labels"])}, protocol)

    writeFiles(tmp_path, cifarFiles(dump))
    data, labels = load(tmp_path, onSample=lambda pixels: pixels)

    assert_array_equal(data[:], PIXELS)
    assert labels[:].tolist() == LABELS


def test_a_function_may_make_a_batch_at_once(tmp_path):
    writeFiles(tmp_path, cifarFiles())

    assert_array_equal(load(tmp_path, onSampleBatch=lambda pixels, count: pixels[:, :count])[0][:], PIXELS[:, :2])
    with pytest.raises(DatasetError, match="onSampleBatch must return 2 samples, got 1"):
        load(tmp_path, onSampleBatch=lambda pixels, count: pixels[:1])
    with pytest.raises(DatasetError, match="onSample must return an array of numbers, got object"):
        load(tmp_path, onSample=lambda pixels: None)


def test_a_pickle_cannot_run_code(tmp_path):
    writeFiles(tmp_path, cifarFiles() | {LAST: pickle.dumps(MakesFolder(tmp_path / "ran"))})

    with pytest.raises(DatasetError, match=r"test_batch is refused: it asks for '\w+\.mkdir'"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "expected one test_batch in it, got 0"),
        (b"", "test_batch in .* is damaged, or not a pickle"),
        (pickle.dumps([1]), "is not a batch of CIFAR-10"),
        (pickle.dumps({"data": PIXELS[:, :9], "labels": LABELS}), r"uint8 \(N, 3072\)"),
        (pickle.dumps({"data": PIXELS, "labels": [1]}), "12 images, but 1 labels"),
        (pickle.dumps({"data": PIXELS[:1], "labels": [10]}), "labels from 0 to 9, got 10"),
        (pickle.dumps({"data": PIXELS[:1], "labels": [1.5]}), "'labels' of .* not a list of integers"),
        (pickle.dumps({"data": PIXELS[:1], "fine_labels": [1]}), "'labels' of .* not a list of integers"),
        (pickle.dumps({(1,): 2}), "a dict whose keys are not strings"),
        (pickle.dumps(functools.partial(print)), "it asks for 'functools.partial'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_named_and_leaves_no_cache(content, message, tmp_path):
    files = {name: found for name, found in (cifarFiles() | {LAST: content}).items() if found is not None}
    writeFiles(tmp_path, {ARCHIVE: tarBytes(files, "gz")})

    with pytest.raises(DatasetError, match=message):
        load(tmp_path)
    assert namesIn(tmp_path) == [ARCHIVE]


def test_missing_files_are_named(tmp_path):
    with pytest.raises(DatasetError, match=r"has no cifar-10-python\.tar\.gz"):
        load(tmp_path)
    with pytest.raises(DatasetError, match=f"nowhere cannot be read: {NO_SUCH_FILE}"):
        load(tmp_path / "nowhere")
