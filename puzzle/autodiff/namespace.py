"""The functions of `puzzle.autodiff.numpy`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy

from puzzle.autodiff.advice import isLabelled
from puzzle.autodiff.array import Array, call, nodeOf
from puzzle.autodiff.host import onHost
from puzzle.core.access import isContiguous
from puzzle.core.array import GPUArray, Shape, valuesOf
from puzzle.core.foreign import numericType
from puzzle.core.nesting import leaves
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE
from puzzle.ops.algebra.elementwise import Elementwise, atLeast, atMost
from puzzle.ops.algebra.functions import NUMPY
from puzzle.ops.algebra.graph import Node
from puzzle.ops.algebra.offering import OFFERED, mapResults, rejoined, separated
from puzzle.ops.algebra.stand_in import ArrayMethods, Counterparts, StandIn, instancesIn, stacked
from puzzle.ops.op import currentTrace

WITHOUT_GRADIENT = {
    "all",
    "any",
    "count_nonzero",
    "isclose",
    "isnan",
    "isinf",
    "logical_xor",
    "ones_like",
    "zeros_like",
}


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Array:
    """A copy on the current device. Floats from the host become float32, unless `dtype` says otherwise."""
    result = asarray(object, dtype)
    result = result.copy() if copy and hasattr(object, "shape") and not isinstance(object, numpy.ndarray) else result
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape)


def asarray(a: Any, dtype: Any = None) -> Array:
    """As `array`, but an `Array` or a `GPUArray` of the right type is not copied."""
    wanted = None if dtype is None else numericType(numpy.dtype(dtype))
    if currentTrace.get() and instancesIn(a, StandIn):
        return stacked(a) if wanted is None else stacked(a).astype(wanted)  # type: ignore[no-any-return]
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


def block(arrays: Any) -> Any:
    """Nested lists of arrays as one. The innermost are joined along the last axis."""
    if not instancesIn(arrays, ArrayMethods) or not isinstance(arrays, list):
        return onHost(numpy.block)(arrays)

    def depthOf(part: Any) -> int:
        return 1 + depthOf(part[0]) if isinstance(part, list) and part else 0

    def joined(part: Any) -> Any:
        if not isinstance(part, list):
            return _withAxes(part, ndim)
        if len({*map(depthOf, part)}) != 1:
            raise AutodiffError("block: every array must lie equally deep in the lists, and no list may be empty")
        return OURS["concatenate"](list(map(joined, part)), -depthOf(part))

    ndim = max(depthOf(arrays), *(len(getattr(x, "shape", ())) for x in leaves(arrays)))
    return joined(arrays)


def onehot_encode(indices: Any, out: Any) -> Any:
    """Make each row of `out` one at its index and zero elsewhere, in place. Indices may be whole floats."""
    labels = valuesOf(indices._values() if isinstance(indices, Array) else indices)
    shape: Shape = getattr(out, "shape", ())
    if len(shape) != 2 or labels.shape != shape[:1]:
        raise AutodiffError(f"onehot_encode: expected N indices and an array (N, C), got {labels.shape} and {shape}")
    ones = labels[:, None] == numpy.arange(shape[1])
    if (misfits := labels[~ones.any(axis=1)]).size:
        raise AutodiffError(f"onehot_encode: expected whole numbers from 0 to {shape[1] - 1}, got {misfits[0]}")
    out[...] = ones
    return out


def _withAxes(x: Any, ndim: int) -> Any:
    x = x if hasattr(x, "shape") else numpy.asarray(x)
    return x.reshape((1,) * (ndim - x.ndim) + x.shape)


class Joiner:
    """NumPy's `r_` or `c_`. With a directive such as "0,2" among the parts, it is NumPy's own."""

    def __init__(self, original: Any, join: Callable[[list[Any]], Any]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not instancesIn(parts, ArrayMethods):
            return self._original[key]
        if isinstance(parts[0], str):
            return onHost(self._original.__getitem__, "r_ or c_ with a directive")(key)
        return self._join([numpy.r_[x] if isinstance(x, slice) else _withAxes(x, 1) for x in parts])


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


def _besideNumpys(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's own serves where no gradient can be wanted, as in `prod(x.shape)`, and for options that ours lacks."""
    name, plain = original.__name__, onHost(original)

    @functools.wraps(original)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        floats = [x for x in instancesIn(arguments, Array) if x.dtype.kind == "f"]
        isInForward = currentTrace.get() and (instancesIn(arguments, StandIn) or instancesIn(arguments, GPUArray))
        if not isInForward and (not floats or name in WITHOUT_GRADIENT or any(map(isLabelled, arguments))):
            return plain(*args, **kwargs)
        try:
            operands, options = separated(function, args, kwargs)
            if any(isinstance(x, complex | numpy.ndarray) and numpy.iscomplexobj(x) for x in operands):
                raise NotImplementedError("complex numbers")
            results: Any = call(rejoined, *operands, **options)
        except NotImplementedError as lack:
            return onHost(original, f"{name} with {lack}")(*args, **kwargs)
        return results if isInForward else mapResults(lambda y: _inOwnMemory(y, floats), results)

    return _withMethodsOf(original, lifted)


def _inOwnMemory(result: Array, operands: list[Array]) -> Array:
    """So that it may be written to, as what comes from the host may."""
    values = result._node.value
    isView = not isContiguous(values) or any(values._storage is x._node.value._storage for x in operands)
    return result.copy() if isView and not result._node.pending else result


def _numpys(path: str) -> Any:
    return getattr(numpy.linalg if "." in path else numpy, path.removeprefix("linalg."), None)


def _withMethodsOf(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Those of a ufunc, such as `add.at`, which run on the host."""
    for method in ("accumulate", "at", "outer", "reduce", "reduceat") if isinstance(original, numpy.ufunc) else ():
        setattr(function, method, onHost(getattr(original, method), f"{original.__name__}.{method}"))
    return function


OURS: dict[str, Callable[..., Any]] = {"array": array, "asarray": asarray, "clip": clip, "block": block}
OURS |= {name: _lifted(name, function) for name, function in NUMPY.items()}
OURS |= {path: _besideNumpys(_numpys(path), function) for path, function in OFFERED.items() if _numpys(path)}
Counterparts.differentiable.update({_numpys(path): function for path, function in OURS.items()})
Counterparts.forwardOnly = onHost
JOINERS = {"r_": Joiner(numpy.r_, OURS["concatenate"]), "c_": Joiner(numpy.c_, OURS["column_stack"])}


def borrowed(source: Any, name: str) -> Any:
    """An attribute of NumPy or of one of its modules, with functions made to take and give our arrays."""
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(source, name)
    return _withMethodsOf(member, onHost(member)) if callable(member) and not isinstance(member, type) else member


def seeingIntoLists(original: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's function, or ours if it is given one of our arrays. NumPy would not notice those in `norm([a, b])`."""

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        hasOurs = instancesIn([*args, *kwargs.values()], ArrayMethods)
        return (Counterparts.of(original) if hasOurs else original)(*args, **kwargs)

    return either


def functionsAndConstantsOf(source: Any) -> list[str]:
    """Its public names, but for the modules."""
    return [name for name in source.__all__ if name[0] != "_" and not inspect.ismodule(vars(source).get(name, source))]
