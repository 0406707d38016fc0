"""Reading files that may be damaged or huge, with errors that name them."""

import contextlib
import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from puzzle.errors import DatasetError

GZIP_MAGIC = b"\x1f\x8b"
CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def reading(name: object, kind: str = "") -> Iterator[None]:
    """Decoders raise errors of many kinds for damaged data. Users' functions must run outside this block."""
    try:
        yield
    except DatasetError:
        raise
    except MemoryError as error:
        raise MemoryError(f"{name} cannot be read: there is not enough memory") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DatasetError(f"{name} cannot be read: {error.strerror}") from error
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise DatasetError(f"{name} is damaged{f', or not {kind}' if kind else ''}: {reason}") from error


def checkSize(name: object, size: int, mostBytes: int) -> None:
    if size > mostBytes:
        raise DatasetError(f"{name} is too large: the limit is {mostBytes >> 20:,} MiB")


def readUpTo(stream: IO[bytes], size: int) -> bytes:
    """Memory grows with what the stream really holds, and not with the size."""
    content = io.BytesIO()
    while chunk := stream.read(min(CHUNK_BYTES, size - content.tell())):
        content.write(chunk)
    return content.getvalue()


def readAll(stream: IO[bytes], name: object, mostBytes: int) -> bytes:
    content = readUpTo(stream, mostBytes + 1)
    checkSize(name, len(content), mostBytes)
    return content


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    """The content says if it is gzipped, as browsers unzip without renaming."""
    with reading(path), path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
        except EOFError:
            raise DatasetError(f"{path} is truncated: its gzip stream ends early; download it again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DatasetError(f"{path} is a damaged gzip file ({error}); download it again") from None


def readFile(path: Path, mostBytes: int) -> bytes:
    with unzipped(path) as stream:
        checkSize(path, path.stat().st_size, mostBytes)
        return readAll(stream, path, mostBytes)


def entriesIn(folder: Path) -> list[Path]:
    """In the same order on every system. Paths themselves are compared without regard to case on Windows."""
    return sorted(folder.iterdir(), key=lambda entry: entry.name)


def findFile(folder: Path, *names: str) -> Path | None:
    """The first of the names that the folder has, in any case of letters, with `.gz` or without."""
    with reading(folder):
        files = {entry.name.lower(): entry for entry in entriesIn(folder) if entry.is_file()}
    return next((files[name + end] for name in names for end in ("", ".gz") if name + end in files), None)


def requireFile(folder: Path, name: str) -> Path:
    if (file := findFile(folder, name)) is None:
        raise DatasetError(f"{folder} has no {name} (gzipped or not)")
    return file


def readHeader(stream: IO[bytes], name: object, layout: str) -> tuple[int, ...]:
    """By a format of `struct`."""
    if len(header := stream.read(size := struct.calcsize(layout))) < size:
        raise DatasetError(f"{name} is truncated: it ends within its header")
    return struct.unpack(layout, header)


def readRest(stream: IO[bytes], name: object, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """All that is left must be just such an array."""
    content = readUpTo(stream, (total := math.prod(shape) * dtype.itemsize) + 1)
    if len(content) < total:
        raise DatasetError(f"{name} is truncated: the shape {shape} needs {total} bytes, and it has {len(content)}")
    if len(content) > total:
        raise DatasetError(f"{name} is damaged: it has more than the {total} bytes of its shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape)
