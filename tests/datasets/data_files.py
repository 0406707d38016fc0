"""Small files in the formats of the loaders."""

import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np

CIFAR_ORDER = ["data_batch_4", "test_batch", "data_batch_3", "data_batch_2", "data_batch_5", "data_batch_1"]
WORDS = {"the": 1, "film": 2, "was": 3, "good": 4, "bad": 5, "cliché": 6}
TRAIN, TEST = {(1, 2, 3, 4): 1, (5,): 0, (1, 6, 3, 5, 5): 0}, {(4, 2): 1, (6,): 0}


def tarBytes(files, packing="", **options):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{packing}", **options) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def zipBytes(files, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def tarHeader(name, size=0, kind=tarfile.REGTYPE, target=""):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname = size, kind, target
    return member.tobuf(tarfile.GNU_FORMAT)


def npyBytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def python2Pickle(batch):
    """As the published CIFAR-10 has it: its strings are bytes, and NumPy's names are those of 2009."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    data = batch["data"]
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
    array += (
        struct.pack("<cHcH", b"M", len(data), b"M", 3072) + b"\x86" + dtype + b"\x89" + text(data.tobytes()) + b"tb"
    )
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in batch["labels"]) + b"e"
    return b"\x80\x02}q\x01(" + text(b"data") + array + text(b"labels") + labels + b"u."


def cifarBatches(size=2):
    """By name, in the order of the published archive."""
    rng = np.random.default_rng(0)
    return {
        name: {
            "data": rng.integers(256, size=(size, 3072), dtype=np.uint8),
            "labels": rng.integers(10, size=size).tolist(),
        }
        for name in CIFAR_ORDER
    }


def cifarFiles(dump=python2Pickle, size=2):
    files = {name: dump(batch) for name, batch in cifarBatches(size).items()}
    files |= {"readme.html": b"<meta>", "batches.meta": pickle.dumps({"label_names": []})}
    return {f"cifar-10-batches-py/{name}": content for name, content in files.items()}


def objects(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def imdbFiles(**changes):
    """The members of imdb.npz."""
    arrays = {}
    for part, reviews in (("train", TRAIN), ("test", TEST)):
        arrays |= {f"x_{part}": objects(list(map(list, reviews))), f"y_{part}": np.array(list(reviews.values()))}
    return {f"{name}.npy": a if isinstance(a, bytes) else npyBytes(a) for name, a in (arrays | changes).items()}


def writeImdb(folder, **changes):
    writeFiles(folder, {"imdb.npz": zipBytes(imdbFiles(**changes)), "imdb_word_index.json": json.dumps(WORDS).encode()})


def writeFiles(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def namesIn(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


class MakesFolder:
    """Unpickling it in the usual way leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        import os

        return os.mkdir, (self.path,)
