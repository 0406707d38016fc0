"""What a program's own loaders, handlers and layers take from PuzzleLib's bases."""

import contextlib
import io
import tarfile
import zipfile

import numpy as np
import pytest

from puzzle.errors import NodeError
from tests.compat.support import installed
from tests.helpers import tensor

with installed():
    from PuzzleLib import Datasets, Modules
    from PuzzleLib.Containers import Graph
    from PuzzleLib.Datasets.DataLoader import DataLoader
    from PuzzleLib.Datasets.InputLoader import InputLoader
    from PuzzleLib.Handlers import Trainer
    from PuzzleLib.Handlers.Handler import Handler


def firstByte(file):
    return np.frombuffer(file.read(1), np.uint8)[None]


def test_a_loader_of_ones_own_keeps_its_names_and_clears_its_cache(tmp_path):
    (cache := tmp_path / "own.hdf").touch()
    for loader in DataLoader("x", str(cache)), DataLoader(cachename=cache), DataLoader():
        loader.clear()

    assert not cache.exists()
    assert [DataLoader(names).datanames for names in (None, "x", ("a", "b"))] == [["data"], ["x"], ["a", "b"]]
    assert Datasets.ZipLoader(dataname="x").datanames == ["x"]


def test_an_input_of_ones_own_is_read_through_the_four_methods(tmp_path):
    shelves = {"top/": {"b.bin": b"\2", "a.txt": b"\1", "c.bin": b"\3"}, "low": {"d.bin": b"\4"}}

    class ShelfLoader(InputLoader):
        def checkInput(self, name):
            if name not in shelves:
                raise LookupError(name)

        def openInput(self, name):
            return contextlib.nullcontext(shelves[name])

        def loadFilelist(self, shelf):
            return [name for name in shelf if name.endswith(tuple(self.exts))]

        def openFile(self, shelf, name):
            return io.BytesIO(shelf[name])

    loader = ShelfLoader(firstByte, "bin", cachename=tmp_path / "cache.hdf")

    assert loader.load(["top/", "low"], log=False)[:].tolist() == [[2], [3], [4]]
    assert loader.filenames == ["b.bin", "c.bin", "d.bin"]
    with pytest.raises(LookupError, match="middle"):
        loader.load("middle", log=False)


@pytest.mark.parametrize("kind", ["Path", "Zip", "Tar"])
def test_a_subclass_of_a_file_loader_may_change_one_method(kind, tmp_path):
    (folder := tmp_path / "Path").mkdir()
    with zipfile.ZipFile(tmp_path / "Zip", "w") as zipped, tarfile.open(tmp_path / "Tar", "w") as tarred:
        for name in "a.bin", "b.bin", "c.txt":
            (folder / name).write_text(name)
            zipped.write(folder / name, name)
            tarred.add(folder / name, name)

    class Backwards(getattr(Datasets, f"{kind}Loader")):
        def loadFilelist(self, opened):
            return super().loadFilelist(opened)[::-1]

    assert Backwards(firstByte, "bin").load(tmp_path / kind, log=False)[:].tobytes() == b"ba"


def test_a_handler_measures_maps_and_slices_nested_data():
    data = [np.arange(5), [np.arange(5) * 2, np.ones((5, 2))]]

    assert Handler.getDataSize(data) == Trainer.getDataSize(data[1][1]) == 5
    assert Handler.parseShapeTree(data, np.ndim) == [1, [1, 2]]
    assert Handler.parseShapeTree(data, lambda array, aux: array.ndim * aux, [1, [2, 3]]) == [1, [2, 6]]
    assert Handler.sliceData(data, 1, 3, np.ndarray.tolist) == [[3, 4], [[6, 8], [[1, 1]] * 2]]


def test_a_layer_repeats_its_options_and_reads_the_form_of_nested_data():
    data = [tensor([1, 2]), [tensor([[1]], np.int32)]]

    assert [Modules.Conv2D.repeat(value, 2) for value in (3, [1, 2])] == [(3, 3), (1, 2)]
    assert Modules.Module.acquireShapesFrom(data) == [(2,), [(1, 1)]]
    assert Modules.Module.acquireDtypesFrom(data) == [np.float32, [np.int32]]


@pytest.mark.parametrize("kind", [Modules.MaxPool1D, Modules.MaxPool2D])
def test_the_switch_of_a_pools_mask_has_two_names(kind):
    (pool := kind()).useMask = True
    assert (pool.withMask, pool.getBlueprint()["scheme"]["useMask"]) == (True, True)
    pool.withMask = False
    assert pool.useMask is False


def test_a_nodes_parents_may_come_in_lists():
    start = Modules.Split(1, (1, 1, 1)).node([])
    a, b = (Modules.Add().node([None, [(start, 0)] * count]) for count in (10, 100))
    end = Modules.Concat(1).node([a, [(start, [2, 1]), []]], None, b)

    assert Graph(start, end)(tensor([[1, 2, 3]])).get().tolist() == [[10, 3, 2, 100]]
    with pytest.raises(NodeError, match="call its node"):
        Modules.Add().node([a, [Modules.Identity()]])
    assert len(a.fwds) == 1
