from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from puzzle.datasets.cache import CachingLoader, samplesFrom
from puzzle.datasets.cache_file import Writer
from puzzle.datasets.mnist_files import findFiles, readSplits, scaled

if TYPE_CHECKING:
    import h5py

BLOCK_SAMPLES = 1 << 13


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
    ) -> tuple[h5py.Dataset, h5py.Dataset]:
        """Return float32 images (N, 1, H, W) from 0 to 1 and int32 labels, as HDF5 datasets; `data[:]` is an array.

        The training set comes first, and `data.attrs["trainSize"]` is where the test set starts.
        """
        folder = Path(path).expanduser()
        files = findFiles(folder)
        settings = ("mnist", self._testFirst) if self.onSample is None else None
        hdf = self._open(
            folder / self.cachename, files, settings, lambda writer: self._fill(writer, files), compress, log
        )
        return hdf["data"], hdf["labels"]

    def _fill(self, writer: Writer, files: list[Path]) -> None:
        train, test = readSplits(files)
        splits = (test, train) if self._testFirst else (train, test)
        images = np.concatenate([split.images for split in splits])
        for first in range(0, len(images), BLOCK_SAMPLES):
            writer.append("data", self._samples(images[first : first + BLOCK_SAMPLES]))
        labels = np.concatenate([split.labels for split in splits]).astype(np.int32)
        writer.putLabels(labels, trainSize=len(train.labels))

    def _samples(self, images: np.ndarray) -> np.ndarray:
        if self.onSample is None:
            return scaled(images)
        made = [self.onSample(image.ravel()) for image in images]
        return samplesFrom(f"{self}: onSample", made).astype(np.float32, copy=False)
