"""Running NumPy's own functions on the host, where the table has nothing. They go forward only."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from puzzle.autodiff.array import Array, arraysWithin
from puzzle.autodiff.graph import undifferentiable
from puzzle.autodiff.statistics import Statistics
from puzzle.device.array import NUMERIC_KINDS, GPUArray, numericType, upload
from puzzle.device.devices import Device, currentDevice
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import SINGLE

FORM_ONLY = {"empty_like", "ones_like", "zeros_like"}


def onHost(function: Callable[..., Any]) -> Callable[..., Any]:
    name = getattr(function, "__name__", repr(function))

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        Statistics.count(name, "numpy")
        arrays = list(arraysWithin([args, list(kwargs.values())]))
        copies = {id(array): array.asnumpy() for array in arrays}
        sources = [array._asNode() for array in arrays if name not in FORM_ONLY]
        result = function(*swapped(args, copies), **{key: swapped(value, copies) for key, value in kwargs.items()})

        if result is None or kwargs.get("out") is not None:  # It works in place, as shuffle does.
            if any(node.isTraced for node in sources):
                raise AutodiffError(f"{name} works in place, where the gradient of a traced array would be lost")
            for array in arrays:
                if not np.array_equal(copies[id(array)], array.asnumpy(), equal_nan=True):
                    array[...] = copies[id(array)]
            return result
        isTyped = kwargs.get("dtype") is not None or any(map(_namesType, args[1:]))
        floats, device = None if isTyped else floatTypeOf(arrays), deviceOf(arrays)

        def adopt(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(*map(adopt, item)) if hasattr(item, "_fields") else type(item)(map(adopt, item))
            if not isinstance(item, np.ndarray | np.floating | float):
                return item
            if np.asarray(item).dtype.kind not in NUMERIC_KINDS:
                if any(node.isTraced for node in sources):
                    raise AutodiffError(f"{name} gives {np.asarray(item).dtype}, which no gradient can pass through")
                return item
            value = fromHost(item, floats, device)
            return Array(undifferentiable(f"numpy's {name}", value, sources, "give it one with customop"))

        return adopt(result)

    return run


def swapped(data: Any, replacements: dict[int, Any]) -> Any:
    if type(data) in (list, tuple):
        return type(data)(swapped(item, replacements) for item in data)
    return replacements.get(id(data), data)


def fromHost(result: Any, floats: np.dtype | None, device: Device) -> GPUArray:
    values = np.asarray(result)
    dtype = floats if floats and values.dtype.kind == "f" else numericType(values.dtype)
    return upload(values, dtype, device=device)


def floatTypeOf(arrays: Iterable[Array]) -> np.dtype:
    return max((array.dtype for array in arrays if array.dtype.kind == "f"), default=SINGLE)


def deviceOf(arrays: list[Array]) -> Device:
    return arrays[0].context.device if arrays else currentDevice()


def borrowed(source: Any, name: str) -> Any:
    """An attribute of NumPy or of one of its modules, with functions made to take and give our arrays."""
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(source, name)
    return onHost(member) if callable(member) and not isinstance(member, type) else member


def _namesType(argument: Any) -> bool:
    return isinstance(argument, type | np.dtype) or (isinstance(argument, str) and argument.startswith("float"))
