"""Between the ops of a `forward`, slices, reshapes and transposes are views, and their gradients come in pieces."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import puzzle.autodiff.numpy as xp
from puzzle import Variable, cost, seed
from puzzle import modules as m
from puzzle.containers import Model
from puzzle.gpuarray import to_gpu, zeros
from puzzle.handlers import Calculator
from puzzle.kernels import layout
from puzzle.ops import Op
from puzzle.optimizers import SGD
from tests.helpers import assertClose, generators, normal, onThreads, stateOf, threadCounts
from tests.numpy_callers import numpyCallersIn
from tests.plan.test_replay import bothWays, trainerOf


def softmax(lib, x):
    return xp.softmax(x) if lib is xp else np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def cut(x, axis, part):
    return x[(*[slice(None)] * axis, part)]


# Each takes a library, a value, one of its axes and a layer that computes tanh.
MOVES = {
    "transpose": lambda lib, x, axis, layer: lib.moveaxis(x, axis, -1),
    "maps first": lambda lib, x, axis, layer: lib.moveaxis(x, -1, min(1, x.ndim - 1)),
    "reshape": lambda lib, x, axis, layer: x.reshape(math.prod(x.shape[:axis]), 1, -1),
    "flip": lambda lib, x, axis, layer: lib.flip(x, axis),
    "roll": lambda lib, x, axis, layer: lib.roll(x, 1, axis),
    "every other": lambda lib, x, axis, layer: cut(x, axis, slice(None, None, 2)),
    "overlap": lambda lib, x, axis, layer: lib.concatenate(
        [cut(x, axis, slice(3)), cut(x, axis, slice(-3, None))], axis
    ),
    "with its first": lambda lib, x, axis, layer: x * cut(x, axis, 0).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]),
    "interleave": lambda lib, x, axis, layer: lib.stack([lib.sin(x), x], -1).reshape(*x.shape[:-1], -1),
    "one by one": lambda lib, x, axis, layer: lib.concatenate([lib.cos(p) for p in lib.array_split(x, 3, axis)], axis),
    "pad": lambda lib, x, axis, layer: lib.pad(x, [(1, 2) if n == axis else (0, 0) for n in range(x.ndim)]),
    "centre": lambda lib, x, axis, layer: x - x.mean(axis=axis, keepdims=True) / 2,
    "sum": lambda lib, x, axis, layer: lib.tanh(x.sum(axis=axis, keepdims=True)),
    "broadcast": lambda lib, x, axis, layer: lib.broadcast_to(cut(x, axis, slice(1)), x.shape),
    "twice": lambda lib, x, axis, layer: (x + 1) + x,
    "softmax": lambda lib, x, axis, layer: softmax(lib, x) * x,
    "product": lambda lib, x, axis, layer: lib.tanh(x[..., :9, :] @ x[..., :7, :].swapaxes(-1, -2) / x.shape[-1]),
    "look up": lambda lib, x, axis, layer: lib.take(x, np.array([0, -1, 0]), axis),
    "layer": lambda lib, x, axis, layer: layer(x) + x,
}


def moved(lib, x, moves, layer):
    for name, axis in moves:
        x = MOVES[name](lib, x, axis % x.ndim, layer)
    return x.reshape(1, -1)


class Shifted(Model):
    """function(x + shift, a layer), so that the gradient of `shift` is that of the function."""

    def __init__(self, shape, function):
        super().__init__()
        self.setVar("shift", Variable(np.zeros(shape, np.float32)))
        self.layer, self._function = m.Activation("tanh"), function

    def forward(self, x):
        return self._function(x + self.shift, self.layer)


class SeesEarlierMean(Model):
    def __init__(self):
        super().__init__()
        self.norm, self.turn = m.BatchNorm(3), m.Transpose((1, 0, 2, 3))

    def forward(self, x):
        earlier = self.turn(self.norm.mean)
        return self.norm(x) + earlier.reshape(1, 3)


def test_a_transpose_of_state_keeps_its_values_when_a_later_op_writes_to_that(rng):
    x, target, errors = normal(rng, 8, 3) + 5, normal(rng, 8, 3), []
    for fuse in (False, True):
        seed(0)
        trainer = trainerOf(SeesEarlierMean(), cost.MSE(), SGD(0.0), fuse=fuse)
        trainer.train(x, target)
        errors.append(trainer.cost.getError())

    assert errors[1] == pytest.approx(errors[0], rel=1e-5)
    assert errors[0] < 5  # The first mean is zero, and the next one about 5.


@given(
    st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 11)), min_size=1, max_size=6),
    st.permutations([2, 5, 19]),
    st.booleans(),
    threadCounts,
    generators,
)
def test_any_chain_of_views_has_numpys_values_and_their_slope(moves, sizes, isTuned, threads, rng):
    x, direction = normal(rng, 2, 1, *sizes).astype(np.float64)
    expected, ahead, behind = (moved(np, x + step * direction, moves, np.tanh) for step in (0, 1e-6, -1e-6))
    net, target = Shifted(x.shape, lambda x, layer: moved(xp, x, moves, layer)), normal(rng, *expected.shape)
    trainer, gradients = trainerOf(net, cost.MSE(), SGD(0.0)), []

    with onThreads(threads), mock.patch.object(layout, "FEWEST_MOVED", 1 if isTuned else 1 << 30):
        assertClose(Calculator(net).calc(x), expected, 1e-4)
        for _ in range(3):  # Plain, recorded and replayed.
            trainer.train(x, target)
            gradients.append(net.getVar("shift").grad.get())

    terms = (target - expected) * (ahead - behind) / 2e-6 / expected.size
    assert abs((gradients[0] * direction).sum() - terms.sum()) <= 1e-4 * np.abs(terms).sum() + 1e-7
    assert_array_equal(gradients[1:], [gradients[0]] * 2)


def test_an_output_shares_no_memory_with_another(rng):
    net = Shifted((2, 6), lambda x, layer: [x, x.reshape(2, 2, 3), x[:, None].reshape(2, 6)])
    first, *others = Calculator(net)._tracedOutputs(to_gpu(x := normal(rng, 2, 6)))
    first.fill(0)

    for other in others:
        assert_array_equal(other.get().ravel(), x.ravel())


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 2500), (np.float16, 2100)])
def test_the_gradients_of_many_equal_slices_do_not_drift(dtype, count):
    net = Shifted((1, 2), lambda x, layer: xp.concatenate([x[:, :1] for _ in range(count)], 1))
    net.calcMode(dtype)
    net(np.zeros((1, 2), dtype))
    net.backward(np.full((1, count), 0.1, dtype))

    assertClose(net.grad.get().astype(float), [[count * float(dtype(0.1)), 0]], 10 * np.finfo(dtype).resolution)


def test_an_infinity_before_an_argmax_or_a_stop_spoils_no_gradient():
    net = Shifted((1, 3), lambda x, layer: x * (xp.stop_gradient(xp.log(x)) > 0) + xp.sqrt(x).argmax())
    trainerOf(net, cost.MSE(), SGD(0.0)).train(np.float32([[0, 2, 0]]), np.float32([[1, 6, 1]]))

    assertClose(net.getVar("shift").grad, [[0, 1, 0]])


class Tripling(Op):
    def forward(self, x):
        return 3 * x, None

    def backward(self, saved, dy, dx):
        dy *= 3
        dx.put(dy)


class OldTripling(m.Module):
    def updateData(self, data):
        self.data = 3 * data

    def updateGrad(self, grad):
        grad *= 3
        self.grad = grad


@pytest.mark.parametrize("join", [lambda a, b: a + b, lambda a, b: a + b + 0, lambda a, b: a + b[None][0]])
@pytest.mark.parametrize("isOp", [True, False])
def test_a_users_backward_may_write_to_a_gradient_that_another_branch_shares(isOp, join):
    net = Shifted((1, 1), lambda x, layer: 1 * join((Tripling() if isOp else layer)(x), x))
    net.layer = m.Identity() if isOp else OldTripling()
    trainerOf(net, cost.MSE(), SGD(0.0)).train(np.float32([[1]]), np.float32([[5]]))

    assertClose(net.getVar("shift").grad, [[4]])


def test_a_view_of_running_statistics_has_the_values_from_before_the_step():
    def forward(x, norm):
        before = m.Flatten()(norm.mean)[0]
        return x * (before + 1) + 0 * norm(x)

    net = Shifted((1,), forward)
    net.layer = m.BatchNorm(1)
    trainerOf(net, cost.MSE(), SGD(0.0)).train(np.float32([[1], [3]]), np.float32([[2], [4]]))

    assertClose(net.getVar("shift").grad, [1])


def test_a_plain_pass_gives_gradients_of_their_own_and_one_to_every_child():
    class Sum(Model):
        def __init__(self):
            super().__init__()
            self.layer = m.Activation("tanh")

        def forward(self, a, b):
            return a + b[None][0] + xp.stop_gradient(self.layer(a * 2))

    net, given = Sum(), to_gpu(np.ones((2, 3), np.float32))
    net([np.ones((2, 3), np.float32)] * 2)
    net.backward(given)
    given.fill(7)
    net.grad[0].fill(5)

    assertClose(net.grad[1], np.ones((2, 3)))
    assertClose(net.layer.grad, np.zeros((2, 3)))


@pytest.mark.cpuOnly
class TestReplay:
    def test_a_new_array_that_an_op_writes_to_is_read_after_that(self):
        class Filling(Op):
            replayable = True

            def forward(self, x, room):
                room.fill(2)
                return x, None

            def backward(self, saved, dy, dx, droom):
                dx.put(dy)

        def program(rng):
            net = Shifted((5,), lambda x, layer: Filling()(x, room := zeros((5,))) * room)
            trainerOf(net, cost.MSE()).train(normal(rng, 400, 5), normal(rng, 400, 5))
            return stateOf(net)

        assert bothWays(program) == 0

    @pytest.mark.parametrize(
        "mask",
        [
            lambda kept, step: xp.asarray(np.tri(8, 5, step)),
            lambda kept, step: zeros((8, 5)).fill(step),
            lambda kept, step: kept[:8, 1:],
        ],
        ids=["from the host", "on the device", "cut from a larger one"],
    )
    def test_a_mask_that_is_made_at_each_step_is_followed(self, mask):
        def program(rng):
            kept, steps = to_gpu(normal(rng, 9, 6)), iter(range(99))
            net = Shifted((5,), lambda x, layer: (given := mask(kept, next(steps))) * x + given)
            trainerOf(net, cost.MSE()).train(normal(rng, 48, 5), normal(rng, 48, 5))
            return stateOf(net)

        assert bothWays(program) == 4

    def test_slices_of_a_table_that_move_are_told_apart(self):
        def program(rng):
            table, steps = to_gpu(normal(rng, 9, 5)), iter([0, 0, 0, 1, 1, 1, 0, 1])
            net = Shifted((5,), lambda x, layer: x * table[next(steps)])
            trainerOf(net, cost.MSE()).train(normal(rng, 64, 5), normal(rng, 64, 5))
            return stateOf(net)

        assert bothWays(program) == 2

    def test_a_new_array_may_be_written_to_after_its_use(self):
        def forward(x, layer):
            y = x * (gain := zeros((1,)).fill(2))
            return y * gain.fill(3)

        net = Shifted((1,), forward)
        trainerOf(net, cost.MSE(), SGD(0.0)).train(np.ones((32, 1)), np.full((32, 1), 7))

        assertClose(net.getVar("shift").grad, [6])


@pytest.mark.parametrize("name", sorted(MOVES.keys() - {"look up"}))  # That one checks its indices.
def test_no_move_leaves_its_values_to_numpy(name, rng):
    x, moves = normal(rng, 1, 9, 8, 10), [(name, 2)]
    trainer = trainerOf(Shifted(x.shape[1:], lambda x, layer: moved(xp, x, moves, layer)), cost.MSE())

    assert numpyCallersIn(lambda: trainer.train(x, moved(np, x, moves, np.tanh))) == set()
