"""Checkpoints that go from one platform to another: `python -m tests.checkpoint.exchange write|read FOLDER`.

They are the files that a release is frozen with, which pass the same tests, and a net in each of the other float types.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

import puzzle
from puzzle.modules import BatchNorm, Linear
from tests import released
from tests.released.saved.nets import chain
from tests.released.saved.observing import stateOf, stored, withPrefix
from tests.released.saved.write import writeAll

TYPES = {"float16": "lzf", "float64": "gzip"}  # With a compression each.


def write(folder):
    writeAll(folder)
    for name, compress in TYPES.items():
        (net := chain(Linear(2, 5), BatchNorm(5), name="été 猫")).calcMode(np.dtype(name))
        net.setAttr("counts", np.random.randint(100, size=3))  # Of C's long, whose width differs.
        net.save(folder / f"{name}.hdf", compress=compress)
        np.savez(folder / f"{name}.npz", **withPrefix("state", stateOf(net)), **{"counts/0": net.getAttr("counts")})


def read(folder):
    for name in TYPES:
        net, expected = puzzle.load(folder / f"{name}.hdf"), folder / f"{name}.npz"
        assert (net.name, net.calctype) == ("été 猫", np.dtype(name).type)
        np.testing.assert_equal(stateOf(net), stored(expected, "state"))
        np.testing.assert_equal(net.getAttr("counts"), stored(expected, "counts")["0"])

    released.FROZEN = folder.absolute()
    return pytest.main(["-q", str(released.HERE / "test_saved_files.py")])


if __name__ == "__main__":
    sys.exit({"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2])))
