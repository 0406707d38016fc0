"""An ONNX graph under construction, as plain data: its operators, their constants, and unique names for both."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ExportError
from puzzle.onnx.formulas import Column, Formula, Term, formulaFor
from puzzle.onnx.patterns import Pattern
from puzzle.onnx.varying import CannotFollowError, Varying, merged, varyingIn
from puzzle.ops.op import Op

TYPES = {"f": np.float32, "b": np.bool_, "i": np.int64, "u": np.int64}  # In the model, by their kind in the net.

# A rule takes the builder, the op and a Tensor or None for each operand. It returns a Value, or a list of them.
# Where a field of the op follows a free axis, it is a `Varying`.
Rules = dict[type[Op], Callable[..., Any]]


@dataclass(frozen=True)
class Tensor:
    """A value of the graph, with its shape in each of the traces: what they share is static.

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
        """With None for the sizes that follow a free axis."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True))

    @property
    def sizes(self) -> tuple[Any, ...]:
        """With a `Varying` for the sizes that follow a free axis."""
        return tuple(map(merged, zip(*self.shapes, strict=True)))


Value = Tensor | str


class Operator(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Builder:
    def __init__(self, inputs: list[Tensor], axes: dict[str, Column]) -> None:
        self.inputs, self.axes = inputs, axes
        self.operators: list[Operator] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = ""  # What is added gets this before its name.
        self._taken = {x.name for x in inputs}
        self._stored: dict[Hashable, str] = {}
        self._sources: dict[Column, tuple[Tensor, int]] = {}  # Where each free size can be read.
        self._computed: dict[Hashable, str] = {}
        self.offerSizes(inputs)

    def offerSizes(self, tensors: Sequence[Tensor]) -> None:
        """Numbers are worked out from these tensors' shapes in preference to those offered earlier."""
        computed = [x for x in tensors if not x.values]
        new = {n.values: (x, axis) for x in computed for axis, n in enumerate(x.sizes) if isinstance(n, Varying)}
        self._sources = new | self._sources | new

    def op(self, kind: str, *inputs: Value | float, **attributes: Any) -> str:
        """Add an operator, and return its output. Plain numbers become float32 constants."""
        return self.opWithOutputs(kind, 1, *inputs, **attributes)[0]

    def opWithOutputs(self, kind: str, count: int, *inputs: Value | float, **attributes: Any) -> list[str]:
        for varying in varyingIn(list(attributes.values())):
            varying.refuse()
        names, outputs = list(map(self.nameOf, inputs)), [self._unique(kind) for _ in range(count)]
        self.operators.append(Operator(kind, names, outputs, attributes))
        return outputs

    def nameOf(self, x: Value | float) -> str:
        if not isinstance(x, Tensor):
            return x if isinstance(x, str) else self.constant(x)
        if not x.values:
            return x.name
        return self.constant(merged(x.values), x.dtype) if np.isscalar(x.values[0]) else self.weight(x)

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        """A number or a list of them. It is computed in the graph if any is a `Varying`."""
        if isinstance(values, Varying):
            return self._number(values, dtype)
        if varyingIn(values):
            return self.op("Concat", *(self.unsqueeze(self.constant(x, dtype), [0]) for x in values), axis=0)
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

    def weight(self, x: Tensor, shape: Sequence[int] | None = None) -> str:
        """In the shape that an operator wants. Tied modules hold the same array, and so get the same constant."""
        array = x.values[0] if x.values else None
        if array is None or not all(other is array or np.array_equal(other, array, True) for other in x.values):
            name = x.name if array is None else Pattern(self, [onHost(y, x.dtype) for y in x.values], x.dtype).built()
            return name if shape is None else self.reshape(name, shape)
        wanted = array.shape if shape is None else np.broadcast_to(False, array.shape).reshape(shape).shape
        name = self.stored(id(array), x.name, lambda: onHost(array, x.dtype).reshape(wanted))
        return name if self.constants[name].shape == wanted else self.reshape(name, wanted)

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

    def floorDivide(self, a: Value, b: Value) -> str:
        """Of integers, for which Div rounds towards zero."""
        return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)

    def _number(self, number: Varying, dtype: type) -> str:
        values, sizes = number.values, list(self._sources)
        if (values, dtype) not in self._computed:
            isWhole = all(abs(value) < 2**53 and value == int(value) for value in values)
            if (formula := formulaFor(values, sizes, isWhole)) is None:
                shown = ", ".join(f"{value:g}" for value in list(dict.fromkeys(values))[:4])
                raise CannotFollowError(f"it works out {shown} and so on, by no formula that export knows", values)
            name = self._evaluated(formula, np.int64 if isWhole else np.float64)
            self._computed[values, dtype] = name if isWhole and dtype is np.int64 else self.op("Cast", name, to=dtype)
        return self._computed[values, dtype]

    def _evaluated(self, formula: Formula, dtype: type) -> str:
        result = self._term(formula.term)
        result = result if dtype is np.int64 else self.op("Cast", result, to=dtype)
        for kind, number, neutral in ("Pow", formula.power, 1), ("Mul", formula.slope, 1), ("Add", formula.offset, 0):
            result = result if number == neutral else self.op(kind, result, self.constant(number, dtype))
        return result if formula.divisor == 1 else self.floorDivide(result, self.integers(formula.divisor))

    def _term(self, term: Term | Column | int) -> str:
        if isinstance(term, Term):
            operands = map(self._term, (term.left, term.right))
            return self.op(
                term.kind, *(self.op("Cast", x, to=np.float64) if term.kind == "Div" else x for x in operands)
            )
        return self.integers(term) if isinstance(term, int) else self.sizeOf(*self._sources[term])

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
