"""When a loader reads its cache, writes it, or leaves it alone."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from puzzle.core.console import sayAside
from puzzle.core.ctrl_c import heedingCtrlC
from puzzle.datasets.cache_file import Fill, cacheInMemory, isCache, openCache, writeCache
from puzzle.datasets.holders import checkConvertible
from puzzle.datasets.reading import reading
from puzzle.errors import DatasetError

if TYPE_CHECKING:
    import h5py


class CachingLoader:
    """A loader keeps its samples in an HDF5 file beside their sources, and makes it again if those change.

    A user's function may change unseen, so with one the cache is made again at every load. The samples live in
    memory instead if the cache cannot be written, or if another program's file has its name.
    """

    _cache: Path | None = None

    def __str__(self) -> str:
        return type(self).__name__

    def clear(self) -> None:
        """Delete the cache of the last `load`."""
        if self._cache is not None and isCache(self._cache):
            self._cache.unlink()

    @heedingCtrlC()
    def _open(
        self, cache: Path, files: Iterable[Path], settings: object, fill: Fill, compress: str | None, log: bool
    ) -> h5py.File:
        """The cache, made by `fill` unless it is of these very files and settings. None matches no settings."""
        if compress not in ("gzip", "lzf", None):
            raise DatasetError(f"{self}: compress must be 'gzip', 'lzf' or None, got {compress!r}")
        sources = _digest(files, (os.urandom(16) if settings is None else settings, compress), cache.parent)
        self._cache = cache
        if (hdf := openCache(cache, sources)) is not None:
            return hdf

        if os.path.lexists(cache) and not isCache(cache):
            cause = "another program's file has its name"
        elif not os.access(cache.parent, os.W_OK):
            cause = "its folder is read-only or missing"
        else:
            if log:
                sayAside(f"{self}: making {cache}")
            try:
                return writeCache(cache, sources, fill, compress)
            except OSError as error:  # A full disk only costs the next load its head start.
                cause = error.strerror or str(error)
        reason = f"{self}: cannot keep the cache {cache} ({cause})"
        if log:
            sayAside(f"{reason}; reading into memory")
        return cacheInMemory(fill, reason)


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
    """An archive cannot set a file's ctime, so a cache that was downloaded along with the data never matches."""
    import hashlib

    digest, prefix = hashlib.sha256(ascii(settings).encode()), os.path.join(folder, "")
    for file in files:
        with reading(file):
            status = file.stat()
        name = str(file).removeprefix(prefix)  # The folder may be renamed, or reached by another path.
        digest.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
