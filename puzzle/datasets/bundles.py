"""The files in a folder, a zip or a tar, behind one interface. Nothing is ever unpacked to the disk."""

import contextlib
import io
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from puzzle.datasets.reading import checkSize, entriesIn, readAll, readFile, reading, readUpTo
from puzzle.errors import DatasetError

MOST_FILES = 1 << 24
MOST_TAR_BYTES = 1 << 42
MOST_HEADER_BYTES = 1 << 17  # For a long name or extended attributes, which tarfile reads whole.
MOST_PADDING = 1 << 26
USUAL_DICTIONARY = 80 << 20  # What xz needs to unpack its strongest preset, and a margin.
WINDOW_BYTES = 1 << 28
STORED, DEFLATED = 0, 8  # A zip's methods of packing.
PACKINGS = {"r:gz": rb"\x1f\x8b", "r:bz2": rb"BZh.1AY&SY", "r:xz": rb"\xfd7zXZ\x00"}
CLUTTER = re.compile(r"(?:^|[/\\])(?:__MACOSX[/\\]|\.(?!\.?[/\\]))")  # Hidden names, but not ./ or ../


@dataclass(eq=False)
class Member:
    """A file in a bundle. Its `handle` is what the bundle opens it by."""

    bundle: "Bundle"
    name: str
    handle: Any

    def __str__(self) -> str:
        return str(self.handle) if isinstance(self.bundle, Folder) else f"{self.name} in {self.bundle.path}"

    def read(self) -> bytes:
        with reading(self), self.bundle.open(self) as stream:
            return readAll(stream, self, self.bundle.mostBytes)


class Bundle(contextlib.ExitStack):
    """`members` are the files that `wanted` accepts, by name, with each of at most `mostBytes`."""

    kind = ""

    def __init__(self, path: Path, wanted: Callable[[str], bool], mostBytes: int) -> None:
        super().__init__()
        self.path, self.wanted, self.mostBytes = path, wanted, mostBytes
        self.members: dict[str, Member] = {}
        with contextlib.ExitStack() as onFailure, reading(path, self.kind):
            onFailure.push(self)
            for count, (name, size, handle) in enumerate(self._entries()):
                if count == MOST_FILES:
                    raise DatasetError(f"{path} holds too many files: the limit is {MOST_FILES:,}")
                if self._accepts(name):
                    self.members[name] = Member(self, name, handle)
                    checkSize(self.members[name], size, mostBytes)
            onFailure.pop_all()

    def __getitem__(self, name: str) -> Member:
        if name not in self.members:
            raise DatasetError(f"{self.path} has no {name}")
        return self.members[name]

    def readEach(self, files: list[Member]) -> Iterator[bytes]:
        return map(Member.read, files)

    def open(self, file: Member) -> IO[bytes]:
        raise NotImplementedError

    def _accepts(self, name: str) -> bool:
        return not CLUTTER.search(name) and self.wanted(name)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        """Each file's name, size and handle."""
        raise NotImplementedError


class Folder(Bundle):
    """In the order of the names."""

    def open(self, file: Member) -> IO[bytes]:
        return open(file.handle, "rb")

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        for file in filesUnder(self.path, _unclutteredEntries):
            name = "/".join(file.parts[len(self.path.parts) :])
            if self._accepts(name):
                if not file.is_file():
                    raise DatasetError(f"{file} cannot be read: it is a broken link, or not an ordinary file")
                yield name, file.stat().st_size, file


class Zip(Bundle):
    kind = "a zip archive"

    def open(self, file: Member) -> IO[bytes]:
        if file.handle.flag_bits & 1:
            raise DatasetError(f"{file} cannot be read: it needs a password")
        if (method := file.handle.compress_type) not in (STORED, DEFLATED):  # zipfile unpacks others unbounded.
            raise DatasetError(
                f"{file} cannot be read: it is packed by method {method}; pack it again with the usual one, Deflate"
            )
        return self._zip.open(file.handle)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        import zipfile

        self._zip = self.enter_context(zipfile.ZipFile(self._source()))
        return ((member.filename, member.file_size, member) for member in self._zip.infolist() if not member.is_dir())

    def _source(self) -> Path | IO[bytes]:
        return self.path


class Npz(Zip):
    """Gzipped or not."""

    kind = "an .npz file"

    def _source(self) -> IO[bytes]:
        return io.BytesIO(readFile(self.path, 2 * self.mostBytes))


class Tar(Bundle):
    """Plain, or packed with gzip, bzip2 or xz."""

    kind = "a tar archive"

    def __init__(
        self, path: Path, wanted: Callable[[str], bool], mostBytes: int, mostInAll: int = MOST_TAR_BYTES
    ) -> None:
        self._mostInAll = mostInAll
        self._mode: Any = None
        try:
            super().__init__(path, wanted, mostBytes)
        except MemoryError as error:
            if self._mode != "r:xz":
                raise
            bytes(USUAL_DICTIONARY)  # If memory is short indeed, this raises.
            raise DatasetError(f"{path} cannot be read: it asks for an xz dictionary too large for memory") from error

    def readEach(self, files: list[Member]) -> Iterator[bytes]:
        """Each step back unpacks the archive from its start again, so many files are read at once, in its order."""
        offsetOf = operator.attrgetter("handle.offset")
        if files == sorted(files, key=offsetOf):
            yield from super().readEach(files)
            return
        ends = itertools.accumulate(file.handle.size for file in files)
        for _, pairs in itertools.groupby(zip(files, ends, strict=True), lambda pair: pair[1] // WINDOW_BYTES):
            window = [file for file, _ in pairs]
            held = {file: file.read() for file in sorted(set(window), key=offsetOf)}
            yield from map(held.__getitem__, window)

    def open(self, file: Member) -> IO[bytes]:
        if (stream := self._tar.extractfile(file.handle)) is None:  # In spite of its name, it writes nothing.
            raise ValueError("it is a link to something other than a file")
        return stream

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        import tarfile

        class Header(tarfile.TarInfo):
            def _proc_member(self, tar: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses.
                if self.type in b"xXgLK" and not 0 <= self.size <= MOST_HEADER_BYTES:
                    raise ValueError(f"a header claims {self.size:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
                return super()._proc_member(tar)  # type: ignore[misc]

        file = self.enter_context(self.path.open("rb"))
        # Left to guess, tarfile tries the old .lzma format too, which takes any bytes for a size to allocate.
        self._mode = next((mode for mode, start in PACKINGS.items() if re.match(start, file.peek(16), re.S)), "r:")
        self._tar = self.enter_context(tarfile.open(fileobj=file, mode=self._mode, tarinfo=Header))  # noqa: SIM115
        for member in self._tar:
            if member.size < 0 or self._tar.offset <= member.offset:  # It would send tarfile back, for ever.
                raise ValueError(f"{member.name} claims a negative size")
            checkSize(f"{self.path}, unpacked,", self._tar.offset, self._mostInAll)
            if member.isfile() or member.islnk() or member.issym():
                yield member.name.removeprefix("./"), member.size, member

        # tarfile takes a cut or damaged header for the end, and stops short of gzip's checksum.
        stream: Any = self._tar.fileobj
        stream.seek(self._tar.offset)
        padding = readUpTo(stream, MOST_PADDING + 1)
        if padding.strip(b"\0"):
            raise ValueError(f"it has a bad header near byte {self._tar.offset:,}")
        if not 0 < len(padding) <= MOST_PADDING:
            raise ValueError("it ends early")


def filesUnder(folder: Path, entriesOf: Callable[[Path], list[Path]], above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not round a loop, nor to one of the real paths `above`."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in entriesOf(folder):
            yield from filesUnder(entry, entriesOf, (*above, real)) if entry.is_dir() else [entry]


def _unclutteredEntries(folder: Path) -> list[Path]:
    with reading(folder):
        return [entry for entry in entriesIn(folder) if not CLUTTER.search(f"{entry.name}/")]
