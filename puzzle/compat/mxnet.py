"""`Converter.MXNet`: the weights of an MXNet model, as a checkpoint with unique names."""

import enum
import io
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from puzzle.checkpoint import hdf as files
from puzzle.checkpoint.hdf import Place
from puzzle.compat.imported import MOST_AXES, Weight, perMap, writeWeights
from puzzle.core.notices import warn
from puzzle.datasets.reading import readUpTo
from puzzle.errors import CheckpointError

MAGIC = 0x112
# Later versions start each array with one of these. From the second on it has a storage type; the third allows scalars.
FIRST_MAGIC, SECOND_MAGIC, THIRD_MAGIC = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
MOST_ARRAYS, MOST_ARRAY_BYTES, MOST_KEY_BYTES, MOST_SYMBOL_BYTES = 1 << 17, 1 << 36, 1 << 16, 1 << 26


class TypeFlag(enum.Enum):
    kFloat32 = 0
    kFloat64 = 1
    kFloat16 = 2
    kUint8 = 3
    kInt32 = 4


TYPES = dict(zip((flag.value for flag in TypeFlag), map(np.dtype, ["<f4", "<f8", "<f2", "u1", "<i4"]), strict=True))

# For each kind of node: the keys that it may have, what we call each, and how we lay it out.
NODES: dict[str, list[tuple[str, str, Callable[[np.ndarray], np.ndarray]]]] = {
    "Convolution": [("arg:{}_weight", "W", np.asarray), ("arg:{}_bias", "b", perMap)],
    "FullyConnected": [("arg:{}_weight", "W", np.transpose), ("arg:{}_bias", "b", np.ravel)],
    "BatchNorm": [
        ("arg:{}_gamma", "scale", perMap),
        ("arg:{}_beta", "bias", perMap),
        ("aux:{}_moving_mean", "mean", perMap),
        ("aux:{}_moving_var", "var", perMap),
    ],
}


def readHeader(file: IO[bytes]) -> None:
    """The first of three calls on a .params file."""
    with _reading("readHeader", file):
        if (magic := _numbers(file, "QQ")[0]) != MAGIC:
            raise CheckpointError(f"it is not a .params file of MXNet: it starts with {magic:#x}, not {MAGIC:#x}")


def readData(file: IO[bytes]) -> list[np.ndarray]:
    """The arrays, after `readHeader`."""
    with _reading("readData", file):
        return [_array(file) for _ in range(_size(file, "arrays", MOST_ARRAYS))]


def readKeys(file: IO[bytes]) -> list[str]:
    """Their names, after `readData`."""
    with _reading("readKeys", file):
        count = _size(file, "keys", MOST_ARRAYS)
        return [_bytes(file, _size(file, "bytes for a key", MOST_KEY_BYTES)).decode() for _ in range(count)]


def loadSymbols(symbolsname: str | os.PathLike[str]) -> Any:
    """The content of a -symbol.json."""
    with (
        files.explaining("loadSymbols", "read", symbolsname),
        files.openRegular(Path(symbolsname).expanduser()) as file,
    ):
        if len(content := readUpTo(file, MOST_SYMBOL_BYTES + 1)) > MOST_SYMBOL_BYTES:
            raise CheckpointError(f"it is larger than the limit of {MOST_SYMBOL_BYTES >> 20} MiB")
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"it is damaged, or not JSON ({error})") from None


def buildHdf(
    keys: Sequence[str], tensors: Sequence[Any], symbols: Any, hdf: Place, modelname: str, compress: str | None = "gzip"
) -> None:
    """`modelname` is the name that the net will have."""
    if len(keys) != len(tensors):
        raise CheckpointError(f"buildHdf: there are {len(keys)} keys for {len(tensors)} arrays")
    arrays = dict(zip(keys, tensors, strict=True))
    weights = [
        Weight(node["name"], name, layOut(np.asarray(arrays.pop(key))))
        for node in _nodesOf(symbols)
        for pattern, name, layOut in NODES.get(node["op"], ())
        if (key := pattern.format(node["name"])) in arrays
    ]
    if arrays and not weights:
        raise CheckpointError(f"buildHdf: no key, such as {keys[0]!r:.80}, is of a node; are the files of one model?")
    writeWeights("buildHdf", hdf, modelname, weights, compress)
    if arrays:
        count = f"{len(arrays)} of the {len(keys)} arrays, such as {next(iter(arrays))!r:.80},"
        warn("Converter.MXNet", f"{count} are left out, as they belong to no {' or '.join(NODES)} node")


def _nodesOf(symbols: Any) -> list[Mapping[str, Any]]:
    def isNode(node: Any) -> bool:
        return isinstance(node, Mapping) and all(isinstance(node.get(key), str) for key in ("op", "name"))

    nodes = symbols.get("nodes") if isinstance(symbols, Mapping) else None
    if not isinstance(nodes, list) or not all(map(isNode, nodes)):
        raise CheckpointError("buildHdf: the symbols must have a list of 'nodes', each with an 'op' and a 'name'")
    return nodes


@contextmanager
def _reading(user: str, file: IO[bytes]) -> Iterator[None]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise CheckpointError(f"{user}: expected a file that was opened with 'rb', got {type(file).__name__}")
    with files.explaining(user, "read", getattr(file, "name", None)):
        yield


def _array(file: IO[bytes]) -> np.ndarray:
    (first,) = _numbers(file, "I")
    if first in (SECOND_MAGIC, THIRD_MAGIC) and (storage := _numbers(file, "i")[0]):
        raise CheckpointError(f"an array has the storage type {storage}, and only dense ones, of type 0, can be read")
    isLater = first in (FIRST_MAGIC, SECOND_MAGIC, THIRD_MAGIC)
    if (ndim := _numbers(file, "I")[0] if isLater else first) > MOST_AXES:
        raise CheckpointError(f"it is damaged: an array claims {ndim:,} axes, and the limit is {MOST_AXES}")
    if not ndim and first != THIRD_MAGIC:  # An array that was never set. Nothing more of it is stored.
        return np.empty(0, np.float32)

    shape, (_, _, flag) = _numbers(file, ("q" if isLater else "I") * ndim), _numbers(file, "iii")
    if flag not in TYPES:
        raise CheckpointError(f"an array has the type {flag}, and only those from 0 to {len(TYPES) - 1} can be read")
    if min(shape, default=0) < 0 or (size := math.prod(shape) * TYPES[flag].itemsize) > MOST_ARRAY_BYTES:
        raise CheckpointError(f"it is damaged: an array claims the shape {shape}, and the limit is 64 GiB")
    return np.frombuffer(_bytes(file, size), TYPES[flag]).reshape(shape).copy()


def _size(file: IO[bytes], what: str, most: int) -> int:
    if (size := _numbers(file, "Q")[0]) > most:
        raise CheckpointError(f"it is damaged: it claims {size:,} {what}, and the limit is {most:,}")
    return size


def _numbers(file: IO[bytes], layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", _bytes(file, struct.calcsize(f"<{layout}")))


def _bytes(file: IO[bytes], count: int) -> bytes:
    if len(content := readUpTo(file, count)) < count:
        raise CheckpointError(f"it is cut short: {count:,} more bytes should follow, and {len(content):,} do")
    return content
