"""Operations that move, pick, reduce or multiply out elements. In a rule, g is the gradient of the result y."""

import itertools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from puzzle.core.access import isContiguous, readable, writable
from puzzle.core.array import GPUArray, Shape, permuted, to_gpu, wrap
from puzzle.core.devices import CPU
from puzzle.core.storage import Storage
from puzzle.gpuarray import zeros
from puzzle.kernels import layout, matrix, rearrange
from puzzle.kernels.broadcast import extremeOverAxes, sumOverAxes
from puzzle.kernels.dispatch import SINGLE, repeatable
from puzzle.kernels.layout import broadcast, reshaped
from puzzle.kernels.portable import asType
from puzzle.kernels.sums import LONGEST_RUN, summed, sumType
from puzzle.ops.algebra.elementwise import equal, unchanged, where
from puzzle.ops.algebra.graph import INTEGER, TABLE, Form, Node, Row, define, promoted, recordable

Index = tuple[Any, ...]  # Integers, slices, None, an ellipsis, and integer arrays on the host.

BASIC_PARTS = frozenset([int, slice, type(None), type(...)])

# It is set during an export, whose rows must not be chosen by the sizes. So a reshape that changes nothing stays.
forAnySize = ContextVar("forAnySize", default=False)


def onValues(function: Callable[..., Any]) -> Callable[..., GPUArray]:
    """A function of the device's own array as a kernel. As in NumPy, the result may be a view."""

    @np.errstate(all="ignore")
    def kernel(x: GPUArray, **attrs: Any) -> GPUArray:
        result = function(values := readable(x), **attrs)
        result = np.asarray(result) if x.device is CPU else result
        return wrap(result, x._storage if np.may_share_memory(result, values) else Storage(x.device))

    return kernel


def withShape(x: Node, *others: Node, shape: Shape | None = None, **attrs: Any) -> Form:
    """The `infer` of a row whose result is like its first input, but for a `shape` among its attributes."""
    return x.shape if shape is None else shape, x.dtype


def _withoutMoving(x: Node, shape: Shape | None = None, dtype: np.dtype | None = None) -> Node | None:
    """Nothing needs to move if the form stays, or if one number stands for every element."""
    form = x.shape if shape is None else shape, dtype or x.dtype
    if form == (x.shape, x.dtype) and not (x.lazy and shape is not None and forAnySize.get()):
        return x
    return Node(*form, form[1].type(x.value).item()) if x.isNumber else None


identity = define("identity", withShape, lambda x: x, unchanged)
copy = define("copy", withShape, GPUArray.copy, unchanged)
stopGradient = define("stop_gradient", withShape, lambda x: x)
astype = define("astype", lambda x, dtype: (x.shape, dtype), asType, unchanged, shortcut=_withoutMoving)
astype.formula = lambda x: x  # Within a loop, a truth is a number already.


def _reshaped(x: Node, shape: Shape) -> Form:
    if math.prod(shape) != x.size:
        raise ValueError(f"it has not the size of {shape}")
    return shape, x.dtype


def _broadcast(x: Node, shape: Shape) -> Form:
    if x.ndim > len(shape) or any(size not in (1, to) for size, to in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"it does not broadcast to {shape}")
    return shape, x.dtype


reshape: Row = define(
    "reshape",
    _reshaped,
    lambda x, shape: reshaped(x, shape),
    lambda g, y, x, shape: reshape(g, shape=x.shape),
    shortcut=_withoutMoving,
)
broadcastTo = define(
    "broadcast_to", _broadcast, lambda x, shape: broadcast(x, shape), unchanged, shortcut=_withoutMoving
)
transpose: Row = define(
    "transpose",
    lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    permuted,
    lambda g, y, x, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
)


def _kept(x: Node, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _extremeForm(x: Node, axes: Shape, tiesShare: bool = False) -> Form:
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError("there is no element to choose")
    return _kept(x, axes), x.dtype


def _summed(x: GPUArray, axes: Shape) -> GPUArray:
    if x.dtype == SINGLE and x.size >= layout.FEWEST_MOVED:
        return sumOverAxes(x, axes, 1.0)
    return _summedValues(x, axes=axes)


@repeatable
@onValues
def _summedValues(x: np.ndarray, axes: Shape) -> np.ndarray:
    return summed(x, axes, keepdims=True) if x.dtype.kind == "f" else x.sum(axes, INTEGER, keepdims=True)


def _byExtremes(g: Node, y: Node, x: Node, axes: Shape, tiesShare: bool = False) -> Node:
    """Tied elements share the gradient, or else each gets the whole of it, as in MinPy."""
    if tiesShare:  # float16 cannot count far. Comparing twice, within two loops, is quicker than keeping the truths.
        g = g / sumOver(astype(equal(x, y), dtype=np.promote_types(g.dtype, SINGLE)), axes=axes)
    return where(equal(x, y), g, 0)


def _extreme(name: str) -> tuple[Row, Row]:
    """The rows of its value and of its place."""
    place = onValues(lambda x, axis: getattr(x, f"arg{name}")(axis, keepdims=True))
    return (
        define(name, _extremeForm, lambda x, axes, **_: extremeOverAxes(x, axes, name == "max"), _byExtremes),
        define(f"arg{name}", lambda x, axis: (_extremeForm(x, (axis,))[0], INTEGER), place),
    )


# Reductions keep their axes.
sumOver = define(
    "sum",
    lambda x, axes: (_kept(x, axes), x.dtype if x.dtype.kind == "f" else INTEGER),
    _summed,
    lambda g, y, x, axes: broadcastTo(g, shape=x.shape),
)
maxOver, argmaxOver = _extreme("max")
minOver, argminOver = _extreme("min")


def indexedShape(shape: Shape, index: Index) -> Shape:
    """NumPy works it out, and checks the ranges, which CuPy would not."""
    return np.broadcast_to(False, shape)[index].shape


def placed(index: Index) -> Index:
    return tuple(readable(to_gpu(part)) if isinstance(part, np.ndarray) else part for part in index)


def _pick(x: GPUArray, index: Index) -> GPUArray:
    if not BASIC_PARTS.issuperset(map(type, index)):
        return onValues(lambda values: values[placed(index)])(x)
    view = x[index]
    return view if view.ndim or ... in index else view.copy()  # As in NumPy, a lone element is no view.


def _mostRepeats(lists: list[np.ndarray]) -> int:
    """About how often these lists of indices can name one element."""
    count = math.prod(np.broadcast_shapes(*(part.shape for part in lists)))
    if count <= LONGEST_RUN:
        return count
    return min(int(np.unique(part, return_counts=True)[1].max()) * (count // part.size) for part in lists)


def _scatter(values: GPUArray, index: Index, shape: Shape) -> GPUArray:
    lists = [part for part in index if isinstance(part, np.ndarray)]
    repeats = _mostRepeats([part for part in lists if part.dtype != bool])
    result = zeros(shape, sumType(values.dtype, repeats) if repeats > 1 else values.dtype)
    target, terms = writable(result), readable(asType(values, result.dtype))
    if not lists:
        target[index] = terms
    elif result.device is CPU:
        np.add.at(target, index, terms)
    else:  # CuPy takes only one array as the index here.
        np.add.at(target.reshape(-1), np.arange(result.size, like=terms).reshape(shape)[placed(index)], terms)
    return asType(result, values.dtype)


pick: Row = define(
    "getitem",
    lambda x, index: (indexedShape(x.shape, index), x.dtype),
    _pick,
    lambda g, y, x, index: scatter(g, index=index, shape=x.shape),
)
scatter: Row = define("scatter", withShape, _scatter, lambda g, y, x, index, shape: pick(g, index=index))


def _joinedParts(node: Node, g: Node, wanted: list[int]) -> list[Node]:
    axis = node.attrs["axis"]
    ends = list(itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0))
    return [pick(g, index=(*[slice(None)] * axis, slice(ends[n], ends[n + 1]), ...)) for n in wanted]


concatenate = TABLE["concatenate"] = Row(
    "concatenate",
    lambda *parts, axis: (rearrange.joinedShape([x.shape for x in parts], axis), parts[0].dtype),
    lambda *parts, axis: rearrange.concatenate(parts, axis),
    _joinedParts,
)


def _flipped(x: Node) -> Node:
    return transpose(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _productForm(a: Node, b: Node) -> Form:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise ValueError("the first needs as many columns as the second has rows")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if max(a.ndim, b.ndim) > 2 else ()
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), a.dtype


def _asMatrices(a: Node, b: Node) -> Node | None:
    """Vectors, mixed types, and a stack times one matrix, all come down to matrices of one type."""
    if a.dtype != b.dtype:
        return matmul(*(astype(x, dtype=promoted(a, b)) for x in (a, b)))
    if b.ndim == 1:
        return reshape(matmul(a, reshape(b, shape=(*b.shape, 1))), shape=a.shape[:-1])
    if a.ndim == 1 or (a.ndim > 2 and b.ndim == 2):
        rows = reshape(a, shape=(math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(matmul(rows, b), shape=_productForm(a, b)[0])
    return None


def _product(a: GPUArray, b: GPUArray) -> GPUArray:
    if a.dtype.kind != "f":
        return _productOfIntegers(a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (left, flipA), (right, flipB) = _asStored(a, batch), _asStored(b, batch)
    multiply = matrix.batchedMatmul if batch else matrix.matmul
    return multiply(left, right, transposeA=flipA, transposeB=flipB).reshape(*batch, a.shape[-2], b.shape[-1])


@repeatable
def _productOfIntegers(a: GPUArray, b: GPUArray) -> GPUArray:
    return to_gpu(readable(a) @ readable(b))


def _asStored(x: GPUArray, batch: Shape) -> tuple[GPUArray, bool]:
    """As a matrix or one stack of them, and whether it is flipped. The kernel reads a transposed view where it lies."""
    isFlipped = not isContiguous(x) and abs(x.strides[-2]) < abs(x.strides[-1])
    x = permuted(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if isFlipped else x
    return reshaped(broadcast(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])) if batch else x, isFlipped


_byLeft, _byRight = lambda g, y, a, b: g @ _flipped(b), lambda g, y, a, b: _flipped(a) @ g
matmul: Row = define("matmul", _productForm, _product, _byLeft, _byRight, shortcut=_asMatrices)

recordable(identity, copy, stopGradient, astype, reshape, broadcastTo, transpose, pick, concatenate)
recordable(sumOver, maxOver, minOver, matmul)
