"""Operators and NumPy's methods for the arrays that a module's `forward` works on."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from puzzle.core.array import GPUArray, Shape, basicIndex, numericType
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import functions, structure
from puzzle.ops.algebra.elementwise import power
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.graph import SCALARS, ElementwiseEquality, Node, fromHost, inOrder, number, widestFloat
from puzzle.ops.algebra.recipe import recipeOf
from puzzle.ops.op import Spec, currentTrace

T = TypeVar("T")


class ArrayMethods(ElementwiseEquality):
    """What a stand-in has in common with an array of `puzzle.autodiff`."""

    __slots__ = ()

    shape: Shape
    dtype: np.dtype
    _apply: Callable[..., Self]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        if order != "C":
            raise AutodiffError(f"reshape takes only order='C', got {order!r}; transpose before and after it instead")
        return self._apply(functions.reshape, self, shape=shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Self:
        isWhole = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        return self._apply(functions.transpose, self, axes=axes[0] if isWhole else axes or None)


def applied(function: Callable[..., Node], *operands: Any, **options: Any) -> Any:
    """A function of nodes on stand-ins, arrays and numbers. Each row that it comes to is an op of the trace."""
    values = [x if isinstance(x, (StandIn, GPUArray, *SCALARS)) else _uploaded(x, operands) for x in operands]
    forms = tuple([(x, repr(x)) if isinstance(x, SCALARS) else Spec(x.shape, x.dtype) for x in values])
    settings = tuple([(name, tuple(x) if isinstance(x, list) else x) for name, x in options.items()])
    constants, steps, result = _expanded(function, forms, settings, structure.keepsReshapes.get())
    if currentTrace.get() is None:  # A stand-in has outlived its step.
        values = [x.read() if isinstance(x, StandIn) else x for x in values]
    values += [x.value if x.weak else _asInput(x.array()) for x in constants]
    for op, places in steps:
        values.append(op(*map(values.__getitem__, places)))
    return values[result]


def _reduction(function: Callable[..., Node]) -> Callable[..., Any]:
    return lambda self, axis=None, **options: applied(function, self, axis=axis, **options)


class StandIn(ArrayMethods):
    """The base of a trace's arrays."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy's operators then defer to ours, and its ufuncs cannot drop a gradient.

    read: Callable[[], Any]
    _apply = staticmethod(applied)

    def astype(self, dtype: Any) -> Any:
        return applied(structure.astype, self, dtype=numericType(np.dtype(dtype)))

    sum, max, min = map(_reduction, (functions.total, functions.amax, functions.amin))
    mean, var, std = map(_reduction, (functions.mean, functions.var, functions.std))

    def __getitem__(self, index: Any) -> Any:
        return applied(structure.pick, self, index=Slices(basicIndex(index)))


class Slices(tuple[Any, ...]):
    """An index that can be part of a key, which a slice cannot."""

    def __hash__(self) -> int:
        return hash(repr(self))


def instancesIn(data: Any, kind: type[T]) -> list[T]:
    """The data itself, or those in its lists and tuples at any depth."""
    if isinstance(data, list | tuple):
        return [found for item in data if not isinstance(item, SCALARS) for found in instancesIn(item, kind)]
    return [data] if isinstance(data, kind) else []


def refuseStandIns(user: str, data: Any) -> None:
    if instancesIn(data, StandIn):
        raise AutodiffError(
            f"{user} cannot take the arrays of a module's forward, as their gradient would be lost; "
            "use the functions in puzzle.autodiff.numpy.DIFFERENTIABLE, or get() if no gradient is wanted"
        )


@functools.lru_cache(maxsize=4096)
def _expanded(
    function: Callable[..., Node], forms: tuple[Any, ...], options: tuple[tuple[str, Any], ...], *alsoInKey: bool
) -> tuple[list[Node], list[tuple[Expression, list[int]]], int]:
    """The constants that it makes; its ops, each with the places of its operands; and the place of its result."""
    given = [Node(*form, lazy=True) if type(form) is Spec else number(form[0]) for form in forms]
    result = function(*given, **dict(options))
    made = {node: _opOf(node) for node in inOrder([result], lambda node: node.op is not None)}
    used = dict.fromkeys([result, *(x for _, operands in made.values() for x in operands)])
    constants = [x for x in used if not x.lazy and x not in given]
    places = {node: place for place, node in enumerate([*given, *constants, *made])}
    return constants, [(op, [places[x] for x in operands]) for op, operands in made.values()], places[result]


def _opOf(node: Node) -> tuple[Expression, list[Node]]:
    """And its operands. A number that meets floats is one, so that a new value needs no new plan."""
    assert node.op is not None
    takesNumbers = node.op.formula is not None and node.op is not power  # Its rules are simpler for a known exponent.
    takesNumbers &= any(x.lazy and x.dtype.kind == "f" for x in node.inputs)
    recipe, places = recipeOf([node], isFixed=lambda x: x.isNumber and not (x.weak and takesNumbers))
    return Expression(recipe), [x for x, place in places.items() if recipe[place][0] is None]


def _uploaded(operand: Any, others: Sequence[Any]) -> Any:
    """Floats from the host take the widest float type among the other operands, or float32."""
    refuseStandIns("a list", operand)
    return _asInput(fromHost(operand, widestFloat(x for x in others if isinstance(x, StandIn | GPUArray))))


def _asInput(array: GPUArray) -> Any:
    """It is a new one at each step, whereas a replay takes a bare `GPUArray` to be the same."""
    return array if (trace := currentTrace.get()) is None else trace.input(array)
