"""The functions of `puzzle.autodiff.numpy`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy

from puzzle.autodiff.array import Array, call, nodeOf
from puzzle.autodiff.host import onHost
from puzzle.core.array import numericType, valuesOf
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE
from puzzle.ops.algebra.elementwise import Elementwise, atLeast, atMost
from puzzle.ops.algebra.functions import NUMPY
from puzzle.ops.algebra.graph import Node
from puzzle.ops.algebra.stand_in import instancesIn


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Array:
    """A copy on the current device. Floats from the host become float32, unless `dtype` says otherwise."""
    result = asarray(object, dtype)
    result = result.copy() if copy and hasattr(object, "shape") and not isinstance(object, numpy.ndarray) else result
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape)


def asarray(a: Any, dtype: Any = None) -> Array:
    """As `array`, but an `Array` or a `GPUArray` of the right type is not copied."""
    wanted = None if dtype is None else numericType(numpy.dtype(dtype))
    if wanted is not None and wanted.kind in "iu" and isinstance(a, int | list | tuple) and not instancesIn(a, Array):
        numpy.asarray(valuesOf(a).tolist(), wanted)  # NumPy refuses a Python integer that would overflow.
    exact = None if wanted is None else DOUBLE
    result = a if isinstance(a, Array) else Array(nodeOf(numpy.asarray(a) if numpy.isscalar(a) else a, exact))
    return result if wanted is None or wanted == result.dtype else result.astype(wanted)


def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """At a bound, both it and the element get the gradient."""
    low, high = a_min if min is None else min, a_max if max is None else max
    if out is not None:
        return onHost(numpy.clip)(a, low, high, out=out)
    result = a if low is None else call(atLeast, a, low)
    if high is not None:
        return call(atMost, result, high)
    return asarray(a) if low is None else result


def _lifted(name: str, function: Callable[..., Node]) -> Callable[..., Any]:
    """Its first parameters are arrays, if they are `Node`s or have no type; `*arrays` are given as one sequence."""
    if isinstance(function, Elementwise):
        parameters, arrays, takesSequence = ["x"], function.arity, False
    else:
        declared = inspect.signature(function).parameters
        parameters, arrays = list(declared), sum(x.annotation in (Node, x.empty) for x in declared.values())
        takesSequence = declared[parameters[0]].kind is inspect.Parameter.VAR_POSITIONAL
    leading, options = parameters[:arrays], parameters[arrays:]
    positional = options[:1] if "keepdims" in options else options

    def lifted(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args += tuple(kwargs.pop(key) for key in leading[len(args) :] if key in kwargs)
            kwargs = {key: value for key, value in kwargs.items() if value is not None or key in options}
            if args and "keepdims" in options and numpy.dtype(kwargs.get("dtype", int)).kind == "f":
                args = (asarray(args[0], kwargs.pop("dtype")), *args[1:])
        if arrays <= len(args) <= arrays + len(positional) and kwargs.keys() <= {*options}:
            operands = args[0] if takesSequence else args[:arrays]
            return call(function, *operands, **dict(zip(positional, args[arrays:], strict=False)), **kwargs)
        if not hasattr(numpy, name):
            raise AutodiffError(f"{name} takes {', '.join(parameters)}; got {len(args)} arguments and {list(kwargs)}")
        return onHost(getattr(numpy, name), f"{name} with such arguments")(*args, **kwargs)

    lifted.__name__, lifted.__doc__ = name, None if isinstance(function, Elementwise) else function.__doc__
    return _withMethodsOf(vars(numpy).get(name), lifted)


def _withMethodsOf(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Those of a ufunc, such as `add.at`, which run on the host."""
    for method in ("accumulate", "at", "outer", "reduce", "reduceat") if isinstance(original, numpy.ufunc) else ():
        setattr(function, method, onHost(getattr(original, method), f"{original.__name__}.{method}"))
    return function


OURS: dict[str, Callable[..., Any]] = {"array": array, "asarray": asarray, "clip": clip}
OURS |= {name: _lifted(name, function) for name, function in NUMPY.items()}


def borrowed(source: Any, name: str) -> Any:
    """An attribute of NumPy or of one of its modules, with functions made to take and give our arrays."""
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(source, name)
    return _withMethodsOf(member, onHost(member)) if callable(member) and not isinstance(member, type) else member


def functionsAndConstantsOf(source: Any) -> list[str]:
    """Its public names, but for the modules."""
    return [name for name in source.__all__ if name[0] != "_" and not inspect.ismodule(vars(source).get(name, source))]


def counterpart(function: Callable[..., Any]) -> Callable[..., Any]:
    """What runs when plain NumPy, or a method that we lack, is given one of our arrays."""
    name = function.__name__
    return OURS[name] if name in OURS and getattr(numpy, name, None) is function else onHost(function)
