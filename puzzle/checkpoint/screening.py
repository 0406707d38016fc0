"""Looking into an HDF5 file that anyone may have made, without letting it reach other files or load plugins."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.checkpoint.limits import MOST_EXPANSION, Allowance
from puzzle.core.foreign import NUMERIC_KINDS
from puzzle.errors import CheckpointError

if TYPE_CHECKING:
    import h5py

MOST_GROUP_DEPTH = 1000
COMPRESSORS = {1: "gzip", 4: "szip", 32000: "lzf"}  # By HDF5's numbers for its filters.
OTHER_FILTERS = {2: "shuffle", 3: "fletcher32"}
LONG_DOUBLE_BYTES = 16
STRING_BYTES = 64  # What Python spends on a string, beside its text.


def listKeys(root: h5py.Group, allowance: Allowance) -> dict[str, bool]:
    """Each key that hard links alone lead to, and whether it is a dataset.

    HDF5's own `visit` would recurse in C as deep as the file likes, and resolve a name with a slash as a path.
    """
    from h5py import h5g, h5l, h5o

    def members(group: Any, prefix: str) -> list[tuple[Any, str, bytes]]:
        names: list[bytes] = []
        group.links.iterate(names.append)
        return [(group, prefix, name) for name in reversed(names)]

    top = h5g.open(root.id, b".")
    keys, seen, waiting = dict[str, bool](), {h5o.get_info(top).addr}, members(top, "")
    while waiting:
        group, prefix, name = waiting.pop()
        if b"/" in name or name in (b"", b"."):
            raise CheckpointError(f"it is damaged: HDF5 allows no name such as {name!r:.80}")
        if group.links.get_info(name).type != h5l.TYPE_HARD:
            continue
        try:
            key = withinDepth(prefix + name.decode())
        except UnicodeDecodeError:
            continue
        allowance.spend(len(key), "the list of its keys")
        info = h5o.get_info(group, name)
        keys[key] = info.type == h5o.TYPE_DATASET
        if info.type == h5o.TYPE_GROUP and info.addr not in seen:
            seen.add(info.addr)
            waiting += members(h5g.open(group, name), f"{key}/")
    return keys


def withinDepth(key: str) -> str:
    if key.count("/") > MOST_GROUP_DEPTH:
        raise CheckpointError(f"the key {key[:60]!r}... lies more than {MOST_GROUP_DEPTH} groups deep")
    return key


def isForeignFloat(dataset: h5py.Dataset) -> bool:
    """Whether it holds another platform's long doubles, which are too precise for any type here."""
    from h5py import h5t

    stored = dataset.id.get_type()
    if stored.get_size() != LONG_DOUBLE_BYTES or stored.get_class() != h5t.FLOAT:
        return False
    _, _, _, _, fractionBits = stored.get_fields()
    return bool(fractionBits > np.finfo(np.longdouble).nmant + 1)  # x86 stores the leading bit too.


def screen(dataset: h5py.Dataset, key: str, allowance: Allowance) -> np.dtype:
    """Refuse a dataset that is unsafe to read, and charge for any other. Returns the type that it is read in."""
    import h5py

    # First, because even asking a virtual dataset for its shape may open its sources.
    layout = dataset.id.get_create_plist()
    if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
        raise CheckpointError(f"{key!r} is kept in another file")

    # HDF5 would look for any other filter among the shared libraries on its plugin path.
    filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
    for number in filters:
        if (COMPRESSORS | OTHER_FILTERS).get(number) not in h5py.filters.decode:
            raise CheckpointError(f"{key!r} needs HDF5's filter {number}, which is not read; repack it with gzip")
    if sum(number in COMPRESSORS for number in filters) > 1:
        raise CheckpointError(f"{key!r} is compressed more than once")

    if dataset.shape is None:
        raise CheckpointError(f"it has no dataset {key!r}")
    dtype = np.dtype(np.float64) if isForeignFloat(dataset) else dataset.dtype
    if dtype.kind not in NUMERIC_KINDS + "c" and h5py.check_string_dtype(dtype) is None:
        raise CheckpointError(f"{key!r} must be numbers or text, got {dtype!s:.80}")

    # A chunk is unpacked whole, however little of it lies inside the shape.
    chunk = layout.get_chunk() if layout.get_layout() == h5py.h5d.CHUNKED else ()
    count = max(math.prod(max(size, 1) for size in dataset.shape), math.prod(chunk))
    what = f"{key!r}, of shape {dataset.shape}" + f" in chunks of {chunk}" * bool(chunk)
    allowance.spend(count * (STRING_BYTES if dtype.kind == "O" else dtype.itemsize), f"{what},")
    return dtype


def readNumbers(dataset: h5py.Dataset, key: str) -> np.ndarray:
    """Memory is to blame only if the file holds as much as it claims."""
    from h5py import h5s

    if isForeignFloat(dataset):
        dataset.id.read(h5s.ALL, h5s.ALL, rounded := np.empty(dataset.shape, np.float64))
        return rounded
    try:
        return np.asarray(dataset[()])
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and "allocation failed" not in str(error):
            raise CheckpointError(f"{key!r} is damaged, or cannot be read ({error})") from error
        held = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
        if dataset.nbytes > held * (MOST_EXPANSION if dataset.compression else 1):
            raise CheckpointError(f"{key!r} claims {dataset.nbytes:,} bytes, which it does not hold") from None
        raise MemoryError(f"there is no room to read {key!r}, of {dataset.nbytes:,} bytes") from error


def readText(dataset: h5py.Dataset, key: str, allowance: Allowance, fileSize: int) -> np.ndarray:
    """Strings of any length. All may point to one long text, so only as many are read at once as are sure to fit."""
    source, texts = dataset.asstr("utf-8"), np.empty(dataset.shape, object)
    if not texts.ndim:
        allowance.spend(len(text := source[()]), repr(key))
        return np.asarray(text)

    waiting = [tuple(slice(0, size) for size in texts.shape)] * bool(texts.size)
    while waiting:
        part = texts[box := waiting.pop()]
        if part.size > max(1, allowance.left // fileSize):
            axis = int(np.argmax(part.shape))
            middle = box[axis].start + part.shape[axis] // 2
            halves = slice(middle, box[axis].stop), slice(box[axis].start, middle)
            waiting += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
        else:
            part[...] = source[box]
            allowance.spend(sum(map(len, part.flat)), f"the text of {key!r}")
    return texts
