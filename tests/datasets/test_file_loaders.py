import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from puzzle.datasets import DatasetError, PathLoader, TarLoader, ZipLoader, bundles
from tests.datasets.data_files import namesIn, tarBytes, tarHeader, writeFiles, zipBytes
from tests.systems import NO_SUCH_FILE, canLink

NUMBERS = {"a.txt": b"1", "b/c.TXT": b"2 3", "b/été d.txt": b"4", "e.txt": b"5 6 7"}
CLUTTER = dict.fromkeys([".DS_Store", "b/._c.txt", "__MACOSX/a.txt", ".git/x.txt", "notes.md"], b"clutter")


def numbers(file):
    return np.array(file.read().split(), np.int32)


def png(pixels):
    stream = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(np.uint8(pixels)).save(stream, "png")
    return stream.getvalue()


@pytest.fixture(params=["folder", "zip", "tar", "tar.gz", "tar.bz2", "tar.xz"])
def kind(request):
    return request.param


@pytest.fixture
def Loader(kind):
    return {"folder": PathLoader, "zip": ZipLoader}.get(kind, TarLoader)


@pytest.fixture
def write(kind, tmp_path):
    def write(files, stem="input"):
        path = tmp_path / f"{stem}.{kind}"
        if kind == "folder":
            writeFiles(path, files)
        else:
            path.write_bytes(zipBytes(files) if kind == "zip" else tarBytes(files, kind[4:]))
        return path

    return write


def test_pictures_run_from_minus_one_to_one_and_only_the_cache_is_written(Loader, write, rng, tmp_path):
    colour, grey = rng.integers(256, size=(2, 5, 3)), rng.integers(256, size=(2, 5))
    path = write({"a/grey.PNG": png(grey), "b.png": png(colour), "._b.png": b"fork"})
    before = namesIn(tmp_path)
    for loader in (Loader(), Loader()):
        data = loader.load(str(path), log=False)

        assert (data.dtype, loader.filenames) == (np.float32, ["a/grey.PNG", "b.png"])
        assert_allclose(data[:], np.array([[grey] * 3, colour.transpose(2, 0, 1)]) / 255 * 2 - 1, atol=1e-6)
        assert namesIn(tmp_path) == sorted([*before, f"{path.name}.hdf"])
    loader.clear()
    assert namesIn(tmp_path) == before


def test_grey_pictures_alone_have_one_map(Loader, write):
    assert Loader().load(write({"a.png": png([[0, 255]])}), log=False)[:].tolist() == [[[[-1, 1]]]]


@pytest.mark.parametrize(("maxsamples", "filepacksize"), [(None, 5000), (None, 1), (2, 2), (5, 3), (100, 2)])
def test_a_function_makes_any_number_of_samples_from_each_file(Loader, write, maxsamples, filepacksize):
    loader = Loader(numbers, exts=["txt"], dataname="counts")
    inputs = [write(NUMBERS | CLUTTER), write({"z.txt": b"8"}, "more")]
    data = loader.load(inputs, maxsamples, filepacksize, log=False)

    assert (data.name, data[:].tolist()) == ("/counts", [1, 2, 3, 4, 5, 6, 7, 8][:maxsamples])
    assert loader.filenames == ["a.txt", *["b/c.TXT"] * 2, "b/été d.txt", *["e.txt"] * 3, "z.txt"][:maxsamples]


@pytest.mark.parametrize("window", [2, 1 << 20])
def test_a_function_chooses_and_orders_the_files(Loader, write, window, monkeypatch):
    monkeypatch.setattr(bundles, "WINDOW_BYTES", window)
    loader = Loader(numbers, "txt", onFileList=lambda names: [*names[:0:-1], names[-1]])

    assert loader.load(write(NUMBERS), log=False)[:].tolist() == [5, 6, 7, 4, 2, 3, 5, 6, 7]


def test_a_function_may_be_given_paths(tmp_path):
    writeFiles(tmp_path / "in", NUMBERS)
    loader = PathLoader(lambda path: [Path(path).stat().st_size], ".txt", doOpen=False)

    assert loader.load(tmp_path / "in", log=False)[:].tolist() == [1, 3, 1, 5]


def test_a_new_file_in_a_folder_is_seen_and_a_loop_is_not_followed(tmp_path):
    writeFiles(folder := tmp_path / "in", {"a.png": png([[0]])})
    if canLink():
        (folder / "loop").symlink_to(folder)
    assert len(PathLoader().load(folder, log=False)) == 1

    writeFiles(folder, {"deep/b.png": png([[0]])})
    assert len(PathLoader().load(folder, log=False)) == 2


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.txt": b"1"}, {}, r"has no files that end in \.png, \.jpg, \.jpeg"),
        ({"a.png": [[0]], "b.png": b"<html>"}, {}, r"cannot read the image .*b\.png"),
        ({"a.png": [[0]], "b.png": [[0, 0]]}, {}, r"b\.png.* \(1, 1, 2\), but .*a\.png.* \(1, 1, 1\); pass an onFile"),
        ({"a.png": b"x"}, {"onFile": numbers}, r"onFile failed on .*a\.png.*ValueError"),
        ({"a.png": b"x"}, {"onFile": lambda file: None}, "must return an array of numbers"),
        ({"a.png": b"x"}, {"onFileList": lambda names: names.sort()}, "onFileList must return some of the names"),
        ({"a.png": b"x"}, {"onFileList": lambda names: ["../b.png"]}, "which it was not given"),
        ({"a.png": b"x"}, {"dataname": "/"}, "dataname must be a plain name"),
        ({"a.png": b"x"}, {"exts": []}, "exts must be endings"),
    ],
)
def test_a_fault_is_named_and_leaves_no_cache(Loader, write, files, options, message, tmp_path):
    pytest.importorskip("PIL")
    path = write({name: content if isinstance(content, bytes) else png(content) for name, content in files.items()})
    before = namesIn(tmp_path)

    with pytest.raises(DatasetError, match=message):
        Loader(**options).load(path, log=False)
    assert namesIn(tmp_path) == before


@pytest.mark.parametrize(("Loader", "pack"), [(ZipLoader, zipBytes), (TarLoader, tarBytes)])
def test_names_that_point_outside_an_archive_write_nothing(Loader, pack, tmp_path):
    writeFiles(tmp_path, {"in/archive": pack({"../up.txt": b"1", f"{tmp_path}/absolute.txt": b"2"})})

    assert Loader(numbers, "txt").load(tmp_path / "in/archive", log=False)[:].tolist() == [1, 2]
    assert namesIn(tmp_path) == ["in/archive", "in/archive.hdf"]


def test_a_link_in_a_tar_reaches_only_its_own_members(tmp_path):
    for name, target in (("inside", "a.txt"), ("outside", str(tmp_path / "other.txt"))):
        link = tarHeader("link.txt", kind=tarfile.SYMTYPE, target=target)
        writeFiles(tmp_path, {name: link + tarBytes({"a.txt": b"1"}), "other.txt": b"2"})

    assert TarLoader(numbers, "txt").load(tmp_path / "inside", log=False)[:].tolist() == [1, 1]
    with pytest.raises(DatasetError, match=r"link\.txt in .* not found"):
        TarLoader(numbers, "txt").load(tmp_path / "outside", log=False)


@pytest.mark.parametrize(
    ("Loader", "content", "message"),
    [
        (ZipLoader, zipBytes(NUMBERS)[:-30], "is damaged, or not a zip archive"),
        (ZipLoader, zipBytes(NUMBERS, zipfile.ZIP_STORED).replace(b"5 6 7", b"5 0 7"), "e.txt in .* Bad CRC"),
        (ZipLoader, zipBytes(NUMBERS, zipfile.ZIP_BZIP2), "packed by method 12; pack it again"),
        (TarLoader, zipBytes(NUMBERS), "is damaged, or not a tar archive"),
        (TarLoader, tarBytes(NUMBERS)[:1024], "it ends early"),
        (TarLoader, tarBytes(NUMBERS).replace(b"e.txt", b"f.txt"), "a bad header near byte"),
        (TarLoader, tarBytes(NUMBERS, "gz")[:-8] + bytes(8), "CRC check failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_not_taken_for_a_shorter_one(Loader, content, message, tmp_path):
    writeFiles(tmp_path, {"archive": content})

    with pytest.raises(DatasetError, match=message):
        Loader(numbers, "txt").load(tmp_path / "archive", log=False)


def test_a_missing_input_is_named(Loader, tmp_path):
    with pytest.raises(DatasetError, match=f"nowhere cannot be read: {NO_SUCH_FILE}"):
        Loader().load(tmp_path / "nowhere", log=False)
