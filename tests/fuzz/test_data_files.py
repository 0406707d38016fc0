"""The readers of data files, on damaged files and on files that claim too much."""

import functools
import gzip
import io
import json
import pickle
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.datasets import Cifar10Loader, IMDBLoader, MnistLoader, PathLoader, TarLoader, ZipLoader
from tests.datasets.data_files import (
    WORDS,
    cifarBatches,
    cifarFiles,
    imdbFiles,
    npyBytes,
    objects,
    tarBytes,
    tarHeader,
    writeFiles,
    zipBytes,
)
from tests.datasets.idx_files import idxBytes
from tests.fuzz.harness import fuzz, mutations

IMAGES, LABELS = idxBytes(np.arange(24).reshape(2, 3, 4)), idxBytes(np.arange(2))
MNIST = {
    f"{part}-{name}-ubyte": content
    for part in ("train", "t10k")
    for name, content in (("images-idx3", IMAGES), ("labels-idx1", LABELS))
}
CIFAR, BATCH = cifarFiles(size=1), cifarBatches(1)["test_batch"]
NPZ = imdbFiles()
IMDB = {"imdb.npz": zipBytes(NPZ), "imdb_word_index.json": json.dumps(WORDS).encode()}
MEMBERS = {"a.bin": b"abc" * 20, f"{'long/' * 25}é.bin": b"defg", "b.bin": b"h"}


def lengthOf(file):
    return [len(file.read())]


def readAll(loader, files, given=""):
    with tempfile.TemporaryDirectory() as folder:
        writeFiles(Path(folder), files)
        loaded = loader.load(Path(folder, given), log=False)
        datasets = loaded if isinstance(loaded, tuple) else [loaded]
        with datasets[0].file:
            assert all(len(dataset[:]) for dataset in datasets)


def idx(content):
    readAll(MnistLoader(), MNIST | {"train-images-idx3-ubyte": content})


def cifarBatch(content):
    readAll(Cifar10Loader(), CIFAR | {"cifar-10-batches-py/data_batch_4": content})


def cifarArchive(content):
    readAll(Cifar10Loader(), {"cifar-10-python.tar.gz": content})


def npz(content):
    readAll(IMDBLoader(), IMDB | {"imdb.npz": content})


def member(name, content):
    """Damage behind the zip's checksum, which would otherwise catch it all."""
    npz(zipBytes(NPZ | {name: content}))


def reviews(content):
    member("x_train.npy", content)


def ratings(content):
    member("y_train.npy", content)


def wordIndex(content):
    readAll(IMDBLoader(), IMDB | {"imdb_word_index.json": content})


def zipArchive(content):
    readAll(ZipLoader(lengthOf, "bin"), {"archive": content}, "archive")


def tarArchive(content):
    readAll(TarLoader(lengthOf, "bin"), {"archive": content}, "archive")


def tarWithChecksums(content):
    """Damage behind the checksums of the headers."""
    content = bytearray(content)
    for start in range(0, len(content) - 511, 512):
        if content[start + 257 : start + 262] == b"ustar":
            content[start + 148 : start + 156] = b" " * 8
            content[start + 148 : start + 155] = b"%06o\0" % sum(content[start : start + 512])
    tarArchive(bytes(content))


@functools.cache
def cached():
    """A folder that lasts as long as the process, since a cache is tied to its very sources."""
    folder = tempfile.TemporaryDirectory()
    writeFiles(Path(folder.name), MNIST)
    MnistLoader().load(folder.name, log=False)[0].file.close()
    return folder, Path(folder.name, "mnist.hdf").read_bytes()


def cache(content):
    """`content` is laid over the cache by exclusive or, and sets its length."""
    folder, whole = cached()
    size = len(whole) + len(content) - len(UNCHANGED)
    damaged = bytes(a ^ b for a, b in zip(whole.ljust(size), content.ljust(size, b"\0"), strict=False))
    Path(folder.name, "mnist.hdf").write_bytes(damaged[: max(0, size)])
    data, labels = MnistLoader().load(folder.name, log=False)
    with data.file:
        assert (np.rint(data[:] * 255).ravel().tolist(), labels[:].tolist()) == ([*range(24)] * 2, [0, 1] * 2)


def without(padded):
    """A tar's padding would draw most of the edits."""
    return padded[: (len(padded.rstrip(b"\0")) // 512 + 2) * 512]


UNCHANGED = bytes(8000)
VALID = {
    "idx": (idx, IMAGES),
    "idx.gz": (idx, gzip.compress(IMAGES, mtime=0)),
    "cifar pickle of Python 2": (cifarBatch, CIFAR["cifar-10-batches-py/test_batch"]),
    "cifar pickle, protocol 2": (cifarBatch, pickle.dumps({"labels": [np.int64(1)], "data": BATCH["data"]}, 2)),
    "cifar pickle, protocol 5": (cifarBatch, pickle.dumps({"labels": np.array([1]), "data": BATCH["data"]}, 5)),
    "cifar archive": (cifarArchive, without(tarBytes(CIFAR))),
    "imdb npz": (npz, IMDB["imdb.npz"]),
    "imdb reviews": (reviews, NPZ["x_train.npy"]),
    "imdb labels": (ratings, NPZ["y_train.npy"]),
    "imdb index": (wordIndex, IMDB["imdb_word_index.json"]),
    "zip": (zipArchive, zipBytes(MEMBERS)),
    "pax tar": (tarWithChecksums, without(tarBytes(MEMBERS))),
    "gnu tar": (tarWithChecksums, without(tarBytes(MEMBERS, format=tarfile.GNU_FORMAT))),
    "tar.gz": (tarArchive, gzip.compress(tarBytes(MEMBERS), mtime=0)),
    "tar.bz2": (tarArchive, tarBytes(MEMBERS, "bz2")),
    "tar.xz": (tarArchive, tarBytes(MEMBERS, "xz")),
    "cache": (cache, UNCHANGED),
}


@pytest.mark.parametrize("examples", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", VALID)
def test_a_damaged_file_is_read_or_refused_with_our_own_error(sandbox, kind, examples):
    reader, valid = VALID[kind]
    assert sandbox.run(reader, valid) is None

    @fuzz(examples)
    @given(mutations(valid, hot=300))
    def check(content):
        refusal = sandbox.run(reader, content)
        assert refusal is None or (refusal.startswith("DatasetError") and reader is not cache)

    check()


PIECES = [
    *(bytes([code]) for code in b"()]}NRabeltsud\x85\x86\x87\x88\x94"),
    *(b"K\x01", b"J\xff\xff\xff\x7f", b"U\x02u1", b"U\x02O8", b"U\x04data", b"q\x00", b"h\x00"),
    *(b"cnumpy\n%s\n" % name for name in (b"dtype", b"ndarray", b"scalar", b"_frombuffer")),
    b"c_codecs\nencode\n",
]


@fuzz(40)
@given(st.lists(st.sampled_from(PIECES), max_size=20))
def test_any_run_of_pickle_instructions_is_refused(sandbox, pieces):
    assert sandbox.run(cifarBatch, b"".join(pieces) + b".").startswith("DatasetError")


def claiming(files, size):
    """A zip whose directory gives its last member that size."""
    content = zipBytes(files)
    start = content.rindex(b"PK\1\2") + 24
    return content[:start] + struct.pack("<I", size) + content[start + 4 :]


def npyClaiming(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<i8", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def manyReviews(count, longest):
    texts = npyBytes(objects([[1] * longest, *[[]] * (count - 1)]))
    return zipBytes(NPZ | {"x_train.npy": texts, "y_train.npy": npyBytes(np.zeros(count, np.int8))})


def sparseFile(size):
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "a.png").open("wb") as file:
            file.truncate(size)
        PathLoader(cachename=Path(folder, "cache")).load(folder, log=False)


CLAIMS = [
    (idx, lambda: IMAGES[:4] + struct.pack(">3I", 1 << 31, 28, 28), "from 1 byte to 16 GiB"),
    (idx, lambda: IMAGES[:4] + struct.pack(">3I", 1 << 24, 28, 28), "is truncated"),
    (cifarArchive, lambda: tarHeader("test_batch", 129 << 20), "the limit is 128 MiB"),
    (cifarArchive, lambda: tarHeader("other", 1 << 30), "unpacked, is too large: the limit is 1,024 MiB"),
    (cifarBatch, lambda: b"\x96" + struct.pack("<Q", 1 << 40), "not a pickle"),
    (cifarBatch, lambda: b"]r\xff\xff\xff\x7f.", "is not a batch"),
    (cifarBatch, lambda: b"})" + b"\x85" * 200_000 + b"Ns.", "keys are not strings"),
    (cifarBatch, lambda: b"N" * ((1 << 21) + 1), "more than 2,097,152 steps"),
    (npz, lambda: claiming(NPZ, 129 << 20), "the limit is 128 MiB"),
    (npz, lambda: manyReviews((1 << 19) + 1, 1), "the limit is 524,288 reviews"),
    (npz, lambda: manyReviews(1 << 13, 1 << 17), "over the limit of 1,073,741,824 in all; set a lower maxlen"),
    (reviews, lambda: npyBytes(objects([[1], [1], [1 << 22]])), "expected words from 0 to 4,194,303"),
    (reviews, lambda: npyClaiming((1 << 40, 1 << 20)), "do not fit its shape"),
    (reviews, lambda: npyClaiming((1 << 40, 0)), "the limit is 524,288 reviews"),
    (
        npz,
        lambda: zipBytes(imdbFiles(x_test=objects([[1] * 8193] * 4096), y_test=np.zeros(4096, int))),
        "the limit is 33,554,432 words",
    ),
    (wordIndex, lambda: b'{"the": 4194304}', "an integer below 4,194,304"),
    (wordIndex, lambda: gzip.compress(b" " * (33 << 20), 1), "the limit is 32 MiB"),
    (wordIndex, lambda: b"[" * 1_000_000, "not JSON"),
    (zipArchive, lambda: claiming(MEMBERS, (1 << 30) + 1), "the limit is 1,024 MiB"),
    (zipArchive, lambda: zipBytes(MEMBERS, zipfile.ZIP_LZMA), "packed by method 14"),
    (tarArchive, lambda: tarHeader("a.bin", (1 << 30) + 1), "the limit is 1,024 MiB"),
    (tarArchive, lambda: tarHeader("other", 1 << 42), "unpacked, is too large"),
    (tarArchive, lambda: tarHeader("name", 1 << 32, tarfile.GNUTYPE_LONGNAME), "the limit is 131,072"),
    (tarArchive, lambda: tarHeader("a") + tarHeader("pax", 1 << 32, tarfile.XHDTYPE), "the limit is 131,072"),
    (tarArchive, lambda: tarHeader("a") + tarHeader("b", -512) + bytes(1024), "is damaged"),
    (tarArchive, lambda: b"]" + b"\xff" * 12 + bytes(1024), "not a tar archive"),  # As .lzma, it asks for 4 GiB.
    (sparseFile, lambda: (1 << 30) + 1, "a.png is too large: the limit is 1,024 MiB"),
]


@pytest.mark.parametrize(("reader", "make", "message"), CLAIMS, ids=[f"{r.__name__}: {m}" for r, _, m in CLAIMS])
def test_a_file_that_claims_too_much_is_refused_within_the_caps(sandbox, reader, make, message):
    assert message in str(sandbox.run(reader, make()))
