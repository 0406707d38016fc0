import os
import shutil

import h5py
import pytest
from numpy.testing import assert_array_equal

from puzzle.datasets import Cifar10Loader, DatasetError, cache
from tests.datasets.data_files import cifarFiles, namesIn, tarBytes
from tests.helpers import runPython
from tests.systems import ON_WINDOWS, needsLinks, windowsLacks

ARCHIVE, CACHE = "cifar-10-python.tar", "cifar10.hdf"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / ARCHIVE).write_bytes(tarBytes(cifarFiles()))
    return tmp_path / "set"


def pixels(folder, compress="gzip", **options):
    data, _ = Cifar10Loader(**options).load(folder, compress)
    with data.file:
        return data[:]


@pytest.mark.parametrize("compress", ["gzip", "lzf", None])
def test_a_cache_is_plain_hdf5_and_is_used_again_in_a_renamed_folder(folder, compress, capsys):
    first = pixels(folder, compress)
    assert capsys.readouterr().err == f"Cifar10Loader: making {folder / CACHE}\n"
    folder = folder.rename(folder.with_name("moved"))

    assert_array_equal(pixels(folder, compress), first)
    assert not capsys.readouterr().err
    with h5py.File(folder / CACHE) as hdf:
        assert hdf["data"].compression == compress


@pytest.mark.parametrize("damage", [lambda old: old[:-100], lambda old: old[:-9999] + b"noise" + old[-9994:]])
def test_a_damaged_cache_is_made_again(folder, damage, capsys):
    first = pixels(folder, None)
    (folder / CACHE).write_bytes(damage((folder / CACHE).read_bytes()))

    assert_array_equal(pixels(folder, None), first)
    assert capsys.readouterr().err.count("making") == 2


def test_a_cache_that_came_with_the_data_is_not_believed(folder, capsys):
    pixels(folder)
    status = (folder / ARCHIVE).stat()
    if ON_WINDOWS:
        os.replace(shutil.copy2(folder / ARCHIVE, folder / "unpacked"), folder / ARCHIVE)
    while not ON_WINDOWS and (folder / ARCHIVE).stat().st_ctime_ns == status.st_ctime_ns:
        os.utime(folder / ARCHIVE, ns=(status.st_atime_ns, status.st_mtime_ns))  # As unpacking does.
    pixels(folder)

    assert capsys.readouterr().err.count("making") == 2


def test_what_a_function_made_is_never_used_again(folder):
    assert [pixels(folder, onSample=lambda _, n=n: [n]).max() for n in (1, 2)] == [1, 2]
    assert pixels(folder).shape == (12, 3, 32, 32)


@needsLinks
def test_a_link_in_place_of_the_cache_is_not_written_through(folder, tmp_path, capsys):
    (folder / CACHE).symlink_to(tmp_path / "elsewhere")

    assert len(pixels(folder)) == 12
    assert not (tmp_path / "elsewhere").exists()
    assert "another program's file has its name); reading into memory" in capsys.readouterr().err


def test_a_cache_may_be_kept_elsewhere(folder, tmp_path):
    pixels(folder, cachename=str(tmp_path / "own.hdf"))

    assert namesIn(tmp_path) == ["own.hdf", f"set/{ARCHIVE}"]


def test_samples_that_fit_nowhere_are_an_error(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_IN_MEMORY", 1000)

    with pytest.raises(DatasetError, match=r"read-only or missing.*set cachename"):
        pixels(folder, cachename="missing/own.hdf")


@windowsLacks("a limit on the size of files")
@pytest.mark.parametrize("room", [100, 30_000])
def test_a_full_disk_costs_only_the_cache(folder, room):
    code = """
        import resource, sys
        from puzzle.datasets import Cifar10Loader
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
        print(Cifar10Loader().load(sys.argv[1])[0][:].sum())
    """
    result = runPython(code, folder, room, PYTHONDONTWRITEBYTECODE=1)

    assert "(File too large); reading into memory" in result.stderr
    assert namesIn(folder) == [ARCHIVE]
    assert float(result.stdout) == pytest.approx(pixels(folder).sum())


def test_an_unknown_compression_is_named(folder):
    with pytest.raises(DatasetError, match="compress must be 'gzip', 'lzf' or None, got 'zip'"):
        pixels(folder, "zip")


@pytest.mark.parametrize("writes", [1, 3])
def test_ctrl_c_in_the_middle_of_a_write_leaves_the_process_working(writes, tmp_path):
    code = """
        import itertools, signal, sys, numpy as np
        from puzzle.datasets import PathLoader, cache

        def write(disk, content, usual=cache._Disk.write, count=itertools.count(1)):
            if next(count) == int(sys.argv[2]):
                signal.raise_signal(signal.SIGINT)
            return usual(disk, content)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        cache._Disk.write, loader = write, PathLoader(lambda file: np.ones((200, 50)))
        try:
            loader.load(sys.argv[1], log=False)
        except KeyboardInterrupt:
            print(len(loader.load(sys.argv[1], log=False)))
    """
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").touch()
    result = runPython(code, tmp_path / "a", writes)

    assert (result.stdout, result.stderr) == ("200\n", "")
