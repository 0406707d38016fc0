"""Running NumPy's own functions on the host, where the table has nothing. They go forward only."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from puzzle.autodiff.advice import warnCaller
from puzzle.autodiff.array import Array, arraysWithin
from puzzle.autodiff.foreign import MATRIX, isLabelled
from puzzle.core.array import NUMERIC_KINDS, GPUArray, numericType, upload, valuesOf
from puzzle.core.devices import Device, currentDevice
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.ops.algebra.graph import departs, undifferentiable
from puzzle.ops.algebra.stand_in import refuseStandIns
from puzzle.ops.algebra.statistics import Statistics
from puzzle.ops.op import currentTrace

FORM_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like"}  # Of their first argument.
MAKING_MATRICES = {"asmatrix", "bmat"}
SUMMING = {  # These are given float64, in which a long sum does not drift.
    *("sum", "mean", "var", "std", "cumsum", "nansum", "nanmean", "nanvar", "nanstd", "nancumsum", "cumulative_sum"),
    *("average", "trapezoid", "trace", "einsum", "tensordot", "inner", "vdot", "vecdot", "norm"),
    *("reduce", "reduceat", "accumulate"),
}
FLOAT_NAME = re.compile(r"[<>=]?(f[248]?|d|e|float\d*|double|half)")


def onHost(function: Callable[..., Any], label: str | None = None) -> Callable[..., Any]:
    name = getattr(function, "__name__", repr(function))

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        Statistics.count(name, "numpy")
        if currentTrace.get():
            refuseStandIns(f"numpy's {label or name}", [*args, *kwargs.values()][name in FORM_ONLY :])
        arrays = list(arraysWithin([args, list(kwargs.values())]))
        isTyped = kwargs.get("dtype") is not None or any(map(_namesType, args[1:]))
        copies = {id(array): array._values().get() for array in arrays}
        if name in SUMMING and not isTyped:
            copies = {key: x.astype(DOUBLE) if x.dtype.kind == "f" else x for key, x in copies.items()}
        if name in MAKING_MATRICES:
            warnCaller(MATRIX)
        sources = [
            array._asNode() for array in arrays[name in FORM_ONLY and bool(args) and isinstance(args[0], Array) :]
        ]
        given, options = swapped(args, copies), {key: swapped(value, copies) for key, value in kwargs.items()}
        result = function(*given, **options)

        # It works in place if it returns nothing, as shuffle does, or a later argument, or the first one changed.
        returned = [
            x for x, host in zip((*args, *kwargs.values()), (*given, *options.values()), strict=True) if host is result
        ]
        if result is None or (returned and isinstance(result, np.ndarray)):
            changed = [x for x in arrays if not np.array_equal(copies[id(x)], x._values().get(), equal_nan=True)]
            if result is None or changed or not args or returned[-1] is not args[0] or not isinstance(args[0], Array):
                if departs(*sources):
                    raise AutodiffError(f"{name} works in place, where the gradient of a traced array would be lost")
                for array in changed:
                    array[...] = copies[id(array)]
                if result is None or arrays:
                    return None if result is None else returned[-1]
        floats, device = None if isTyped else floatTypeOf(arrays), deviceOf(arrays)

        def adopt(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(*map(adopt, item)) if hasattr(item, "_fields") else type(item)(map(adopt, item))
            if isinstance(item, complex | np.complexfloating) or isLabelled(item):
                if departs(*sources):
                    cure = "; give it to_numpy() of pandas' objects" * isLabelled(item)
                    raise AutodiffError(
                        f"{name} gives a {type(item).__name__}, which no gradient can pass through{cure}"
                    )
                return item
            if not isinstance(item, np.ndarray | np.floating | float):
                return item
            if np.asarray(item).dtype.kind not in NUMERIC_KINDS:
                if departs(*sources):
                    raise AutodiffError(f"{name} gives {np.asarray(item).dtype}, which no gradient can pass through")
                return item
            value = fromHost(item, floats, device)
            return Array(undifferentiable(f"numpy's {label or name}", value, sources, "give it one with customop"))

        return adopt(result)

    return run


def swapped(data: Any, replacements: dict[int, Any]) -> Any:
    if type(data) in (list, tuple):
        return type(data)(swapped(item, replacements) for item in data)
    return replacements.get(id(data), data)


def fromHost(result: Any, floats: np.dtype | None, device: Device) -> GPUArray:
    values = valuesOf(result)
    dtype = floats if floats and values.dtype.kind == "f" else numericType(values.dtype)
    return upload(values, dtype, device=device)


def floatTypeOf(arrays: Iterable[Array]) -> np.dtype:
    return max((array.dtype for array in arrays if array.dtype.kind == "f"), default=SINGLE)


def deviceOf(arrays: list[Array]) -> Device:
    return arrays[0].context.device if arrays else currentDevice()


def _namesType(argument: Any) -> bool:
    return isinstance(argument, type | np.dtype) or (isinstance(argument, str) and bool(FLOAT_NAME.fullmatch(argument)))
