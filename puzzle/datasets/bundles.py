"""The files in a folder, a zip or a tar, behind one interface. Nothing is ever unpacked to the disk."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from puzzle.datasets.reading import CHUNK_BYTES, checkSize, readAll, reading
from puzzle.errors import DatasetError

MOST_FILES = 1 << 24
MOST_TAR_BYTES = 1 << 42
MOST_HEADER_BYTES = 1 << 17  # For a long name or extended attributes, which tarfile reads whole.
MOST_PADDING = 1 << 26
USUAL_DICTIONARY = 80 << 20  # What xz needs to unpack its strongest preset, and a margin.
WINDOW_BYTES = 1 << 28
PACKINGS = {"r:gz": rb"\x1f\x8b", "r:bz2": rb"BZh.1AY&SY", "r:xz": rb"\xfd7zXZ\x00"}
CLUTTER = re.compile(r"(?:^|[/\\])(?:__MACOSX[/\\]|\.(?!\.?[/\\]))")  # Hidden names, but not ./ or ../


class Bundle:
    """`members` are the files that `wanted` accepts, by name, with each of at most `mostBytes`."""

    kind = ""

    def __init__(self, path: Path, wanted: Callable[[str], bool], mostBytes: int) -> None:
        self.path, self.wanted, self.mostBytes = path, wanted, mostBytes
        self.members: dict[str, Any] = {}
        with contextlib.ExitStack() as self._resources, reading(path, self.kind):
            for count, (name, size, member) in enumerate(self._entries()):
                if count == MOST_FILES:
                    raise DatasetError(f"{path} holds too many files: the limit is {MOST_FILES:,}")
                if self._accepts(name):
                    checkSize(self.describe(name), size, mostBytes)
                    self.members[name] = member
            opened = self._resources.pop_all()
        self._resources = opened

    def close(self) -> None:
        self._resources.close()

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}"

    def readEach(self, names: list[str]) -> Iterator[bytes]:
        return map(self.read, names)

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise DatasetError(f"{self.path} has no {name}")
        with reading(self.describe(name)), self._open(name) as stream:
            return readAll(stream, self.describe(name), self.mostBytes)

    def _accepts(self, name: str) -> bool:
        return not CLUTTER.search(name) and self.wanted(name)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        """Each file's name, size and handle."""
        raise NotImplementedError

    def _open(self, name: str) -> IO[bytes]:
        raise NotImplementedError


class Folder(Bundle):
    """In the order of the names. Links are followed, but not round a loop."""

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        return self._walk(self.path, "", ())

    def _walk(self, folder: Path, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, int, Any]]:
        if (real := os.path.realpath(folder)) in above:
            return
        with reading(folder):
            entries = sorted(folder.iterdir())
        for entry in entries:
            name = prefix + entry.name
            if not CLUTTER.search(f"{name}/") and entry.is_dir():
                yield from self._walk(entry, f"{name}/", (*above, real))
            elif self._accepts(name):
                if not entry.is_file():
                    raise DatasetError(f"{entry} cannot be read: it is a broken link, or not an ordinary file")
                yield name, entry.stat().st_size, entry

    def _open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")


class Zip(Bundle):
    kind = "a zip archive"

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        import zipfile

        self._zip = self._resources.enter_context(zipfile.ZipFile(self._source()))
        return ((member.filename, member.file_size, member) for member in self._zip.infolist() if not member.is_dir())

    def _source(self) -> Path | IO[bytes]:
        return self.path

    def _open(self, name: str) -> IO[bytes]:
        import zipfile

        member = self.members[name]
        if member.flag_bits & 1:
            raise DatasetError(f"{self.describe(name)} cannot be read: it needs a password")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others unbounded.
            raise DatasetError(
                f"{self.describe(name)} cannot be read: it is packed by method {member.compress_type}; "
                "pack it again with the usual one, Deflate"
            )
        return self._zip.open(member)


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

    def readEach(self, names: list[str]) -> Iterator[bytes]:
        """Each step back unpacks the archive from its start again, so many files are read at once, in its order."""
        offsets = {name: self.members[name].offset for name in names}
        if names == sorted(names, key=offsets.__getitem__):
            yield from super().readEach(names)
            return
        ends = itertools.accumulate(self.members[name].size for name in names)
        for _, pairs in itertools.groupby(zip(names, ends, strict=True), lambda pair: pair[1] // WINDOW_BYTES):
            window = [name for name, _ in pairs]
            held = {name: self.read(name) for name in sorted(set(window), key=offsets.__getitem__)}
            yield from map(held.__getitem__, window)

    def _entries(self) -> Iterator[tuple[str, int, Any]]:
        import tarfile

        class Header(tarfile.TarInfo):
            def _proc_member(self, tar: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses.
                if self.type in b"xXgLK" and not 0 <= self.size <= MOST_HEADER_BYTES:
                    raise ValueError(f"a header claims {self.size:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
                return super()._proc_member(tar)  # type: ignore[misc]

        file = self._resources.enter_context(self.path.open("rb"))
        # Left to guess, tarfile tries the old .lzma format too, which takes any bytes for a size to allocate.
        self._mode = next((mode for mode, start in PACKINGS.items() if re.match(start, file.peek(16), re.S)), "r:")
        self._tar = self._resources.enter_context(tarfile.open(fileobj=file, mode=self._mode, tarinfo=Header))  # noqa: SIM115
        for member in self._tar:
            if member.size < 0 or self._tar.offset <= member.offset:  # It would send tarfile back, for ever.
                raise ValueError(f"{member.name} claims a negative size")
            checkSize(f"{self.path}, unpacked,", self._tar.offset, self._mostInAll)
            if member.isfile() or member.islnk() or member.issym():
                yield member.name.removeprefix("./"), member.size, member

        # tarfile takes a cut or damaged header for the end, and stops short of gzip's checksum.
        stream: Any = self._tar.fileobj
        stream.seek(self._tar.offset)
        padding = 0
        while padding <= MOST_PADDING and (chunk := stream.read(CHUNK_BYTES)):
            if chunk.strip(b"\0"):
                raise ValueError(f"it has a bad header near byte {self._tar.offset:,}")
            padding += len(chunk)
        if not 0 < padding <= MOST_PADDING:
            raise ValueError("it ends early")

    def _open(self, name: str) -> IO[bytes]:
        if (stream := self._tar.extractfile(self.members[name])) is None:  # In spite of its name, it writes nothing.
            raise ValueError("it is a link to something other than a file")
        return stream
