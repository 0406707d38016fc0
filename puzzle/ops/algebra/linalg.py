"""`numpy.linalg`, on matrices or stacks of them. In a rule, g is the gradient of the result y.

NumPy's LAPACK factorises them on the host, in float64. A row has one result, so factors are stacked in one array.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, Shape, upload
from puzzle.kernels.dispatch import DOUBLE
from puzzle.ops.algebra.arranging import asDiagonal, ones_like, tril
from puzzle.ops.algebra.contractions import cross, tensordot, vecdot
from puzzle.ops.algebra.elementwise import equal, isfinite, logical_and, where
from puzzle.ops.algebra.functions import Axes, _axes, _dropped, _widened, amax, amin, dot, expand_dims, reshape, total
from puzzle.ops.algebra.graph import Form, Node, Row, Rule, asFloat, define, promoted
from puzzle.ops.algebra.indexing import along, moveaxis
from puzzle.ops.algebra.mathematics import overLength
from puzzle.ops.algebra.offering import F, offered, require
from puzzle.ops.algebra.reductions import count_nonzero
from puzzle.ops.algebra.structure import _flipped as T
from puzzle.ops.algebra.structure import _kept, astype, onValues, stopGradient

SlogdetResult = namedtuple("SlogdetResult", "sign logabsdet")
EighResult = namedtuple("EighResult", "eigenvalues eigenvectors")
SVDResult = namedtuple("SVDResult", "U S Vh")
QRResult = namedtuple("QRResult", "Q R")


def _offered(function: F) -> F:
    return offered(function, f"linalg.{function.__name__}")


def _row(name: str, sizes: Callable[..., Shape], function: Callable[..., Any], *rules: Rule) -> Row:
    """`sizes` maps the last operand's numbers of rows and columns to the result's axes after those of the stack."""

    def infer(*inputs: Node, **attrs: Any) -> Form:
        if any(x.ndim < 2 for x in inputs):
            raise NotImplementedError("what is no matrix")  # NumPy then raises the LinAlgError that programs expect.
        if name not in ("svd", "qr", "pinv") and len({*inputs[0].shape[-2:], inputs[-1].shape[-2]}) > 1:
            raise NotImplementedError("a matrix that is not square, or does not fit the right side")
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in inputs))
        return stack + sizes(*inputs[-1].shape[-2:]), asFloat(promoted(*inputs))

    @np.errstate(all="ignore")
    def kernel(*arrays: GPUArray, **attrs: Any) -> GPUArray:
        result = function(*(x.get().astype(DOUBLE) for x in arrays), **attrs)
        return upload(np.asarray(result), asFloat(promoted(*(Node(x.shape, x.dtype) for x in arrays))))

    return define(name, infer, kernel, *rules)


def _same(rows: int, columns: int) -> Shape:
    return rows, columns


def _one(rows: int, columns: int) -> Shape:
    return 1, 1


def _rows(x: Node, *cuts: int) -> list[Node]:
    """The factors that are stacked in it."""
    return [along(x, -2, slice(*ends)) for ends in zip((None, *cuts), (*cuts, None), strict=True)]


def _symmetric(x: Node) -> Any:
    return (x + T(x)) / 2


def _halfLower(x: Node) -> Any:
    return (tril(x) + tril(x, -1)) / 2


def _ratio(x: Node, gaps: Node) -> Any:
    """Values may coincide or vanish as long as the vectors that this leaves undecided are not used."""
    return x / where(logical_and(equal(gaps, 0), equal(x, 0)), 1, gaps)


def _cofactorsOf(a: np.ndarray) -> Any:
    """det(a) * inv(a).T, in a form that also holds for a singular matrix."""
    isSound = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(isSound, a, 0))
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None]).prod(-2, keepdims=True)
    return np.where(isSound, np.linalg.det(u @ vh)[..., None, None] * (u * others) @ vh, np.nan)


def _byCofactors(g: Node, y: Node, a: Node) -> Any:
    return (total(g * y, (-2, -1), keepdims=True) * y - y @ T(g) @ y) / _determinant(a)


def _byCholesky(g: Node, y: Node, a: Node) -> Any:
    return _symmetric(_solution(T(y), T(_solution(T(y), _halfLower(T(y) @ g)))))


def _byPseudoinverse(g: Node, y: Node, a: Node, **cutoff: Any) -> Any:
    left, right = T(g) @ (y @ T(y)), (T(y) @ y) @ T(g)  # Each is then projected away from the range of `a`.
    return left - a @ (y @ left) + right - (right @ y) @ a - T(y) @ g @ T(y)


def _stackedEigh(a: np.ndarray, UPLO: Any) -> np.ndarray:
    values, vectors = np.linalg.eigh(a, UPLO)
    return np.concatenate([values[..., None, :], vectors], -2)


def _byEigh(g: Node, y: Node, a: Node, UPLO: str) -> Any:
    (w, v), (gw, gv) = _rows(y, 1), _rows(g, 1)
    turn = T(v) @ gv
    return _symmetric(v @ (_ratio(turn - T(turn), 2 * (w - T(w))) + asDiagonal(along(gw, -2, 0))) @ T(v))


def _stackedSvd(a: np.ndarray) -> np.ndarray:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.concatenate([s[..., None, :], u, vh.mT], -2)


def _bySvd(g: Node, y: Node, a: Node) -> Any:
    rows, columns = a.shape[-2:]
    (s, u, v), (gs, gu, gv) = _rows(y, 1, 1 + rows), _rows(g, 1, 1 + rows)
    ofU, ofV = T(u) @ gu, T(v) @ gv
    turns = _ratio((ofU - T(ofU)) * s + T(s) * (ofV - T(ofV)), (s - T(s)) * (s + T(s)))
    result = u @ (turns + asDiagonal(along(gs, -2, 0))) @ T(v)
    if rows > columns:
        return result + _ratio(gu - u @ ofU, s) @ T(v)
    return result + u @ T(_ratio(gv - v @ ofV, s)) if rows < columns else result


def _byQr(g: Node, y: Node, a: Node) -> Any:
    (q, r), (gq, gr) = _rows(y, a.shape[-2]), _rows(g, a.shape[-2])
    return T(_solution(r, T(gq + q @ (2 * _symmetric(_halfLower(r @ T(gr) - T(gq) @ q))))))


_inverse: Row = _row("inv", _same, np.linalg.inv, lambda g, y, a: -(T(y) @ g @ T(y)))
_byMatrix, _byRight = lambda g, y, a, b: -(_solution(T(a), g) @ T(y)), lambda g, y, a, b: _solution(T(a), g)
_solution: Row = _row("solve", _same, np.linalg.solve, _byMatrix, _byRight)
_cofactors: Row = _row("cofactors", _same, _cofactorsOf, _byCofactors)
_determinant: Row = _row("det", _one, lambda a: np.linalg.det(a)[..., None, None], lambda g, y, a: g * _cofactors(a))
_signAndLog = _row(
    "slogdet",
    lambda rows, columns: (2, 1),
    lambda a: np.stack(np.linalg.slogdet(a), -1)[..., None],
    lambda g, y, a: _rows(g, 1)[1] * T(_inverse(a)),
)
_cholesky = _row("cholesky", _same, np.linalg.cholesky, _byCholesky)
_pseudoinverse = _row("pinv", lambda rows, columns: (columns, rows), np.linalg.pinv, _byPseudoinverse)
_eigh = _row("eigh", lambda rows, columns: (1 + rows, columns), _stackedEigh, _byEigh)
_svd = _row("svd", lambda rows, columns: (1 + rows + columns, min(rows, columns)), _stackedSvd, _bySvd)
_qr = _row("qr", lambda rows, columns: (rows + columns, columns), lambda a: np.concatenate(np.linalg.qr(a), -2), _byQr)

# The squares are float64, in which those of float32 neither overflow nor vanish.
_length = define(
    "norm",
    lambda x, axes: (_kept(x, axes), x.dtype),
    onValues(lambda x, axes: np.sqrt(np.square(x, dtype=DOUBLE).sum(axes, keepdims=True)).astype(x.dtype)),
    lambda g, y, x, axes: g * overLength(x, y),
)

offered(lambda a: _inverse(a), "linalg.inv")
offered(lambda a: reshape(_determinant(a), a.shape[:-2]), "linalg.det")
offered(lambda x1, x2: cross(x1, x2), "linalg.cross")
offered(lambda x1, x2: x1 @ x2, "linalg.matmul")
offered(vecdot, "linalg.vecdot")
offered(tensordot, "linalg.tensordot")


@_offered
def solve(a: Node, b: Node) -> Node:
    return along(_solution(a, expand_dims(b, 1)), -1, 0) if b.ndim == 1 else _solution(a, b)


@_offered
def slogdet(a: Node) -> SlogdetResult:
    return SlogdetResult(*(reshape(x, a.shape[:-2]) for x in _rows(_signAndLog(a), 1)))


@_offered
def cholesky(a: Node, *, upper: bool = False) -> Node:
    return T(_cholesky(T(a))) if upper else _cholesky(a)


@_offered
def pinv(a: Node, rcond: float | None = None, *, rtol: float | None = None) -> Node:
    return _pseudoinverse(a, rcond=rcond) if rtol is None else _pseudoinverse(a, rtol=rtol)


@_offered
def eigh(a: Node, UPLO: str = "L") -> EighResult:
    values, vectors = _rows(_eigh(a, UPLO=UPLO), 1)
    return EighResult(along(values, -2, 0), vectors)


@_offered
def eigvalsh(a: Node, UPLO: str = "L") -> Node:
    return along(_eigh(a, UPLO=UPLO), -2, 0)


@_offered
def svdvals(x: Node) -> Node:
    return along(_svd(x), -2, 0)


@_offered
def svd(a: Node, full_matrices: bool = True, compute_uv: bool = True) -> Node | SVDResult:
    if not compute_uv:
        return svdvals(a)
    if full_matrices and len(set(a.shape[-2:])) > 1:
        raise NotImplementedError("full_matrices=True for a matrix that is not square")
    factors = _svd(a)
    s, u, v = _rows(factors, 1, 1 + a.shape[-2])
    return SVDResult(u, along(s, -2, 0), T(v))


@_offered
def qr(a: Node, mode: str = "reduced") -> QRResult:
    if mode != "reduced" or a.ndim < 2 or a.shape[-2] < a.shape[-1]:
        raise NotImplementedError("another mode than 'reduced', or more columns than rows")
    return QRResult(*_rows(_qr(a), a.shape[-2]))


@_offered
def matrix_power(a: Node, n: int) -> Node:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1] or not isinstance(n, int):
        raise NotImplementedError("such arguments")
    if n <= 1:
        return matrix_power(_inverse(a), -n) if n < 0 else a if n else asDiagonal(ones_like(along(a, -1, 0)))
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@_offered
def multi_dot(arrays: Sequence[Node]) -> Node:
    """From left to right."""
    return functools.reduce(dot, arrays)


def _extreme(x: Node, axes: Shape, sign: float) -> Node:
    """The largest or the smallest. As in PyTorch's norms, tied elements share the gradient."""
    peak = stopGradient((amax if sign > 0 else amin)(x, axes, keepdims=True))
    tied = logical_and(equal(x, peak), isfinite(peak))
    zero = overLength(total(where(tied, x - peak, 0), axes, keepdims=True), total(tied, axes, keepdims=True))
    return peak + zero  # type: ignore[no-any-return]


def _vectorNorm(x: Node, axes: Shape, order: Any) -> Any:
    require(not isinstance(order, str), "norm", f"vectors have no norm of order {order!r}", x)
    if order in (None, 2) or not x.size:
        return _length(x, axes=axes)
    if order in (0, 1):
        return (total if order else count_nonzero)(abs(x), axes, keepdims=True)
    if math.isinf(order):
        return _extreme(abs(x), axes, order)
    # Powers are taken of ratios to the element that counts most, so none overflows; and never of zero, for the slope.
    scale = stopGradient((amax if order > 0 else amin)(abs(x), axes, keepdims=True))
    isPlain = logical_and(scale > 0, isfinite(scale))
    ratios = where(isPlain, abs(x) / where(isPlain, scale, 1), 1)
    powers = where(equal(ratios, 0), 0, where(equal(ratios, 0), 1, ratios) ** order)
    return scale * where(isPlain, total(powers, axes, keepdims=True) ** (1 / order), 1)


def _matrixNorm(x: Node, axes: Shape, order: Any) -> Node:
    if order in (None, "fro", "f"):
        return _length(x, axes=axes)
    if order in (2, -2, "nuc"):
        values = svdvals(moveaxis(x, axes, (-2, -1)))
        return reshape(total(values, -1) if order == "nuc" else _extreme(values, (-1,), order), _kept(x, axes))
    require(order in (1, -1, math.inf, -math.inf), "norm", f"matrices have no norm of order {order!r}", x)
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _extreme(total(abs(x), summed, keepdims=True), (compared,), order)


def _normed(method: Callable[..., Node], x: Node, axis: Axes, order: Any, keepdims: bool) -> Node:
    axes = _axes(x, axis)
    return astype(_dropped(method(_widened(x), axes, order), axes, keepdims), dtype=asFloat(x.dtype))


@_offered
def norm(x: Node, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Node:
    """Its gradient at zero is zero."""
    count = len(_axes(x, axis))
    require(count in (1, 2) or (ord is None and axis is None), "norm", "it is taken over one axis or two", x)
    return _normed(_matrixNorm if count == 2 else _vectorNorm, x, axis, ord, keepdims)


@_offered
def vector_norm(x: Node, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Node:
    return _normed(_vectorNorm, x, axis, ord, keepdims)


@_offered
def matrix_norm(x: Node, *, keepdims: bool = False, ord: Any = "fro") -> Node:
    return _normed(_matrixNorm, x, (-2, -1), ord, keepdims)
