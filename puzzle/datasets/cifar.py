import functools
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np

from puzzle.datasets.bundles import Folder, Member, Tar
from puzzle.datasets.cache import CachingLoader, Dataset, Writer, samplesFrom
from puzzle.datasets.plain_pickle import integersOf, unpickle
from puzzle.datasets.reading import findFile
from puzzle.errors import DatasetError

BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
UNPACKED = "cifar-10-batches-py"
MOST_BYTES = 1 << 27  # A real batch has 30 MiB.
MOST_ARCHIVE_BYTES = 1 << 30


class Cifar10Loader(CachingLoader):
    """Reads the Python version of CIFAR-10, from its archive or unpacked. Its pickles cannot run code.

    `onSample(pixels)`, if given, makes each sample from its 3,072 uint8 values. Or `onSampleBatch(pixels, count)`
    makes `count` samples from an array (count, 3072). `cachename` is the HDF5 file kept beside the archive.
    """

    _archiveOrder = False

    def __init__(
        self,
        onSample: Callable[[np.ndarray], np.ndarray] | None = None,
        onSampleBatch: Callable[[np.ndarray, int], np.ndarray] | None = None,
        cachename: str = "cifar10.hdf",
    ) -> None:
        self.onSample = onSample
        self.onSampleBatch = onSampleBatch
        self.cachename = cachename

    def load(
        self, path: str | os.PathLike[str], compress: str | None = "gzip", log: bool = True
    ) -> tuple[Dataset, Dataset]:
        """Return float32 images (N, 3, 32, 32) from -1 to 1 and int32 labels, as HDF5 datasets.

        `path` is `cifar-10-python.tar.gz` or `.tar`, the folder unpacked from it, or a folder that holds either.
        The training set comes first, and `data.attrs["trainSize"]` is where the test set starts.
        """
        path = Path(path).expanduser()
        source = _find(path)
        files = [source] if source.is_file() else [source / name for name in BATCHES]
        settings = ("cifar10", self._archiveOrder) if self.onSample is None and self.onSampleBatch is None else None
        cache = (path.parent if path.is_file() else path) / self.cachename
        hdf = self._open(cache, files, settings, functools.partial(self._fill, source), compress, log)
        return hdf["data"], hdf["labels"]

    def _fill(self, source: Path, writer: Writer) -> None:
        with _openBatches(source) as bundle:
            names = [PurePosixPath(name).name for name in bundle.members]
            if wrong := [name for name in BATCHES if names.count(name) != 1]:
                raise DatasetError(
                    f"{source} is not the Python version of CIFAR-10: "
                    f"expected one {wrong[0]} in it, got {names.count(wrong[0])}"
                )
            batches = dict(zip(names, map(_readBatch, bundle.members.values()), strict=True))

        order = names if self._archiveOrder else BATCHES
        for name in order:
            writer.append("data", self._samples(batches[name][0]))
        labels = np.concatenate([batches[name][1] for name in order])
        writer.putLabels(labels, trainSize=len(labels) - len(batches["test_batch"][1]))

    def _samples(self, pixels: np.ndarray) -> np.ndarray:
        if self.onSampleBatch is not None:
            data = samplesFrom(f"{self}: onSampleBatch", self.onSampleBatch(pixels.copy(), len(pixels)))
            if len(data) != len(pixels):
                raise DatasetError(f"{self}: onSampleBatch must return {len(pixels)} samples, got {len(data)}")
        elif self.onSample is not None:
            data = samplesFrom(f"{self}: onSample", [self.onSample(row) for row in pixels.copy()])
        else:
            data = pixels.reshape(-1, 3, 32, 32) / np.float32(127.5) - 1
        return data.astype(np.float32, copy=False)


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    if archive := findFile(path, "cifar-10-python.tar", "cifar-10-python.tgz"):
        return archive
    for folder in (path, path / UNPACKED):
        if (folder / BATCHES[0]).is_file():
            return folder
    raise DatasetError(f"{path} has no cifar-10-python.tar.gz, cifar-10-python.tar or {UNPACKED}")


def _openBatches(source: Path) -> Tar | Folder:
    if source.is_file():
        return Tar(source, lambda name: PurePosixPath(name).name in BATCHES, MOST_BYTES, MOST_ARCHIVE_BYTES)
    return Folder(source, lambda name: name in BATCHES, MOST_BYTES)


def _readBatch(file: Member) -> tuple[np.ndarray, np.ndarray]:
    batch = unpickle(file.read(), file)
    pixels = batch.get("data") if isinstance(batch, dict) else None
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (3072,) or not pixels.size:
        raise DatasetError(f"{file} is not a batch of CIFAR-10: expected a dict whose 'data' is uint8 (N, 3072)")
    labels = integersOf(batch.get("labels"), f"'labels' of {file}")
    if len(labels) != len(pixels):
        raise DatasetError(f"{file} has {len(pixels)} images, but {len(labels)} labels")
    if (stray := labels[(labels < 0) | (labels > 9)]).size:
        raise DatasetError(f"{file} is damaged: expected labels from 0 to 9, got {stray[0]}")
    return pixels, labels
