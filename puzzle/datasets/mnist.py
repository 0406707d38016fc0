"""MNIST, and the sets that copy its format."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puzzle.datasets.cache import CachingLoader, Dataset, Writer, samplesFrom
from puzzle.datasets.reading import readHeader, reading, readRest, unzipped
from puzzle.errors import DatasetError

# EMNIST and others put their own name first, and say "test" for "t10k".
FILE_NAME = r"(?!\.)(?P<set>.*[-_])?(?:{part})-{content}[-.]idx{ndim}[-.]ubyte(?:\.gz)?"
UNSIGNED_BYTE_MAGIC = b"\x00\x00\x08"
MOST_BYTES = 1 << 34
BLOCK_SAMPLES = 1 << 13


class Split(NamedTuple):
    images: np.ndarray  # uint8, (N, H, W)
    labels: np.ndarray  # uint8, (N,)


class MnistLoader(CachingLoader):
    """Reads MNIST, Fashion-MNIST and other sets in their format, gzipped or not.

    `onSample`, if given, makes each sample from its image's flat uint8 pixels. `cachename` is the HDF5
    file that is kept beside the originals, as by every `CachingLoader`.
    """

    _testFirst = False

    def __init__(
        self, onSample: Callable[[np.ndarray], np.ndarray] | None = None, cachename: str = "mnist.hdf"
    ) -> None:
        self.onSample = onSample
        self.cachename = cachename

    def load(
        self, path: str | os.PathLike[str], compress: str | None = "gzip", log: bool = True
    ) -> tuple[Dataset, Dataset]:
        """Return float32 images (N, 1, H, W) from 0 to 1 and int32 labels, as HDF5 datasets; `data[:]` is an array.

        The training set comes first, and `data.attrs["trainSize"]` is where the test set starts.
        """
        folder = Path(path).expanduser()
        files = findFiles(folder)
        settings = ("mnist", self._testFirst) if self.onSample is None else None
        hdf = self._open(folder / self.cachename, files, settings, functools.partial(self._fill, files), compress, log)
        return hdf["data"], hdf["labels"]

    def _fill(self, files: list[Path], writer: Writer) -> None:
        train, test = readSplits(files)
        splits = (test, train) if self._testFirst else (train, test)
        images, labels = map(np.concatenate, zip(*splits, strict=True))
        for first in range(0, len(images), BLOCK_SAMPLES):
            writer.append("data", self._samples(images[first : first + BLOCK_SAMPLES]))
        writer.putLabels(labels, trainSize=len(train.labels))

    def _samples(self, images: np.ndarray) -> np.ndarray:
        if self.onSample is None:
            return scaled(images)
        made = [self.onSample(image.ravel()) for image in images]
        return samplesFrom(f"{self}: onSample", made).astype(np.float32, copy=False)


def findFiles(folder: Path) -> list[Path]:
    """The training images and labels, then the test images and labels."""
    with reading(folder):
        entries = sorted(folder.iterdir())
    wrappers = [entry for entry in entries if "ubyte" in entry.name]  # Some archives give each file a folder.
    entries += [inner for wrapper in wrappers for inner in sorted(wrapper.glob("*"))]

    found, sets = [], set()
    for part, (content, ndim) in itertools.product(["train", "t10k|test"], [("images", 3), ("labels", 1)]):
        pattern = re.compile(FILE_NAME.format(part=part, content=content, ndim=ndim), re.IGNORECASE)
        matches = {entry: match for entry in entries if (match := pattern.fullmatch(entry.name)) and entry.is_file()}
        if not matches:
            name = f"{part.partition('|')[0]}-{content}-idx{ndim}-ubyte"
            raise DatasetError(f"{folder} has no {name} (gzipped or not, with -idx or .idx)")
        found.append(next(iter(matches)))
        sets |= {f"{match['set'] or ''}*" for match in matches.values()}
    if len(sets) > 1:
        raise DatasetError(
            f"{folder} holds several data sets ({', '.join(sorted(sets))}); put one in a folder of its own"
        )
    return found


def readSplits(files: list[Path]) -> tuple[Split, Split]:
    """The training set and the test set."""
    train, test = _readSplit(*files[:2]), _readSplit(*files[2:])
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DatasetError(
            f"{files[0]} has images of {train.images.shape[1:]}, but {files[2]} of {test.images.shape[1:]}"
        )
    return train, test


def scaled(images: np.ndarray) -> np.ndarray:
    """uint8 (N, H, W) -> float32 (N, 1, H, W) from 0 to 1."""
    return images[:, None].astype(np.float32) / 255


def _readSplit(imageFile: Path, labelFile: Path) -> Split:
    images, labels = readIdx(imageFile, 3), readIdx(labelFile, 1)
    if len(images) != len(labels):
        raise DatasetError(f"{imageFile} has {len(images)} images, but {labelFile} has {len(labels)} labels")
    return Split(images, labels)


def readIdx(path: Path, ndim: int) -> np.ndarray:
    """The IDX format: two zero bytes, a type code, the number of dimensions, their big-endian sizes, the values."""
    with unzipped(path) as stream:
        magic, expected = stream.read(4), UNSIGNED_BYTE_MAGIC + bytes([ndim])
        if not expected.startswith(magic):
            raise DatasetError(
                f"{path} is not an IDX file of bytes in {ndim} dimensions: "
                f"expected it to start with {expected.hex(' ')}, got {magic.hex(' ')}"
            )
        shape = readHeader(stream, path, f">{ndim}I")
        if not 0 < math.prod(shape) <= MOST_BYTES:
            raise DatasetError(f"{path} claims the shape {shape}; it must hold from 1 byte to {MOST_BYTES >> 30} GiB")
        return readRest(stream, path, shape, np.dtype(np.uint8))
