"""A loader's cache: HDF5, after a header that says what it was made from and holds its checksum.

HDF5 can crash on a damaged file, and can be told to read other files. So it is only given a cache that is whole.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from puzzle.core.console import sayAside
from puzzle.core.ctrl_c import heedingCtrlC, holdingCtrlC
from puzzle.core.files import IS_WINDOWS, isLocked, patiently, replacing
from puzzle.datasets.holders import checkConvertible
from puzzle.datasets.reading import CHUNK_BYTES, reading
from puzzle.errors import DatasetError

if TYPE_CHECKING:
    import h5py

MAGIC = b"puzzle cache\n"
HEADER_BYTES = 512  # HDF5's "user block", which it and its tools skip.
SOURCES = "puzzle.sources"
CHUNK_SAMPLES = 64
MOST_IN_MEMORY = 1 << 32


Dataset: TypeAlias = "h5py.Dataset"
Fill = Callable[["Writer"], None]


class CachingLoader:
    """A loader keeps its samples in an HDF5 file beside their sources, and makes it again if those change.

    A user's function may change unseen, so with one the cache is made again at every load. The samples live in
    memory instead if the cache cannot be written, or if another program's file has its name.
    """

    _cache: Path | None = None

    def __str__(self) -> str:
        return type(self).__name__

    def clear(self) -> None:
        """Delete the cache of the last `load`. On Windows that closes the samples that were loaded from it."""
        if self._cache is not None and _isCache(self._cache):
            try:
                if isLocked(self._cache):
                    _closeDatasetsOf(self._cache)
                patiently(self._cache.unlink)
            except OSError as error:
                raise DatasetError(f"{self}: cannot delete {self._cache}: {error.strerror or error}") from error

    @heedingCtrlC()
    def _open(
        self, cache: Path, files: Iterable[Path], settings: object, fill: Fill, compress: str | None, log: bool
    ) -> h5py.File:
        """The cache, made by `fill` unless it is of these very files and settings. None matches no settings."""
        if compress not in ("gzip", "lzf", None):
            raise DatasetError(f"{self}: compress must be 'gzip', 'lzf' or None, got {compress!r}")
        sources = _digest(files, (os.urandom(16) if settings is None else settings, compress), cache.parent)
        self._cache = cache
        with contextlib.suppress(OSError):
            if _isCache(cache) and _isWhole(cache, sources):
                return _opened(cache, sources)

        if os.path.lexists(cache) and not _isCache(cache):
            cause = "another program's file has its name"
        elif not os.access(cache.parent, os.W_OK):
            cause = "its folder is read-only or missing"
        elif isLocked(cache):
            cause = "the old one is still open; call clear() first"
        else:
            if log:
                sayAside(f"{self}: making {cache}")
            try:
                _write(cache, sources, fill, compress)
                return _opened(cache, sources)
            except OSError as error:  # A full disk only costs the next load its head start.
                cause = error.strerror or str(error)
        reason = f"{self}: cannot keep the cache {cache} ({cause})"
        if log:
            sayAside(f"{reason}; reading into memory")
        return _inMemory(fill, reason)


class Writer:
    """Fills a new cache, a block of samples at a time, so that it may be larger than memory.

    Ctrl-C is held while HDF5 writes, as it would make a write fail, from which HDF5 does not recover.
    """

    def __init__(self, hdf: h5py.File, compress: str | None, checkRoom: Callable[[], None]) -> None:
        self.hdf, self._compress, self._checkRoom = hdf, compress, checkRoom

    @holdingCtrlC()
    def append(self, name: str, block: np.ndarray) -> None:
        rows = min(CHUNK_SAMPLES, max(1, CHUNK_BYTES // block[:1].nbytes))
        dataset = self._datasetFor(name, block, (0,), (rows,), maxshape=(None, *block.shape[1:]))
        dataset.resize(len(dataset) + len(block), axis=0)
        dataset[-len(block) :] = block
        self._checkRoom()

    @holdingCtrlC()
    def place(self, name: str, grid: tuple[int, ...], cells: np.ndarray, block: np.ndarray) -> None:
        """Put each sample into its cell of a grid. The other cells are zero, and take no room."""
        dataset = self._datasetFor(name, block, grid, (1,) * len(grid))
        for cell, sample in zip(cells.tolist(), block, strict=True):
            dataset[tuple(cell)] = sample
        self._checkRoom()

    @holdingCtrlC()
    def putTrainSize(self, trainSize: int) -> None:
        self.hdf["data"].attrs["trainSize"] = trainSize

    @holdingCtrlC()
    def putLabels(self, labels: np.ndarray, trainSize: int) -> None:
        self.putTrainSize(trainSize)
        self.hdf["labels"] = labels.astype(np.int32)

    @holdingCtrlC()
    def putTexts(self, name: str, texts: Sequence[str]) -> None:
        """As JSON, since HDF5's strings cannot hold every file name."""
        self.hdf[name] = np.frombuffer(json.dumps(texts).encode(), np.uint8)

    def _datasetFor(
        self, name: str, block: np.ndarray, grid: tuple[int, ...], chunk: tuple[int, ...], **options: Any
    ) -> Dataset:
        """`grid` and `chunk` are the sizes of the axes before a sample's own."""
        shape = block.shape[1:]
        if name not in self.hdf:
            options |= {"compression": self._compress, "compression_opts": 1 if self._compress == "gzip" else None}
            self.hdf.create_dataset(name, (*grid, *shape), block.dtype, chunks=(*chunk, *shape), **options)
        if shape != (first := self.hdf[name].shape[len(grid) :]):
            raise DatasetError(f"Samples must all have one shape, got {first} and then {shape}")
        return self.hdf[name]


def textsOf(dataset: Dataset) -> list[str]:
    return list(json.loads(dataset[:].tobytes()))


def samplesFrom(what: str, values: object) -> np.ndarray:
    """What a user's function returned, as an array that can be stored."""
    checkConvertible(what.rstrip(","), values)
    try:
        array = np.array(values)
    except ValueError:
        raise DatasetError(f"{what} must return arrays of one shape") from None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise DatasetError(f"{what} must return an array of numbers, got {array.dtype} of shape {array.shape}")
    return array


def _digest(files: Iterable[Path], settings: object, folder: Path) -> str:
    """A cache that was downloaded along with the data never matches.

    That is because an archive cannot set a file's ctime, or on Windows, where it can, the file's number.
    """
    import hashlib

    digest, prefix = hashlib.sha256(ascii(settings).encode()), os.path.join(folder, "")
    for file in files:
        with reading(file):
            status = file.stat()
        name = str(file).removeprefix(prefix)  # The folder may be renamed, or reached by another path.
        stamp = status.st_ino if IS_WINDOWS else status.st_ctime_ns
        digest.update(ascii((name, status.st_size, status.st_mtime_ns, stamp)).encode())
    return digest.hexdigest()


def _isCache(path: Path) -> bool:
    """Whether a loader wrote it, and so may replace or delete it."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _isWhole(path: Path, sources: str) -> bool:
    """Whether it was made from these sources, and its checksum holds."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        return sources.encode() in header and header == _header(sources, file)


def _write(path: Path, sources: str, fill: Fill, compress: str | None) -> None:
    import h5py  # Late, to keep `import puzzle` quick.

    with replacing(path, _Disk) as disk, contextlib.ExitStack() as stack:
        stack.callback(disk.check)  # A failed write is the cause of whatever else went wrong.
        with holdingCtrlC():
            hdf = h5py.File(disk, "w", userblock_size=HEADER_BYTES)
            close = stack.callback(holdingCtrlC()(hdf.close))
            hdf.attrs[SOURCES] = sources
        fill(Writer(hdf, compress, disk.check))
        close()  # The checksum is of the finished file.
        header = _header(sources, disk)
        disk.seek(0)
        disk.write(header)


def _inMemory(fill: Fill, reason: str) -> h5py.File:
    import h5py

    image = io.BytesIO()

    def checkRoom() -> None:
        if image.getbuffer().nbytes > MOST_IN_MEMORY:
            raise DatasetError(
                f"{reason}, and the samples are over the {MOST_IN_MEMORY >> 30} GiB that are kept in memory instead; "
                "set cachename to a path that can be written"
            )

    with h5py.File(image, "w") as hdf:
        fill(Writer(hdf, None, checkRoom))
    return h5py.File(image, "r")


def _header(sources: str, file: IO[bytes]) -> bytes:
    file.seek(HEADER_BYTES)
    checksum = 0
    while chunk := file.read(CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return (MAGIC + f"{sources} {checksum:08x}\n".encode()).ljust(HEADER_BYTES, b"\0")


def _opened(path: Path, sources: str) -> h5py.File:
    import h5py

    hdf = h5py.File(path, "r")
    if hdf.attrs.get(SOURCES) != sources:
        hdf.close()
        raise OSError("another process has just replaced it")
    return hdf


def _closeDatasetsOf(path: Path) -> None:
    """HDF5 knows all that this process has open in a file, through whichever handle."""
    import h5py

    with h5py.File(path, "r") as hdf:
        for handle in h5py.h5f.get_obj_ids(hdf.id, h5py.h5f.OBJ_DATASET):
            if handle.valid:
                h5py.Dataset(handle).file.close()


class _Disk(io.FileIO):
    """Keeps a failed write to itself until `check`, since HDF5 cannot close a file cleanly after one."""

    _failure: OSError | None = None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def write(self, content: Any, /) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)  # Its frames hold HDF5's buffer.
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return 0
