"""Operators and NumPy's methods for the arrays that a module's `forward` works on."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.core.devices import currentDevice
from puzzle.core.foreign import numericType
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import functions, linalg, structure  # noqa: F401  Through linalg, every row is defined.
from puzzle.ops.algebra.elementwise import power
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.graph import BOOL, SCALARS, ElementwiseEquality, Node, fromHost, inOrder, number, widestFloat
from puzzle.ops.algebra.indexing import Slices, indexed
from puzzle.ops.algebra.offering import Operand, mapResults
from puzzle.ops.algebra.recipe import recipeOf
from puzzle.ops.op import Spec, currentTrace

T = TypeVar("T")

ON_TRUTHS: dict[np.ufunc, np.ufunc] = {
    np.bitwise_and: np.logical_and,
    np.bitwise_or: np.logical_or,
    np.bitwise_xor: np.logical_xor,
    np.invert: np.logical_not,
}
# MinPy's rule for ties, which `puzzle.autodiff` keeps, is no subgradient.
IN_FORWARD = {functions.amax: functions.sharedMax, functions.amin: functions.sharedMin}


class Counterparts:
    """What runs when NumPy is given one of our arrays. `puzzle.autodiff` has the functions, and enters them here."""

    differentiable: ClassVar[dict[Any, Callable[..., Any]]] = {}  # By NumPy's own function.
    forwardOnly: ClassVar[Callable[[Callable[..., Any]], Callable[..., Any]]]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Callable[..., Any]:
        return cls.differentiable.get(function) or cls.forwardOnly(function)


def numpyMethod(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: Counterparts.of(getattr(np, name))(self, *args, **kwargs)


def _operatorOf(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.__array_ufunc__(ufunc, "__call__", self, other)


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

    def copy(self) -> Self:
        return self._apply(structure.copy, self)

    def flatten(self) -> Self:
        return self.copy().reshape(-1)

    argmax, argmin, argsort, all, any = map(numpyMethod, ["argmax", "argmin", "argsort", "all", "any"])
    ravel, squeeze, swapaxes, repeat, take = map(numpyMethod, ["ravel", "squeeze", "swapaxes", "repeat", "take"])
    prod, cumsum, cumprod, diagonal = map(numpyMethod, ["prod", "cumsum", "cumprod", "diagonal"])
    dot, clip, round, nonzero = map(numpyMethod, ["dot", "clip", "round", "nonzero"])
    mT = property(numpyMethod("matrix_transpose"))
    __and__, __or__, __xor__ = map(_operatorOf, [np.bitwise_and, np.bitwise_or, np.bitwise_xor])
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Any:
        return self.__array_ufunc__(np.invert, "__call__", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc in ON_TRUTHS and all(np.result_type(getattr(x, "dtype", type(x))) == BOOL for x in args):
            ufunc = ON_TRUTHS[ufunc]
        if len(kwargs.get("out", ())) == 1:
            kwargs["out"] = kwargs["out"][0]
        return Counterparts.of(ufunc if method == "__call__" else getattr(ufunc, method))(*args, **kwargs)


def applied(function: Callable[..., Node], *operands: Any, **options: Any) -> Any:
    """A function of nodes on stand-ins, arrays and numbers. Each row that it comes to is an op of the trace."""
    values, forms = list[Any](), list[Any]()
    for x in operands:
        if isinstance(x, StandIn):
            forms.append(x.spec)
        elif isinstance(x, SCALARS):
            forms.append((x, repr(x)))
        else:
            x = x if isinstance(x, GPUArray) else _uploaded(x, operands)
            forms.append(Spec(x.shape, x.dtype))
        values.append(x)
    settings = tuple([(name, tuple(x) if isinstance(x, list) else x) for name, x in options.items()]) if options else ()
    constants, steps, result = _expanded(function, tuple(forms), settings, structure.forAnySize.get(), currentDevice())
    if currentTrace.get() is None:  # A stand-in has outlived its step.
        values = [x.read() if isinstance(x, StandIn) else x for x in values]
    for x in constants:
        values.append(x.value if x.weak else _asInput(x.array()))
    for op, places in steps:
        values.append(op(*map(values.__getitem__, places)))
    return values[result] if type(result) is int else mapResults(values.__getitem__, result)


def _reduction(function: Callable[..., Node]) -> Callable[..., Any]:
    return lambda self, axis=None, **options: applied(function, self, axis=axis, **options)


class StandIn(ArrayMethods):
    """The base of a trace's arrays."""

    __slots__ = ()
    _takesOverOperators = True  # From a `GPUArray` on their left.

    spec: Spec
    read: Callable[[], Any]
    _apply = staticmethod(applied)

    def astype(self, dtype: Any) -> Any:
        return applied(structure.astype, self, dtype=numericType(np.dtype(dtype)))

    sum, max, min = map(_reduction, (functions.total, functions.amax, functions.amin))
    mean, var, std = map(_reduction, (functions.mean, functions.var, functions.std))

    def __getitem__(self, index: Any) -> Any:
        return picked(self, index)

    @staticmethod
    def _pickFrom(table: GPUArray, index: Any) -> Any:
        return picked(table, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        raise AutodiffError(
            "the arrays of a module's forward cannot be written to; build a new one with where, stack or concatenate"
        )

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("an array of no dimensions cannot be iterated over")
        return map(self.__getitem__, range(self.shape[0]))

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only one integer can be an index, got {self.dtype} of shape {self.shape}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def item(self) -> Any:
        """The only element, as a Python number. No gradient passes through it."""
        return np.asarray(self.read()).item()

    def tolist(self) -> Any:
        return np.asarray(self.read()).tolist()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if currentTrace.get() is None:  # It has outlived its step.
            return getattr(ufunc, method)(*[np.asarray(x) if isinstance(x, StandIn) else x for x in args], **kwargs)
        return super().__array_ufunc__(ufunc, method, *args, **kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if (ours := currentTrace.get() and Counterparts.differentiable.get(function)) is not None:
            return ours(*args, **kwargs)
        result = function._implementation(*args, **kwargs)  # It reads the values, if it needs more than the shape.
        parts = result if isinstance(result, list | tuple) else [result]
        if currentTrace.get() and any(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc" for x in parts):
            refuseStandIns(f"numpy's {function.__name__}", standInsOfFloats([*args, *kwargs.values()]))
        return result


def picked(x: Any, index: Any) -> Any:
    """x[index] within a trace. A mask is read, since the result's shape depends on its values."""
    given = [_indexPart(part) for part in (index if isinstance(index, tuple) else [index])]
    if (ellipses := sum(part is ... for part in given)) > 1:
        raise IndexError("an index can have only one ellipsis")
    given += [...] * (1 - ellipses)
    widths = [part.ndim if _isMask(part) else int(part is not None and part is not ...) for part in given]
    parts: list[Any] = []
    operands: list[Any] = []
    axis = 0
    for part, width in zip(given, widths, strict=True):
        sizes = x.shape[axis : axis + width]
        if _isMask(part):
            if part.shape != sizes or not sizes:
                raise AutodiffError(f"a mask of shape {part.shape} does not fit axis {axis} of {x.shape}")
            parts += [Operand.added(places, operands) for places in np.nonzero(np.asarray(part))]
        elif isinstance(part, np.ndarray) and sizes and _countsUpTo(part, sizes[0]):
            parts.append(part.shape)
        else:
            parts.append(Operand.added(part, operands) if hasattr(part, "shape") else part)
        axis += len(x.shape) - sum(widths) if part is ... else width
    hasArrays = any(isinstance(part, Operand | tuple) for part in parts)
    return applied(indexed if hasArrays else structure.pick, x, *operands, index=Slices(parts))


def _indexPart(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*[x if x is None else operator.index(x) for x in (part.start, part.stop, part.step)])
    if part is None or part is ... or type(part) is int or isinstance(part, StandIn | GPUArray):
        return part
    values = np.asarray(part)
    if values.dtype.kind not in "biu" and values.size:
        raise AutodiffError(f"an index is made of integers, slices and masks, got {values.dtype}")
    if values.dtype == BOOL:
        return values
    return values.astype(np.int64) if values.ndim else int(values)


def _isMask(part: Any) -> bool:
    return hasattr(part, "dtype") and part.dtype == BOOL


def _countsUpTo(part: np.ndarray, size: int) -> bool:
    """As `arange(n)` does in `x[arange(n), ids]`. It then needs no upload, and an export may leave n free."""
    return part.size == size and np.array_equal(part.ravel(), np.arange(size))


def stacked(data: Any) -> Any:
    """A stand-in for lists, at any depth, that have stand-ins among their items."""
    return applied(functions.stack, *data) if isinstance(data, list | tuple) else data


def standInsOfFloats(data: Any) -> list[StandIn]:
    """The others have no gradient to lose."""
    return [x for x in instancesIn(data, StandIn) if x.dtype.kind == "f"]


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
    function: Callable[..., Node], forms: tuple[Any, ...], options: tuple[tuple[str, Any], ...], *alsoInKey: Any
) -> tuple[list[Node], list[tuple[Expression, list[int]]], Any]:
    """The constants that it makes; its ops, each with the places of its operands; and the places of its results."""
    given = [Node(*form, lazy=True) if type(form) is Spec else number(form[0]) for form in forms]
    result = IN_FORWARD.get(function, function)(*given, **dict(options))
    results = instancesIn(result, Node)
    made = {node: _opOf(node) for node in inOrder(results, lambda node: node.op is not None)}
    used = dict.fromkeys([*results, *(x for _, operands in made.values() for x in operands)])
    constants = [x for x in used if not x.lazy and x not in given]
    places = {node: place for place, node in enumerate([*given, *constants, *made])}
    steps = [(op, [places[x] for x in operands]) for op, operands in made.values()]
    return constants, steps, mapResults(places.__getitem__, result)


def _opOf(node: Node) -> tuple[Expression, list[Node]]:
    """And its operands. A number that meets floats is one, so that a new value needs no new plan."""
    assert node.op is not None
    takesNumbers = node.op.formula is not None and node.op is not power  # Its rules are simpler for a known exponent.
    takesNumbers &= any(x.lazy and x.dtype.kind == "f" for x in node.inputs)
    recipe, places = recipeOf([node], isFixed=lambda x: x.isNumber and not (x.weak and takesNumbers))
    return Expression(recipe), [x for x, place in places.items() if recipe[place][0] is None]


def _uploaded(operand: Any, others: Sequence[Any]) -> Any:
    """Floats from the host take the widest float type among the other operands, or float32."""
    if instancesIn(operand, StandIn):
        return stacked(operand)
    return _asInput(fromHost(operand, widestFloat(x for x in others if isinstance(x, StandIn | GPUArray))))


def _asInput(array: GPUArray) -> Any:
    """It is a new one at each step, whereas a replay takes a bare `GPUArray` to be the same."""
    return array if (trace := currentTrace.get()) is None else trace.input(array)
