"""Running NumPy's own functions on the host, where the table has nothing. They go forward only."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.autodiff.advice import MATRIX, isLabelled, warnCaller
from puzzle.autodiff.array import Array
from puzzle.core.devices import Device, currentDevice
from puzzle.core.foreign import NUMERIC_KINDS
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE
from puzzle.ops.algebra.graph import fromHost, undifferentiable, widestFloat
from puzzle.ops.algebra.stand_in import StandIn, instancesIn, refuseStandIns, standInsOfFloats
from puzzle.ops.algebra.statistics import Statistics
from puzzle.ops.algebra.tape import dropsGradient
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
    label = f"numpy's {label or name}"

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        Statistics.count(name, "numpy")
        arguments = [*args, *kwargs.values()]
        if currentTrace.get():
            refuseStandIns(label, standInsOfFloats(arguments[name in FORM_ONLY :]))
        if name in MAKING_MATRICES:
            warnCaller(MATRIX)
        arrays = instancesIn(arguments, Array)
        startsWithArray = bool(args) and isinstance(args[0], Array)
        sources = [array._asNode() for array in arrays[name in FORM_ONLY and startsWithArray :]]
        isTyped = kwargs.get("dtype") is not None or any(map(_namesType, args[1:]))
        copies = {id(array): array._values().get() for array in arrays}
        if name in SUMMING and not isTyped:
            copies = {key: x.astype(DOUBLE) if x.dtype.kind == "f" else x for key, x in copies.items()}
        given = swapped(arguments, copies | {id(x): np.asarray(x) for x in instancesIn(arguments, StandIn)})
        result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        # It works in place if it returns nothing, as shuffle does, or a later argument, or the first one changed.
        returned = [x for x, onTheHost in zip(arguments, given, strict=True) if onTheHost is result]
        if result is None or (returned and isinstance(result, np.ndarray)):
            changed = [x for x in arrays if not np.array_equal(copies[id(x)], x._values().get(), equal_nan=True)]
            if result is None or changed or not (startsWithArray and returned[-1] is args[0]):
                if dropsGradient(*sources):
                    raise AutodiffError(f"{name} works in place, where the gradient of a traced array would be lost")
                for array in changed:
                    array[...] = copies[id(array)]
                if result is None or arrays:
                    return None if result is None else returned[-1]
        floats, device = None if isTyped else widestFloat(arrays), deviceOf(arrays)

        def adopt(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(*map(adopt, item)) if hasattr(item, "_fields") else type(item)(map(adopt, item))
            isArray = isinstance(item, np.ndarray | np.floating | float)
            if isArray and np.asarray(item).dtype.kind in NUMERIC_KINDS:
                value = fromHost(item, floats, device)
                return Array(undifferentiable(label, value, sources, "give it one with customop"))
            holdsValues = isArray or isLabelled(item) or isinstance(item, complex | np.complexfloating)
            if holdsValues and dropsGradient(*sources):
                kind = item.dtype if isArray else f"a {type(item).__name__}"
                cure = "; give it to_numpy() of pandas' objects" * isLabelled(item)
                raise AutodiffError(f"{name} gives {kind}, which no gradient can pass through{cure}")
            return item

        return adopt(result)

    return run


def swapped(data: Any, replacements: dict[int, Any]) -> Any:
    if type(data) in (list, tuple):
        return type(data)(swapped(item, replacements) for item in data)
    return replacements.get(id(data), data)


def deviceOf(arrays: list[Array]) -> Device:
    return arrays[0].context.device if arrays else currentDevice()


def _namesType(argument: Any) -> bool:
    return isinstance(argument, type | np.dtype) or (isinstance(argument, str) and bool(FLOAT_NAME.fullmatch(argument)))
