"""The functions that keep NumPy's signatures, and indexing by arrays, under `grad` and in a module's `forward`."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle.autodiff.numpy as np
from puzzle import modules as m
from puzzle.autodiff import AutodiffError, Function, NoGradientFuncError, grad
from puzzle.containers import Model
from puzzle.core import settings
from puzzle.cost import MSE
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.ops.algebra.expression import Expression
from puzzle.ops.algebra.statistics import Statistics
from puzzle.optimizers import SGD
from puzzle.variable import Variable
from tests.autodiff.everyday import EVERYDAY
from tests.autodiff.test_table import draw, wide
from tests.helpers import assertClose, generators, laidOut, layouts, normal

INF, STEP = numpy.inf, 1e-6


class Formula(Model):
    def __init__(self, function, W=()):
        super().__init__()
        self.function = function
        if len(W):
            self.W = Variable(to_gpu(W))

    def forward(self, inputs):
        return self.function(self, inputs)


def inForward(function, *points):
    """The module, which has run on them."""
    module = Formula(lambda _, xs: function(*xs))
    module.calcMode(points[0].dtype)
    module([to_gpu(x) for x in points])
    return module


def assertSlopeMatches(scalar, gradients, points, rng):
    """Along one random direction, which takes two evaluations however large the arrays are."""
    moves = [rng.normal(size=x.shape) for x in points]
    ahead, behind = (scalar(*(x + h * move for x, move in zip(points, moves, strict=True))) for h in (STEP, -STEP))
    slope = sum(numpy.sum(numpy.asarray(g) * move) for g, move in zip(gradients, moves, strict=True))
    assert slope == pytest.approx((float(ahead) - float(behind)) / (2 * STEP), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", EVERYDAY)
def test_values_are_numpys_and_two_orders_of_gradients_match_differences(name, rng):
    function, *shapes = EVERYDAY[name]
    points = [numpy.asarray(x) for x in draw(shapes, rng)]
    expected = numpy.asarray(function(numpy, *points))
    weights = rng.normal(size=expected.shape)

    def loss(module, *xs):
        return module.sum(module.sin(function(module, *xs) + weights))

    def slopes(*xs):
        return grad(lambda xs: loss(np, *xs))(list(xs))

    def bend(*xs):
        return sum(np.sum(np.cos(slope + 1)) for slope in slopes(*xs))

    assert_allclose(function(np, *map(wide, points)), expected, rtol=1e-11, atol=1e-13, strict=True)
    if expected.dtype.kind == "f":
        assertSlopeMatches(lambda *xs: loss(numpy, *xs), slopes(*map(wide, points)), points, rng)
        second = grad(lambda xs: bend(*xs))(list(map(wide, points)))
        assertSlopeMatches(lambda *xs: bend(*map(wide, xs)), second, points, rng)

    module = inForward(lambda *xs: function(np, *xs).astype("d") * 1, *points)
    module.backward(to_gpu(numpy.asarray(weights)))
    assert_allclose(module.data.get(), expected, rtol=1e-11, atol=1e-13)
    assertSlopeMatches(lambda *xs: numpy.sum(function(numpy, *xs) * weights), module.grad, points, rng)


@pytest.mark.slow  # It compiles a kernel for each formula.
@pytest.mark.parametrize("name", EVERYDAY)
@pytest.mark.parametrize(("dtype", "tolerance"), [(numpy.float32, 1e-4), (numpy.float16, 3e-2)])
def test_narrow_types_are_kept_and_agree_with_float64_when_fused(name, dtype, tolerance, rng):
    function, *shapes = EVERYDAY[name]
    points = [numpy.asarray(x, dtype) for x in draw(shapes, rng)]
    results = []
    for kind in dtype, numpy.float64:
        module = Formula(lambda _, xs, kind=kind: function(np, *xs).astype(kind) * 1)
        module.calcMode(kind)
        arrays = [np.array(x, kind) for x in points]
        results.append([Function(module)(arrays), *grad(Function(module))(arrays)])

    eager = function(np, *(np.array(x, dtype) for x in points))
    assert eager.dtype == dtype or eager.dtype.kind != "f" or name == "a table"
    for narrow, exact in zip(*results, strict=True):
        assert_allclose(narrow, exact, atol=tolerance * max(1, abs(exact.asnumpy()).max(initial=0)))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.linalg.norm, [3, 4], [0.6, 0.8]),
        (np.linalg.norm, [3e30, 4e30], [0.6, 0.8]),
        *[(lambda x, n=n: np.linalg.norm(x, n), [0, 0], [0, 0]) for n in (None, 1, 3, 0.5, INF)],
        (lambda x: np.linalg.norm(x, 0.5), [0, 2], [0, 1]),
        (lambda x: np.linalg.norm(x, INF), [2, -2, 1], [0.5, -0.5, 0]),
        (lambda x: np.linalg.norm([x[0], 4]), [3], [0.6]),
        (np.prod, [2, 0, 4], [0, 8, 0]),
        (np.prod, [0, 0, 4], [0, 0, 0]),
        (lambda x: grad(np.prod)(x)[0], [0, 0, 4], [0, 4, 0]),
        (np.cumprod, [2, 0, 4], [1, 10, 0]),
        (np.cumsum, [5, 6, 7], [3, 2, 1]),
        (lambda x: np.logaddexp(x, 0), [-1000, 0, 1000], [0, 0.5, 1]),
        (lambda x: np.logaddexp(x, -INF), [-INF, 0], [0.5, 1]),
        (lambda x: np.einsum("ij,jk->ik", x, x), [[1, 2], [3, 4]], [[7, 11], [9, 13]]),
        (lambda x: np.hypot(x, 0) + np.arctan2(x, 0) + np.sinc(x), [0], [0]),
        (lambda x: np.sort(x) * np.arange(3), [1, 1, 0], [1, 2, 0]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda x: np.linalg.eigh(x).eigenvalues, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (lambda x: np.linalg.svd(x, False).S[0], [[2, 0], [0, 0], [0, 0]], [[1, 0], [0, 0], [0, 0]]),
    ],
)
def test_gradients_at_zeros_ties_and_extremes(function, x, expected):
    assert_allclose(grad(function)(np.array(x, numpy.float32)), expected, atol=1e-6)


@st.composite
def indices(draw):
    """For the shape (3, 2, 3, 2), with at least one array."""
    arrays = st.sampled_from([[0, -1], [[1], [1], [0]], [1], numpy.arange(2), numpy.array(1, numpy.uint8)])
    part = st.one_of(arrays, st.integers(-2, 1), st.sampled_from([slice(None), slice(None, None, -2)]))
    parts = [draw(arrays), *draw(st.lists(part, max_size=3)), *draw(st.sets(st.sampled_from([None, ...])))]
    return tuple(draw(st.permutations(parts)))


@given(indices(), layouts, generators, st.booleans())
def test_any_index_of_a_stand_in_is_numpys(index, layout, rng, asInputs):
    x = normal(rng, 3, 2, 3, 2)
    inputs = {n: numpy.array(part) for n, part in enumerate(index) if asInputs and isinstance(part, list)}

    def function(_, arrays):
        given = dict(zip(inputs, arrays[1:], strict=True))
        return arrays[0][tuple(given.get(n, part) for n, part in enumerate(index))]

    module, expected = Formula(function), numpy.zeros_like(x)
    assert_array_equal(module([laidOut(x, layout), *map(to_gpu, inputs.values())]).get(), x[index], strict=True)
    module.backward(to_gpu(numpy.asarray(x[index])))
    numpy.add.at(expected, index, x[index])
    assertClose(module.grad[0], expected)


@given(st.lists(st.text("ijkl", max_size=3), min_size=1, max_size=3), st.data(), generators)
def test_any_einsum_is_numpys(terms, data, rng):
    sizes = dict(zip("ijkl", rng.integers(0, 4, 4).tolist(), strict=True))
    points = [rng.normal(size=[sizes[letter] for letter in term]) for term in terms]
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    subscripts = ",".join(terms) + data.draw(st.sampled_from(["", "->" + "".join(letters[1:]), "->"]))
    expected = numpy.einsum(subscripts, *points)

    assert_allclose(np.einsum(subscripts, *map(wide, points)), expected, atol=1e-12, strict=True)
    found = grad(lambda xs: np.einsum(subscripts, *xs) ** 2)(list(map(wide, points)))
    assertSlopeMatches(lambda *xs: numpy.sum(numpy.einsum(subscripts, *xs) ** 2), found, points, rng)


def test_einsum_is_a_matrix_product(monkeypatch):
    x = np.ones((2, 3, 4))
    monkeypatch.setattr(Statistics, "counts", None)
    np.record_op_stat()
    np.einsum("bqd,bkd->bqk", x, x)

    assert {name for name, _ in Statistics.counts} - {"transpose", "reshape"} == {"matmul"}


def scored(module, pair):
    x, ids = pair
    scores = np.cumsum(np.einsum("ni,ij->nj", x, module.W), axis=1)
    chosen = scores[np.arange(len(x)), ids] + scores[numpy.arange(len(x)), module.rng.integers(0, 3, len(x))]
    chosen = chosen + np.linalg.slogdet(module.W @ module.W.T + numpy.eye(2)).logabsdet
    return np.stack([chosen, np.linalg.norm(np.sort(np.tril(scores), 1)[:, 1:], axis=1)], 1)


def test_replayed_steps_follow_new_indices_and_check_them(rng, monkeypatch, useGpu):
    x, ids, target, W = normal(rng, 32, 2), rng.integers(0, 3, 32), normal(rng, 32, 2), normal(rng, 2, 3)
    results, runs, forward = [], [], Expression.forward
    monkeypatch.setattr(Expression, "forward", lambda *args: runs.append(args) or forward(*args))
    for replay in False, True:
        monkeypatch.setattr(settings, "replay", replay)
        net, optimizer = Formula(scored, W=W), SGD(0.05)
        net.rng = numpy.random.default_rng(0)
        optimizer.setupOn(net)
        trainer = Trainer(net, MSE(), optimizer, batchsize=4)
        trainer.train([x, ids], target, random=False)
        results.append((net.W.get().tolist(), len(runs)))
        runs.clear()

    assert results[0][0] == results[1][0] != W.tolist()
    assert useGpu or results[1][1] <= results[0][1] / 2
    with pytest.raises(m.ModuleError, match="index 3 is out of bounds"):
        trainer.train([x, numpy.full_like(ids, 3)], target)
    assert net.W.get().tolist() == results[0][0]


@pytest.mark.parametrize("kind", [numpy.asarray, np.array, to_gpu])
def test_a_stand_in_indexes_a_table_of_any_kind(kind):
    table = kind(numpy.float32([5, 6, 7]))

    assert Formula(lambda _, ids: table[ids] * (ids + 1))(numpy.array([2, 0])).get().tolist() == [21, 5]


def test_a_net_with_indices_among_its_inputs_has_shapes_without_running(rng):
    net = Formula(lambda _, pair: pair[0][np.arange(len(pair[0])), pair[1]])

    assert net.dataShapeFrom([(5, 3), (5,)]) == (5,)
    with pytest.raises(m.ModuleError, match="indices must be integers"):
        net([normal(rng, 5, 3), numpy.zeros(5, "f")])


def test_plain_numpy_is_differentiated_in_a_forward_and_may_read_integers():
    def function(x):
        counts = np.bincount(x.argmax(1), minlength=2)
        return numpy.concatenate([numpy.cumsum(x, 1), x])[: (x > 0).sum()] * counts

    module = inForward(function, numpy.float32([[1, 2], [-1, 3]]))
    module.backward(numpy.ones((3, 2), "f"))

    assert module.grad[0].get().tolist() == [[2, 4], [2, 2]]


def test_the_ufuncs_of_plain_numpy_are_differentiated_in_a_forward_or_refused():
    kept = []

    def function(x):
        kept.append(x)
        return numpy.ones(2) * numpy.square(x) * (numpy.array([True, False]) | (x > 5)) + to_gpu(numpy.ones(2, "f")) * x

    module = inForward(function, numpy.float32([3, 4]))
    module.backward(numpy.ones(2, "f"))

    assert module.grad[0].get().tolist() == [7, 1]
    assert numpy.square(kept[0]).tolist() == [9, 16]
    for loser in numpy.spacing, numpy.add.reduce, numpy.zeros(2).__iadd__:
        with pytest.raises(m.ModuleError, match="gradient would be lost"):
            inForward(loser, numpy.float32([3, 4]))


def test_numpy_keeps_what_has_no_gradient_and_the_options_that_we_lack():
    x = np.array([[3.0, 1.0, 2.0]])

    assert type(np.prod(x.shape)) is numpy.int64
    assert type(np.linalg.inv(numpy.eye(2))) is numpy.ndarray
    assert np.sort(["b", "a"]).tolist() == ["a", "b"]
    assert np.kron(x, 1j).dtype.kind == "c"
    assert np.pad(x[0], 1, "maximum").tolist() == [3, 3, 1, 2, 3]
    assert np.linalg.svd(x).Vh.shape == (3, 3)
    with pytest.raises(NoGradientFuncError, match="svd with full_matrices=True"):
        grad(lambda x: np.linalg.svd(x).S)(x)
    for matrix in x, np.zeros((2, 2)):
        with pytest.raises(numpy.linalg.LinAlgError):
            np.linalg.inv(matrix)


@pytest.mark.parametrize("function", [np.flip, np.real, lambda x: np.tile(x, 1), lambda x: np.full((2, 2), x)])
def test_a_result_may_be_written_to(function):
    x = np.ones(2)
    function(x)[...] = 0

    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.einsum("ij,jk", x, x), "the axes named 'j' differ in size"),
        (lambda x: np.einsum("ijk", x), "one letter for each axis"),
        (lambda x: np.einsum("ij->k", x), "among the operands'"),
        (lambda x: np.einsum("ij,j", x), "it names 2 operands"),
        (lambda x: np.split(x, 2, 1), "axis 1 does not divide into 2 equal sections"),
        (lambda x: np.pad(x, -1), "from 0 up, got -1"),
        (lambda x: np.take(x, 6), "index 6 is out of bounds"),
        (lambda x: np.take_along_axis(x, x.argmax(1), 1), "the same number of axes"),
        (lambda x: np.tensordot(x, x, 1), "differ in size"),
        (lambda x: np.linalg.norm(x, 3), "matrices have no norm of order 3"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(AutodiffError, match=message):
        function(np.ones((2, 3)))
