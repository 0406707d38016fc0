"""Every row of the op table, and every function made of them, against NumPy and finite differences."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices, mutually_broadcastable_shapes
from numpy.testing import assert_allclose

import puzzle.autodiff.numpy as np
from puzzle.autodiff import Array, grad
from puzzle.autodiff.array import call
from puzzle.gpuarray import to_gpu
from puzzle.kernels.conv import convolutionOf
from puzzle.kernels.window import Window
from puzzle.ops.algebra import images
from puzzle.ops.algebra.graph import TABLE, Node, constant, leaf
from puzzle.ops.algebra.program import Program
from puzzle.ops.algebra.reverse import gradients
from puzzle.ops.algebra.statistics import Statistics
from tests.autodiff.everyday import EVERYDAY
from tests.helpers import assertClose, generators, laidOut, layouts, numericGradient

CONV, POOL = convolutionOf(2, (2, 3), (2, 1), (1, 0), (1, 1), 1), Window((2, 2), (1, 2))
UNARY = [
    "negative",
    "abs",
    "absolute",
    "square",
    "exp",
    "expm1",
    "exp2",
    "sin",
    "cos",
    "tanh",
    "sign",
    "rint",
    "round",
    "ceil",
    "floor",
    "copy",
    "ravel",
    "squeeze",
]
UNARY += ["reciprocal", "around", "logical_not", "isfinite", "array", "asarray"]
POSITIVE = ["sqrt", "log", "log1p", "log2", "log10"]
BINARY = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "true_divide",
    "floor_divide",
    "mod",
    "remainder",
    "maximum",
    "minimum",
    "less",
    "less_equal",
]
BINARY += ["greater", "greater_equal", "equal", "not_equal", "logical_and", "logical_or", "outer", "append"]
REDUCTIONS = ["sum", "mean", "var", "std", "max", "min", "amax", "amin", "argmax", "argmin"]


def softmax(x, axis=-1):
    return numpy.exp(x) / numpy.exp(x).sum(axis, keepdims=True)


class Reference:
    """NumPy, with what it lacks."""

    softmax = staticmethod(softmax)
    sigmoid = staticmethod(lambda x: (1 + numpy.tanh(x / 2)) / 2)
    relu = staticmethod(lambda x: x.clip(0))
    logsumexp = staticmethod(numpy.logaddexp.reduce)

    def __getattr__(self, name):
        return getattr(numpy, name)


def named(name, *args, **kwargs):
    return lambda m, *xs: getattr(m, name)(*xs, *args, **kwargs)


# Each is a function of (the module, *arrays), and the arrays' shapes.
CASES = {
    **{name: (named(name), (2, 1, 3)) for name in [*UNARY, "sigmoid", "relu", "softmax"]},
    **{name: (lambda m, x, name=name: getattr(m, name)(x * x), (2, 3)) for name in POSITIVE},
    **{name: (named(name), (2, 1, 3), (4, 1)) for name in BINARY},
    **{name: (named(name), (2, 3, 2)) for name in REDUCTIONS},
    **{f"{name} along": (named(name, -2, keepdims=True), (2, 3, 2)) for name in REDUCTIONS},
    **{f"power {n}": (lambda m, x, n=n: (abs(x) + 0.5) ** n, (3,)) for n in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.7)},
    "power": (lambda m, a, b: m.power(abs(a), b) + 2**b + b**3, (2, 1), (3,)),
    "pow": (lambda m, a, b: m.pow(abs(a), b), (2,), (2,)),
    "numbers": (lambda m, x: (1 - x) * (2 / x) + 3 % x + x // 0.7 + (+x @ numpy.ones(3)), (3,)),
    "var unbiased": (named("var", (0, 2), ddof=1), (2, 3, 2)),
    "logsumexp": (named("logsumexp", axis=1), (2, 3, 2)),
    "where": (lambda m, a, b: m.where((a > 0) | ~(b < 1) & (a != b), a, b), (2, 1), (3,)),
    "clip": (lambda m, x, top: m.clip(x, -0.6, abs(top)), (3, 4), (4,)),
    "astype": (lambda m, x: (x > 0).astype(x.dtype) * x.astype(numpy.float64), (3,)),
    "reshape": (named("reshape", (3, -1)), (2, 3, 2)),
    "transpose": (lambda m, x: m.transpose(x, (1, 2, 0)).T.transpose(1, 0, 2).flatten(), (2, 3, 4)),
    "swapaxes": (named("swapaxes", 0, -1), (2, 3, 4)),
    "expand_dims": (named("expand_dims", (0, -1)), (2, 3)),
    "broadcast_to": (named("broadcast_to", (2, 3, 4)), (3, 1)),
    "slices": (lambda m, x: x[1:, None, ::-2] * x[0, 1], (3, 5)),
    "repeated indices": (lambda m, x: x[[0, 2, 0], :, [[1], [-1]]], (3, 2, 2)),
    "mask": (lambda m, x: x[numpy.eye(3, dtype=bool)], (3, 3, 2)),
    "concatenate": (lambda m, a, b: m.concatenate([a, b, a], axis=-1), (2, 3), (2, 1)),
    "stack": (lambda m, a, b: m.stack([a, b], 1) * m.array([a[0], b[1]]), (2, 3), (2, 3)),
    "vstack": (lambda m, a, b: m.vstack([a, b]), (3,), (2, 3)),
    "hstack": (lambda m, a, b: m.hstack([a, b]), (2, 1), (2, 3)),
    **{
        f"{name} {a} {b}": (named(name), a, b)
        for name in ("matmul", "dot")
        for a, b in [((2, 3), (3, 4)), ((3,), (3,)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,)), ((2, 1, 2, 3), (2, 3, 1))]
    },
}
OURS_ALONE = {
    "erf": (lambda m, x: call(TABLE["erf"], x), (2, 3)),
    "conv": (lambda m, x, w: call(images.convolve, x, w, conv=CONV), (2, 2, 3, 4), (3, 2, 2, 3)),
    "pool": (
        lambda m, x: call(lambda x: images.atWinners(x, images.poolWinners(x, window=POOL), window=POOL), x),
        (1, 2, 3, 4),
    ),
}
EVERYTHING = CASES | OURS_ALONE
NO_TRUE_DERIVATIVE = {"stop_gradient", "softmax_output"}  # test_grad.py has their rules.


def draw(shapes, rng):
    return [rng.choice([-1, 1], shape) * rng.uniform(0.3, 1.4, shape) for shape in shapes]


def wide(values):
    return np.array(values, numpy.float64)


def assertGradientsMatch(scalar, points):
    """`scalar` takes our arrays."""
    found = grad(scalar, range(len(points)))(*map(wide, points))
    for n, gradient in enumerate(found if len(points) > 1 else [found]):
        expected = numericGradient(
            lambda x, n=n: float(scalar(*map(wide, [*points[:n], x, *points[n + 1 :]]))), points[n]
        )
        assert (gradient.shape, gradient.dtype) == (points[n].shape, numpy.float64)
        assert_allclose(gradient.asnumpy(), expected, rtol=0, atol=1e-6 * max(1, abs(expected).max(initial=0)))


def scalarOf(function):
    """Not linear, so that a second order passes through the gradient of every result."""

    def scalar(*xs):
        y = function(np, *xs).astype(numpy.float64)
        return np.sum(np.sin(y + numpy.arange(y.size).reshape(y.shape)))

    return scalar


def slopeOf(scalar, count):
    return lambda *xs: sum(np.sum(np.cos(grad(scalar, n)(*xs) + 1)) for n in range(count))


@pytest.mark.parametrize("name", CASES)
def test_values_are_numpys(name, rng):
    function, *shapes = CASES[name]
    points = draw(shapes, rng)
    expected = function(Reference(), *points)

    for dtype, tolerance in ((numpy.float64, 1e-12), (numpy.float32, 1e-5)):
        result = function(np, *(np.array(x, dtype) for x in points))
        assert result.dtype == (dtype if expected.dtype.kind == "f" and name != "astype" else expected.dtype)
        assertClose(result.asnumpy().astype(float), expected.astype(float), tolerance)


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_match_finite_differences(name, order, rng):
    function, *shapes = EVERYTHING[name]
    scalar = scalarOf(function)

    assertGradientsMatch(scalar if order == 1 else slopeOf(scalar, len(shapes)), draw(shapes, rng))


def test_no_row_and_no_function_skips_these_tests(monkeypatch, rng):
    monkeypatch.setattr(Statistics, "counts", None)
    np.record_op_stat()
    for function, *shapes in (EVERYTHING | EVERYDAY).values():
        grad(scalarOf(function), range(len(shapes)))(*draw(shapes, rng))

    assert TABLE.keys() - {name for name, _ in Statistics.counts} == {"softmax_output"}
    assert set(np.DIFFERENTIABLE) - {name.split()[0] for name in CASES | EVERYDAY} == NO_TRUE_DERIVATIVE


@given(mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=3), generators)
def test_any_broadcast_is_undone(shapes, rng):
    assertGradientsMatch(scalarOf(lambda m, a, b, c: m.where(c > 0, a * b, c) / b), draw(shapes.input_shapes, rng))


@given(basic_indices((3, 2, 4), allow_newaxis=True), layouts, generators)
def test_any_slice_of_any_layout(index, layout, rng):
    (x,) = draw([(3, 2, 4)], rng)
    expected = numpy.zeros_like(x)
    expected[index] = 2 * x[index]

    assert_allclose(grad(lambda x: x[index] ** 2)(laidOut(x, layout)).asnumpy(), expected)


FUSABLE = [name for name, op in TABLE.items() if op.formula and name != "astype"]


@pytest.mark.parametrize("dtype", [numpy.float32, numpy.float16])
def test_fused_kernels_and_their_gradients_agree_with_numpy(dtype, rng):
    """Large arrays take each row's kernel, and a lazy graph fuses them."""
    points = [to_gpu(x.astype(dtype)) for x in numpy.abs(draw([(1 << 18,)] * 3, rng))]

    def everything(nodes):
        arities = {name: getattr(TABLE[name].kernel, "nin", 3 if name == "where" else 1) for name in FUSABLE}
        result = sum(TABLE[name](*nodes[:arity]) * nodes[2] / 10 for name, arity in arities.items())
        return [result, *gradients([result], [constant(1.0, result)], nodes)]

    expected = Program(everything([leaf(x.astype(numpy.float64), lazy=True) for x in points])).run()
    fused = Program(everything([leaf(x, lazy=True) for x in points])).run()
    eager = everything([leaf(x) for x in points])[0]

    assert isinstance(eager, Node)
    for actual, wanted in zip([*fused, eager.value], [*expected, expected[0]], strict=True):
        assert actual.dtype == dtype
        assertClose(actual, wanted, 1e-5 if dtype == numpy.float32 else 1e-2)


@given(st.sampled_from("?bBiqefd"), st.sampled_from([2, 2.0, True, numpy.float64(2), numpy.full(2, 2.0)]))
def test_python_and_host_operands_never_widen_floats(code, other):
    x = np.array(numpy.ones(2), code)
    isFloat = numpy.asarray(other).dtype.kind == "f"
    expected = x.dtype if x.dtype.kind == "f" else numpy.float32 if isFloat else (numpy.ones(2, code) * other).dtype

    assert (x * other).dtype == (other * x).dtype == expected
    assert isinstance(other * x, Array)
    assert (x / other).dtype == (x.dtype if x.dtype.kind == "f" else numpy.float32)
