import io
import os
import subprocess
import sys

import numpy as np
import pytest

import puzzle
from puzzle.cli import main
from puzzle.compat import visual
from puzzle.datasets import MnistLoader, validate
from puzzle.modules import Identity, Linear
from tests.cli.test_cli import COMMAND
from tests.datasets.idx_files import writeDigits
from tests.helpers import chain, environment


class BrokenPipe(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


def closed():
    (stream := io.StringIO()).close()
    return stream


@pytest.mark.parametrize("stream", [lambda: None, closed, BrokenPipe], ids=["absent", "closed", "broken"])
def test_work_is_done_though_nobody_can_read_of_it(stream, tmp_path, monkeypatch):
    writeDigits(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream())
        patch.setattr(sys, "stderr", stream())

        assert len(MnistLoader().load(tmp_path)[0])
        assert validate(Identity(), np.eye(2, dtype=np.float32), [0, 1], log=True) == (1, 1, 1)
        assert visual.fullstats([0, 1], [0, 1])[0] == [[1, 0], [0, 1]]
        assert puzzle.timeKernel(int, looplength=1) >= 0
        assert main(["demo", "--epochs", "1"]) == 0
        assert main(["show", str(tmp_path / "absent.hdf")]) == 1


def test_what_a_console_cannot_encode_is_spelt_out(tmp_path, monkeypatch):
    chain(Linear(1, 1, name="été")).save(path := tmp_path / "net.hdf")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))

    assert main(["show", str(path)]) == 0
    assert rb"\xe9t\xe9" in console.buffer.getvalue()


def test_the_command_is_quiet_when_its_reader_has_left(tmp_path):
    Linear(1, 1).save(path := tmp_path / "net.hdf")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-c", COMMAND, "show", path]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment(PYTHONUNBUFFERED=None))

    assert (result.returncode, result.stderr) == (0, b"")
