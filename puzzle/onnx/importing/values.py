"""What flows between nodes: NumPy arrays for what follows from constants and shapes, and stand-ins for the rest.

NumPy's functions take both, so most rules need not tell them apart.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.core.array import upload
from puzzle.errors import ArrayError
from puzzle.ops.op import currentTrace
from puzzle.plan.trace import Array

Value = Any
Integers = Sequence[int]
Rules = dict[str, Callable[..., Any]]


def require(condition: Any, expectation: str) -> None:
    if not condition:
        raise ArrayError(expectation)


def traced(x: Value) -> Value:
    """For an op, which takes no NumPy arrays."""
    return currentTrace.get().input(upload(x, x.dtype)) if isinstance(x, np.ndarray) else x


def operands(*values: Value) -> list[Value]:
    """Of one elementwise function. Beside a stand-in a scalar is a number, which joins a fused loop."""
    hasStandIn = any(isinstance(x, Array) for x in values)
    return [x.item() if hasStandIn and isinstance(x, np.ndarray) and not x.ndim else x for x in values]


def asType(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else x.astype(dtype)


def filled(shape: Integers, value: Any, dtype: Any) -> np.ndarray:
    """It takes no memory until it is used."""
    return np.broadcast_to(np.asarray(value, dtype), tuple(shape))


def integers(x: Value) -> list[int]:
    """Of an attribute or an operand that may be absent. A stand-in is read."""
    return [] if x is None else list(map(operator.index, np.asarray(x).ravel().tolist()))


def number(x: Value) -> Any:
    return np.asarray(x).item()


def axisOf(axis: Value, rank: int) -> int:
    place = operator.index(number(axis))
    require(-rank <= place < rank, f"axis {place} is out of range for {rank} axes")
    return place % rank


def axesOf(axes: Value, rank: int) -> tuple[int, ...]:
    return tuple(axisOf(axis, rank) for axis in integers(axes))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The index that takes a part of one axis."""
    return *[slice(None)] * axis, part, ...
