"""Storing datasets so that damage shows. HDF5 itself checks numbers, whoever reads them; text is left to us."""

from __future__ import annotations

import math
import zlib
from typing import TYPE_CHECKING

import numpy as np

from puzzle.core.array import Shape
from puzzle.errors import CheckpointError

if TYPE_CHECKING:
    import h5py

TEXT_CHECKSUM = "crc32"
CHUNK_BYTES = 1 << 20


def store(file: h5py.Group, key: str, array: np.ndarray, compress: str | None) -> None:
    import h5py

    packing = compress if array.ndim and array.size else None
    if array.dtype.kind == "O":
        dataset = file.create_dataset(key, data=array, dtype=h5py.string_dtype(), compression=packing)
        dataset.attrs[TEXT_CHECKSUM] = _checksumOf(array)
    elif array.ndim and array.size:
        file.create_dataset(key, data=array, compression=packing, fletcher32=True, chunks=_chunkOf(array))
    elif array.ndim or array.dtype.kind == "S":
        file[key] = array
    else:
        file[key] = _loneNumber(file, array)


def _loneNumber(file: h5py.Group, number: np.ndarray) -> h5py.Dataset:
    """It can have no filter, so it is kept in its header, which has a checksum. h5py has no option for that."""
    from h5py import Dataset, h5d, h5p, h5s, h5t

    layout = h5p.create(h5p.DATASET_CREATE)
    layout.set_layout(h5d.COMPACT)
    layout.set_obj_track_times(False)
    layout.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)  # Even a file of the oldest layout then has such a header.
    created = h5d.create(file.id, None, h5t.py_create(number.dtype, logical=True), h5s.create(h5s.SCALAR), layout)
    created.write(h5s.ALL, h5s.ALL, number)
    return Dataset(created)


def checkText(dataset: h5py.Dataset, key: str, texts: np.ndarray) -> None:
    if TEXT_CHECKSUM in dataset.attrs:
        form = dataset.attrs.get_id(TEXT_CHECKSUM)
        if form.shape == () and form.dtype == np.uint32 and dataset.attrs[TEXT_CHECKSUM] != _checksumOf(texts):
            raise CheckpointError(f"{key!r} is damaged; if you have edited it, delete its attribute {TEXT_CHECKSUM!r}")


def _checksumOf(texts: np.ndarray) -> np.uint32:
    return np.uint32(zlib.crc32("\0".join(texts.flat).encode()))


def _chunkOf(array: np.ndarray) -> Shape:
    """Equal runs of memory. h5py's own tiles would be gathered row by row, and padded at the edges."""
    chunk = list(array.shape)
    for axis, size in enumerate(array.shape):
        chunk[axis] = math.ceil(size / math.ceil(math.prod(chunk) * array.itemsize / CHUNK_BYTES))
        if chunk[axis] > 1:
            break
    return tuple(chunk)
