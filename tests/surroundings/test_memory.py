"""A real lack of memory is a MemoryError; a file that only claims a huge size is at fault itself."""

import io
import lzma
import struct
import sys
import zlib

import h5py
import numpy as np
import pytest

import puzzle
from puzzle.cli import main
from puzzle.cost import MSE
from puzzle.datasets import ImageFolder, PathLoader, TarLoader
from puzzle.datasets.reading import readFile
from puzzle.errors import CheckpointError, DatasetError
from puzzle.modules import Identity, Linear
from tests.fuzz.harness import Sandbox, capMemory
from tests.helpers import chain, tensor

Image = pytest.importorskip("PIL.Image")
needsCap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap")


def hoard(*args):
    return np.empty(2**57, np.float32)


def expect(kind, action, *args):
    capMemory(24)
    with pytest.raises(kind):
        action(*args)


def saveLargeNet():
    capMemory(None)
    net = Linear(4000, 4000)
    capMemory(24)
    net.save(compress=None)


def readPicture(root):
    ImageFolder(root, 8)[0]


def listArchive(path):
    capMemory(256)
    TarLoader().load(path, log=False)


@pytest.fixture(scope="module")
def capped():
    sandbox = Sandbox()
    yield lambda *args: sandbox.run(expect, *args)
    sandbox.close()


@needsCap
@pytest.mark.cpuOnly
def test_files_that_are_too_large_for_memory(capped, tmp_path):
    Linear(4000, 4000).save(net := tmp_path / "net.hdf", compress=None)
    (tmp_path / "root/a").mkdir(parents=True)
    Image.new("RGB", (8000, 8000)).save(tmp_path / "root/a/1.png", compress_level=1)

    capped(MemoryError, puzzle.load, net)
    capped(MemoryError, saveLargeNet)
    capped(MemoryError, readFile, net, 1 << 30)
    capped(MemoryError, readPicture, tmp_path / "root")


@needsCap
@pytest.mark.cpuOnly
def test_files_that_only_claim_to_be(capped, tmp_path):
    with h5py.File(stream := io.BytesIO(chain(Linear(300, 300)).save(compress=None)), "r+") as file:
        file.create_dataset("attrs./.claim", (300 << 20,), "u1")
    capped(CheckpointError, puzzle.load, stream.getvalue())

    (tmp_path / "root/a").mkdir(parents=True)
    Image.new("RGB", (1, 1)).save(picture := tmp_path / "root/a/1.bmp")
    picture.write_bytes(picture.read_bytes()[:18] + struct.pack("<II", 9000, 9000) + picture.read_bytes()[26:])
    capped(DatasetError, readPicture, tmp_path / "root")

    packed = bytearray(lzma.compress(bytes(10240)))
    packed[16] = 39  # The dictionary's size, in the header of the first block.
    packed[20:24] = struct.pack("<I", zlib.crc32(packed[12:20]))
    (archive := tmp_path / "a.tar.xz").write_bytes(packed)
    capped(DatasetError, listArchive, archive)


def test_a_users_reader_is_not_blamed(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").touch()

    with pytest.raises(MemoryError):
        PathLoader(onFile=hoard).load(tmp_path / "a", log=False)


def test_a_gradient_is_not_called_wrong_for_it():
    class Greedy(Identity):
        updateGrad = hoard

    with pytest.raises(MemoryError):
        puzzle.gradientCheck(Greedy(), tensor([[1]]), tensor([[0]]), MSE())


@pytest.mark.parametrize(
    ("error", "status", "words"), [(MemoryError, 1, "out of memory"), (KeyboardInterrupt, 130, "int")]
)
def test_the_command_says_what_stopped_it(error, status, words, monkeypatch, capsys):
    def fail():
        raise error

    monkeypatch.setattr("puzzle.cli.printInfo", fail)

    assert main(["info"]) == status
    assert words in capsys.readouterr().err
