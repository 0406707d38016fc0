"""The arrays that NumPy-style code computes with."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.advice import MATRIX, checkLabels, warnCaller
from puzzle.autodiff.context import Context
from puzzle.core.access import overlap, readable, writable
from puzzle.core.array import GPUArray, _forwarded, valuesOf, wrapForeign
from puzzle.core.devices import currentDevice
from puzzle.core.foreign import numericType
from puzzle.core.host_copy import hostValues
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import functions, structure
from puzzle.ops.algebra.elementwise import multiply, power
from puzzle.ops.algebra.graph import SCALARS, Node, fromHost, leaf, number, widestFloat
from puzzle.ops.algebra.offering import mapResults
from puzzle.ops.algebra.stand_in import (
    ArrayMethods,
    Counterparts,
    StandIn,
    applied,
    instancesIn,
    numpyMethod,
    picked,
    refuseStandIns,
)
from puzzle.ops.algebra.tape import beforeWriting, computePending, dropsGradient, followedAs, labelsSoFar
from puzzle.ops.op import currentTrace


class Array(ArrayMethods):
    """An array on a device, with NumPy's operators and indexing. Its functions are in `puzzle.autodiff.numpy`.

    `a -= b` makes a new array. `a[index] = b` writes in place, and is refused where it would hide a gradient.
    """

    __slots__ = ("__weakref__", "_node")
    __hash__ = None  # type: ignore[assignment]

    shape, dtype, ndim = map(_forwarded, ["_node.shape", "_node.dtype", "_node.ndim"])

    def __init__(self, source: Any) -> None:
        """Use `numpy.array`."""
        node = source if isinstance(source, Node) else nodeOf(source)
        self._node = leaf(node.array()) if node.isNumber else node
        if node.pending:
            node.tapes[0].holders.append(weakref.ref(self))

    @property
    def context(self) -> Context:
        return Context(self._node.value.device)

    def asnumpy(self) -> np.ndarray:
        """A NumPy copy. No gradient passes through it."""
        return self.asgpuarray().get()

    def get_data(self, dtype: Any = None) -> np.ndarray:
        """MinPy's spelling of `asnumpy()`. It takes None or `ArrayType.NUMPY`, which is 0."""
        if dtype not in (None, 0):
            raise AutodiffError(f"get_data gives only NumPy arrays, for None or ArrayType.NUMPY; got {dtype!r}")
        return self.asnumpy()

    def asgpuarray(self) -> GPUArray:
        """The same memory, for the rest of puzzle. No gradient passes through it."""
        dropsGradient(self._asNode())
        return self._values()

    def item(self) -> Any:
        """The only element, as a Python number. No gradient passes through it."""
        return self.asnumpy().item()

    def tolist(self) -> Any:
        return self.asnumpy().tolist()

    def astype(self, dtype: Any, copy: bool = True) -> Array:
        wanted = numericType(np.dtype(dtype))
        return self.copy() if copy and wanted == self.dtype else call(structure.astype, self, dtype=wanted)

    sum, mean, var, std, max, min, trace = map(numpyMethod, ["sum", "mean", "var", "std", "max", "min", "trace"])

    def __getattr__(self, name: str) -> Any:
        """NumPy's other methods run on the host."""
        if name.startswith("_") or not callable(method := getattr(np.ndarray, name, None)):
            raise AttributeError(f"an Array has no {name!r}; what asnumpy() gives may")
        return functools.partial(Counterparts.of(method), self)

    def __getitem__(self, index: Any) -> Array:
        if not self.ndim and type(index) is int and index == 0:
            return self  # In MinPy a full reduction had shape (1,).
        if currentTrace.get() and instancesIn(index, StandIn):
            return picked(self._untraced("a module's constant"), index)  # type: ignore[no-any-return]
        part = call(structure.pick, self, index=_hostIndex(index))
        wantsView = part.ndim or any(x is ... for x in (index if isinstance(index, tuple) else [index]))
        return part if wantsView else part.copy()  # As in NumPy, one element is a value.

    def __setitem__(self, index: Any, source: Any) -> None:
        with self.context:
            target, values = nodesOf([self, source])
            if dropsGradient(target, values):
                raise AutodiffError(
                    "a write in place is not recorded, so the gradient would miss it; build the array with "
                    "where, stack or concatenate instead"
                )
            beforeWriting()
            shape = structure.indexedShape(self.shape, index := _hostIndex(index))
            while values.ndim > len(shape) and values.shape[0] == 1:
                values = functions.squeeze(values, 0)
            values = structure.astype(functions.broadcast_to(values, shape), dtype=self.dtype)
            source = values.array()
            source = source.copy() if overlap(source, target.value) else source  # CuPy does not check.
            writable(target.value)[structure.placed(index)] = readable(source)

    def __len__(self) -> int:
        return len(self._node.value)

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._values().get())

    def __int__(self) -> int:
        return int(self._values().get().item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._values().get().item(), digits)

    def __index__(self) -> int:
        return self._values().get().__index__()

    def __float__(self) -> float:
        return float(self._untraced("a Python float", "item()"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._untraced("a NumPy array", "asnumpy()").__array__(dtype, copy)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return Counterparts.of(function)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        self._untraced("a pickle or a deep copy", "asnumpy()")
        return type(self), (self.asgpuarray().copy(),)

    def __format__(self, spec: str) -> str:
        return format(self._values().get().item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(self._values().get())

    def __repr__(self) -> str:
        values = np.array2string(self._values().get(), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype}, context={self.context})"

    def _apply(self, function: Callable[..., Node], *operands: Any, **options: Any) -> Array:
        if function in (multiply, power) and self.ndim and np.matrix in map(type, operands):
            warnCaller(MATRIX)
        return call(function, *operands, **options)

    def _values(self) -> GPUArray:
        """For a use that has no gradient to lose, such as a test or a text."""
        computePending([self._node])
        return self._node.value  # type: ignore[no-any-return]

    def _untraced(self, form: str, cure: str = "stop_gradient") -> GPUArray:
        """Its values, to become something that has no gradient, which none may need."""
        if dropsGradient(self._asNode()):
            raise AutodiffError(
                f"a traced array cannot become {form}, as its gradient would be lost; use puzzle.autodiff.numpy "
                f"and plain arrays, from pandas' to_numpy() or SciPy's toarray(); or {cure} if no gradient is wanted"
            )
        return self._values()

    def _asNode(self) -> Node:
        """After a write it is a new constant. What was made of it earlier keeps the stale node, and so notices."""
        if self._node.isStale and not self._node.needsGradient:
            self._node = leaf(self._node.value)
        return followedAs(self, self._node)


def call(function: Callable[..., Node], *operands: Any, **options: Any) -> Array:
    """Apply a function of nodes to arrays of any kind, on the device of the first that has one.

    In a module's `forward`, a stand-in or a `GPUArray`, which may be a variable's, gives a stand-in.
    """
    if currentTrace.get() and _belongToTrace(operands):
        given = [x._untraced("a module's constant") if isinstance(x, Array) else x for x in operands]
        return applied(function, *given, **options)  # type: ignore[no-any-return]
    for x in operands:
        if isinstance(x, Array):
            if (device := x._node.value._storage.device) is not currentDevice():
                with device:
                    return call(function, *operands, **options)
            break
    result = function(*nodesOf(operands), **options)
    return Array(result) if type(result) is Node else mapResults(Array, result)


def nodesOf(operands: Sequence[Any], floats: np.dtype | None = None) -> list[Node]:
    """Floats from the host take the widest float type among the other operands, or float32."""
    nodes: list[Any] = [x._asNode() if isinstance(x, Array) else _withoutUpload(x) for x in operands]
    if None in nodes:
        floats = floats or widestFloat([node for node in nodes if node is not None and not node.weak])
        labels = labelsSoFar()
        nodes = [node or _uploaded(x, floats, labels) for x, node in zip(operands, nodes, strict=True)]
    return nodes


def nodeOf(operand: Any, floats: np.dtype | None = None) -> Node:
    return nodesOf([operand], floats)[0]


def _belongToTrace(operands: Sequence[Any]) -> bool:
    if operands and isinstance(operands[0], StandIn):  # As it nearly always is.
        return True
    isDifferentiated = any(isinstance(x, Array) and x._node.isTraced for x in operands)
    if any(isinstance(x, StandIn if isDifferentiated else (StandIn, GPUArray)) for x in operands):
        return True
    return bool(instancesIn(operands, StandIn))


def _withoutUpload(operand: Any) -> Node | None:
    if isinstance(operand, SCALARS):
        return number(operand)
    if isinstance(operand := wrapForeign(operand), GPUArray):
        return followedAs(operand, leaf(operand))
    return functions.stack(*nodesOf(operand)) if instancesIn(operand, Array) else None


def _uploaded(operand: Any, floats: np.dtype, labels: list[Any]) -> Node:
    checkLabels(operand, labels)
    if currentTrace.get():
        refuseStandIns("an Array", operand)
    try:
        return leaf(fromHost(operand, floats))
    except ValueError as error:
        raise AutodiffError(f"expected an array of numbers, got {type(operand).__name__}: {error}") from None


def _hostIndex(index: Any) -> structure.Index:
    """With host copies of its arrays, and an ellipsis so that one element is a view too."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            parts.append(slice(*(x if x is None else x.__index__() for x in (part.start, part.stop, part.step))))
        elif part is None or part is ... or type(part) is int:
            parts.append(part)
        else:
            checkLabels(part, labelsSoFar())
            read = valuesOf if hasattr(part, "shape") else np.asarray
            values = np.array(hostValues(part._values()) if isinstance(part, Array) else read(part))
            values = values.astype(np.int64) if isinstance(part, list) and not values.size else values
            parts.append(values if values.ndim else values.item())
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)
