"""The HDF5 file that a loader keeps beside its sources."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.datasets.reading import reading
from puzzle.errors import DatasetError

if TYPE_CHECKING:
    import h5py

SOURCES = "puzzle.sources"  # The attribute that marks a cache as ours, and says what it was made from.
CHUNK_SAMPLES = 64
CHUNK_BYTES = 1 << 20


class Writer:
    """Fills a new cache, a block of samples at a time, so that it may be larger than memory."""

    def __init__(self, hdf: h5py.File, compress: str | None) -> None:
        self.hdf = hdf
        self.compress = compress

    def append(self, name: str, block: np.ndarray) -> None:
        if name not in self.hdf:
            rows, shape = min(CHUNK_SAMPLES, max(1, CHUNK_BYTES // block[:1].nbytes)), block.shape[1:]
            packing = {"compression": self.compress, "compression_opts": 1 if self.compress == "gzip" else None}
            self.hdf.create_dataset(
                name, (0, *shape), block.dtype, maxshape=(None, *shape), chunks=(rows, *shape), **packing
            )
        dataset = self.hdf[name]
        dataset.resize(len(dataset) + len(block), axis=0)
        dataset[-len(block) :] = block

    def putTexts(self, name: str, texts: Sequence[str]) -> None:
        """As JSON, since HDF5's strings cannot hold every file name."""
        self.hdf[name] = np.frombuffer(json.dumps(texts).encode(), np.uint8)


def textsOf(dataset: h5py.Dataset) -> list[str]:
    return list(json.loads(dataset[:].tobytes()))


class CachingLoader:
    """The base of the loaders, which decides when a cache is read, written or left alone."""

    _cache: Path | None = None

    def __str__(self) -> str:
        return type(self).__name__

    def clear(self) -> None:
        """Delete the cache of the last `load`."""
        if self._cache is not None and _sourcesOf(self._cache):
            self._cache.unlink()

    def _open(
        self,
        cache: Path,
        files: Iterable[Path],
        settings: object,
        fill: Callable[[Writer], None],
        compress: str | None,
        message: str | None,
    ) -> h5py.File:
        """The cache, made by `fill` unless it is of these very files and settings.

        `settings` is None when they include a user's function. A change in that cannot be seen, so nothing is kept.
        """
        import h5py  # Late, to keep `import puzzle` quick.

        if compress not in ("gzip", "lzf", None):
            raise DatasetError(f"{self}: compress must be 'gzip', 'lzf' or None, got {compress!r}")
        sources = _digest(files, (settings, compress), cache.parent)
        self._cache, cached = cache, _sourcesOf(cache)
        if settings is not None and cached == sources:
            return h5py.File(cache, "r")

        if message:
            print(message, file=sys.stderr)
        if settings is not None and (cached or not os.path.exists(cache)) and os.access(cache.parent, os.W_OK):
            with contextlib.suppress(OSError):  # A full disk only costs the next load its head start.
                return _written(cache, sources, fill, compress)
        image = io.BytesIO()
        with h5py.File(image, "w") as hdf:
            fill(Writer(hdf, None))
        return h5py.File(image, "r")


def samplesFrom(what: str, values: object) -> np.ndarray:
    """What a user's function returned, as an array that can be stored."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise DatasetError(f"{what} must return arrays of one shape") from None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise DatasetError(f"{what} must return an array of numbers, got {array.dtype} of shape {array.shape}")
    return array


class _Disk(io.FileIO):
    """Keeps a failed write to itself, since HDF5 cannot close a file cleanly after one."""

    failure: OSError | None = None

    def write(self, content: Any, /) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return 0


def _written(cache: Path, sources: str, fill: Callable[[Writer], None], compress: str | None) -> h5py.File:
    """The cache takes its name only once it is whole."""
    import h5py

    cache = cache.resolve()  # Through a link, it is the target that is replaced.
    temporary = cache.with_name(f".{cache.name[:40]}.{os.urandom(4).hex()}.tmp")
    try:
        with _Disk(temporary, "x+") as disk:
            try:
                with h5py.File(disk, "w") as hdf:
                    fill(Writer(hdf, compress))
                    hdf.attrs[SOURCES] = sources
            finally:
                if disk.failure:  # It is the cause of whatever else went wrong.
                    raise disk.failure
            os.fsync(disk.fileno())
        temporary.replace(cache)
    finally:
        temporary.unlink(missing_ok=True)
    hdf = h5py.File(cache, "r")
    if hdf.attrs.get(SOURCES) != sources:
        hdf.close()
        raise OSError("another process has replaced the cache with one of other settings")
    return hdf


def _digest(files: Iterable[Path], settings: object, folder: Path) -> str:
    """Paths count from the cache's folder, so that it can be moved with all that it holds."""
    import hashlib

    digest, prefix = hashlib.sha256(ascii(settings).encode()), os.path.join(folder, "")
    for file in files:
        with reading(file):
            status = file.stat()
        digest.update(ascii((str(file).removeprefix(prefix), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _sourcesOf(cache: Path) -> str | None:
    import h5py

    with contextlib.suppress(OSError, KeyError), h5py.File(cache, "r") as hdf:
        return str(hdf.attrs[SOURCES])
    return None
