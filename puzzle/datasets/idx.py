"""The IDX format: two zero bytes, a type code, the number of dimensions, their big-endian sizes, the values."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from puzzle.datasets.reading import CHUNK_BYTES, GZIP_MAGIC
from puzzle.errors import DatasetError

UNSIGNED_BYTE_MAGIC = b"\x00\x00\x08"
MOST_BYTES = 1 << 34


def readIdx(path: Path, ndim: int) -> np.ndarray:
    """Read bytes of `ndim` dimensions. The content says if it is gzipped, as browsers unzip without renaming."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(GZIP_MAGIC)
            return _parse(gzip.GzipFile(fileobj=file) if zipped else file, path, ndim)
    except EOFError:
        raise DatasetError(f"{path} is truncated: its gzip stream ends early; download it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DatasetError(f"{path} is a damaged gzip file ({error}); download it again") from None
    except OSError as error:
        raise DatasetError(f"{path} cannot be read: {error.strerror or error}") from None


def _parse(stream: BufferedIOBase, path: Path, ndim: int) -> np.ndarray:
    magic, expected = stream.read(4), UNSIGNED_BYTE_MAGIC + bytes([ndim])
    if not expected.startswith(magic):
        raise DatasetError(
            f"{path} is not an IDX file of bytes in {ndim} dimensions: "
            f"expected it to start with {expected.hex(' ')}, got {magic.hex(' ')}"
        )
    if len(sizes := stream.read(4 * ndim)) < 4 * ndim:
        raise DatasetError(f"{path} is truncated: it ends within its header")
    shape = struct.unpack(f">{ndim}I", sizes)
    if not 0 < (total := math.prod(shape)) <= MOST_BYTES:
        raise DatasetError(f"{path} claims the shape {shape}; a file must hold from 1 byte to {MOST_BYTES >> 30} GiB")

    # Memory grows with what the file really holds, not with what its header claims.
    content = bytearray()
    while len(content) <= total and (chunk := stream.read(min(CHUNK_BYTES, total + 1 - len(content)))):
        content += chunk
    if len(content) < total:
        raise DatasetError(f"{path} is truncated: the shape {shape} needs {total} bytes, and it has {len(content)}")
    if len(content) > total:
        raise DatasetError(f"{path} is damaged: it has more than the {total} bytes of its shape {shape}")
    return np.frombuffer(content, np.uint8).reshape(shape)
