"""PuzzleLib's loaders, the two bases from which its programs derive their own, and `Datasets.Utils`."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle import datasets
from puzzle.core.console import say
from puzzle.datasets.bundles import Bundle, Member
from puzzle.datasets.file_loaders import FileLoader, PathLike
from puzzle.datasets.splits import classesOf
from puzzle.errors import DatasetError

HOOKS = ("checkInput", "openInput", "loadFilelist", "openFile")


class DataLoader:
    """A loader of the program's own makes its cache itself."""

    datanames: Sequence[str] = ("data", "labels")
    cachename: Any

    def __init__(self, datanames: str | Iterable[str] | None = None, cachename: PathLike | None = None) -> None:
        self.datanames = ["data"] if datanames is None else [datanames] if isinstance(datanames, str) else [*datanames]
        self.cachename = cachename

    def clear(self) -> None:
        if self.cachename is not None:
            Path(self.cachename).unlink(missing_ok=True)


class MnistLoader(datasets.MnistLoader, DataLoader):
    """The test set comes first."""

    _testFirst = True


class Cifar10Loader(datasets.Cifar10Loader, DataLoader):
    """The batches come in the archive's order, so the test set may be anywhere."""

    _archiveOrder = True


class IMDBLoader(datasets.IMDBLoader, DataLoader):
    datanames = ("data", "labels", "vocabulary")


class SmallNorbLoader(datasets.SmallNorbLoader, DataLoader):
    datanames = ("data", "labels", "info")


class OpenInput(Bundle):
    """An input as a subclass's methods give it. They run outside `reading`, since their errors are their own."""

    def __init__(self, loader: "InputLoader", path: Path, name: Any) -> None:
        contextlib.ExitStack.__init__(self)
        loader.checkInput(name)
        with contextlib.ExitStack() as onFailure:
            onFailure.push(self)
            self.path, self.opened = path, self.enter_context(loader.openInput(name))
            self.members = {file: Member(self, file, self.opened) for file in loader.loadFilelist(self.opened)}
            onFailure.pop_all()


class InputLoader(FileLoader, DataLoader):
    """Once a subclass defines one of the four methods, inputs are read through them, and again at every load."""

    _asGiven: Mapping[Path, Any] = {}  # An input's name need not be that of a file.

    @property
    def datanames(self) -> list[str]:  # type: ignore[override]
        return [self.dataname]

    def checkInput(self, inputname: Any) -> None:
        """Raise if it cannot be read."""

    def openInput(self, inputname: Any) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError(f"{self} does not define openInput")

    def loadFilelist(self, inp: Any) -> Iterable[str]:
        raise NotImplementedError(f"{self} does not define loadFilelist")

    def openFile(self, inp: Any, file: str) -> Any:
        raise NotImplementedError(f"{self} does not define openFile")

    def _hasHooks(self) -> bool:
        isOwn = any(getattr(getattr(self, name), "__module__", None) != __name__ for name in HOOKS)
        return isOwn or not hasattr(self, "_bundle")

    def _placeOf(self, name: PathLike) -> Path:
        path = super()._placeOf(name)
        self._asGiven = {**self._asGiven, path: name}
        return path

    def _runsUsersCode(self) -> bool:
        return self._hasHooks() or super()._runsUsersCode()

    def _filesBehind(self, path: Path) -> Iterable[Path]:
        return [] if self._hasHooks() else super()._filesBehind(path)

    def _list(self, path: Path) -> Bundle:
        return OpenInput(self, path, self._asGiven[path]) if self._hasHooks() else super()._list(path)

    def _contents(self, files: list[Member]) -> Iterator[tuple[Member, Any]]:
        if not self._hasHooks():
            yield from super()._contents(files)
            return
        for file in files:
            content = self.openFile(file.handle, file.name)
            isOwnStream = isinstance(content, io.IOBase) and content is not file.handle
            with content if isOwnStream else contextlib.nullcontext():
                yield file, content

    def _wanted(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.lower().endswith(tuple(self.exts))]


class PathLoader(InputLoader, datasets.PathLoader):
    def openInput(self, inputname: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(inputname)

    def loadFilelist(self, inp: Any) -> list[str]:
        return list(datasets.PathLoader._list(self, Path(inp)).members)

    def openFile(self, inp: Any, file: str) -> Any:
        return open(os.path.join(inp, file), "rb") if self.doOpen else os.path.join(inp, file)


class ZipLoader(InputLoader, datasets.ZipLoader):
    def openInput(self, inputname: Any) -> contextlib.AbstractContextManager[Any]:
        import zipfile

        return zipfile.ZipFile(inputname)

    def loadFilelist(self, inp: Any) -> list[str]:
        return self._wanted(inp.namelist())

    def openFile(self, inp: Any, file: str) -> Any:
        return inp.open(file)


class TarLoader(InputLoader, datasets.TarLoader):
    def openInput(self, inputname: Any) -> contextlib.AbstractContextManager[Any]:
        import tarfile

        return tarfile.open(inputname)

    def loadFilelist(self, inp: Any) -> list[str]:
        return self._wanted(inp.getnames())

    def openFile(self, inp: Any, file: str) -> Any:
        return inp.extractfile(file)


def getDim(labels: Any, log: bool = False) -> int:
    """The largest label plus one."""
    if not (classes := classesOf("getDim", labels, 0)).size:
        raise DatasetError("getDim: expected at least one label, got none")
    for label, count in zip(*np.unique(classes, return_counts=True), strict=True) if log else ():
        say(f"Class {label}: {count} samples")
    return int(classes.max()) + 1


def checkShape(data: Any, labels: Any) -> int:
    if len(data) != len(labels):
        raise DatasetError(f"checkShape: there are {len(data)} samples, but {len(labels)} labels")
    return len(data)


def merge(data: Iterable[Iterable[Iterable[Any]]]) -> list[list[Any]]:
    return [list(itertools.chain.from_iterable(lists)) for lists in data]


def merge2D(data: Iterable[Iterable[Any]]) -> tuple[list[Any], list[dict[str, int]]]:
    """All the lists as one, and where each starts and ends in it."""
    flat: list[Any] = []
    mesh = []
    for items in data:
        start = len(flat)
        flat.extend(items)
        mesh.append({"x1": start, "x2": len(flat)})
    return flat, mesh


def split2D(data: Sequence[Any], mesh: Iterable[dict[str, int]]) -> list[Any]:
    return [data[span["x1"] : span["x2"]] for span in mesh]


def resizeDataToSize(data: Sequence[Any], dataSize: int) -> list[Any]:
    return [*data, *[""] * (dataSize - len(data))]
