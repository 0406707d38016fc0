"""What a function is given in place of a pandas object that it is differentiated by."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puzzle.autodiff.advice import warnCaller
from puzzle.autodiff.array import Array
from puzzle.errors import AutodiffError
from puzzle.ops.algebra.graph import Node

UNLABELLED = "a pandas argument arrives as a plain array, {}; pass its to_numpy()"


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(self: Array, *args: Any, **kwargs: Any) -> Any:
        if name in ("std", "var") and "ddof" not in kwargs:
            warnCaller(UNLABELLED.format(f"whose {name}() has ddof=0, not 1"))
        elif self.ndim > 1 and not args and "axis" not in kwargs:
            warnCaller(UNLABELLED.format(f"whose {name}() is of all elements, not of each column"))
        return getattr(Array, name)(self, *args, **kwargs)

    return reduce


class Unlabelled(Array):
    """For a Series or a frame. It speaks up where the same code means something else in pandas."""

    __slots__ = ("_labels",)

    def __init__(self, node: Node, argument: Any, function: Any) -> None:
        super().__init__(node)
        self._labels = argument.axes[-1]
        if np.any(argument.isna()):
            warnCaller(UNLABELLED.format("whose sums do not skip missing values, so fill or drop those"), function)

    sum, mean, var, std, max, min = map(_reduction, ["sum", "mean", "var", "std", "max", "min"])

    def __getitem__(self, index: Any) -> Array:
        keys = index if isinstance(index, list) else [index]
        if any(isinstance(key, str) for key in keys):
            raise AutodiffError(UNLABELLED.format(f"which has no label {index!r}") + ", or a dict of its parts")
        named = [key for key in keys if isinstance(key, int | np.integer) and key in self._labels]
        if any(self.ndim > 1 or not np.array_equal(self._labels.get_loc(key), key) for key in named):
            warnCaller(UNLABELLED.format("which is indexed by position, not by label"))
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Array]:
        return iter(Array(self._node))
