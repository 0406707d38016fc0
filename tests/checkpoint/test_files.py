import contextlib
import errno
import io
import os
import signal
import subprocess
import sys
import textwrap
import time

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.errors import BlueprintError, CheckpointError
from puzzle.modules import Linear
from puzzle.optimizers import Adam
from tests.checkpoint.nets import contentsOf, edited, mlp, small
from tests.helpers import chain, environment, runPython, stateOf
from tests.systems import ON_WINDOWS, needsLinks, windowsLacks
from tests.test_docs import runPage


@contextlib.contextmanager
def refused(net, message):
    before = stateOf(net)
    with pytest.raises(CheckpointError, match=message):
        yield
    assert stateOf(net) == before


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = runPage("docs/checkpoints.md")

    assert stateOf(page["twin"]) == stateOf(page["net"]) == stateOf(page["resumed"])
    assert type(page["rebuilt"][0]) is page["Block"]


@pytest.mark.parametrize("form", [str, lambda path: path])
def test_saving_makes_folders_and_loading_does_not(form, tmp_path):
    net, path = small(), tmp_path / "a" / "é b" / "net.hdf"
    with refused(net, r"cannot load .*net\.hdf.*No such file"):
        net.load(form(path))
    assert list(tmp_path.iterdir()) == []

    assert net.save(form(path)) is None
    assert (stateOf(puzzle.load(form(path))), list(path.parent.iterdir())) == (stateOf(net), [path])


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("compress", ["gzip", "lzf", None])
def test_bytes_are_a_file(form, compress):
    net = small()
    image = net.save(compress=compress)

    assert stateOf(puzzle.load(form(image))) == stateOf(net)
    with h5py.File(io.BytesIO(image)) as file:
        assert file["params/0"].compression == file["attrs/.1.mean"].compression == compress


def test_a_file_has_no_time_stamp_so_equal_saves_are_equal_bytes():
    (optimizer := Adam()).setupOn(net := small("a/b/c"), useGlobalState=True)
    for image in net.save(), optimizer.save():
        with h5py.File(io.BytesIO(image)) as file:
            file.visit((names := []).append)
            assert [name for name in names if h5py.h5g.get_objinfo(file.id, name.encode()).mtime] == []


def test_an_open_file_is_closed_by_a_net_alone_and_the_error_says_so(tmp_path):
    net, optimizer = small(), Adam()
    optimizer.setupOn(net)
    file = h5py.File(tmp_path / "all.hdf", "w")
    optimizer.save(file)
    net.save(file)
    with refused(net, "a closed file.*isRoot=False"):
        optimizer.save(file, "again")

    file = h5py.File(tmp_path / "all.hdf")
    optimizer.load(file)
    puzzle.load(file)
    net.load(file, isRoot=False)
    net.load(file)
    assert not file


def test_nets_share_a_file_by_name_and_its_blueprint_is_the_first_ones():
    first, second, twin, numbers = small("first"), small("second"), small("second"), {}
    second.setVar("0.W", first.getVar("0.W"))
    with h5py.File(io.BytesIO(), "w") as file:
        for net in first, second:
            net.save(file, numbers, isRoot=False)
        twin.load(file, isRoot=False)

        assert (len(file["params"]), stateOf(twin), stateOf(puzzle.load(file))) == (11, stateOf(second), stateOf(first))
        with pytest.raises(BlueprintError, match="of the net 'first', not of 'second'"):
            puzzle.load(file, name="second")
        with refused(first, "already has"):
            first.save(file, isRoot=False)


def test_each_group_of_a_file_holds_a_whole_checkpoint():
    nets = {"a": small(), "b": mlp()}
    with h5py.File(io.BytesIO(), "w") as file:
        for key, net in nets.items():
            net.save(file.create_group(key))

        assert [stateOf(puzzle.load(file[key])) for key in nets] == [stateOf(net) for net in nets.values()]


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_changes_nothing(share):
    net, image = small(), small().save()
    for load in net.load, puzzle.load:
        with refused(net, "cut short"):
            load(image[: int(share * len(image))])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (lambda: mlp().save(), r"no 'links/\.1\.scale', nor 3 more .* another net"),
        (lambda: small("other").save(), "load it with name='other'"),
        (lambda: small(width=4).save(), r"\.2\.W has shape \(5, 3\) here, but \(5, 4\) in the file"),
        (lambda: edited(small().save(), {"params/4": np.ones((1, 3), "f")}), r"\(5, 3\) here, but \(1, 3\)"),
        (lambda: edited(small().save(), {"attrs/.1.var": np.ones(5, "f")}), r"\.1\.var has shape"),
        (lambda: edited(small().save(), {"params/5": None}), "no dataset 'params/5'"),
        (lambda: edited(small().save(), {"links/.2.b": 0.5}), "must be one integer"),
        (lambda: edited(small().save(), {"formatVersion": 2}), "format version 2.* up to 1; upgrade"),
        (lambda: io.BytesIO(), "expected a path, bytes or an open h5py file, got BytesIO"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(image, message):
    net = small()
    with refused(net, message):
        net.load(image())


def test_damaged_compressed_weights_change_nothing():
    net, image = small(), bytearray(small().save(compress="gzip"))
    with h5py.File(io.BytesIO(image)) as file:
        chunk = file["params/4"].id.get_chunk_info(0)
    image[chunk.byte_offset + chunk.size // 2] ^= 1

    with refused(net, "cannot load"):
        net.load(image)


def test_by_default_no_weights_are_deflated_and_a_flipped_bit_still_shows():
    net, image = small(), bytearray(small().save())
    with h5py.File(io.BytesIO(image)) as file:
        assert {dataset.compression for dataset in file["params"].values()} == {None}
        image[image.index(file["params/0"][()].tobytes())] ^= 1

    with refused(net, "cannot load"):
        net.load(image)


def test_a_newer_format_is_neither_rebuilt_nor_added_to():
    net, image = small("new"), edited(small().save(), {"formatVersion": 2})
    with refused(net, "format version 2"):
        puzzle.load(image)
    with refused(net, "format version 2"):
        net.save(h5py.File(io.BytesIO(image), "r+"))


@pytest.mark.parametrize("key", ["blueprint", "details"])
@pytest.mark.parametrize("text", ["{", "[]", '{"modules": 3}', '{"variables": 3, "attrs": []}', 5])
def test_a_malformed_blueprint_leaves_the_weights_usable(key, text):
    net, twin = Linear(2, 2), Linear(2, 2)
    twin.load(edited(net.save(), {key: text}))

    assert stateOf(twin) == stateOf(net)
    with pytest.raises(BlueprintError):
        puzzle.load(edited(chain(net).save(), {key: text}))


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_data_in_other_files_is_not_read(kind, tmp_path):
    net, other = small(), tmp_path / "other.hdf"
    small().save(other)
    with h5py.File(io.BytesIO(edited(small().save(), {"params/5": None})), "r+") as file:
        if kind == "link":
            file["params/5"] = h5py.ExternalLink(str(other), "params/5")
        else:
            file.create_dataset("params/5", (3,), "f", external=[(str(other), 0, 12)])

        with refused(net, "no dataset 'params/5'|kept in another file"):
            net.load(file, isRoot=False)


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failing_disk_keeps_the_old_file(failing, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "full")

    net, path = small(), tmp_path / "net.hdf"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, failing, fail)
    with refused(net, r"cannot save .*net\.hdf.*No space left"):
        net.save(path)

    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


@windowsLacks("a limit on the size of files")
def test_a_write_that_stops_halfway_keeps_the_old_file(tmp_path):
    code = """
        import resource, sys, puzzle
        net = puzzle.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            net.save(sys.argv[1])
        except puzzle.errors.CheckpointError as error:
            print(error)
    """
    path, image = tmp_path / "net.hdf", small().save()
    path.write_bytes(image)

    assert "File too large" in runPython(code, path, PYTHONDONTWRITEBYTECODE=1).stdout
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (image, [path])


@windowsLacks("fork")
def test_a_kill_leaves_the_whole_old_or_the_whole_new_state(tmp_path, rng):
    # One parent forks every writer, to pay for the imports once. It kills each when a line arrives.
    code = """
        import itertools, os, signal, sys, h5py, puzzle
        net = puzzle.load(sys.argv[1])
        for trial in range(20):
            if not (writer := os.fork()):
                for count in itertools.count(1000 * trial):
                    for var in net.getVarTable():
                        var.data.set(var.data.get() * 0 + count)
                    net.setAttr("count", count)
                    net.save(sys.argv[1], compress=None)
                    if count == 1000 * trial:
                        print("saving", flush=True)
            sys.stdin.readline()
            os.kill(writer, signal.SIGKILL)
            print(os.waitpid(writer, 0)[1], flush=True)
            sys.stdin.readline()
    """
    path = tmp_path / "net.hdf"
    chain(Linear(700, 700), Linear(700, 700)).save(path, compress=None)
    command, pipe = [sys.executable, "-c", textwrap.dedent(code), path], subprocess.PIPE
    with subprocess.Popen(command, env=environment(PUZZLE_NUM_THREADS=1), bufsize=0, stdin=pipe, stdout=pipe) as parent:
        for trial, delay in enumerate(rng.uniform(0, 0.04, 20)):
            assert parent.stdout.readline() == b"saving\n"
            time.sleep(delay)
            parent.stdin.write(b"\n")
            assert parent.stdout.readline() == b"9\n"

            net = puzzle.load(path)
            assert net.getAttr("count") >= 1000 * trial
            assert all((var.data.get() == net.getAttr("count")).all() for var in net.getVarTable())
            parent.stdin.write(b"\n")

    assert set(tmp_path.iterdir()) == {path, *tmp_path.glob(".net.hdf.*.tmp")}


@needsLinks
def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    net, target, link = small(), tmp_path / "net.hdf", tmp_path / "latest.hdf"
    target.touch(0o600)
    link.symlink_to(target)
    net.save(link)

    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o666 if ON_WINDOWS else 0o600)
    assert_array_equal(contentsOf(target.read_bytes())["params/0"], net[0].W.get())


def test_a_bad_target_or_option_is_refused(tmp_path):
    net = small()
    for arguments, message in [
        ({"hdf": tmp_path}, "not a regular file"),
        ({"hdf": 3}, "expected a path, .* got int"),
        ({"compress": "zip"}, "compress must be .* got 'zip'"),
    ]:
        with refused(net, message):
            net.save(**arguments)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_that_lands_in_a_finaliser_is_not_lost():
    class Handle:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    net = Linear(1, 1)
    net.varLoader = lambda *_: bool(Handle())
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            net.load(net.save())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
