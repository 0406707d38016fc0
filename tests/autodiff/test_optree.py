"""Lazy trees and their gradients."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.autodiff import AutodiffError
from puzzle.autodiff.numpy import record_op_stat
from puzzle.autodiff.optree import Autodiff, Backend
from puzzle.ops.algebra.statistics import Statistics
from tests.helpers import assertClose, numericGradient


@pytest.fixture
def be():
    return Backend()


class OnHost:
    """The back end's operations in NumPy."""

    sig, sig2 = (staticmethod(lambda x, base=base: 1 / (1 + base**-x)) for base in (np.e, 2))
    tanh2 = staticmethod(lambda x: (4**x - 1) / (4**x + 1))
    sgn, finite = staticmethod(np.sign), staticmethod(np.isfinite)

    def __getattr__(self, name):
        reduces = name in ("sum", "max", "min", "mean", "var", "std", "argmax", "argmin")
        return lambda *args, **options: getattr(np, name)(*args, **options, **{"keepdims": True} if reduces else {})


EXPRESSIONS = [
    lambda be, a, b, c: (a * b - c) / (2 + b) ** 1.5 + 3 / a - (1 - -a) ** c,
    lambda be, a, b, c: be.dot(a.T, a * b) + be.dot(c.T, c),
    lambda be, a, b, c: be.absolute(a - 1) * be.sqrt(b) + be.square(c) * be.reciprocal(a),
    lambda be, a, b, c: be.exp(a) * be.exp2(b) + be.log(c) * be.log2(a),
    lambda be, a, b, c: be.sig(a) * be.sig2(b) + be.tanh(c) * be.tanh2(a),
    lambda be, a, b, c: be.maximum(a, b) * be.minimum(a, c) + be.clip(a, 0.8, b + 0.5),
    lambda be, a, b, c: be.sum(a * b, axis=0) * be.max(a, axis=1) + be.min(a * c) * be.mean(a, axis=1),
    lambda be, a, b, c: (a - be.mean(a, axis=0)) / be.std(a, axis=0) * c + be.var(a * b),
    lambda be, a, b, c: a * (a > b) + (a <= c) * b + (a == a) * c + (c >= b) + (b < 1) + be.sgn(a - 1) * be.finite(b),
    lambda be, a, b, c: be.argmax(a, axis=0) * b + be.argmin(a, axis=1) * c,
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_are_numpys_and_gradients_match_finite_differences(expression, be, rng):
    values = [rng.uniform(0.5, 1.5, shape).astype("f").astype(float) for shape in ((3, 4), (1, 4), (3, 1))]
    tensors = [be.array(x, dtype=np.float32, name="x") for x in values]
    tree = expression(be, *tensors)
    out, weights = be.empty(tree.shape), rng.normal(size=tree.shape)
    out[:] = tree
    assertClose(out.get(), expression(OnHost(), *values))

    found = Autodiff(tree, be, next_error=be.array(weights)).get_grad_asnumpyarray(tensors)
    for n, gradient in enumerate(found):
        expected = numericGradient(
            lambda x, n=n: np.sum(weights * expression(OnHost(), *values[:n], x, *values[n + 1 :])), values[n]
        )
        assert gradient.shape == expected.shape
        assert_allclose(gradient, expected, rtol=0, atol=2e-5 * max(1, abs(expected).max()))


def test_a_polynomial_in_every_form_of_result(be):
    a, b, c, d, unused = tensors = [be.array(np.full((3, 3), x)) for x in (1, 2, 3, 5, 7)]
    tree = a * a - b * a + a * c - c * b * a + d * d * d
    autodiff, buffers = Autodiff(tree, be), [be.empty((3, 3)) for _ in tensors]
    autodiff.back_prop_grad(tensors, buffers)

    assert_array_equal(tree.asnumpyarray(), np.full((3, 3), 121))
    for results in (autodiff.get_grad_op_tree(tensors), autodiff.get_grad_tensor(tensors), buffers):
        assert_array_equal([x.asnumpyarray() for x in results], [np.full((3, 3), x) for x in (-3, -4, -1, 75, 0)])
    assert not autodiff.get_grad_asnumpyarray([unused])[0].any()


def test_a_tree_has_the_values_of_the_moment_and_may_overwrite_its_own(be):
    x = be.array([[1, 2], [3, 4]])
    tree = x.T * x
    (slope,) = Autodiff(tree, be).get_grad_op_tree([x])
    x[:] += 1
    be.add(tree, 1, out=x)

    assert x.get().tolist() == [[5, 13], [13, 26]]
    assert slope.asnumpyarray().tolist() == [[10, 26], [26, 52]]
    assert Autodiff(slope, be).get_grad_asnumpyarray([x])[0].tolist() == [[2, 2], [2, 2]]


def test_a_gradient_may_take_the_place_of_next_error(be):
    a, b, error, other = (be.array([[x]]) for x in (2, 3, 5, 0))
    Autodiff(a * b, be, error).back_prop_grad([a, b], [error, other])

    assert (error.get(), other.get()) == (15, 10)


def test_each_elementwise_stretch_is_one_kernel(be, monkeypatch):
    monkeypatch.setattr(Statistics, "counts", None)
    x, row, out = be.ones((3, 4)), be.ones((1, 4)), be.empty((3, 4))
    shared = be.tanh(x * 2) + row
    record_op_stat()
    out[:] = be.sig(shared * shared - x**2) * (x > 0) / be.sum(be.exp(x) + 1, axis=0)

    assert {name: count for (name, _), count in Statistics.counts.items()} == {"fused": 2, "sum": 1}
    assert_allclose(out.get(), 1 / (1 + np.exp(1 - (np.tanh(2) + 1) ** 2)) / (3 * np.e + 3), rtol=1e-5)


def test_a_long_tree_needs_no_recursion_and_nothing_is_kept(be):
    x = tree = be.ones((1, 1))
    for _ in range(1500):
        tree = tree + x
    autodiff = Autodiff(tree, be)
    assert (tree.asnumpyarray(), autodiff.get_grad_asnumpyarray([x])) == (1501, [1501])

    held = weakref.ref(x._node.value)
    del x, tree, autodiff
    gc.collect()
    assert held() is None


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda be, x: x + be.ones((3, 2)), r"add cannot take \(2, 2\) and \(3, 2\)"),
        (lambda be, x: be.dot(x, be.ones((3, 2))), "as many columns"),
        (lambda be, x: be.ones((1, 2)).set(x * 2), r"does not broadcast to \(1, 2\)"),
        (lambda be, x: x[[0, 1]], "integers and slices, got list"),
        (lambda be, x: x[None], "integers and slices, got NoneType"),
        (lambda be, x: (x + 1)[0], "only a tensor can be sliced"),
        (lambda be, x: x.reshape(3, -1), "does not divide"),
        (lambda be, x: x[0].set(x), r"does not broadcast to \(1, 2\)"),
        (lambda be, x: Autodiff(x[0] * 2, be).back_prop_grad([x], [x]), "over a tensor of the tree"),
        (lambda be, x: x * np.ones((2, 2)), "be.array"),
        (lambda be, x: bool(x > 0), "no truth value"),
        (lambda be, x: Autodiff(x, be, be.ones((2, 1))), r"next_error of shape \(2, 2\), got \(2, 1\)"),
        (lambda be, x: Autodiff(x * x, be).back_prop_grad([x], [x]), "over a tensor of the tree"),
    ],
)
def test_misuse_is_named(misuse, message, be):
    with pytest.raises(AutodiffError, match=message):
        misuse(be, be.ones((2, 2)))
