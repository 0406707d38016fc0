import importlib

import numpy as np
import pytest

import puzzle
from puzzle.modules import Identity
from tests.datasets.data_files import cifarBatches, cifarFiles, tarBytes, writeImdb


@pytest.mark.parametrize("name", ["Cifar10Loader", "IMDBLoader", "MnistLoader", "PathLoader", "TarLoader", "ZipLoader"])
def test_a_loader_is_on_the_package_and_in_its_submodule(name):
    from PuzzleLib import Datasets

    assert getattr(Datasets, name) is getattr(importlib.import_module(f"PuzzleLib.Datasets.{name}"), name)
    assert issubclass(getattr(Datasets, name), getattr(puzzle.datasets, name))


@pytest.mark.parametrize("name", ["Generator", "Merger", "Provider", "Serial", "Transformer"])
def test_a_provider_is_reached_through_its_submodule(name):
    from PuzzleLib import Transformers

    assert getattr(getattr(Transformers, name), name) is getattr(puzzle.datasets, name)


def test_cifar_keeps_the_archives_order_even_beside_a_cache_in_the_other(tmp_path):
    from PuzzleLib.Datasets import Cifar10Loader

    (tmp_path / "cifar-10-python.tar.gz").write_bytes(tarBytes(cifarFiles(), "gz"))
    puzzle.datasets.Cifar10Loader().load(tmp_path, log=False)
    _, labels = Cifar10Loader().load(path=str(tmp_path), log=False)

    assert labels[:].tolist() == [label for batch in cifarBatches().values() for label in batch["labels"]]


def test_a_program_loads_balances_splits_and_serves_reviews(tmp_path):
    from PuzzleLib.Datasets import IMDBLoader
    from PuzzleLib.Datasets.Utils import permutateData, replicateData, splitData
    from PuzzleLib.Transformers.Serial import Serial

    writeImdb(tmp_path)
    data, labels, vocabulary = IMDBLoader(numwords=20, maxlen=4).load(path=str(tmp_path), log=False)
    data, labels = permutateData(*replicateData(data, labels, dim=2))
    trainData, _, trainLabels, valLabels = splitData(data, labels, dim=2, validation=0.4)
    with Serial(trainData, trainLabels) as serial:
        serial.prepareData(chunksize=6)
        data, labels = serial.getData()

    assert (data.shape, sorted(valLabels)) == ((6, 4), [0, 1])
    assert ["good" in vocabulary[row] for row in data] == labels.tolist()


def test_validation_counts_an_empty_class_as_one():
    from PuzzleLib.Datasets.Utils import validate

    scores = np.eye(3, dtype=np.float32)[[0, 0, 1, 1, 1]]

    assert validate(Identity(), scores, np.int32([0, 0, 0, 1, 2])) == pytest.approx((7 / 9, 5 / 9, 3 / 5))


def test_labels_are_counted_and_lists_are_merged_split_and_padded(capsys):
    from PuzzleLib.Datasets import Utils

    flat, mesh = Utils.merge2D(lists := [["a", "b"], [], ["c"]])

    assert (flat, mesh[2], Utils.split2D(flat, mesh)) == (["a", "b", "c"], {"x1": 2, "x2": 3}, lists)
    assert Utils.merge([lists, [[1]]]) == [flat, [1]]
    assert [Utils.resizeDataToSize(flat, size) for size in (2, 4)] == [flat, [*flat, ""]]
    assert (Utils.getDim(np.array([3, 0, 3]), log=True), Utils.checkShape(flat, lists)) == (4, 3)
    assert capsys.readouterr().out == "Class 0: 1 samples\nClass 3: 2 samples\n"
    with pytest.raises(ValueError, match="3 samples, but 1 labels"):
        Utils.checkShape(flat, [0])
