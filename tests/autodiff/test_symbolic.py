"""Graphs, their executor and optimizers, and the operations with an output argument."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle.autodiff.symbolic as ad
from puzzle import modules as m
from puzzle.autodiff import AutodiffError, NoGradientFuncError, grad
from puzzle.autodiff.symbolic import gpu_op, ndarray
from puzzle.gpuarray import memoryPool
from tests.helpers import assertClose, chain, normal, numericGradient

ROWS, GRID = [[1, 2, 3], [4, 5, 6]], np.zeros((3, 3))
LOGITS, TARGETS = [[0.8, 0.01, 0.5]] * 2, [[1.0, 1, 0]] * 2


def evaluate(function, values, useGpu=False):
    """The value, and its gradient for each input."""
    nodes = [ad.Variable(f"x{n}") for n in range(len(values))]
    y = function(*nodes)
    assert isinstance(y, ad.Node)
    executor = ad.Executor([y, *ad.gradients(y, nodes)], useGpu)
    return executor.run(
        feed_shapes=dict(zip(nodes, map(np.array, values), strict=True)), convert_to_numpy_ret_vals=True
    )


@pytest.mark.parametrize(
    ("function", "values", "expected", "tolerance"),
    [
        (ad.nn.relu, [[[-1, 2, 3], [1, -2, 0]]], [[[0, 2, 3], [1, 0, 0]], [[0, 1, 1], [1, 0, 0]]], 0),
        (
            ad.matmul,
            [[[1, 2], [3, 4], [5, 6]], [[7, 8, 9], [10, 11, 12]]],
            [[[27, 30, 33], [61, 68, 75], [95, 106, 117]], [[24, 33]] * 3, [[9] * 3, [12] * 3]],
            0,
        ),
        (ad.reduce_sum, [ROWS], [[5, 7, 9], np.ones((2, 3))], 0),
        (ad.broadcast_to, [ROWS[:1], GRID], [ROWS[:1] * 3, [[3, 3, 3]], GRID], 0),
        (lambda x, y: x / y + x / 2.0 + 4, [[2.0], [3.0]], [[17 / 3], [5 / 6], [-2 / 9]], 1e-6),
        (ad.nn.sigmoid, [[-100, 0, 100]], [[0, 0.5, 1], [0, 0.25, 0]], 1e-30),
        (
            ad.nn.softmax_cross_entropy_with_logits,
            [LOGITS, TARGETS],
            [[2.362057], [[-0.044349, -0.293205, 0.337554]] * 2, [[0.393014, 0.788014, 0.543014]] * 2],
            1e-6,
        ),
        (lambda x: (x > 1) - (x > 2), [[2.0, 3.0]], [[1, 0], [0, 0]], 0),
        (lambda x, unrelated: (1 - x) + 8 / x, [[2.0], GRID], [[3], [-3], GRID], 0),
    ],
)
def test_known_values(function, values, expected, tolerance, useGpu):
    for actual, wanted in zip(evaluate(function, values, useGpu), expected, strict=True):
        assert actual.shape == np.shape(wanted)
        assert_allclose(actual, wanted, rtol=0, atol=tolerance)


class Cube(ad.Op):
    def compute(self, node, input_vals, output_val, use_numpy=True):
        output_val[:] = input_vals[0] ** 3

    def gradient(self, node, output_grad):
        return [output_grad * 3 * node / node.inputs[0]]

    def infer_shape(self, node, input_shapes):
        return input_shapes[0]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: ad.matmul(a, b, True, False), [(3, 2), (3, 4)]),
        (lambda a, b: ad.matmul(a, b, trans_B=True), [(2, 3), (4, 3)]),
        (lambda a, b: ad.matmul(a, b, True, True), [(3, 2), (4, 3)]),
        (lambda x, w: ad.nn.softmax(ad.reshape(x, (2, -1))) * w, [(6,), (3,)]),
        (lambda *inputs: ad.nn.maxPool(ad.nn.conv2d(*inputs, (1, 2), (1, 1))), [(2, 2, 4, 6), (3, 2, 3, 2), (3,)]),
        (lambda x: Cube()(Cube()(x) + 3), [(3,)]),
        (lambda x: ad.gradients(ad.tanh(x * x), [x])[0] * ad.gradients(Cube()(x), [x])[0], [(3,)]),
    ],
)
def test_gradients_match_finite_differences(function, shapes, rng):
    values = [rng.normal(size=shape) / 2 for shape in shapes]
    nodes = [ad.Variable() for _ in shapes]
    y, feed = ad.tanh(function(*nodes) / 20), dict(zip(nodes, values, strict=True))

    for node, gradient in zip(nodes, ad.Executor(ad.gradients(y, nodes)).run(feed), strict=True):
        expected = numericGradient(lambda x, node=node: ad.Executor([y]).run({**feed, node: x})[0].sum(), feed[node])
        assertClose(gradient, expected, 1e-6)
        assertClose(ad.eval_numerical_grad(y, feed, wrt=node), expected, 1e-6)


def test_convolution_and_pooling_are_the_modules(useGpu, rng):
    net, x = chain(m.Conv2D(2, 3, 3, pad=1), m.MaxPool2D()), np.round(normal(rng, 2, 2, 4, 4))
    net[0].W.set(np.round(normal(rng, 3, 2, 3, 3)))
    y = net(x)
    net.backward(np.ones(y.shape))
    values = x, net[0].W.get(), np.zeros(3, "f")
    results = evaluate(lambda *inputs: ad.nn.maxPool(ad.nn.conv2d(*inputs, padding=(1, 1))), values, useGpu)

    for actual, expected in zip(
        results, (y, net.grad, net[0].vars["W"].grad, net[0].vars["b"].grad.ravel()), strict=True
    ):
        assertClose(actual, expected)


def test_a_gradient_may_be_asked_of_an_inner_node():
    x = ad.Variable()
    inner = ad.reshape(x, (2,))

    assert ad.Executor(ad.gradients(inner * 3 + x, [inner])).run({x: np.ones(2)})[0].tolist() == [3, 3]


@pytest.mark.parametrize("outer", [ad.tanh, lambda node: node])
def test_equal_gradients_are_still_two_nodes(outer):
    x, y = ad.Variable(), ad.Variable()
    first, second = ad.gradients(outer(x + y), [x, y])

    assert ad.Executor(ad.gradients(3 * first + 5 * second, [first, second])).run({x: 1, y: 1}) == [3, 5]


@pytest.mark.cpuOnly
def test_runs_reuse_the_plan_and_the_buffers_but_never_a_result():
    x = ad.Variable("x")
    executor, big = ad.Executor([ad.matmul(ad.tanh(x) + 1, x), x]), np.ones((300, 300), "f")
    first = executor.run({x: big})
    segments = list(memoryPool._segments)
    for _ in range(20):
        executor.run({x: 2 * big})

    assert list(memoryPool._segments) == segments
    assert executor.run({x: np.zeros((2, 2))})[0].shape == (2, 2)
    assert executor._program.cache_info().misses == 2
    assert first[0][0, 0] == pytest.approx(300 * (np.tanh(1) + 1), rel=1e-5)
    assert not np.shares_memory(first[1], big)


def heavyBall(p, v, g, t):
    return p + (v := 0.9 * v - 0.1 * g), v


def adam(p, moments, g, t):
    moments = np.array([[0.9], [0.995]]) * moments + np.array([0.1 * g, 0.005 * g * g])
    return p - 0.1 * moments[0] / (1 - 0.9**t) / (np.sqrt(moments[1] / (1 - 0.995**t)) + 0.5), moments


@pytest.mark.parametrize(("kind", "options", "rule"), [(ad.SGD, {}, heavyBall), (ad.Adam, {"eps": 0.5}, adam)])
def test_optimizers_follow_their_rules_in_place(kind, options, rule, useGpu):
    start, x = np.array([1.0, -2.0]), ad.Variable()
    p, expected, state = ad.Parameter("p", start), start.copy(), 0
    optimizer = kind(ad.reduce_sum(p * p * x), [p], lr=0.1, use_gpu=useGpu, **options)
    held = p.const

    for t in (1, 2, 3):
        assert optimizer.step({x: np.full(2, t)}) == pytest.approx(t * expected @ expected, rel=1e-5)
        expected, state = rule(expected, state, 2 * t * expected, t)
    assert_allclose(p.const, expected, rtol=1e-5)
    assert p.const is held
    assert useGpu or held is start


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x, y: ad.Executor([x + y]).run({x: 1}), AutodiffError, r"Variable\('y'\) has no value in the feed"),
        (lambda x, y: ad.Executor([x + y]).run({x: [1, 2], y: GRID}), AutodiffError, r"\(2,\) and \(3, 3\)"),
        (lambda x, y: ad.Executor([x]).run({"x": 1}), AutodiffError, "keys are nodes, got 'x'"),
        (lambda x, y: ad.gradients(x * y, x), AutodiffError, "expected a list of nodes"),
        (lambda x, y: grad(lambda t: ad.Executor([x]).run({x: t}))(1), AutodiffError, "cannot become a feed"),
        (lambda x, y: grad(lambda t: gpu_op.relu(t, ndarray.empty(())))(1), AutodiffError, "argument of gpu_op"),
        (lambda x, y: x * GRID, AutodiffError, "feed the array to a Variable"),
        (lambda x, y: ad.SGD(x, [x]), AutodiffError, "expected Parameters"),
        (
            lambda x, y: evaluate(type("Bare", (Cube,), {"gradient": ad.Op.gradient})(), [1]),
            NoGradientFuncError,
            "Bare",
        ),
        (lambda x, y: gpu_op.relu(ndarray.array(GRID), ndarray.empty((3,))), AutodiffError, r"\(3, 3\), but .* \(3,\)"),
    ],
)
def test_misuse_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(ad.Variable("x"), ad.Variable("y"))


def flagged(a, b):
    return lambda x, y, out: gpu_op.matrix_multiply(x, a, y, b, out)


def byConstant(name):
    return lambda x, out: getattr(gpu_op, f"matrix_elementwise_{name}_by_const")(x, -3.7, out)


def softmaxOf(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


CONSTANT, SMALL = float(np.float32(-3.7)), (500, 200)
OPERATIONS = [
    (flagged(False, False), np.dot, [(500, 700), (700, 1000)], (0, 10), 1e-5),
    (flagged(False, True), lambda x, y: x @ y.T, [(1000, 500), (2000, 500)], (0, 10), 1e-5),
    (flagged(True, True), lambda x, y: x.T @ y.T, [(500, 1000), (2000, 500)], (0, 10), 1e-5),
    (gpu_op.matrix_elementwise_sqrt, np.sqrt, [SMALL], (0, 10), 1e-5),
    (gpu_op.matrix_elementwise_multiply, np.multiply, [SMALL] * 2, (0, 10), 1e-5),
    (gpu_op.matrix_elementwise_add, np.add, [SMALL] * 2, (0, 10), 1e-5),
    (gpu_op.matrix_elementwise_subtract, np.subtract, [SMALL] * 2, (0, 10), 1e-5),
    (gpu_op.matrix_elementwise_division, np.divide, [SMALL] * 2, (1, 10), 1e-5),
    (byConstant("add"), lambda x: x + CONSTANT, [(2000, 3000)], (0, 10), 1e-5),
    (byConstant("subtract"), lambda x: x - CONSTANT, [SMALL], (0, 10), 1e-5),
    (byConstant("multiply"), lambda x: x * CONSTANT, [SMALL], (0, 10), 1e-5),
    (byConstant("div"), lambda x: x / CONSTANT, [SMALL], (0, 10), 1e-5),
    (gpu_op.softmax, softmaxOf, [(400, 1000)], (-5, 5), 1e-5),
    (gpu_op.softmax_cross_entropy, lambda x, t: [-np.sum(t * np.log(softmaxOf(x))) / 500], [SMALL] * 2, (0, 1), 1e-5),
    (gpu_op.reduce_sum_axis_zero, lambda x: x.sum(axis=0), [(500, 200, 100)], (0, 20), 1e-5),
    (gpu_op.relu, lambda x: x.clip(0), [(2000, 2500)], (-1, 1), 1e-7),
    (gpu_op.relu_gradient, lambda x, g: (x > 0) * g, [(2000, 2500)] * 2, (-5, 5), 1e-7),
    (gpu_op.broadcast_to, lambda x: np.broadcast_to(x, (130, 200, 300)), [(200, 300)], (-1, 1), 1e-7),
]


@pytest.mark.parametrize(("operation", "reference", "shapes", "span", "rtol"), OPERATIONS)
def test_operations_write_to_their_last_argument(operation, reference, shapes, span, rtol, contexts, rng):
    values = [rng.uniform(*span, shape).astype("f") for shape in shapes]
    expected, arrays = (
        reference(*(x.astype(float) for x in values)),
        [ndarray.array(x, ctx=contexts[0]) for x in values],
    )
    out = arrays[0] if np.shape(expected) == shapes[0] else ndarray.empty(np.shape(expected), ctx=contexts[0])
    operation(*arrays, out)

    assert_allclose(out.asnumpy(), expected, rtol=rtol)


def test_arrays_are_filled_copied_and_fed(contexts, useGpu):
    array, x = ndarray.empty((5000, 2000), contexts[0]), ad.Variable()
    for value in (1.0, 0.0):
        gpu_op.array_set(array, value)
        assert (array.copyto(ndarray.cpu(0)).asnumpy() == value).all()
    (result,) = ad.Executor([x + 1], useGpu).run({x: ndarray.array(ROWS, contexts[0])})

    assert type(result) is (ndarray.NDArray if useGpu else np.ndarray)
    assert_array_equal(result, np.add(ROWS, 1))
    assert_allclose(ad.nn.softmax_func(np.array(LOGITS)), softmaxOf(LOGITS), rtol=1e-12)
