"""A Model keeps integers as they are, since they may be indices. A layer in it that wants floats converts them."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.errors import ModuleError
from puzzle.plan.trace import Array

if TYPE_CHECKING:
    from puzzle.modules.module import Module

inModel = ContextVar("inModel", default=False)  # Whether a Model's `forward` is under way.


def withFloatsFor(module: Module, data: Any) -> Any:
    """The data itself, unless the module refuses its integers. Masks and lengths come last, so the first ones go."""
    if not inModel.get() or module._isContainer:
        return data
    arrays = list(arraysIn(data))
    types = [getattr(array, "dtype", None) if isinstance(array, Array | GPUArray) else None for array in arrays]
    integers = [id(x) for x, dtype in zip(arrays, types, strict=True) if dtype is not None and dtype.kind in "iub"]
    for count in range(len(integers) + 1) if integers else ():
        if _takes(module, data, chosen := integers[:count]):
            return _converted(data, chosen, module.calctype) if chosen else data
    return data


def _takes(module: Module, data: Any, converted: list[int]) -> bool:
    def typeOf(array: Any) -> np.dtype:
        isHostInteger = isinstance(array, np.ndarray) and array.dtype.kind in "iu"
        staysAsItIs = isinstance(array, Array | GPUArray) and array.dtype is not None and id(array) not in converted
        return array.dtype if staysAsItIs or isHostInteger else np.dtype(module.calctype)

    with contextlib.suppress(ModuleError):
        module.checkDataType(mapArrays(typeOf, data))
        return True
    return False


def _converted(data: Any, chosen: list[int], dtype: Any) -> Any:
    return mapArrays(lambda array: array.astype(dtype) if id(array) in chosen else array, data)
