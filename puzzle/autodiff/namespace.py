"""The functions of `puzzle.autodiff.numpy`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy

from puzzle.autodiff.array import Array, arraysWithin, call, nodesOf
from puzzle.autodiff.host import onHost
from puzzle.core.array import numericType, valuesOf
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import elementwise as each
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.graph import TABLE, Node, Row, leaf


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Array:
    """A copy on the current device. Floats from the host become float32, unless `dtype` says otherwise."""
    result = asarray(object, dtype)
    result = result.copy() if copy and hasattr(object, "shape") and not isinstance(object, numpy.ndarray) else result
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape)


def asarray(a: Any, dtype: Any = None) -> Array:
    """As `array`, but an `Array` or a `GPUArray` of the right type is not copied."""
    wanted = None if dtype is None else numericType(numpy.dtype(dtype))
    if wanted is not None and wanted.kind in "iu" and isinstance(a, int | list | tuple) and not [*arraysWithin(a)]:
        numpy.asarray(valuesOf(a).tolist(), wanted)  # NumPy refuses a Python integer that would overflow.
    exact = numpy.dtype(numpy.float64) if wanted is not None else None
    result = a if isinstance(a, Array) else Array(nodesOf([numpy.asarray(a) if numpy.isscalar(a) else a], exact)[0])
    return result if wanted is None or wanted == result.dtype else result.astype(wanted)


def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """At a bound, both it and the element get the gradient."""
    low, high = a_min if min is None else min, a_max if max is None else max
    if out is not None:
        return onHost(numpy.clip)(a, low, high, out=out)
    result = a if low is None else call(each.atLeast, a, low)
    if high is not None:
        return call(each.atMost, result, high)
    return asarray(a) if low is None else result


def _stopGradient(x: Node) -> Node:
    """The same values as a constant, which may become a `float` or a NumPy array."""
    constant = TABLE["stop_gradient"](x)
    return constant if constant.lazy else leaf(constant.array())


def _lifted(name: str, function: Callable[..., Node], arrays: int | None) -> Callable[..., Any]:
    """`arrays` counts the leading arguments that are arrays; with None, the first is a sequence of them."""
    parameters = ["x"] if isinstance(function, Row) else list(inspect.signature(function).parameters)
    leading, options = parameters[: arrays or 1], parameters[arrays or 1 :]
    positional = options[:1] if "keepdims" in options else options

    def lifted(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args += tuple(kwargs.pop(key) for key in leading[len(args) :] if key in kwargs)
            kwargs = {key: value for key, value in kwargs.items() if value is not None or key in options}
            if args and "keepdims" in options and numpy.dtype(kwargs.get("dtype", int)).kind == "f":
                args = (asarray(args[0], kwargs.pop("dtype")), *args[1:])
        operands, rest = (args[0], args[1:]) if arrays is None and args else (args[:arrays], args[arrays:])
        if len(args) >= (arrays or 1) and len(rest) <= len(positional) and kwargs.keys() <= {*options}:
            return call(function, *operands, **dict(zip(positional, rest, strict=False)), **kwargs)
        if not hasattr(numpy, name):
            raise AutodiffError(f"{name} takes {', '.join(parameters)}; got {len(args)} arguments and {list(kwargs)}")
        return onHost(getattr(numpy, name), f"{name} with such arguments")(*args, **kwargs)

    lifted.__name__, lifted.__doc__ = name, None if isinstance(function, Row) else function.__doc__
    return _withMethodsOf(vars(numpy).get(name), lifted)


def _withMethodsOf(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Those of a ufunc, such as `add.at`, which run on the host."""
    for method in ("accumulate", "at", "outer", "reduce", "reduceat") if isinstance(original, numpy.ufunc) else ():
        setattr(function, method, onHost(getattr(original, method), f"{original.__name__}.{method}"))
    return function


def _rows(*names: str) -> Any:
    return {name: TABLE[name] for name in names}


def _named(*names: str) -> Any:
    return {name: getattr(functions, name) for name in names}


_BY_ARITY: dict[int | None, Any] = {
    1: {
        **_rows("negative", "abs", "square", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
        **_rows("sigmoid", "sign", "rint", "ceil", "floor", "logical_not", "isfinite", "copy"),
        **_named("reshape", "ravel", "transpose", "swapaxes", "expand_dims", "squeeze", "broadcast_to", "relu"),
        **_named("mean", "var", "std", "amax", "amin", "argmax", "argmin", "logsumexp", "softmax"),
        "stop_gradient": _stopGradient,
        "sum": functions.total,
        "max": functions.amax,
        "min": functions.amin,
        "absolute": each.absolute,
        "reciprocal": lambda x: 1 / x,
        "exp2": lambda x: each.exp(x * math.log(2)),
        "log2": lambda x: each.log(x) / math.log(2),
        "log10": lambda x: each.log(x) / math.log(10),
        "round": functions.rounded,
        "around": functions.rounded,
    },
    2: {
        **_rows("add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "maximum", "minimum"),
        **_rows("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "matmul"),
        **_named("dot", "outer", "append", "softmax_output"),
        "true_divide": each.divide,
        "pow": each.power,
        "remainder": each.mod,
        "greater": lambda a, b: a > b,
        "greater_equal": lambda a, b: a >= b,
    },
    3: _rows("where"),
    None: _named("concatenate", "stack", "vstack", "hstack"),
}
OURS: dict[str, Callable[..., Any]] = {"array": array, "asarray": asarray, "clip": clip}
OURS |= {name: _lifted(name, f, arity) for arity, group in _BY_ARITY.items() for name, f in group.items()}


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
