from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from puzzle.datasets.mnist_files import findFiles, readSplits, scaled
from puzzle.errors import DatasetError
from puzzle.files import writeAtomically

if TYPE_CHECKING:
    import h5py

SOURCES = "puzzle.sources"  # The attribute that marks a cache as ours, and says what it was made from.


class MnistLoader:
    """Reads MNIST, Fashion-MNIST and other sets in their format, gzipped or not.

    `onSample`, if given, makes each sample from its image's flat uint8 pixels. `cachename` is the HDF5
    file that is kept beside the originals.
    """

    _testFirst = False

    def __init__(
        self, onSample: Callable[[np.ndarray], np.ndarray] | None = None, cachename: str = "mnist.hdf"
    ) -> None:
        self.onSample = onSample
        self.cachename = cachename
        self._cache: Path | None = None

    def load(
        self, path: str | os.PathLike[str], compress: str | None = "gzip", log: bool = True
    ) -> tuple[h5py.Dataset, h5py.Dataset]:
        """Return float32 images (N, 1, H, W) from 0 to 1 and int32 labels, as HDF5 datasets; `data[:]` is an array.

        The training set comes first, and `data.attrs["trainSize"]` is where the test set starts. The
        cache is rebuilt when the originals change. The datasets live in memory instead if the folder is
        read-only, if another program's file has the cache's name, or if there is an `onSample`.
        """
        import h5py  # Late, to keep `import puzzle` quick.

        if compress not in ("gzip", "lzf", None):
            raise DatasetError(f"MnistLoader: compress must be 'gzip', 'lzf' or None, got {compress!r}")
        folder = Path(path).expanduser()
        files = findFiles(folder)
        sources = repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        sources += ", test first" * self._testFirst
        self._cache = cache = folder / self.cachename
        cached = _sourcesOf(cache)

        if self.onSample is None and cached == sources:
            hdf = h5py.File(cache, "r")
            return hdf["data"], hdf["labels"]

        if log:
            print(f"Reading MNIST files in {folder}", file=sys.stderr)
        keep = self.onSample is None and (cached or not cache.exists()) and os.access(folder, os.W_OK)
        image = self._build(files, sources, compress if keep else None)
        if keep:
            with contextlib.suppress(OSError):  # A full disk only costs the next load its head start.
                writeAtomically(cache, image.getbuffer())
        hdf = h5py.File(image, "r")
        return hdf["data"], hdf["labels"]

    def clear(self) -> None:
        """Delete the cache of the folder that was loaded last."""
        if self._cache is not None and _sourcesOf(self._cache):
            self._cache.unlink()

    def _build(self, files: list[Path], sources: str, compress: str | None) -> io.BytesIO:
        import h5py

        train, test = readSplits(files)
        splits = (test, train) if self._testFirst else (train, test)
        images = np.concatenate([split.images for split in splits])
        if self.onSample is None:
            data = scaled(images)
        else:
            data = np.array([self.onSample(image.ravel()) for image in images], np.float32)

        image = io.BytesIO()
        with h5py.File(image, "w") as hdf:
            chunks = (min(len(data), 64), *data.shape[1:]) if compress else None
            level = 1 if compress == "gzip" else None
            hdf.create_dataset("data", data=data, chunks=chunks, compression=compress, compression_opts=level)
            hdf["data"].attrs["trainSize"] = len(train.labels)
            hdf["labels"] = np.concatenate([split.labels for split in splits]).astype(np.int32)
            hdf.attrs[SOURCES] = sources
        return image


def _sourcesOf(cache: Path) -> str | None:
    import h5py

    with contextlib.suppress(OSError, KeyError), h5py.File(cache, "r") as hdf:
        return str(hdf.attrs[SOURCES])
    return None
