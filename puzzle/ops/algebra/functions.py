"""NumPy's functions on nodes, in terms of the op table. They need no derivatives of their own."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from puzzle.core.array import Shape
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.layout import reshaped
from puzzle.kernels.softmax import softmax as softmaxKernel
from puzzle.ops.algebra import elementwise as each
from puzzle.ops.algebra import structure
from puzzle.ops.algebra.graph import TABLE, Form, Node, Row, asFloat, define, leaf, promoted, recordable
from puzzle.ops.algebra.structure import astype, matmul, stopGradient

Axes = int | Iterable[int] | None


def asShape(sizes: int | Iterable[int]) -> Shape:
    return tuple(map(operator.index, sizes)) if np.iterable(sizes) else (operator.index(sizes),)


def reshape(a: Node, shape: int | Iterable[int]) -> Node:
    sizes = asShape(shape)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and a.size % known == 0:
        sizes = tuple(a.size // known if size == -1 else size for size in sizes)
    if min(sizes, default=0) < 0:
        raise AutodiffError(f"reshape cannot take {a.shape}: it does not divide into {sizes}")
    return structure.reshape(a, shape=sizes)


def ravel(a: Node) -> Node:
    return reshape(a, -1)


def transpose(a: Node, axes: Iterable[int] | None = None) -> Node:
    order = _axes(a, axes)[:: -1 if axes is None else 1]
    if len(order) != a.ndim:
        raise AutodiffError(f"transpose cannot take {a.shape}: {order} does not name each axis")
    return structure.transpose(a, axes=order)


def swapaxes(a: Node, axis1: int, axis2: int) -> Node:
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def expand_dims(a: Node, axis: int | Shape) -> Node:
    return reshape(a, np.expand_dims(np.broadcast_to(False, a.shape), axis).shape)


def squeeze(a: Node, axis: int | Shape | None = None) -> Node:
    return reshape(a, np.squeeze(np.broadcast_to(False, a.shape), axis).shape)


def broadcast_to(array: Node, shape: int | Iterable[int]) -> Node:
    return structure.broadcastTo(array, shape=asShape(shape))


def concatenate(*arrays: Node, axis: int | None = 0) -> Node:
    if not arrays:
        raise AutodiffError("concatenate: expected at least one array")
    dtype = promoted(*arrays)
    parts = [astype(ravel(x) if axis is None else x, dtype=dtype) for x in arrays]
    return structure.concatenate(*parts, axis=normalize_axis_index(axis or 0, parts[0].ndim))


def stack(*arrays: Node, axis: int = 0) -> Node:
    return concatenate(*(expand_dims(x, axis) for x in arrays), axis=axis)


def vstack(*arrays: Node) -> Node:
    return concatenate(*(reshape(x, (1, -1)) if x.ndim < 2 else x for x in arrays))


def hstack(*arrays: Node) -> Node:
    return concatenate(*arrays, axis=1 if any(x.ndim > 1 for x in arrays) else None)


def append(arr: Node, values: Node, axis: int | None = None) -> Node:
    return concatenate(arr, values, axis=axis)


def dot(a: Node, b: Node) -> Node:
    if not a.ndim or not b.ndim:
        return each.multiply(a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    columns = transpose(b, (b.ndim - 2, *range(b.ndim - 2), b.ndim - 1))
    product = matmul(a, reshape(columns, (columns.shape[0], math.prod(columns.shape[1:]))))
    return reshape(product, a.shape[:-1] + columns.shape[1:])


def outer(a: Node, b: Node) -> Node:
    return each.multiply(reshape(a, (-1, 1)), ravel(b))


def clip(a: Node, low: Node | None = None, high: Node | None = None) -> Node:
    a = a if low is None else each.atLeast(a, low)
    return a if high is None else each.atMost(a, high)


def relu(x: Node) -> Node:
    """Its slope at zero is zero."""
    return each.where(x <= 0, 0, x)


def around(a: Node, decimals: int = 0) -> Node:
    if a.dtype.kind != "f" and decimals >= 0:
        return structure.copy(a)
    if not decimals:
        return each.rint(a)
    return astype(each.rint(astype(a, dtype=DOUBLE) * 10.0**decimals) / 10.0**decimals, dtype=a.dtype)


def _reduction(op: Row, **attrs: Any) -> Callable[..., Node]:
    def reduce(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
        axes = _axes(a, axis)
        return _dropped(op(a, axes=axes, **attrs), axes, keepdims)

    return reduce


def _search(op: Row) -> Callable[..., Node]:
    def search(a: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
        if axis is None:
            return reshape(op(ravel(a), axis=0), (1,) * a.ndim * keepdims)
        return _dropped(op(a, axis=_axes(a, axis)[0]), _axes(a, axis), keepdims)

    return search


total, amax, amin = map(_reduction, (structure.sumOver, structure.maxOver, structure.minOver))
sharedMax, sharedMin = (_reduction(op, tiesShare=True) for op in (structure.maxOver, structure.minOver))
argmax, argmin = map(_search, (structure.argmaxOver, structure.argminOver))


def mean(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return _averaged(a, axis, keepdims, 0)


def var(a: Node, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    wide = _widened(a)
    if a.size:
        wide = wide - _peak(wide, axis)  # The mean of a constant may be rounded, but that of zeros is not.
    spread = _averaged(each.square(wide - mean(wide, axis, keepdims=True)), axis, keepdims, ddof)
    return astype(spread, dtype=asFloat(a.dtype))


def std(a: Node, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    """The gradient is zero where all elements are equal."""
    spread = var(_widened(a), axis, ddof=ddof, keepdims=keepdims)
    isConstant = each.equal(spread, 0)
    return astype(each.where(isConstant, 0, each.sqrt(each.where(isConstant, 1, spread))), dtype=asFloat(a.dtype))


def logsumexp(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
    wide = _widened(a)
    peak = _peak(wide, axis)
    logs = peak + each.log(total(each.exp(wide - peak), axis, keepdims=True))
    return astype(_dropped(logs, _axes(a, axis), keepdims), dtype=asFloat(a.dtype))


_softmaxOfRows = define(
    "softmax",
    structure.withShape,
    lambda x: softmaxKernel(reshaped(x, (-1, x.shape[-1]))).reshape(x.shape),
    lambda g, y, x: y * (g - total(g * y, -1, keepdims=True)),
)
recordable(_softmaxOfRows)


def softmax(x: Node, axis: Axes = -1) -> Node:
    if x.dtype == SINGLE and x.size and _axes(x, axis) == (x.ndim - 1,) and not structure.forAnySize.get():
        return _softmaxOfRows(x)
    wide = _widened(x)
    exponents = each.exp(wide - _peak(wide, axis))
    return astype(exponents / total(exponents, axis, keepdims=True), dtype=asFloat(x.dtype))


def softmaxCrossEntropy(logits: Node, targets: Node) -> Node:
    """The mean over the rows, with shape (1,)."""
    if logits.ndim != 2 or targets.shape != logits.shape:
        raise AutodiffError(f"expected logits and targets of one shape (N, C), got {logits.shape} and {targets.shape}")
    shifted = logits - _peak(logits, 1)
    return mean(total(targets * (logsumexp(shifted, 1, keepdims=True) - shifted), 1), keepdims=True)


def _headForm(x: Node, targets: Node) -> Form:
    if x.ndim != 2 or targets.shape != x.shape:
        raise ValueError("expected scores and one-hot targets of one shape (N, C)")
    return x.shape, x.dtype


_head = define(
    "softmax_output", _headForm, lambda x, t: softmaxKernel(x), lambda g, y, x, t: (softmax(x) - t) / x.shape[0]
)


def softmax_output(x: Node, targets: Node) -> Node:
    """The softmax of each row, as the end of a net: whatever is made of it, the gradient of x is that of the
    mean cross-entropy against one-hot `targets`.
    """
    return _head(astype(x, dtype=asFloat(x.dtype)), targets)


def stop_gradient(x: Node) -> Node:
    """The same values as a constant, which may become a `float` or a NumPy array."""
    constant = stopGradient(x)
    return constant if constant.lazy else leaf(constant.array())


def _axes(a: Node, axis: Axes) -> Shape:
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def _dropped(reduced: Node, axes: Shape, keepdims: bool) -> Node:
    return reduced if keepdims else reshape(reduced, [n for axis, n in enumerate(reduced.shape) if axis not in axes])


def _averaged(a: Node, axis: Axes, keepdims: bool, ddof: float) -> Node:
    count = math.prod(a.shape[axis] for axis in _axes(a, axis)) - ddof
    sums = total(_widened(a), axis, keepdims=keepdims)
    return astype(each.divide(sums, max(count, 0)), dtype=asFloat(a.dtype))


def _widened(a: Node) -> Node:
    return astype(a, dtype=np.promote_types(asFloat(a.dtype), np.float32))


def _peak(a: Node, axis: Any) -> Node:
    """What to subtract first, where the result does not depend on it. So it takes no gradient."""
    peak = stopGradient(astype(amax(a, axis, keepdims=True), dtype=asFloat(a.dtype)))
    return each.where(each.isfinite(peak), peak, 0)


# What `puzzle.autodiff.numpy` differentiates. Each elementwise row that has a name of NumPy's is among them.
NUMPY: dict[str, Callable[..., Node]] = {
    **{name: row for name, row in TABLE.items() if isinstance(row, each.Elementwise) and name in np.__all__},
    **{f.__name__: f for f in (reshape, ravel, transpose, swapaxes, expand_dims, squeeze, broadcast_to, dot, outer)},
    **{f.__name__: f for f in (concatenate, stack, vstack, hstack, append, around, mean, var, std)},
    **{f.__name__: f for f in (relu, logsumexp, softmax, softmax_output, stop_gradient)},
    "sum": total,
    "max": amax,
    "amax": amax,
    "min": amin,
    "amin": amin,
    "argmax": argmax,
    "argmin": argmin,
    "concat": concatenate,
    "permute_dims": transpose,
    "absolute": each.absolute,
    "true_divide": each.divide,
    "pow": each.power,
    "remainder": each.mod,
    "sigmoid": each.sigmoid,
    "round": around,
    "matmul": lambda a, b: a @ b,
    "copy": lambda x: structure.copy(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: each.exp(x * math.log(2)),
    "log2": lambda x: each.log(x) / math.log(2),
    "log10": lambda x: each.log(x) / math.log(10),
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
}
