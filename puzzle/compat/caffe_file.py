"""The parts of Caffe's binary files that hold weights, read from protobuf's wire format."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from puzzle.checkpoint.hdf import openRegular
from puzzle.errors import CheckpointError

MOST_BYTES = 1 << 31  # Protobuf's own limit.
MOST_FIELDS = 1 << 19  # A run of floats counts as one. A ResNet-152 has some ten thousand.
VARINT, DELIMITED = 0, 2
FIXED: dict[int, np.dtype] = {1: np.dtype("<f8"), 5: np.dtype("<f4")}  # By wire type.


class Field(NamedTuple):
    name: str
    kind: Any  # int, str, a dtype, or the fields of a message by their numbers.
    isRepeated: bool = False


Schema = dict[int, Field]

BLOB: Schema = {number: Field(name, int) for number, name in enumerate(["num", "channels", "height", "width"], 1)}
BLOB |= {5: Field("data", FIXED[5]), 8: Field("double_data", FIXED[1]), 7: Field("shape", {1: Field("dim", int, True)})}
BLOBS = Field("blobs", BLOB, True)
NAMED = {1: Field("name", str), 2: Field("type", str)}
LAYER = NAMED | {7: BLOBS, 117: Field("inner_product_param", {6: Field("transpose", int)})}
OLD_LAYER = {4: Field("name", str), 5: Field("type", int), 6: BLOBS, 1: Field("layer", NAMED | {50: BLOBS})}
NET = {1: Field("name", str), 100: Field("layer", LAYER, True), 2: Field("layers", OLD_LAYER, True)}


def readMessage(path: str | os.PathLike[str], schema: Schema) -> dict[str, Any]:
    """As nested dicts of the fields that are set, with arrays for the floats."""
    with openRegular(Path(path).expanduser()) as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise CheckpointError(f"it is larger than the {MOST_BYTES >> 30} GiB that a file of Caffe can have")
        content = file.read()
    return Decoder(content).message(0, len(content), schema)


class Decoder:
    """Positions are those in the whole file. No length is believed before it is checked against its container's end."""

    def __init__(self, content: bytes) -> None:
        self._content, self._fieldsLeft = content, MOST_FIELDS

    def message(self, at: int, end: int, schema: Schema) -> dict[str, Any]:
        found: dict[int, list[Any]] = {}
        while at < end:
            start, (key, at) = at, self._varint(at, end)
            number, wire = divmod(key, 8)
            value, at = self._value(start, at, end, wire if number else -1)
            if number in schema:
                found.setdefault(number, []).extend(self._decoded(schema[number], value, start))
        return {schema[number].name: _joined(schema[number], values) for number, values in found.items()}

    def _value(self, start: int, at: int, end: int, wire: int) -> tuple[Any, int]:
        """An integer, a range of bytes or an array, and where the next field starts."""
        self._count()
        if wire == VARINT:
            return self._varint(at, end)
        if wire in FIXED:
            self._checkRoom(at, FIXED[wire].itemsize, end)
            return self._run(start, at - start, end, FIXED[wire])
        if wire != DELIMITED:
            raise _damage(start, "no field starts like this")
        length, at = self._varint(at, end)
        self._checkRoom(at, length, end)
        return range(at, at + length), at + length

    def _decoded(self, field: Field, value: Any, start: int) -> Iterator[Any]:
        isBytes, isFloats = isinstance(value, range), isinstance(field.kind, np.dtype)
        if isFloats and isinstance(value, np.ndarray) and value.dtype == field.kind:
            yield value
        elif isFloats and isBytes and not len(value) % field.kind.itemsize:
            yield np.frombuffer(self._content, field.kind, len(value) // field.kind.itemsize, value.start)
        elif isinstance(field.kind, dict) and isBytes:
            yield self.message(value.start, value.stop, field.kind)
        elif field.kind is str and isBytes:
            try:
                yield self._content[value.start : value.stop].decode()
            except UnicodeDecodeError:
                raise _damage(start, f"the field {field.name!r} is not UTF-8") from None
        elif field.kind is int and isinstance(value, int):
            yield value
        elif field.kind is int and isBytes and field.isRepeated:
            at = value.start
            while at < value.stop:
                self._count()
                number, at = self._varint(at, value.stop)
                yield number
        else:
            raise _damage(start, f"the field {field.name!r} has the wrong type or length")

    def _run(self, start: int, keyBytes: int, end: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
        """Floats that come one by one, each after the same key. There may be millions, so NumPy finds their end."""
        record = np.dtype([("key", f"V{keyBytes}"), ("value", dtype)])
        records, count = np.frombuffer(self._content, record, (end - start) // record.itemsize, start), 1
        while count < len(records):
            isSame = records["key"][count : 4 * count] == records["key"][0]
            count += len(isSame) if isSame.all() else int(isSame.argmin())
            if not isSame.all():
                break
        return records["value"][:count], start + count * record.itemsize

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        value = 0
        for place, byte in enumerate(self._content[at : min(end, at + 10)]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, at + place + 1
        raise _damage(at, "a number does not end")

    def _checkRoom(self, at: int, length: int, end: int) -> None:
        if length > end - at:
            raise _damage(at, f"a field claims {length:,} bytes, and only {end - at:,} are left")

    def _count(self) -> None:
        self._fieldsLeft -= 1
        if self._fieldsLeft < 0:
            raise CheckpointError(f"it has more than {MOST_FIELDS:,} fields, so it is damaged or not a net")


def _joined(field: Field, values: list[Any]) -> Any:
    if isinstance(field.kind, np.dtype):
        return values[0] if len(values) == 1 else np.concatenate(values)
    return values if field.isRepeated else values[-1]


def _damage(at: int, fault: str) -> CheckpointError:
    return CheckpointError(f"it is cut short, damaged or not a binary file of Caffe: at byte {at:,}, {fault}")
