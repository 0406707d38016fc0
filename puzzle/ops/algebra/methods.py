"""What an array of `puzzle.autodiff` and a stand-in of a trace have in common."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from puzzle.core.array import Shape
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.operators import ElementwiseEquality


class ArrayMethods(ElementwiseEquality):
    __slots__ = ()

    shape: Shape
    _apply: Callable[..., Self]  # A function of nodes, to itself, with options.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        if order != "C":
            raise AutodiffError(f"reshape takes only order='C', got {order!r}; transpose before and after it instead")
        return self._apply(functions.reshape, shape=shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Self:
        isWhole = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        return self._apply(functions.transpose, axes=axes[0] if isWhole else axes or None)

    def __floordiv__(self, other: Any) -> Any:
        return self._operate("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._operate("floor_divide", other, self)
