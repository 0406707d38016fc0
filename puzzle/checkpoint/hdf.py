"""Reading and writing HDF5 as a flat mapping from keys to arrays, with the format's version."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from puzzle.checkpoint.checksums import checkText, store
from puzzle.checkpoint.limits import Allowance
from puzzle.checkpoint.screening import listKeys, readNumbers, readText, screen, withinDepth
from puzzle.core.array import GPUArray, Shape, valuesOf
from puzzle.core.ctrl_c import heedingCtrlC
from puzzle.core.files import writeAtomically
from puzzle.core.foreign import NUMERIC_KINDS
from puzzle.errors import CheckpointError, PuzzleError

if TYPE_CHECKING:
    import h5py

Place: TypeAlias = "str | os.PathLike[str] | bytes | h5py.Group | None"  # Where a checkpoint is, or is to go.

FORMAT_VERSION = 1
VERSION_KEY = "formatVersion"
SPARE_BYTES = 8 << 20
SAFETENSORS = ".safetensors"
HDF_FAILURES = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)


def normalized(key: str) -> str:
    """A key as HDF5 reports it. A slash in a module's name makes a group, as it did for PuzzleLib."""
    if "\0" in key:
        raise CheckpointError(f"a name cannot hold a null character, got {key!r}")
    return withinDepth("/".join(part for part in key.split("/") if part not in ("", ".")))


def inFormOf(current: Any, values: np.ndarray) -> Any:
    """Stored values as the kind of object that they replace. The numbers are never cast."""
    if isinstance(current, np.ndarray) or (values.ndim and not isinstance(current, list | tuple)):
        return values
    return tuple(values.tolist()) if values.ndim and isinstance(current, tuple) else values.tolist()


def isOpenFile(target: Any) -> bool:
    import h5py  # Late, to keep `import puzzle` quick.

    return isinstance(target, h5py.Group)


def closing(target: Any, close: bool) -> contextlib.AbstractContextManager[object]:
    """Closes the caller's own file at the end, if `close`, as PuzzleLib did."""
    closes = close and isOpenFile(target) and hasattr(target, "close")
    return contextlib.closing(target) if closes else contextlib.nullcontext()


@contextlib.contextmanager
def explaining(owner: object, action: str, place: Any) -> Iterator[None]:
    """Restate whatever goes wrong with a file as a `CheckpointError` that names it."""
    if not isinstance(place, str | os.PathLike) and isOpenFile(place) and not place:
        raise CheckpointError(
            f"{owner}: cannot {action} a closed file; a net's save and load close theirs, unless given isRoot=False"
        )
    where = repr(os.fspath(place)) if isinstance(place, str | os.PathLike) else "the checkpoint"
    try:
        with heedingCtrlC():
            yield
    except HDF_FAILURES as error:
        if isinstance(error.__cause__, MemoryError):  # As from a constructor that a blueprint has called.
            raise error.__cause__ from None
        kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise kind(f"{owner}: cannot {action} {where}: {cause}") from error


def newFile(image: io.BytesIO) -> h5py.File:
    """In the layout of HDF5 1.10, which has checksums on names, shapes, types and the places of chunks."""
    import h5py

    return h5py.File(image, "w", libver=("v110", "v110"))


def write(
    target: Any, items: Iterable[tuple[str, Any]], groups: Sequence[str] = (), compress: str | None = None
) -> bytes | None:
    """Add the keys and values to an open file, replace a path, or with None return the bytes of a new file."""
    if compress not in ("gzip", "lzf", None):
        raise CheckpointError(f"compress must be 'gzip', 'lzf' or None, got {compress!r}")
    arrays: dict[str, np.ndarray] = {}  # Gathered first, so that a fault in one leaves the target alone.
    for key, value in items:
        if normalized(key) in arrays:
            raise CheckpointError(f"two things would have the key {key!r}")
        arrays[normalized(key)] = _storable(key, value)
    if isOpenFile(target):
        if VERSION_KEY in target:
            Reader(target)  # Refuses a newer format.
        if taken := [key for key in arrays if key in target]:
            raise CheckpointError(f"it already has {taken[0]!r}")
        _fill(target, arrays, groups, compress)
        return None
    if not (target is None or isinstance(target, str | os.PathLike)):
        raise CheckpointError(f"expected a path, an open h5py file or None, got {type(target).__name__}")
    if target is not None and Path(target).suffix == SAFETENSORS:
        raise CheckpointError("this would be HDF5 under the name of another format; call saveSafetensors")

    # Built in memory, because HDF5 does not recover from a write that fails.
    image = io.BytesIO()
    with newFile(image) as file:
        _fill(file, arrays, groups, compress)
    if target is None:
        return image.getvalue()
    writeAtomically(Path(target), image.getbuffer())
    return None


class Reader:
    """The datasets of an open file of `size` bytes. Links to other places or files are never followed."""

    def __init__(self, file: h5py.Group) -> None:
        self._file = file
        self.size: int = file.file.id.get_filesize()
        self._allowance = Allowance.ofFile(self.size, "bytes")
        self._forms: dict[str, tuple[Shape, np.dtype]] = {}  # Of the datasets that have passed screening.
        self.keys = listKeys(file, self._allowance)
        self._members: dict[str, list[str]] = {}
        for key in self.keys:
            self._members.setdefault(key.partition("/")[0], []).append(key)

        self.version = self.integer(VERSION_KEY) if VERSION_KEY in self else 0
        if self.version > FORMAT_VERSION:
            raise CheckpointError(
                f"it has format version {self.version}, and this release reads up to {FORMAT_VERSION}; upgrade puzzle"
            )

    def __contains__(self, key: str) -> bool:
        return normalized(key) in self.keys

    def under(self, group: str) -> list[str]:
        """The keys of the datasets in a group, relative to it."""
        prefix = normalized(group) + "/"
        members = [key for key in self._members.get(prefix.partition("/")[0], ()) if key.startswith(prefix)]
        return [key.removeprefix(prefix) for key in members if self.keys[key]]

    def namesByOwner(self, group: str) -> dict[str, list[str]]:
        """Of a group whose keys are "<owner>.<name>"."""
        names: dict[str, list[str]] = {}
        for key in self.under(group):
            owner, _, name = key.rpartition(".")
            names.setdefault(owner, []).append(name)
        return names

    def optimizers(self) -> list[str]:
        """The names of those that it holds."""
        return [key.removesuffix(".states") for key in self.keys if key.endswith(".states")]

    def form(self, key: str) -> tuple[Shape, np.dtype]:
        """A dataset is screened when it is first asked for."""
        place = normalized(key)
        if not self.keys.get(place):
            raise CheckpointError(f"it has no dataset {key!r}")
        if place not in self._forms:
            dtype = screen(dataset := self._file[place], key, self._allowance)
            self._forms[place] = dataset.shape, dtype
        return self._forms[place]

    def array(self, key: str) -> np.ndarray:
        """Numbers as they are; text as Python strings, or as one NumPy string if it has no dimensions."""
        (_, dtype), dataset = self.form(key), self._file[normalized(key)]
        if dtype.kind != "O":
            return readNumbers(dataset, key)
        checkText(dataset, key, texts := readText(dataset, key, self._allowance, self.size))
        return texts

    def fitting(self, key: str, shape: Shape, dtype: np.dtype, what: str) -> np.ndarray:
        """An array that can be copied without loss into one of this shape and type."""
        storedShape, storedType = self.form(key)
        if storedShape != shape:
            raise CheckpointError(f"{what} has shape {shape} here, but {storedShape} in the file")
        if not np.can_cast(storedType, dtype):
            cure = f"; load into a net in calcMode(np.{storedType.name})" * (storedType.kind == dtype.kind == "f")
            raise CheckpointError(f"{what} is {dtype} here, which cannot hold the file's {storedType}{cure}")
        return self.array(key)

    def integer(self, key: str) -> int:
        shape, dtype = self.form(key)
        if shape != () or dtype.kind not in "iu" or not 0 <= (value := int(self.array(key))) < 1 << 63:
            raise CheckpointError(f"{key!r} must be one integer of at least 0 and below 2**63")
        return value

    def json(self, key: str, kind: type = dict, error: type[CheckpointError] = CheckpointError) -> Any:
        """Stored as one string, or as an array of bytes."""
        shape, dtype = self.form(key)
        if math.prod(shape) * dtype.itemsize > self.size:  # Parsed, it would take many times its length.
            raise error(f"its {key} claims to be longer than the file")
        try:
            tree = json.loads(self.array(key).tobytes() if dtype == np.uint8 else self.array(key).item())
        except RecursionError:
            raise error(f"its {key} is nested deeper than Python's recursion limit allows") from None
        except (ValueError, TypeError) as cause:
            raise error(f"its {key} is damaged, or not JSON ({cause})") from None
        if not isinstance(tree, kind):
            raise error(f"its {key} is damaged, as it is not a JSON {'object' if kind is dict else 'array'}")
        return tree


def openRegular(path: Path) -> BinaryIO:
    """A pipe could block for ever, and a device never end."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise CheckpointError("it is not a regular file")
    return path.open("rb")


@contextlib.contextmanager
def reading(source: Any) -> Iterator[Reader]:
    """Read a path, the bytes of a file, or an open file, which stays open."""
    import h5py

    if isOpenFile(source):
        yield Reader(source)
        return
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise CheckpointError(f"expected a path, bytes or an open h5py file, got {type(source).__name__}")
    stream = openRegular(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else io.BytesIO(source)
    with stream:
        try:
            file = h5py.File(stream, "r")
        except (OSError, OverflowError) as error:
            fault = f"it is cut short, damaged or not HDF5 at all ({error})"
            if isinstance(source, str | os.PathLike) and Path(source).suffix == SAFETENSORS:
                fault = "it is not HDF5; for safetensors, build the net and call loadSafetensors"
            raise CheckpointError(fault) from None
        with file:
            yield Reader(file)


def _storable(key: str, value: Any) -> np.ndarray:
    with contextlib.suppress(PuzzleError, ValueError):
        array = valuesOf(value) if isinstance(value, GPUArray) else np.asarray(value)
        if array.dtype.kind in NUMERIC_KINDS + "c":
            return array
        items = np.asarray(value, object)  # As they were: NumPy turns numbers among text into text, and drops nulls.
        if array.dtype.kind == "S" and items.tolist() == array.tolist():
            return array
        if all(isinstance(text, str) and b"\0" not in text.encode() for text in items.flat):
            return items
    raise CheckpointError(f"{key!r} must be numbers, or text without null characters, got {value!r:.80}")


def _fill(file: h5py.Group, arrays: dict[str, np.ndarray], groups: Sequence[str], compress: str | None) -> None:
    # One at a time, since a group that HDF5 makes on the way gets a time stamp, and then equal saves differ.
    paths = [normalized(group).split("/") for group in groups] + [key.split("/")[:-1] for key in arrays]
    for group in dict.fromkeys("/".join(path[: depth + 1]) for path in paths for depth in range(len(path))):
        file.require_group(group)
    whole = file.file
    for key, array in arrays.items():
        if whole.driver == "fileobj":  # HDF5 crashes if a stream in memory cannot grow, so a shortage must show first.
            np.empty(array.nbytes + (whole.id.get_filesize() + array.nbytes) // 8 + SPARE_BYTES, np.uint8)
        store(file, key, array, compress)
    if VERSION_KEY not in file:
        store(file, VERSION_KEY, np.asarray(FORMAT_VERSION), None)
