"""What Aurora's programs do, with their own imports. Without a GPU, the CPU stands in for it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.autodiff.old_systems.support import oldSystems
from tests.helpers import numericGradient

with oldSystems():
    import aurora as au
    import aurora.autodiff as ad
    from aurora.autodiff.utils import find_topo_sort
    from aurora.ndarray import gpu_op, ndarray
    from aurora.optim.base import Base


def softmaxOf(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (ad.reduce_sum, lambda x: x.sum(0), [(2, 3)]),
        (lambda x, y: x / y + x / 2.0 + 4, lambda x, y: x / y + x / 2 + 4, [(1,), (1,)]),
        (au.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), [(3,)]),
        (au.nn.relu, lambda x: x.clip(0), [(2, 3)]),
        (au.nn.softmax_cross_entropy_with_logits, lambda x, t: [-np.sum(t * np.log(softmaxOf(x))) / 2], [(2, 3)] * 2),
        (ad.broadcast_to, lambda x, like: x + 0 * like, [(1, 3), (3, 3)]),
        (ad.matmul, np.matmul, [(3, 2), (2, 3)]),
    ],
)
def test_a_graph_gives_its_value_and_its_gradients(function, reference, shapes, rng):
    values, nodes = [rng.normal(size=shape) for shape in shapes], [ad.Variable(name="x") for _ in shapes]
    y = function(*nodes)
    value, *slopes = ad.Executor([y, *ad.gradients(y, nodes)]).run(feed_shapes=dict(zip(nodes, values, strict=True)))

    assert isinstance(y, ad.Node)
    assert_allclose(value, reference(*values), strict=True)
    for n, slope in enumerate(slopes):
        expected = numericGradient(lambda x, n=n: np.sum(reference(*values[:n], x, *values[n + 1 :])), values[n])
        assert_allclose(slope, expected, atol=1e-6, strict=True)


def product(flipsA, flipsB):
    return lambda a, b, out: gpu_op.matrix_multiply(a, flipsA, b, flipsB, out)


@pytest.mark.parametrize(
    ("operation", "reference", "shapes"),
    [
        (product(False, False), np.dot, [(5, 7), (7, 10)]),
        (product(False, True), lambda a, b: a @ b.T, [(10, 5), (20, 5)]),
        (product(True, True), lambda a, b: a.T @ b.T, [(5, 10), (20, 5)]),
        (gpu_op.matrix_elementwise_multiply, np.multiply, [(5, 2)] * 2),
        (lambda x, out: gpu_op.matrix_elementwise_add_by_const(x, 2.5, out), lambda x: x + 2.5, [(2, 3)]),
        (gpu_op.softmax, softmaxOf, [(4, 10)]),
        (gpu_op.softmax, au.nn.softmax_func, [(4, 10)]),
        (gpu_op.relu, lambda x: x.clip(0), [(4, 5)]),
        (gpu_op.relu_gradient, lambda x, g: g * (x > 0), [(4, 5)] * 2),
        (gpu_op.broadcast_to, lambda x: np.stack([x] * 13), [(2, 3)]),
        (gpu_op.reduce_sum_axis_zero, lambda x: x.sum(0), [(5, 2, 3)]),
    ],
)
def test_a_kernel_writes_to_its_last_argument(operation, reference, shapes, contexts, rng):
    values = [rng.normal(size=shape) for shape in shapes]
    out = ndarray.empty(reference(*values).shape, ctx=contexts[0])
    operation(*(ndarray.array(x, ctx=contexts[0]) for x in values), out)

    assert_allclose(out.asnumpy(), reference(*values), atol=1e-5)


def test_an_array_is_filled_and_its_root_is_taken_in_place(contexts):
    array = ndarray.empty((5, 2), ctx=contexts[0])
    for root in (3.0, 0.0):
        gpu_op.array_set(array, root**2)
        gpu_op.matrix_elementwise_sqrt(array, array)
        assert_array_equal(array.asnumpy(), np.full((5, 2), root))


class HeavyBall(Base):
    def __init__(self, cost, params, lr, use_gpu):
        super().__init__(cost, params, lr=lr, use_gpu=use_gpu)
        self.moves = [np.zeros(param.const.shape) for param in params]

    def step(self, feed_dict):
        cost, *slopes = self.executor.run(feed_dict, convert_to_numpy_ret_vals=True)
        self.moves = [0.9 * move - self.lr * slope for move, slope in zip(self.moves, slopes, strict=True)]
        for param, move in zip(self.params, self.moves, strict=True):
            param.const += move
        return cost


class AdamByKernels(Base):
    def __init__(self, cost, params, lr, use_gpu):
        super().__init__(cost, params, lr, use_gpu)
        self.time, self.means = 0, [[self.placed(0 * param.const) for _ in range(2)] for param in params]

    def placed(self, values):
        return ndarray.array(values, self.executor.ctx)

    def step(self, feed_dict):
        cost, *slopes = map(self.placed, self.executor.run(feed_dict))
        self.time += 1
        for param, slope, (first, second) in zip(self.params, slopes, self.means, strict=True):
            move, spread = self.follow(first, slope, 0.9), self.follow(second, slope * slope, 0.995)
            gpu_op.matrix_elementwise_sqrt(spread, spread)
            gpu_op.matrix_elementwise_add_by_const(spread, 1e-5, spread)
            gpu_op.matrix_elementwise_division(move, spread, move)
            param.const -= self.lr * move.asnumpy()
        return cost.asnumpy()

    def follow(self, mean, fresh, factor):
        """Move a running mean, and return it without its bias."""
        corrected = self.placed(fresh * (1 - factor))
        gpu_op.matrix_elementwise_multiply_by_const(mean, factor, mean)
        gpu_op.matrix_elementwise_add(mean, corrected, mean)
        gpu_op.matrix_elementwise_div_by_const(mean, 1 - factor**self.time, corrected)
        return corrected


@pytest.mark.parametrize(("own", "provided"), [(HeavyBall, au.optim.SGD), (AdamByKernels, au.optim.Adam)])
def test_an_optimizer_of_ones_own_takes_the_steps_of_the_provided_one(own, provided, useGpu):
    runs = []
    for kind in (own, provided):
        x, params = ad.Variable("x"), [ad.Parameter(name, np.float32([1, -2])) for name in "ab"]
        optimizer = kind(ad.reduce_sum(params[0] * params[0] * x + params[1]), params, lr=0.05, use_gpu=useGpu)
        costs = [optimizer.step({x: np.float32([t, 1])}) for t in range(1, 5)]
        runs.append(np.hstack([*costs, *(np.asarray(param.const) for param in params)]))

    assert_allclose(*runs, rtol=1e-4)


def test_the_base_keeps_its_arguments_and_moves_the_parameters(contexts, monkeypatch):
    monkeypatch.setattr(ndarray, "gpu", lambda number: contexts[number])
    params = [ad.Parameter("w", np.ones(2))]
    base = Base(cost := ad.reduce_sum(params[0]), params)

    assert (base.cost, base.params, base.lr, base.use_gpu) == (cost, params, 0.1, False)
    assert Base._copy_to_gpu(params) == params
    assert (params[0].const.ctx, params[0].const.asnumpy().tolist()) == (contexts[0], [1, 1])
    with pytest.raises(NotImplementedError, match="does not define step"):
        base.step({})


def test_an_executor_of_ones_own_gets_each_node_once_with_its_inputs_first():
    x, y, _ = map(ad.Variable, "xyz")
    shared = x * y
    end = (doubled := shared + shared) * x
    order = find_topo_sort([end, shared, end])

    assert (len(order), set(order)) == (5, {x, y, shared, doubled, end})
    assert all(order.index(source) < place for place, node in enumerate(order) for source in node.inputs)
