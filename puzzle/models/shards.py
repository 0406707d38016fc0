"""Reading safetensors files a few rows at a time, so that loading needs little more memory than the net does.

The `safetensors` library maps a whole file, which doubles the resident size, and gives NumPy no bfloat16 from it.
"""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from puzzle.checkpoint.hdf import explaining, openRegular
from puzzle.checkpoint.tensors import valuesOf
from puzzle.errors import CheckpointError
from puzzle.models.hub import WEIGHTS, Source

INDEX = f"{WEIGHTS}.index.json"
FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
LARGEST_HEADER = 100_000_000  # The format's own limit.
CHUNK = 1 << 18


class Stored(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int
    nbytes: int

    def chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of its first axis, with their values in float32."""
        if self.dtype not in FLOAT_BYTES:
            raise CheckpointError(f"{self.key!r} is of the type {self.dtype}, not one of {', '.join(FLOAT_BYTES)}")
        rowSize = math.prod(self.shape[1:])
        step = max(1, CHUNK // rowSize)
        with explaining("pretrained", "load", self.path), openRegular(self.path) as file:
            file.seek(self.start)
            for first in range(0, self.shape[0], step):
                count = min(step, self.shape[0] - first)
                stored = {"dtype": self.dtype, "data": file.read(count * rowSize * FLOAT_BYTES[self.dtype])}
                with np.errstate(all="ignore"):
                    values = valuesOf(self.key, stored).astype(np.float32, copy=False)
                if not np.isfinite(values).all():
                    raise CheckpointError(f"{self.key!r} holds NaN or infinity")
                yield slice(first, first + count), values.reshape(count, *self.shape[1:])


def storedIn(source: Source) -> dict[str, Stored]:
    if source.has(WEIGHTS):
        return _storedIn(source.path(WEIGHTS))
    if not source.has(INDEX):
        cure = "A pickle such as pytorch_model.bin could run code, and is never read; save the model as safetensors"
        raise CheckpointError(f"found neither {WEIGHTS} nor {INDEX}. {cure}")
    files = source.config(INDEX).section("weight_map").values
    for file in files.values():
        if not isinstance(file, str) or Path(file).name != file or not file.endswith(".safetensors"):
            raise CheckpointError(f"{INDEX} must name safetensors files beside it, got {file!r:.80}")
    shards = {file: _storedIn(source.path(file)) for file in sorted(set(files.values()))}
    for key, file in files.items():
        if key not in shards[file]:
            raise CheckpointError(f"{INDEX} says that {key!r} is in {file}, which lacks it")
    return {key: shards[file][key] for key, file in files.items()}


def _storedIn(path: Path) -> dict[str, Stored]:
    with explaining("pretrained", "load", path), openRegular(path) as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            if length > min(size - 8, LARGEST_HEADER):
                raise ValueError(f"its header claims {length:,} bytes")
            entries = json.loads(file.read(length)).items()
            found = [_entry(key, entry, path, 8 + length) for key, entry in entries if key != "__metadata__"]
            end = 8 + length
            for tensor in sorted(found, key=lambda tensor: (tensor.start, tensor.nbytes)):
                if tensor.start != end:
                    raise ValueError(f"{tensor.key!r} does not start where the tensor before it ends")
                end += tensor.nbytes
            if end != size:
                raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"it is cut short, damaged, or not a safetensors file ({error})") from error
    return {tensor.key: tensor for tensor in found}


def _entry(key: str, entry: Any, path: Path, offset: int) -> Stored:
    dtype, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end, end - start)):
        raise ValueError(f"{key!r} has impossible sizes")
    if dtype in FLOAT_BYTES and math.prod(shape) * FLOAT_BYTES[dtype] != end - start:
        raise ValueError(f"{key!r} has {end - start:,} bytes for the shape {shape}")
    return Stored(key, dtype, shape, path, offset + start, end - start)
