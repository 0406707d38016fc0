"""Loaders that make one dataset of the files in folders or archives."""

import contextlib
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.images import readImage
from puzzle.datasets.bundles import Bundle, Folder, Member, Tar, Zip
from puzzle.datasets.cache import CachingLoader, Dataset, Writer, samplesFrom, textsOf
from puzzle.errors import DatasetError

PathLike = str | os.PathLike[str]
MOST_BYTES = 1 << 30
PACK_BYTES = 1 << 26
NAMES = "puzzle.filenames"


class FileLoader(CachingLoader):
    """What the path, zip and tar loaders share."""

    _bundle: type[Bundle]

    def __init__(
        self,
        onFile: Callable[[Any], np.ndarray] | None = None,
        exts: str | Iterable[str] | None = None,
        dataname: str | None = None,
        cachename: PathLike | None = None,
        onFileList: Callable[[list[str]], Iterable[str]] | None = None,
    ) -> None:
        given = ["png", "jpg", "jpeg"] if exts is None else [exts] if isinstance(exts, str) else list(exts)
        if not given or not all(isinstance(ext, str) for ext in given):
            raise DatasetError(f"{self}: exts must be endings of file names, such as ['png', 'bmp'], got {exts!r}")
        if dataname is not None and (not isinstance(dataname, str) or not re.fullmatch(r"\w[\w -]*", dataname)):
            raise DatasetError(f"{self}: dataname must be a plain name, such as 'images', got {dataname!r}")
        self.onFile = onFile
        self.exts = ["." + ext.lower().lstrip("*.") for ext in given]
        self.dataname = dataname or "data"
        self.cachename = cachename
        self.onFileList = onFileList
        self.filenames: list[str] = []

    def load(
        self,
        inputnames: PathLike | Sequence[PathLike],
        maxsamples: int | None = None,
        filepacksize: int = 5000,
        compress: str | None = "gzip",
        log: bool = True,
    ) -> Dataset:
        """Return the first `maxsamples` samples of one input or several, as an HDF5 dataset.

        Afterwards `filenames[i]` is the file that sample i came from. At most `filepacksize` files wait in memory
        to be written. The cache lies beside the first input, by default under its name plus `.hdf`.
        """
        limit = None if maxsamples is None else wholeNumber(self, "maxsamples", maxsamples, error=DatasetError)
        packSize = wholeNumber(self, "filepacksize", filepacksize, error=DatasetError)
        inputs = [inputnames] if isinstance(inputnames, str | os.PathLike) else inputnames
        if not (paths := list(map(self._placeOf, inputs))):
            raise DatasetError(f"{self}: expected at least one input, got none")

        cache = paths[0].parent / os.path.expanduser(self.cachename or f"{paths[0].name}.hdf")
        settings = None if self._runsUsersCode() else ("files", self.exts, self.dataname, limit)
        files = (file for path in paths for file in self._filesBehind(path))
        hdf = self._open(cache, files, settings, functools.partial(self._fill, paths, limit, packSize), compress, log)
        self.filenames = textsOf(hdf[NAMES])
        return hdf[self.dataname]

    def _placeOf(self, name: PathLike) -> Path:
        return Path(os.path.abspath(os.path.expanduser(name)))

    def _runsUsersCode(self) -> bool:
        return self.onFile is not None or self.onFileList is not None

    def _filesBehind(self, path: Path) -> Iterable[Path]:
        return [path]

    def _list(self, path: Path) -> Bundle:
        return self._bundle(path, lambda name: name.lower().endswith(tuple(self.exts)), MOST_BYTES)

    def _fill(self, paths: list[Path], limit: int | None, packSize: int, writer: Writer) -> None:
        with contextlib.ExitStack() as stack:
            bundles = [stack.enter_context(self._list(path)) for path in paths]
            files = [bundle[name] for bundle in bundles for name in self._chosen(bundle)][:limit]
            pack: list[np.ndarray] = []
            names: list[str] = []
            packed = 0
            for name, samples in self._alike(files):
                pack.append(samples[: None if limit is None else limit - len(names)])
                names += [name] * len(pack[-1])
                packed += samples.nbytes
                if len(names) == limit:
                    break
                if len(pack) == packSize or packed >= PACK_BYTES:
                    writer.append(self.dataname, np.concatenate(pack))
                    pack, packed = [], 0
            if pack:
                writer.append(self.dataname, np.concatenate(pack))
        writer.putTexts(NAMES, names)

    def _chosen(self, bundle: Bundle) -> list[str]:
        if not (names := list(bundle.members)):
            raise DatasetError(f"{self}: {bundle.path} has no files that end in {', '.join(self.exts)}")
        if self.onFileList is not None and not (names := list(self.onFileList(names) or ())):
            raise DatasetError(f"{self}: onFileList must return some of the names in {bundle.path}, got none")
        if unknown := [name for name in names if name not in bundle.members]:
            raise DatasetError(f"{self}: onFileList returned {unknown[0]!r}, which it was not given for {bundle.path}")
        return names

    def _alike(self, files: list[Member]) -> Iterator[tuple[str, np.ndarray]]:
        """Each file's name and samples, all of the first one's shape and type."""
        inColour = self.onFile is None and self._hasColour(files)
        first = None
        for file, content in self._contents(files):
            samples = self._samples(file, content, inColour)
            first = samples[:0] if first is None else first
            if samples.shape[1:] != first.shape[1:] or samples.dtype != first.dtype:
                raise DatasetError(
                    f"{self}: {file} gives {samples.dtype} samples of shape {samples.shape[1:]}, but "
                    f"{files[0]} gives {first.dtype} of {first.shape[1:]}; pass an onFile that makes them alike"
                )
            yield file.name, samples

    def _contents(self, files: list[Member]) -> Iterator[tuple[Member, Any]]:
        """Each with what `onFile` is given for it."""
        for bundle, group in itertools.groupby(files, lambda file: file.bundle):
            members = list(group)
            for file, content in zip(members, map(io.BytesIO, bundle.readEach(members)), strict=True):
                content.name = str(file) if isinstance(bundle, Folder) else file.name
                yield file, content

    def _hasColour(self, files: list[Member]) -> bool:
        return any(readImage(self, content, file).mode == "RGB" for file, content in self._contents(files))

    def _samples(self, file: Member, content: Any, inColour: bool) -> np.ndarray:
        if self.onFile is None:
            pixels = np.atleast_3d(readImage(self, content, file).convert("RGB" if inColour else "L"))
            return np.asarray(pixels.transpose(2, 0, 1)[None] / np.float32(127.5) - 1)
        try:
            made = self.onFile(content)
        except MemoryError:
            raise
        except Exception as error:
            raise DatasetError(f"{self}: onFile failed on {file}: {error!r}") from error
        return samplesFrom(f"{self}: onFile, given {file},", made)


class PathLoader(FileLoader):
    """Reads the files in folders and their subfolders, in the order of their names. Hidden ones are skipped.

    Files count if they end in one of `exts`, in any case: png, jpg and jpeg by default. Each is a picture, which
    becomes a float32 sample (C, H, W) from -1 to 1; C is 1 if all are grey, else 3. Or `onFile` makes an array of
    one or more samples, (n, ...), from the open file, or from its path if `doOpen` is False. `onFileList` is given
    an input's file names, and returns those to read, in order. `dataname` is the dataset's name in the cache.
    """

    _bundle = Folder

    def __init__(
        self,
        onFile: Callable[[Any], np.ndarray] | None = None,
        exts: str | Iterable[str] | None = None,
        dataname: str | None = None,
        cachename: PathLike | None = None,
        onFileList: Callable[[list[str]], Iterable[str]] | None = None,
        doOpen: bool = True,
    ) -> None:
        super().__init__(onFile, exts, dataname, cachename, onFileList)
        self.doOpen = doOpen

    def _filesBehind(self, path: Path) -> Iterable[Path]:
        return (file.handle for file in self._list(path).members.values())

    def _contents(self, files: list[Member]) -> Iterator[tuple[Member, Any]]:
        return super()._contents(files) if self.doOpen else ((file, str(file)) for file in files)


class ZipLoader(FileLoader):
    """As `PathLoader`, for the files in zip archives, in their order there. Nothing is unpacked to the disk."""

    _bundle = Zip


class TarLoader(FileLoader):
    """As `ZipLoader`, for tar archives: plain, or packed with gzip, bzip2 or xz."""

    _bundle = Tar
