"""Reading pickles and `.npy` files as plain data: numbers, strings, lists, tuples, dicts and arrays.

Nothing that a file names is imported or called. Even NumPy's own unpickling trusts its input, so its few names
get stand-ins. The unpickler is Python's pure one, as only there can instructions be taken away.
"""

import array
import io
import math
import operator
import pickle
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.datasets.reading import reading
from puzzle.errors import DatasetError

INSTRUCTIONS = """PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT
    STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINBYTES SHORT_BINBYTES BINBYTES8
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST APPEND APPENDS EMPTY_DICT DICT SETITEM SETITEMS
    GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE GLOBAL STACK_GLOBAL REDUCE BUILD BYTEARRAY8"""
NAMES = {getattr(pickle, name)[0]: name for name in INSTRUCTIONS.split()}
USUAL_LOADERS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch
FIRST_KEYS = {"DICT": 0, "SETITEMS": 0, "SETITEM": -2}  # Where a dict's keys start on the stack.
SMALL_INTEGERS = ("INT", "BININT", "BININT1", "BININT2")
MOST_STEPS = 1 << 21  # Other than those: each can turn a byte into an object. A half of IMDB takes 100,000.
NUMPY_MODULES = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        if not re.fullmatch(r"[biuf][1248]|O[48]?", code := _text(code)):
            raise _Refused(f"an array of the type {code[:20]!r}")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def build(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _text(state[1]) == ">" else "<")


class _Array:
    """`value` is an array, or a list in place of a one-dimensional array of objects."""

    def __init__(self, *placeholders: Any) -> None:
        self.value: Any = None

    def build(self, state: Any) -> None:
        *_, shape, kind, fortran, content = state
        if not kind.dtype.hasobject:
            self.value = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if fortran else "C")
        elif type(content) is list and shape == (len(content),):
            self.value = content
        else:
            raise ValueError("an array of objects must have one axis, and as many items as it claims")


class _Refused(Exception):
    """Its text is what the pickle asked for."""


def _text(value: Any) -> str:
    """Python 2's strings arrive as bytes. No name is long, and a pickle can have one string decoded many times."""
    if not isinstance(value, str | bytes):
        raise _Refused(f"a {type(value).__name__} in place of a name")
    return value[:100] if isinstance(value, str) else value[:100].decode("latin-1")


def _fromBuffer(content: Any, kind: Any, shape: Any, order: Any) -> _Array:
    result = _Array()
    result.build((shape, kind, order == "F", content))
    return result


def _scalar(kind: Any, content: Any) -> Any:
    return np.frombuffer(content, kind.dtype).item()


STAND_INS: dict[str, Callable[..., Any]] = {
    "dtype": _Dtype,
    "ndarray": _Array,
    "_reconstruct": _Array,
    "_frombuffer": _fromBuffer,
    "scalar": _scalar,
}


class _Instructions(dict[int, Callable[[Any], None]]):
    """Where the unpickler looks up each instruction. Only small integers are in it, so all others are checked."""

    def __init__(self, unpickler: Any) -> None:
        super().__init__({code: USUAL_LOADERS[code] for code, name in NAMES.items() if name in SMALL_INTEGERS})
        self._unpickler, self._steps = unpickler, 0

    def __missing__(self, code: int) -> Callable[[Any], None]:
        if (name := NAMES.get(code)) is None:
            raise pickle.UnpicklingError(f"the instruction {code:#04x} is not one that plain data needs")
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise _Refused(f"more than {MOST_STEPS:,} steps")
        keys = self._unpickler.stack[FIRST_KEYS[name] :: 2] if name in FIRST_KEYS else ()
        if not all(isinstance(key, str | bytes) for key in keys):  # Hashing a deep tuple would overflow the C stack.
            raise _Refused("a dict whose keys are not strings")
        if name == "BYTEARRAY8":  # Its own loader allocates whatever size is claimed.
            return USUAL_LOADERS[pickle.BINBYTES8[0]]
        return _build if name == "BUILD" else USUAL_LOADERS[code]


def _build(unpickler: Any) -> None:
    state, target = unpickler.stack.pop(), unpickler.stack[-1]
    if not isinstance(target, _Array | _Dtype):
        raise _Refused("a change to an object's attributes")
    target.build(state)


class _Unpickler(pickle._Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        self._room = len(content)
        vars(self)["dispatch"] = _Instructions(weakref.proxy(self))  # A cycle would keep the data in memory.

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return self._bytesOf
        if NUMPY_MODULES.fullmatch(module) and name in STAND_INS:
            return STAND_INS[name]
        raise _Refused(ascii(f"{module}.{name}"[:100]))

    def _bytesOf(self, text: str, encoding: str) -> bytes:
        self._room -= len(text)
        if self._room < 0 or encoding != "latin1":
            raise _Refused("more bytes than it holds, or an unusual encoding")
        return text.encode("latin-1")


def unpickle(content: bytes, name: object) -> Any:
    """Arrays come unwrapped at the top and as a dict's values, and its keys as str. `integersOf` takes any other."""
    with reading(name, "a pickle of plain data"):
        try:
            value = _unwrapped(_Unpickler(content).load())
        except _Refused as refusal:
            raise DatasetError(f"{name} is refused: it asks for {refusal}, and only plain data is read") from None
    return {_text(key): _unwrapped(item) for key, item in value.items()} if isinstance(value, dict) else value


def readNpy(content: bytes, name: object) -> Any:
    """An array, or a list for an array of objects."""
    stream, npy = io.BytesIO(content), np.lib.format
    with reading(name, "a NumPy array"), warnings.catch_warnings(action="ignore"):  # Of headers by Python 2.
        readHeader = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = readHeader(stream)
        if dtype.hasobject:
            return unpickle(stream.read(), name)
        if (size := len(content) - stream.tell()) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its {size} bytes do not fit its shape {shape}")
        return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")


def integersOf(value: Any, name: object) -> np.ndarray:
    """A list or a vector of integers, as int64."""
    value = _unwrapped(value)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        return value.astype(np.int64)
    with reading(name, "a list of integers"):
        if not isinstance(value, list):
            raise ValueError(f"it is a {type(value).__name__}")
        return np.array(array.array("q", value), np.int64)  # NumPy alone would round floats and follow nested lists.


def lengthOf(value: Any) -> int:
    """Of what `integersOf` would return."""
    return operator.length_hint(_unwrapped(value))


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else value
