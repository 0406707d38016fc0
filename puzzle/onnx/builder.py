"""An ONNX graph under construction, as plain data: its operators, their constants, and unique names for both."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ExportError
from puzzle.ops.op import Op

FIXING = "give the batch size in the shape, and export with fixedBatch=True (--fixed-batch)"

# A rule takes the builder, the op and a Tensor or None for each operand. It returns a Value, or a list of them.
Rules = dict[type[Op], Callable[..., Any]]


@dataclass(frozen=True)
class Tensor:
    """A value of the graph, with its shape at each of several batch sizes: what they share is static.

    A weight or a number has its `values` too, and enters the graph only if a rule uses it.
    """

    name: str
    shapes: tuple[Shape, ...]
    dtype: type = np.float32
    values: tuple[Any, ...] = ()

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
    def __init__(self, inputs: list[Tensor], batches: Sequence[int]) -> None:
        self.inputs, self.batches = inputs, batches
        self.operators: list[Operator] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = ""  # What is added gets this before its name.
        self._taken = {x.name for x in inputs}
        self._stored: dict[Hashable, str] = {}

    def op(self, kind: str, *inputs: Value | float, **attributes: Any) -> str:
        """Add an operator, and return its output. Plain numbers become float32 constants."""
        return self.opWithOutputs(kind, 1, *inputs, **attributes)[0]

    def opWithOutputs(self, kind: str, count: int, *inputs: Value | float, **attributes: Any) -> list[str]:
        names, outputs = list(map(self.nameOf, inputs)), [self._unique(kind) for _ in range(count)]
        self.operators.append(Operator(kind, names, outputs, attributes))
        return outputs

    def nameOf(self, x: Value | float) -> str:
        if not isinstance(x, Tensor):
            return x if isinstance(x, str) else self.constant(x)
        if not x.values:
            return x.name
        return self.number(x.values, x.dtype) if np.isscalar(x.values[0]) else self.weight(x, x.shapes[0])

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

    def weight(self, x: Tensor, shape: Sequence[int]) -> str:
        """In the shape that an operator wants. Tied modules hold the same array, and so get the same constant."""
        if not x.values:
            return self.reshape(x, shape)
        array = x.values[0]
        if not all(other is array or np.array_equal(other, array, equal_nan=True) for other in x.values):
            raise ExportError(f"its forward makes an array that is another at each batch size or call; {FIXING}")
        wanted = np.broadcast_to(False, array.shape).reshape(shape).shape
        name = self.stored(id(array), x.name, lambda: onHost(array, x.dtype).reshape(wanted))
        return name if self.constants[name].shape == wanted else self.reshape(name, wanted)

    def number(self, values: Sequence[float], dtype: type) -> str:
        """Given its value at each batch size. It may grow in step with the batch, as the count in a mean does."""
        if np.unique(values).size == 1:
            return self.constant(values[0], dtype)
        slope = (values[1] - values[0]) / (self.batches[1] - self.batches[0])
        offset = values[0] - slope * self.batches[0]
        if not np.allclose(values, slope * np.array(self.batches) + offset, rtol=1e-7, atol=0):
            raise ExportError(f"it works out {list(values)} for batches of {list(self.batches)}; {FIXING}")
        source = next(x for x in self.inputs if None in x.shape)
        batch = self.op("Cast", self.sizeOf(source, source.shape.index(None)), to=dtype)
        return self.op("Add", self.op("Mul", batch, self.constant(slope, dtype)), self.constant(offset, dtype))

    def cast(self, x: Tensor, dtype: type) -> Tensor:
        return x if x.dtype is dtype else Tensor(self.op("Cast", x, to=dtype), x.shapes, dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> str:
        """A 0 copies the size of that axis, and a -1 takes the rest."""
        return self.op("Reshape", x, self.integers(shape))

    def reshapeLike(self, x: Value, like: Tensor) -> str:
        return self.op("Reshape", x, self.op("Shape", like))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self.op("Unsqueeze", x, self.integers(axes)) if axes else x

    def sizeOf(self, x: Tensor, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), self.integers(axis))

    def countTo(self, end: str) -> str:
        return self.op("Range", self.integers(0), end, self.integers(1))

    def _unique(self, label: str) -> str:
        name, count = self.scope + label, 1
        while name in self._taken:
            count += 1
            name = f"{self.scope}{label}_{count}"
        self._taken.add(name)
        return name


def asText(name: str) -> str:
    """Protobuf refuses lone surrogates, and a runtime's C strings end at a NUL, so such characters are spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def onHost(array: GPUArray | np.ndarray, dtype: type = np.float32) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.asarray(array.get() if isinstance(array, GPUArray) else array, dtype)
    except FloatingPointError:
        raise ExportError("it holds values that are too large for float32, in which the model computes") from None
