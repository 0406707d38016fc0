"""A trace that is never run, for the shapes and the steps that data of some shape would give."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from puzzle.core.nesting import shapesOf
from puzzle.errors import ModuleError
from puzzle.ops.op import Spec
from puzzle.plan.trace import NO_SEQUEL, Array, Sequel, Trace


class DryTrace(Trace):
    """A module that runs as a whole is asked for its `dataShapeFrom` instead."""

    def inputsOf(self, shapes: Any, dtype: Any) -> Any:
        if len(shapes) and isinstance(shapes[0], list | tuple):
            return [self.inputsOf(shape, dtype) for shape in shapes]
        return Array(self, Spec(tuple(map(int, shapes)), np.dtype(dtype)))

    def input(self, array: Any, isTracked: bool = False) -> Array:
        return array if type(array) is Array else Array(self, Spec(array.shape, array.dtype), array)

    def valuesOf(self, data: Any) -> Any:
        return data

    def run(self, sequel: Sequel = NO_SEQUEL) -> NoReturn:
        raise ModuleError(f"{self.owner}: its forward reads values, so its shapes are known only by running it")

    def runWhole(self, module: Any, data: Any) -> Any:
        return self.inputsOf(module.dataShapeFrom(shapesOf(data)), module.calctype)


def leaves(nest: Any) -> list[Any]:
    """Of lists that hold what is no array, such as shapes."""
    return [leaf for item in nest for leaf in leaves(item)] if isinstance(nest, list) else [nest]


def mapLeaves(function: Callable[[Any], Any], nest: Any) -> Any:
    return [mapLeaves(function, item) for item in nest] if isinstance(nest, list) else function(nest)
