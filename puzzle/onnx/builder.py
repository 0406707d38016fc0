"""An ONNX graph under construction, as plain data: its operators, their constants, and unique names for both."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ExportError
from puzzle.modules import Module

FIXING = "give the batch size in the shape, and export with fixedBatch=True (--fixed-batch)"


@dataclass(frozen=True)
class Tensor:
    """A value of the graph, with its shape at each of several batch sizes: what they share is static."""

    name: str
    shapes: tuple[Shape, ...]
    dtype: type = np.float32

    @property
    def ndim(self) -> int:
        return len(self.shapes[0])

    @property
    def shape(self) -> tuple[int | None, ...]:
        """With None for the sizes that follow the batch."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True))

    def staticSizes(self, axes: slice) -> Shape:
        if None in self.shape[axes]:
            raise ExportError(
                f"it needs maps of a fixed size, but the batch has moved there, in {self.shape}; {FIXING}"
            )
        return self.shapes[0][axes]


Value = Tensor | str


class Operator(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Builder:
    def __init__(self, reserved: Sequence[str]) -> None:
        self.operators: list[Operator] = []
        self.constants: dict[str, np.ndarray] = {}
        self.inputOf: dict[int, Any] = {}  # By the id of each module so far.
        self._taken, self._scope = set(reserved), ""
        self._stored: dict[Hashable, str] = {}

    @contextlib.contextmanager
    def within(self, path: str) -> Iterator[None]:
        """Name what is added after this module's path."""
        self._scope = f"{asText(path)}." if path else ""
        try:
            yield
        finally:
            self._scope = ""

    def op(self, kind: str, *inputs: Value | float, **attributes: Any) -> str:
        """Add an operator, and return its output. Plain numbers become float32 constants."""
        return self.opWithOutputs(kind, 1, *inputs, **attributes)[0]

    def opWithOutputs(self, kind: str, count: int, *inputs: Value | float, **attributes: Any) -> list[str]:
        names = [nameOf(x) if isinstance(x, Tensor | str) else self.constant(x) for x in inputs]
        outputs = [self._unique(kind) for _ in range(count)]
        self.operators.append(Operator(kind, names, outputs, attributes))
        return outputs

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        with np.errstate(over="ignore"):  # A bound such as 1e300 means infinity, as it does in a float32 net.
            array: np.ndarray = np.array(values, dtype)
        return self.stored((dtype, array.shape, array.tobytes()), "constant", lambda: array)

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def stored(self, key: Hashable, label: str, make: Callable[[], np.ndarray]) -> str:
        """The constant of that key, which is made when it is first asked for."""
        if key not in self._stored:
            self._stored[key] = name = self._unique(label)
            self.constants[name] = make()
        return self._stored[key]

    def weight(self, module: Module, label: str, shape: Sequence[int] | None = None) -> str:
        """One of a module's arrays. Tied modules hold the same array, and so get the same constant."""
        array: GPUArray | None = getattr(module, label)
        if array is None:
            raise ExportError(f"it was built with empty=True, and has no {label} yet")
        wanted = np.broadcast_to(False, array.shape).reshape(array.shape if shape is None else shape).shape
        name = self.stored(id(array), label, lambda: asFloat32(array).reshape(wanted))
        return name if self.constants[name].shape == wanted else self.reshape(name, wanted)

    def reshape(self, x: Value, shape: Sequence[int]) -> str:
        """A 0 copies the size of that axis, and a -1 takes the rest."""
        return self.op("Reshape", x, self.integers(shape))

    def reshapeLike(self, x: Value, like: Tensor) -> str:
        return self.op("Reshape", x, self.op("Shape", like))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> str:
        return self.op("Unsqueeze", x, self.integers(axes)) if axes else nameOf(x)

    def positions(self, x: Tensor, axis: int) -> str:
        """0, 1, ... along an axis."""
        if (size := x.shape[axis]) is not None:
            return self.integers(range(size))
        return self.countTo(self.op("Gather", self.op("Shape", x), self.integers(axis)))

    def countTo(self, end: str) -> str:
        return self.op("Range", self.integers(0), end, self.integers(1))

    def _unique(self, label: str) -> str:
        name, count = self._scope + label, 1
        while name in self._taken:
            count += 1
            name = f"{self._scope}{label}_{count}"
        self._taken.add(name)
        return name


def nameOf(x: Value) -> str:
    return x if isinstance(x, str) else x.name


def asText(name: str) -> str:
    """Protobuf refuses lone surrogates, and a runtime's C strings end at a NUL, so such characters are spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def asFloat32(array: GPUArray) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.get().astype(np.float32, copy=False)
    except FloatingPointError:
        raise ExportError("it holds values that are too large for float32, in which the model computes") from None
