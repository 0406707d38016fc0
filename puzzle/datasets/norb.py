"""The small NORB set: stereo pairs of toys, under known light and from known angles."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.extras import importExtra
from puzzle.datasets.cache import CachingLoader, Dataset, Writer, samplesFrom
from puzzle.datasets.reading import readHeader, readRest, requireFile, unzipped
from puzzle.errors import DatasetError

STEMS = "smallnorb-5x46789x9x18x6x2x96x96-training", "smallnorb-5x01235x9x18x6x2x96x96-testing"
BYTES, INTEGERS = 0x1E3D4C55, 0x1E3D4C54
KINDS = {"dat": (BYTES, (2, 96, 96)), "cat": (INTEGERS, ()), "info": (INTEGERS, (4,))}  # With a sample's shape.
MOST_BYTES = 1 << 33
BLOCK_SAMPLES = 1 << 10

SampleInfo = tuple[Any, tuple[int, ...]]


class SmallNorbLoader(CachingLoader):
    """Reads the six files of small NORB, gzipped or not.

    Each picture is shrunk to 28 by 28, which needs the extra `images`; or `onSample` makes a sample from its uint8
    (96, 96). `sampleInfo` is the samples' type and shape, or a function that gives them. `cachename` is the HDF5
    file that is kept beside the originals, as by every `CachingLoader`.
    """

    nlabels, ninstances, nlights, nelevs, nazimuths = 5, 10, 6, 9, 18

    def __init__(
        self,
        onSample: Callable[[np.ndarray], np.ndarray] | None = None,
        sampleInfo: SampleInfo | Callable[[], SampleInfo] | None = None,
        cachename: str | None = None,
    ) -> None:
        self.onSample, self.sampleInfo = onSample, sampleInfo
        self.cachename = cachename or "smallnorb.hdf"

    def load(
        self,
        path: str | os.PathLike[str],
        sort: bool = False,
        compress: str | None = "gzip",
        log: bool = True,
        onlyTest: bool = False,
    ) -> tuple[Dataset, Dataset, Dataset]:
        """Return float32 pairs (N, 2, 28, 28) from 0 to 255, uint32 labels and uint32 (N, 4), as HDF5 datasets.

        The last has each sample's instance, elevation, azimuth and lighting. The training set comes first, and
        `data.attrs["trainSize"]` is where the test set starts. With `sort`, the first axis of all three becomes five:
        category, instance, lighting, elevation and azimuth / 2. A cell without a sample is zero.
        """
        folder = Path(path).expanduser()
        splits = [[requireFile(folder, f"{stem}-{kind}.mat") for kind in KINDS] for stem in STEMS[bool(onlyTest) :]]
        form = self._sampleForm()
        settings = ("smallnorb", bool(sort), form) if self.onSample is None else None
        files, fill = [file for split in splits for file in split], functools.partial(self._fill, splits, sort, form)
        hdf = self._open(folder / self.cachename, files, settings, fill, compress, log)
        return hdf["data"], hdf["labels"], hdf["info"]

    def _sampleForm(self) -> tuple[np.dtype, tuple[int, ...] | None]:
        given = self.sampleInfo() if callable(self.sampleInfo) else self.sampleInfo
        try:
            dtype, shape = given or (np.float32, None)
            return np.dtype(dtype), None if shape is None else tuple(shape)
        except (TypeError, ValueError):
            raise DatasetError(f"{self}: sampleInfo must give a type and a shape, got {given!r:.80}") from None

    def _fill(self, splits: list[list[Path]], sort: bool, form: Any, writer: Writer) -> None:
        grid = self.nlabels, self.ninstances, self.nlights, self.nelevs, self.nazimuths
        sortedLabels, sortedInfo, sizes = np.zeros(grid, np.uint32), np.zeros((*grid, 4), np.uint32), []
        for files in splits:
            pairs, labels, info = _readSplit(files)
            sizes.append(len(labels))
            cells = _cellsOf(files, labels, info, grid)  # Unsorted samples are held to the ranges too.
            if sort:
                sortedLabels[tuple(cells.T)], sortedInfo[tuple(cells.T)] = labels, info
            else:
                writer.append("labels", labels.astype(np.uint32))
                writer.append("info", info.astype(np.uint32))
            for rows in (slice(first, first + BLOCK_SAMPLES) for first in range(0, len(pairs), BLOCK_SAMPLES)):
                samples = self._samples(pairs[rows], *form)
                writer.place("data", grid, cells[rows], samples) if sort else writer.append("data", samples)
        if sort:
            writer.append("labels", sortedLabels)
            writer.append("info", sortedInfo)
        else:
            writer.putTrainSize(sum(sizes[:-1]))

    def _samples(self, pairs: np.ndarray, dtype: np.dtype, shape: tuple[int, ...] | None) -> np.ndarray:
        onSample = self.onSample or functools.partial(self._shrunk, shape or (28, 28))
        samples = samplesFrom(f"{self}: onSample", [[onSample(picture.copy()) for picture in pair] for pair in pairs])
        if shape not in (None, samples.shape[2:]):
            raise DatasetError(f"{self}: sampleInfo has the shape {shape}, but a sample has {samples.shape[2:]}")
        return samples.astype(dtype, copy=False)

    def _shrunk(self, shape: tuple[int, ...], picture: np.ndarray) -> np.ndarray:
        if len(shape) != 2:
            raise DatasetError(f"{self}: without onSample, sampleInfo's shape is a height and a width; got {shape}")
        return np.asarray(importExtra("PIL.Image", self).fromarray(picture).resize(shape[::-1]))


def _readSplit(files: list[Path]) -> list[np.ndarray]:
    arrays = [_readMatrix(file, *kind) for file, kind in zip(files, KINDS.values(), strict=True)]
    for file, array in zip(files[1:], arrays[1:], strict=True):
        if len(array) != len(arrays[0]):
            raise DatasetError(f"{files[0]} has {len(arrays[0])} samples, but {file} has {len(array)}")
        if array.min() < 0:
            raise DatasetError(f"{file} is damaged: it holds the negative number {array.min()}")
    return arrays


def _readMatrix(path: Path, magic: int, sample: tuple[int, ...]) -> np.ndarray:
    """As little-endian int32: a magic number, the number of axes, and three sizes or more. Then the elements."""
    ndim, dtype = 1 + len(sample), np.dtype("u1" if magic == BYTES else "<i4")
    with unzipped(path) as stream:
        found, axes, count, *sizes = readHeader(stream, path, f"<{2 + max(ndim, 3)}i")
        if found != magic:
            raise DatasetError(f"{path} is not this file of NORB: its magic number is {found:#x}, not {magic:#x}")
        shape = (count, *sizes[: ndim - 1])
        if axes != ndim or shape[1:] != sample or not 0 < math.prod(shape) * dtype.itemsize <= MOST_BYTES:
            wanted = f"samples of shape {sample}, up to {MOST_BYTES >> 30} GiB"
            raise DatasetError(f"{path} claims {axes} axes and the shape {shape}; it must hold {wanted}")
        return readRest(stream, path, shape, dtype)


def _cellsOf(files: list[Path], labels: np.ndarray, info: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    instance, elevation, azimuth, lighting = info.T
    cells = np.stack([labels, instance, lighting, elevation, azimuth // 2], axis=1)
    if (outside := np.argwhere(cells >= grid)).size:
        sample, axis = outside[0]
        file = files[2 if axis else 1]
        raise DatasetError(f"{file} is damaged: sample {sample} belongs at {cells[sample].tolist()}, outside {grid}")
    return cells
