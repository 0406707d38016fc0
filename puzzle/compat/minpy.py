"""What `minpy` holds."""

import abc
import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle import autodiff
from puzzle.autodiff import Array, numpy
from puzzle.autodiff.transforms import mapLeaves
from puzzle.compat.on_demand import Parts
from puzzle.compat.part import membersOf
from puzzle.ops.algebra.offering import mapResults


class ArrayType(enum.IntEnum):
    """The kinds of array that `get_data` is asked for. It refuses MXNet's."""

    NUMPY = 0
    MXNET = 1


def wrap(data: Any) -> Any:
    """An `Array` of an array, a number or a list of numbers; lists, tuples and dicts of arrays are entered."""
    return mapLeaves(lambda item: item if isinstance(item, str | None) else numpy.asarray(item), data)


class Value(abc.ABC):  # noqa: B024  It is abstract only so that `Array` can be registered.
    """MinPy's base of arrays and numbers."""

    wrap = staticmethod(wrap)


Value.register(Array)


class Number(Value, float):
    """MinPy's wrapped Python float. Programs test for it, but here a number becomes an `Array` of no dimensions."""


def minpy_to_numpy(var: Any) -> Any:
    """`Array`s as NumPy's, within lists, tuples and dicts too."""
    if isinstance(var, dict):
        return {key: minpy_to_numpy(item) for key, item in var.items()}
    if isinstance(var, list | tuple):
        return mapResults(minpy_to_numpy, var)
    return var.asnumpy() if isinstance(var, Array) else var


def numpy_to_minpy(var: Any) -> Any:
    """As `wrap`."""
    return wrap(var)


def return_numpy(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that applies `minpy_to_numpy` to the result."""
    return functools.wraps(func)(lambda *args, **kwargs: minpy_to_numpy(func(*args, **kwargs)))


def convert_args(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that makes `Array`s of the NumPy arrays among the arguments. Numbers may be sizes, so they stay."""

    def converted(item: Any) -> Any:
        return wrap(item) if isinstance(item, np.ndarray) else item

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*map(converted, args), **{key: converted(item) for key, item in kwargs.items()})

    return call


CONVERTERS = {function.__name__: function for function in (numpy_to_minpy, minpy_to_numpy, return_numpy, convert_args)}

PARTS: Parts = {
    "minpy": {},
    "minpy.array": {"Array": Array, "Number": Number, "Value": Value, "wrap": wrap},
    "minpy.array_variants": {"ArrayType": ArrayType},
    "minpy.context": membersOf(autodiff, "Context cpu gpu set_context current_context"),
    "minpy.core": membersOf(autodiff, "grad grad_and_loss Function") | CONVERTERS,
    "minpy.dispatch": {},
    "minpy.dispatch.policy": {},
    "minpy.numpy": numpy,
    "minpy.numpy.linalg": numpy.linalg,
    "minpy.numpy.random": numpy.random,
    "minpy.primitive": membersOf(autodiff, "customop NoGradientFuncError"),
    "minpy.utils": {},
    "minpy.utils.gradient_checker": membersOf(autodiff, "quick_grad_check"),
}
