"""The format of a loader's cache: HDF5, after a header that says what it was made from and holds its checksum.

HDF5 can crash on a damaged file, and can be told to read other files. So it is only given a cache that is whole.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from puzzle.core.ctrl_c import holdingCtrlC
from puzzle.errors import DatasetError

if TYPE_CHECKING:
    import h5py

MAGIC = b"puzzle cache\n"
HEADER_BYTES = 512  # HDF5's "user block", which it and its tools skip.
SOURCES = "puzzle.sources"
CHUNK_SAMPLES = 64
CHUNK_BYTES = 1 << 20
MOST_IN_MEMORY = 1 << 32


class Writer:
    """Fills a new cache, a block of samples at a time, so that it may be larger than memory.

    Ctrl-C is held while HDF5 writes, as it would make a write fail, from which HDF5 does not recover.
    """

    def __init__(self, hdf: h5py.File, compress: str | None, checkRoom: Callable[[], None]) -> None:
        self.hdf, self._compress, self._checkRoom = hdf, compress, checkRoom

    @holdingCtrlC()
    def append(self, name: str, block: np.ndarray) -> None:
        shape = block.shape[1:]
        if name not in self.hdf:
            rows = min(CHUNK_SAMPLES, max(1, CHUNK_BYTES // block[:1].nbytes))
            packing = {"compression": self._compress, "compression_opts": 1 if self._compress == "gzip" else None}
            self.hdf.create_dataset(
                name, (0, *shape), block.dtype, maxshape=(None, *shape), chunks=(rows, *shape), **packing
            )
        dataset = self.hdf[name]
        if shape != dataset.shape[1:]:
            raise DatasetError(f"Samples must all have one shape, got {dataset.shape[1:]} and then {shape}")
        dataset.resize(len(dataset) + len(block), axis=0)
        dataset[-len(block) :] = block
        self._checkRoom()

    @holdingCtrlC()
    def putLabels(self, labels: np.ndarray, trainSize: int) -> None:
        self.hdf["data"].attrs["trainSize"] = trainSize
        self.hdf["labels"] = labels

    @holdingCtrlC()
    def putTexts(self, name: str, texts: Sequence[str]) -> None:
        """As JSON, since HDF5's strings cannot hold every file name."""
        self.hdf[name] = np.frombuffer(json.dumps(texts).encode(), np.uint8)


Fill = Callable[[Writer], None]


def textsOf(dataset: h5py.Dataset) -> list[str]:
    return list(json.loads(dataset[:].tobytes()))


def isCache(path: Path) -> bool:
    """Whether a loader wrote it, and so may replace or delete it."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def openCache(path: Path, sources: str) -> h5py.File | None:
    """None unless it is whole, and was made from these sources."""
    if not isCache(path):
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        if sources.encode() in header and header == _header(sources, file):
            return _opened(path, sources)
    return None


def writeCache(path: Path, sources: str, fill: Fill, compress: str | None) -> h5py.File:
    """The cache takes its name only once it is whole. A link of that name is replaced, not written through."""
    import h5py  # Late, to keep `import puzzle` quick.

    temporary = path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}.tmp")
    try:
        with _Disk(temporary, "x+") as disk:
            try:
                with contextlib.ExitStack() as stack:
                    with holdingCtrlC():
                        hdf = h5py.File(disk, "w", userblock_size=HEADER_BYTES)
                        stack.callback(holdingCtrlC()(hdf.close))
                        hdf.attrs[SOURCES] = sources
                    fill(Writer(hdf, compress, disk.check))
                header = _header(sources, disk)
                disk.seek(0)
                disk.write(header)
            finally:
                disk.check()  # A failed write is the cause of whatever else went wrong.
            os.fsync(disk.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return _opened(path, sources)


def cacheInMemory(fill: Fill, reason: str) -> h5py.File:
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
