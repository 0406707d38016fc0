"""Where Windows differs. Most of it can be shown on any system."""

import errno
import os
import re
import signal
import sys
import tempfile
import threading
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest

import puzzle
from puzzle.backends.cpu import cache, compiler
from puzzle.checkpoint.values import TYPE_NAMES, dtypeNamed
from puzzle.core import files
from puzzle.core.ctrl_c import awaited
from puzzle.datasets import DatasetError, MnistLoader, PathLoader, Serial, workers
from puzzle.errors import CheckpointError
from tests.checkpoint.nets import small
from tests.datasets.idx_files import writeDigits
from tests.handlers.long_run import data, outcomeOf, trainerOf
from tests.helpers import runPython, stateOf
from tests.kernels.test_cache import ANSWER
from tests.systems import needsCompiler, windowsOnly


@pytest.fixture
def asOnWindows(monkeypatch):
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.2)


def test_a_save_waits_for_a_file_that_is_open_for_a_moment(asOnWindows, tmp_path, monkeypatch):
    def replace(old, new, usual=os.replace):
        if refusals:
            raise refusals.pop()
        usual(old, new)

    refusals = [PermissionError(errno.EACCES, "Access is denied")] * 2
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 60)
    (net := small()).save(path := tmp_path / "net.hdf")

    assert (refusals, stateOf(puzzle.load(path))) == ([], stateOf(net))


@windowsOnly
def test_a_file_that_stays_open_is_kept_and_the_cause_is_named(asOnWindows, tmp_path):
    (path := tmp_path / "net.hdf").write_bytes(b"old")
    with path.open("rb"), pytest.raises(CheckpointError, match=r"cannot save .*net\.hdf.*: it is open"):
        small().save(path)

    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("runs/at 12:30.hdf", "':' in a file's name"),
        ("runs/at 12:30/net.hdf", "':' in a folder's name"),
        ("runs\net.hdf", r"'\n' in a file's name; in a Python string, write / or \\ between folders"),
    ],
)
def test_a_name_that_windows_does_not_allow_is_refused_there(name, complaint, asOnWindows, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(f"Windows allows no {complaint}") + "$"):
        small().save(tmp_path / name)

    assert list(tmp_path.iterdir()) == []


def test_a_file_is_replaced_on_a_windows_disk_that_lets_no_mode_be_set(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    for content in b"old", b"new":
        files.writeAtomically(tmp_path / "net.hdf", content)

    assert (tmp_path / "net.hdf").read_bytes() == b"new"


@needsCompiler
def test_a_new_library_is_kept_though_a_virus_scanner_holds_it_for_a_moment(asOnWindows, tmp_path, monkeypatch):
    def replace(old, new, usual=os.replace):
        if old not in scanned:
            scanned.append(old)
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        usual(old, new)

    scanned = []
    monkeypatch.setenv("PUZZLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "replace", replace)

    assert cache.loadLibrary(compiler.findCompiler(), ANSWER).answer() == 42
    assert [path.suffix for path in tmp_path.glob("kernels/*/*")] == [".so"]


@needsCompiler
def test_an_entry_of_the_cache_that_may_not_be_written_to_is_passed_over_at_once(tmp_path, monkeypatch):
    def mkdir(path, *mode, usual=os.mkdir):
        if Path(path).parent.parent == folder:
            refused.append(path)
            assert len(refused) == 1
            raise PermissionError(errno.EACCES, "Access is denied")
        usual(path, *mode)

    monkeypatch.setenv("PUZZLE_CACHE_DIR", str(tmp_path))
    folder, refused = cache.cacheFolder(), []
    monkeypatch.setattr(os, "mkdir", mkdir)
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))

    assert (cache.loadLibrary(compiler.findCompiler(), ANSWER).answer(), len(refused)) == (42, 1)


def test_a_compile_that_ctrl_c_has_ended_begins_again():
    stopped, done = mock.Mock(returncode=0xC000013A, stderr=""), mock.Mock(returncode=0, stdout="built")
    with mock.patch("subprocess.run", side_effect=[stopped, done]):
        assert compiler._run(["cc"]) == "built"
    with mock.patch("subprocess.run", return_value=stopped), pytest.raises(KeyboardInterrupt):
        compiler._run(["cc"])


def test_a_cache_is_cleared_though_its_samples_are_held(tmp_path):
    writeDigits(tmp_path)
    held = [(loader := MnistLoader()).load(tmp_path, log=False) for _ in range(2)]
    loader.clear()

    assert len(list(tmp_path.iterdir())) == 4
    assert {bool(dataset) for pair in held for dataset in pair} == {sys.platform != "win32"}


@windowsOnly
def test_a_cache_that_something_else_has_open_is_neither_cleared_nor_made_twice(asOnWindows, tmp_path, capsys):
    writeDigits(tmp_path)
    seen = []
    (loader := MnistLoader(onSample=lambda pixels: seen.append(1) or pixels)).load(tmp_path, log=False)
    with open(tmp_path / "mnist.hdf", "rb"):
        assert len(loader.load(tmp_path)[0]) == len(seen) / 2
        with pytest.raises(DatasetError, match=r"cannot delete .*mnist\.hdf: it is open"):
            loader.clear()

    assert "still open; call clear() first); reading into memory" in capsys.readouterr().err


def test_a_folders_files_are_in_the_same_order_everywhere(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in "a.txt", "B.txt", "_.txt":
        (folder / name).touch()
    (loader := PathLoader(lambda _: [0], ".txt")).load(folder, log=False)

    assert loader.filenames == ["B.txt", "_.txt", "a.txt"]


def test_a_types_name_gives_the_type_that_numpy_calls_so():
    assert {name: dtypeNamed(name).type for name in TYPE_NAMES} == {name: getattr(np, name) for name in TYPE_NAMES}


def test_the_long_doubles_of_arm_load_anywhere(tmp_path):
    (net := small()).setAttr("x", 0)
    net.save(path := tmp_path / "net.hdf")
    with h5py.File(path, "r+") as file:
        del file["attrs./.x"]
        wide = h5py.h5d.create(file.id, b"attrs./.x", h5py.h5t.IEEE_F128LE, h5py.h5s.create_simple((2,)))
        wide.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([0.1, -2]))

    assert puzzle.load(path).getAttr("x").tolist() == [0.1, -2]


@pytest.mark.parametrize(("before", "after"), [(np.int32, np.int64), (np.int64, np.int32)])
def test_a_run_goes_on_where_its_labels_have_another_width(before, after, tmp_path):
    (images, labels), path = data(24), tmp_path / "run.hdf"
    (straight := trainerOf()).fit(images, labels, 2)
    trainerOf(onBatchFinish=lambda trainer: trainer.stop()).fit(images, labels.astype(before), 2, checkpoint=path)
    with pytest.raises(CheckpointError, match="labelChecksum"):
        trainerOf().fit(images, labels[::-1].astype(after), 2, checkpoint=path)
    (resumed := trainerOf(2)).fit(images, labels.astype(after), 2, checkpoint=path)

    assert outcomeOf(resumed) == outcomeOf(straight)


def test_ctrl_c_ends_a_wait_for_a_batch_that_never_comes():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])  # In another thread, as Windows delivers it.
    try:
        with pytest.raises(KeyboardInterrupt):
            awaited(timer.start() or Future())
    finally:
        timer.join()
        signal.signal(signal.SIGINT, usual)


def test_a_worker_that_was_not_forked_says_which_transformer_it_lacks():
    code = """
        import multiprocessing, numpy as np
        from puzzle.datasets import DatasetError, Serial

        def asInANotebook(batch, threadidx):
            return batch

        multiprocessing.set_start_method("spawn")
        with Serial(np.ones((4, 1)), numofthreads=1) as provider:
            provider.addTransformer(asInANotebook)
            try:
                list(provider.batches(2))
            except DatasetError as error:
                print(error)
    """
    message = runPython(code).stdout

    assert "asInANotebook" in message
    assert "not in a notebook" in message


def numbered(batch, threadidx):
    return batch * 0 + threadidx


@pytest.mark.cpuOnly
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_shares_take_turns_in_few_processes_and_one_that_died_between_chunks_is_replaced(monkeypatch):
    monkeypatch.setattr(workers, "MOST_PROCESSES", 1)
    with Serial(np.ones(70), numofthreads=70) as provider:
        provider.addTransformer(numbered)
        provider.prepareData(chunksize=70)
        assert provider.getData().tolist() == list(range(70))

        assert isinstance(provider._workers._pool.submit(os._exit, 1).exception(), BrokenExecutor)
        provider.prepareData(chunksize=70)
        assert provider.getData().tolist() == list(range(70))


@windowsOnly
def test_one_allowed_core_means_one_thread():
    script = """
        import ctypes
        from puzzle.backends.cpu.threads import threadCount
        assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
        print(threadCount())
    """
    assert runPython(script, PUZZLE_NUM_THREADS=None).stdout.strip() == "1"
