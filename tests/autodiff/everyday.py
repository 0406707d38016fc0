"""A case for each function that keeps NumPy's own signature: a function of (the module, *arrays), and their shapes."""

import numpy

INF = numpy.inf


def function(m, name):
    return getattr(m.linalg if "." in name else m, name.removeprefix("linalg."))


def joined(m, parts):
    """Several results as one. The sizes are part of it, so a wrong cut shows."""
    if not isinstance(parts, list | tuple):
        return parts
    return m.concatenate([m.ravel(part) * (0.5 + (part.size + part.ndim) / 50) for part in parts])


def plain(name, *args, **kwargs):
    return lambda m, *xs: joined(m, function(m, name)(*xs, *args, **kwargs))


def of(name, prepare, *args, **kwargs):
    return lambda m, x, *others: plain(name, *args, **kwargs)(m, prepare(x), *others)


def regular(x):
    return x + 4 * numpy.eye(x.shape[-1])


def positiveDefinite(x):
    return regular(x @ x.mT)


def einsum(subscripts):
    return lambda m, *xs: m.einsum(subscripts, *xs)


def squares(name, *args, **kwargs):
    """The signs of the vectors are arbitrary."""
    return lambda m, x: plain(name, *args, **kwargs)(m, x) ** 2


def withGaps(m, x):
    return m.where(numpy.eye(*x.shape, dtype=bool), numpy.nan, x)


UNARY = "tan arctan atan sinh cosh arcsinh asinh cbrt sinc fabs deg2rad radians rad2deg degrees positive real conj"
UNARY += " conjugate real_if_close isnan isinf zeros_like ones_like flip flipud fliplr rot90 matrix_transpose tril triu"
UNARY += " sort argsort cumsum cumprod prod median average ptp count_nonzero any all diff gradient trace diag diagonal"
UNARY += " atleast_1d atleast_2d atleast_3d unstack linalg.norm linalg.pinv linalg.svdvals linalg.vector_norm"
UNARY += " trunc cov corrcoef"
BINARY = "arctan2 atan2 hypot logaddexp logaddexp2 logical_xor kron inner vecdot cross linalg.cross"
BINARY += " linalg.vecdot isclose broadcast_arrays meshgrid"
MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
SQUARE = ["linalg.inv", "linalg.det", "linalg.slogdet"]

EVERYDAY = {
    **{name: (plain(name), (2, 3)) for name in UNARY.split()},
    **{name: (plain(name), (2, 1, 3), (2, 3)) for name in BINARY.split()},
    **{name: (of(name, lambda x: x / 2), (3,)) for name in ("arcsin", "asin", "arccos", "acos", "arctanh", "atanh")},
    **{name: (of(name, lambda x: x * x + 1.5), (3,)) for name in ("arccosh", "acosh")},
    "sinc near zero": (of("sinc", lambda x: x / 15), (4,)),
    **{name: (lambda m, a, b, n=name: plain(n)(m, withGaps(m, a), b), (2, 3), (3,)) for name in ("fmax", "fmin")},
    **{name: (lambda m, x, n=name: plain(n, axis=1)(m, withGaps(m, x)), (2, 3)) for name in ("nansum", "nanmean")},
    "nan_to_num": (lambda m, x: m.nan_to_num(m.where(x > 1, -INF, withGaps(m, x)), nan=2, neginf=-3), (2, 3)),
    # Picking and sorting.
    "take": (plain("take", [[2, -1], [0, 2]], 1), (2, 3, 2)),
    "take flat": (lambda m, x: x.take([5, 0]) + x.take(1), (2, 3)),
    "take_along_axis": (lambda m, a, b: m.take_along_axis(a, b.argsort(1)[:, :2], 1), (2, 3, 2), (1, 3, 2)),
    "sort along": (plain("sort", 0), (3, 2)),
    "sort flat": (plain("sort", None), (3, 2)),
    "partition": (lambda m, x: m.partition(x, 1)[:, 1], (2, 4)),
    "argpartition": (lambda m, x: m.argpartition(x, -2, axis=0)[-2], (4, 2)),
    "rows and labels": (lambda m, x: x[m.arange(len(x)), x.argmin(axis=1)], (3, 4)),
    "rows and the best": (lambda m, x: x[numpy.arange(3)[:, None], m.argsort(-x)[:, :2]], (3, 4)),
    "a table": (lambda m, x: m.eye(4)[x.argmax(1)] * x, (3, 4)),
    "a mask": (lambda m, x: x[(x > 0) ^ (abs(x) > 1)], (3, 4)),
    "a mask of rows": (lambda m, x: x[(x > 0).all(1) | ~(x < -1).any(1), 1:], (4, 2)),
    "unpacking": (lambda m, x: sum(a * b for a, b in x), (3, 2, 2)),
    "select": (lambda m, a, b: m.select([a > 0, b > 0], [a, a * b], 0.5), (2, 3), (3,)),
    # Arranging.
    "concat": (lambda m, a, b: m.concat([a, b], axis=1), (2, 3), (2, 1)),
    "block": (lambda m, a, b: m.block([[a, a * a], [b, 1.0]]), (2, 2), (3,)),
    "rows by r_": (lambda m, a, b: joined(m, [m.r_[a, a * b], m.r_[b, 0.5, 1:3]]), (2, 3), (3,)),
    "columns by c_": (lambda m, a, b: m.c_[a, b], (2, 3), (2,)),
    "permute_dims": (plain("permute_dims", (1, 2, 0)), (2, 3, 2)),
    "astype function": (lambda m, x: m.astype(x > 0, x.dtype) * m.astype(x, x.dtype), (3,)),
    "meshgrid by rows": (plain("meshgrid", indexing="ij"), (2,), (3,), (2,)),
    "moveaxis": (plain("moveaxis", (0, 1), (-1, 0)), (2, 3, 1)),
    "rollaxis": (plain("rollaxis", 0, 2), (2, 3, 2)),
    "rot90 back": (plain("rot90", -1, (2, 0)), (2, 3, 2)),
    "roll": (plain("roll", (1, -7), (0, 1)), (2, 3)),
    "roll flat": (plain("roll", 2), (2, 3)),
    "split": (plain("split", 2, -1), (2, 4)),
    "split at": (plain("split", numpy.array([1, 3, 9])), (4, 2)),
    "array_split": (plain("array_split", 3), (5,)),
    **{name: (plain(name, [1]), (2, 3, 2)) for name in ("vsplit", "hsplit", "dsplit")},
    **{name: (lambda m, a, b, n=name: function(m, n)([a, b]), (3,), (3,)) for name in ("dstack", "column_stack")},
    "tile": (plain("tile", (2, 1, 3)), (2, 2)),
    "repeat": (lambda m, x: x.repeat(2, axis=1), (2, 3)),
    "repeat unevenly": (plain("repeat", [2, 0, 1], 1), (2, 3)),
    **{f"pad {mode}": (plain("pad", [[1, 0], [2, 1]], mode), (2, 3)) for mode in MODES},
    **{f"pad far {mode}": (plain("pad", (7, 5), mode=mode), (3,)) for mode in MODES[1:]},
    "pad values": (plain("pad", 1, constant_values=((1, 2), (3, 4))), (2, 2)),
    "tril above": (plain("tril", 1), (2, 2, 3)),
    "triu of a vector": (plain("triu", k=-1), (3,)),
    "diag of a vector": (plain("diag", -2), (3,)),
    "diagonal above": (lambda m, x: x.diagonal(1, 2, 0), (3, 2, 2)),
    "full": (lambda m, x: m.full((2, 3), x), (3,)),
    "full_like": (lambda m, x: m.full_like(x, x[0]) * m.full_like(x, 0.5), (3,)),
    "linspace": (plain("linspace", 4), (2,), ()),
    # Reductions.
    **{f"{name} along": (lambda m, x, n=name: getattr(x, n)(1), (2, 5, 2)) for name in ("cumsum", "cumprod", "prod")},
    **{f"{name} kept": (plain(name, (2, 0), keepdims=True), (2, 3, 3)) for name in ("prod", "median", "any")},
    "average weighted": (lambda m, x, w: m.average(x, 0, weights=w * w), (2, 3), (2,)),
    "diff twice": (lambda m, x, end: m.diff(x, 2, 0, prepend=0.5, append=end), (3, 2), (1, 2)),
    "gradient spaced": (plain("gradient", 0.5, axis=1), (2, 4)),
    "quantile": (plain("quantile", [0, 0.3, 1], 1, keepdims=True), (2, 5)),
    "percentile": (plain("percentile", 35), (2, 3)),
    "cov of columns": (plain("cov", rowvar=False, bias=True), (4, 2), (4,)),
    # Products.
    **{f"convolve {mode}": (plain("convolve", mode), (4,), (6,)) for mode in ("full", "same", "valid")},
    "linalg.matmul": (plain("linalg.matmul"), (2, 3), (3, 2)),
    "linalg.tensordot": (plain("linalg.tensordot", axes=1), (2, 3), (3, 2)),
    "einsum": (einsum("ij,jk->ik"), (2, 3), (3, 2)),
    "einsum heads": (einsum("bqhd, bkhd -> bhqk"), (2, 3, 2, 2), (2, 1, 2, 2)),
    "einsum three": (einsum("bi,oij,bj->bo"), (2, 3), (2, 3, 2), (2, 2)),
    "einsum implicit": (einsum("...ba,...b"), (2, 1, 3, 2), (2, 3)),
    "einsum diagonal": (einsum("iji,k->ki"), (2, 3, 2), (2,)),
    "tensordot": (plain("tensordot", ([2, 0], [0, 1])), (2, 1, 3), (3, 2, 2)),
    "vdot": (plain("vdot"), (2, 3), (3, 2)),
    # Linear algebra.
    **{name: (of(name, regular), (2, 3, 3)) for name in SQUARE},
    "linalg.solve": (of("linalg.solve", regular), (3, 3), (2, 3, 2)),
    "linalg.solve vector": (of("linalg.solve", regular), (2, 3, 3), (3,)),
    "linalg.cholesky": (of("linalg.cholesky", positiveDefinite), (2, 3, 3)),
    "linalg.cholesky upper": (of("linalg.cholesky", positiveDefinite, upper=True), (3, 3)),
    "linalg.eigh": (lambda m, x: squares("linalg.eigh")(m, x + x.mT), (2, 3, 3)),
    "linalg.eigvalsh": (of("linalg.eigvalsh", positiveDefinite, "U"), (3, 3)),
    "linalg.svd": (squares("linalg.svd"), (2, 3, 3)),
    "linalg.svd tall": (squares("linalg.svd", full_matrices=False), (4, 2)),
    "linalg.svd wide": (squares("linalg.svd", False), (2, 4)),
    "linalg.qr": (plain("linalg.qr"), (2, 4, 3)),
    "linalg.pinv tall": (plain("linalg.pinv", 1e-6), (2, 4, 2)),
    **{
        f"linalg.matrix_power {n}": (of("linalg.matrix_power", lambda x: regular(x) / 4, n), (2, 2)) for n in (0, 5, -2)
    },
    "linalg.multi_dot": (lambda m, *xs: m.linalg.multi_dot(xs), (2,), (2, 3), (3, 2)),
    **{f"linalg.norm {n}": (plain("linalg.norm", n, 1, True), (2, 3)) for n in (0, 1, 2, 3, 0.5, -1, INF, -INF)},
    **{f"linalg.norm matrix {n}": (plain("linalg.norm", n, (2, 0)), (2, 2, 3)) for n in (1, -2, 2, -INF, "nuc")},
    "linalg.matrix_norm": (plain("linalg.matrix_norm"), (2, 2, 3)),
}
