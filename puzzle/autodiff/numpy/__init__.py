"""NumPy on `Array`s. What `DIFFERENTIABLE` names runs on the device; any other name is NumPy's own, forward only."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy

from puzzle.autodiff import functions
from puzzle.autodiff.array import Array, call, nodesOf
from puzzle.autodiff.graph import TABLE, Node, Op
from puzzle.autodiff.host import borrowed, onHost
from puzzle.autodiff.numpy import random
from puzzle.autodiff.ops import elementwise as each
from puzzle.autodiff.statistics import record_op_stat, show_op_stat
from puzzle.device.array import numericType

ndarray = Array


def array(object: Any, dtype: Any = None) -> Array:
    """A copy on the current device. Floats from the host become float32, unless `dtype` says otherwise."""
    result = asarray(object, dtype)
    return result.copy() if hasattr(object, "asnumpy") or hasattr(object, "strides") else result


def asarray(a: Any, dtype: Any = None) -> Array:
    """As `array`, but an `Array` or a `GPUArray` of the right type is not copied."""
    wanted = None if dtype is None else numericType(numpy.dtype(dtype))
    exact = numpy.dtype(numpy.float64) if wanted is not None else None
    result = a if isinstance(a, Array) else Array(nodesOf([numpy.asarray(a) if numpy.isscalar(a) else a], exact)[0])
    return result if wanted is None or wanted == result.dtype else result.astype(wanted)


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    """At a bound, both it and the element get the gradient."""
    low, high = a_min if min is None else min, a_max if max is None else max
    result = asarray(a) if low is None else call(each.maximum, a, low)
    return result if high is None else call(each.minimum, result, high)


def _lifted(name: str, function: Callable[..., Node], arrays: int | None) -> Callable[..., Any]:
    """`arrays` counts the leading arguments that are arrays; with None, the first is a sequence of them."""
    parameters = list(inspect.signature(function).parameters.values())[1 if arrays is None else arrays :]
    options = [] if isinstance(function, Op) else [parameter.name for parameter in parameters]
    positional = options[:1] if arrays == 1 and "keepdims" in options else options

    def lifted(*args: Any, **kwargs: Any) -> Any:
        operands, rest = (args[0], args[1:]) if arrays is None and args else (args[:arrays], args[arrays:])
        kwargs = {key: value for key, value in kwargs.items() if value is not None or key in options}
        if len(args) < (arrays or 1) or len(rest) > len(positional) or kwargs.keys() - options:
            return onHost(getattr(numpy, name))(*args, **kwargs) if hasattr(numpy, name) else function(*args, **kwargs)
        return call(function, *operands, **dict(zip(positional, rest, strict=False)), **kwargs)

    lifted.__name__, lifted.__doc__ = name, None if isinstance(function, Op) else function.__doc__
    return lifted


def _rows(*names: str) -> Any:
    return {name: TABLE[name] for name in names}


def _named(*names: str) -> Any:
    return {name: getattr(functions, name) for name in names}


_BY_ARITY: dict[int | None, Any] = {
    1: {
        **_rows("negative", "abs", "square", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
        **_rows("sigmoid", "sign", "rint", "ceil", "floor", "logical_not", "isfinite", "copy", "stop_gradient"),
        **_named("reshape", "ravel", "transpose", "swapaxes", "expand_dims", "squeeze", "broadcast_to", "relu"),
        **_named("mean", "var", "std", "amax", "amin", "argmax", "argmin", "logsumexp", "softmax"),
        "sum": functions.total,
        "max": functions.amax,
        "min": functions.amin,
        "absolute": each.absolute,
        "reciprocal": lambda x: 1 / x,
        "exp2": lambda x: each.exp(x * math.log(2)),
        "log2": lambda x: each.log(x) / math.log(2),
        "log10": lambda x: each.log(x) / math.log(10),
        "round": lambda a, decimals=0: each.rint(a * 10.0**decimals) / 10.0**decimals,
    },
    2: {
        **_rows("add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "maximum", "minimum"),
        **_rows("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "matmul"),
        **_named("dot", "outer", "append", "softmax_output"),
        "true_divide": each.divide,
        "remainder": each.mod,
        "greater": lambda a, b: a > b,
        "greater_equal": lambda a, b: a >= b,
    },
    3: _rows("where"),
    None: _named("concatenate", "stack", "vstack", "hstack"),
}
_OURS: dict[str, Callable[..., Any]] = {"array": array, "asarray": asarray, "clip": clip}
_OURS |= {name: _lifted(name, f, arity) for arity, group in _BY_ARITY.items() for name, f in group.items()}
DIFFERENTIABLE = tuple(sorted(_OURS))
globals().update(_OURS)

__all__ = ["DIFFERENTIABLE", "ndarray", "random", "record_op_stat", "show_op_stat", *DIFFERENTIABLE]


def __getattr__(name: str) -> Any:
    return borrowed(numpy, name)


def _counterpart(function: Callable[..., Any]) -> Callable[..., Any]:
    """What runs when plain NumPy is given one of our arrays."""
    name = function.__name__
    return _OURS[name] if name in _OURS and getattr(numpy, name, None) is function else onHost(function)
