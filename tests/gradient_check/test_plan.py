"""What a Trainer runs is held to the checked gradients."""

import numpy as np
import pytest

import puzzle
from puzzle import cost as costs
from puzzle import modules as m
from puzzle.containers import Parallel, Sequential
from puzzle.kernels import dispatch
from puzzle.kernels.conv import convolveImagesBackward
from puzzle.ops.activation import Activate
from puzzle.ops.dense import Dense
from puzzle.plan.reverse import Reverse
from tests.helpers import normal
from tests.plan.support import Scale, Twice


def smallNet():
    front = m.Conv2D(2, 4, 3, pad=1, name="conv"), m.BatchNorm2D(4), m.Activation("relu"), m.MaxPool2D(), m.Flatten()
    hidden = m.Linear(36, 8, name="hidden"), m.Activation("relu"), m.Dropout(0.2)
    return Sequential([*front, *hidden, m.Activation("tanh", name="squash"), m.Linear(8, 3)])


def check(net, rng, shape=(4, 2, 6, 6)):
    return puzzle.gradientCheck(net, normal(rng, *shape), rng.integers(3, size=shape[0]), costs.CrossEntropy())


def blamed(report):
    return {row.module for row in report.rows if not row.passed}


def isClean(report):
    return bool(report) and not any(row.note for row in report.rows)


def test_a_fault_in_an_ops_backward_is_blamed_on_its_layer(monkeypatch, rng):
    right, net = Activate.backward, smallNet()
    monkeypatch.setattr(
        Activate, "backward", lambda op, saved, dy, dx: right(op, saved, -dy if op.kind == "tanh" else dy, dx)
    )
    assert blamed(check(net, rng)) == {net["squash"]}


@pytest.mark.parametrize("factor", [-1.0, 1.01])
def test_a_fault_in_a_fused_form_is_blamed_on_its_first_layer(factor, monkeypatch, rng):
    right, net = Dense.backward, smallNet()
    monkeypatch.setattr(
        Dense, "backward", lambda op, saved, dy, *targets: right(op, saved, dy * factor if op.relu else dy, *targets)
    )
    report = check(net, rng)

    assert blamed(report) == {net["hidden"]}
    assert "fused with 6 (Activation)" in str(report)
    assert str(report).endswith("Failed: wrong gradients in hidden (Linear).")


@pytest.fixture
def plantInTunedKernel(monkeypatch):
    if not dispatch.tunedPathIsOn():
        pytest.skip("there are no tuned kernels")

    def plant(kernel, spoil):
        twin = kernel.twins["cpu"]
        monkeypatch.setitem(kernel.twins, "cpu", lambda *args: spoil(twin(*args)))

    return plant


@pytest.mark.cpuOnly
@pytest.mark.parametrize("factor", [-3.0, 1.01])
def test_a_fault_in_a_tuned_kernel_is_blamed_on_its_layer(factor, plantInTunedKernel, rng):
    def spoil(result):
        for array in result if isinstance(result, tuple) else [result]:
            if array is not None:
                array *= factor
        return result

    plantInTunedKernel(convolveImagesBackward, spoil)
    report = check(net := smallNet(), rng)

    assert blamed(report) == {net["conv"]}
    assert "on the tuned kernels" in str(report)


def test_a_fault_in_the_reverse_pass_fails_the_whole(monkeypatch, rng):
    right = Reverse.gradientOf

    def lastTermOnly(self, slot):
        del self._terms.get(slot, [])[:-1]
        return right(self, slot)

    monkeypatch.setattr(Reverse, "gradientOf", lastTermOnly)
    branches = Parallel([m.Linear(3, 3), m.Linear(3, 3)])
    net = Sequential([m.Linear(4, 3), m.Replicate(2), branches, m.Add()])
    assert not check(net, rng, (4, 4))


def test_a_fault_in_a_users_op_is_blamed_inside_a_forward_that_uses_it_twice(rng):
    faulty = Scale(3, fault=1.01)
    assert blamed(check(Sequential([m.Linear(4, 3), Twice(faulty)]), rng, (4, 4))) == {faulty}


def test_a_module_that_cannot_be_used_twice_fails_its_container(rng):
    class Square(m.Module):
        def __init__(self):
            super().__init__()
            self.kept = np.zeros((4, 3))

        def updateData(self, data):
            self.kept[...] = data.get()
            self.data = data * data

        def updateGrad(self, grad):
            self.grad = 2 * grad.get() * self.kept

    assert blamed(check(net := Twice(Square()), rng, (4, 3))) == {net}


def test_a_deep_net_on_blank_backgrounds_raises_no_alarm(rng):
    def block():
        body = [m.Conv2D(16, 16, 3, pad=1), m.BatchNorm2D(16), m.Activation("relu")]
        return [m.Replicate(2), Parallel([Sequential(body), m.Identity()]), m.Add(), m.Activation("relu")]

    stem = m.Conv2D(1, 16, 3, pad=1), m.Activation("relu"), m.MaxPool2D()
    net = Sequential([*stem, *(x for _ in range(8) for x in block()), m.GlobalAvgPool(), m.Dropout(), m.Linear(16, 3)])
    images = np.zeros((2, 1, 16, 16), np.float32)
    images[:, :, 4:9, 4:9] = 1
    report = puzzle.gradientCheck(net, images, [0, 1], costs.CrossEntropy())
    assert isClean(report), report


@pytest.mark.parametrize(("blocks", "shape", "offset"), [(1, (2, 8), 3000), (40, (3, 8), 0)])
def test_rounding_that_batch_norm_amplifies_raises_no_alarm(blocks, shape, offset, rng):
    net = Sequential([x for _ in range(blocks) for x in (m.BatchNorm(8), m.Activation("relu"), m.Linear(8, 8))])
    report = puzzle.gradientCheck(net, normal(rng, *shape) + offset, np.zeros(shape), costs.MSE())
    assert isClean(report), report


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))])
def test_a_random_net_raises_no_alarm(seed):
    pytest.importorskip("torch")
    from tests.random_nets.nets import Twins

    twins = Twins(seed, 0)
    parts = [getattr(costs, name)() for name, _, _ in twins.heads]
    cost = costs.Multi().append(parts[0]).append(parts[1]) if len(parts) > 1 else parts[0]
    report = puzzle.gradientCheck(twins.net, *twins.batch(3, 0), cost)
    assert isClean(report), report
