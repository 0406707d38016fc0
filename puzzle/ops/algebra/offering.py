"""Functions of nodes that have NumPy's own signatures, and telling their arrays from their options in a call.

Such a function raises `NotImplementedError` for options that it lacks. NumPy's own then runs, forward only.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from puzzle.errors import AutodiffError
from puzzle.ops.algebra.graph import Node

F = TypeVar("F", bound=Callable[..., Any])

OFFERED: dict[str, Callable[..., Any]] = {}  # By the path within NumPy, such as "linalg.norm".

_signatureOf = functools.cache(inspect.signature)


def offered(function: F, *names: str) -> F:
    """Under its own name, unless others are given."""
    OFFERED.update(dict.fromkeys(names or [function.__name__], function))
    return function


@dataclasses.dataclass(frozen=True)
class Operand:
    """It marks the place of an array among arguments that are otherwise plain data, and so can be a key."""

    place: int

    @classmethod
    def added(cls, value: Any, operands: list[Any]) -> "Operand":
        operands.append(value)
        return cls(len(operands) - 1)


def separated(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The operands, which are the arguments that it takes as nodes; and the options of `rejoined`."""
    signature, operands = _signatureOf(function), list[Any]()
    try:
        bound = signature.bind(*args, **{k: x for k, x in kwargs.items() if x is not None or k in signature.parameters})
    except TypeError:
        raise NotImplementedError("such arguments") from None
    for name, value in bound.arguments.items():
        kind, annotation = signature.parameters[name].kind, signature.parameters[name].annotation
        if annotation == Sequence[Node] or (annotation is Node and kind is inspect.Parameter.VAR_POSITIONAL):
            bound.arguments[name] = tuple([Operand.added(x, operands) for x in value])
        elif annotation in (Node, Node | None, inspect.Parameter.empty) and value is not None:
            bound.arguments[name] = Operand.added(value, operands)
        else:
            bound.arguments[name] = _frozen(value)
    return operands, {"callee": function, "args": bound.args, "kwargs": tuple(bound.kwargs.items())}


def rejoined(*nodes: Node, callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def filled(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(filled, item))
        return nodes[item.place] if isinstance(item, Operand) else item

    return callee(*filled(args), **dict(filled(kwargs)))


def mapResults(function: Callable[[Any], Any], results: Any) -> Any:
    """A function gives one array, or a list, tuple or named tuple of them."""
    if not isinstance(results, list | tuple):
        return function(results)
    return getattr(results, "_make", type(results))(map(function, results))


def require(condition: Any, name: str, expectation: str, *arrays: Node) -> None:
    if not condition:
        raise AutodiffError(f"{name} cannot take {' and '.join(str(x.shape) for x in arrays)}: {expectation}")


def _frozen(option: Any) -> Any:
    if isinstance(option, list | tuple | range):
        return tuple(map(_frozen, option))
    if isinstance(option, type) or not hasattr(option, "__array__"):
        return option
    if not isinstance(option, np.ndarray | np.generic) and np.dtype(option.dtype).kind == "f":
        raise NotImplementedError("an array of floats for an option")  # Its gradient may be wanted.
    return _frozen(np.asarray(option).tolist())
