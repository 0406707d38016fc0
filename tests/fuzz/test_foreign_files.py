"""Damaged files of Caffe, MXNet and NORB are read or refused, and a refusal writes nothing."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.compat import caffe, mxnet
from puzzle.datasets import SmallNorbLoader
from puzzle.errors import PuzzleError
from tests.compat.foreign_files import caffeClass, layer, mxnetBytes, oldBlob, symbolsOf
from tests.datasets.norb_files import INFO, PAIRS, matrixBytes, writeNorb
from tests.fuzz.harness import fuzz, mutations

W, B = np.ones((2, 1, 1, 2), np.float32), np.ones(2, np.float32)
NEW = [layer("c/1", "Convolution", W, B), layer("n", "BatchNorm", B, B, [1]), layer("s", "Scale", B, B)]
NEW += [layer("f", "InnerProduct", W[:, 0, 0], B), layer("p", "PReLU", B)]
OLD = [{"name": "f", "type": 14, "blobs": [oldBlob(B)]}, {"layer": {"type": "conv", "blobs": [oldBlob(W)]}}]
PARAMS = {"arg:c_weight": W, "arg:c_bias": B, "aux:n_moving_var": B.astype(np.float16)}


@contextlib.contextmanager
def folderWith(content):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source")).write_bytes(content)
        try:
            yield source, Path(folder, "out.hdf")
        except PuzzleError:
            assert [path.name for path in Path(folder).iterdir() if path.suffix != ".mat"] in ([], ["source"])
            raise


def readCaffe(content):
    with folderWith(content) as (source, target):
        caffe.js2hdf(source, target)


def readMxnet(content):
    with folderWith(content) as (source, target), source.open("rb") as file:
        mxnet.readHeader(file)
        tensors = mxnet.readData(file)
        mxnet.buildHdf(mxnet.readKeys(file), tensors, symbolsOf(c="Convolution", n="BatchNorm"), target, "net")


def readNorb(content, kind):
    with folderWith(content) as (source, _):
        source.replace(writeNorb(source.parent)[kind])
        SmallNorbLoader(lambda picture: picture[0]).load(source.parent, kind == "info", log=False)[0].file.close()


CASES = [
    (readCaffe, caffeClass("Net")(name="net", layer=NEW).SerializeToString()),
    (readCaffe, caffeClass("Net", packed=False)(layer=NEW).SerializeToString()),
    (readCaffe, caffeClass("Net")(layers=OLD).SerializeToString()),
    (readMxnet, mxnetBytes(PARAMS)),
    (readMxnet, mxnetBytes(PARAMS, 0xF993FACA)),
    (readNorb, matrixBytes(PAIRS[:3]), "dat"),
    (readNorb, matrixBytes(INFO[:3]), "info"),
]
DAMAGED = st.one_of(st.tuples(st.just(f), mutations(valid, hot=24), *map(st.just, rest)) for f, valid, *rest in CASES)


@fuzz(60)
@given(DAMAGED)
def test_damage_is_reported(sandbox, case):
    sandbox.run(*case)


@pytest.mark.slow
@fuzz(3000)
@given(DAMAGED)
def test_much_more_damage_is_reported(sandbox, case):
    sandbox.run(*case)


def test_the_undamaged_files_are_read(sandbox):
    assert [sandbox.run(*case) for case in CASES] == [None] * len(CASES)
