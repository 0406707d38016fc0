"""Values that leave a `forward` through plain NumPy are reported if they come back, and only then."""

import io

import numpy
import pytest

import puzzle.autodiff.numpy as np
from puzzle import modules as m
from puzzle.autodiff import Function, grad
from puzzle.containers import Model
from puzzle.cost import MSE
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD
from tests.helpers import normal

NOISE = numpy.random.default_rng(1).standard_normal((4, 3))


class Towers(Model):
    def __init__(self, join):
        super().__init__()
        self.join, self.left, self.right, self.squash = join, m.Linear(3, 3), m.Linear(3, 3), m.SoftMax()

    def forward(self, x):
        return self.join(self, self.left(x), self.right(x))


def byHand(net, x):
    net.backward(net(x))


def byTrainer(net, x):
    optimizer = SGD(0.01)
    optimizer.setupOn(net)
    for _ in range(3):
        Trainer(net, MSE(), optimizer, batchsize=4).train(x, x)


def byGrad(net, x):
    grad(Function(net))(x)


everyRoute = pytest.mark.parametrize("run", [byHand, byTrainer, byGrad])


@everyRoute
@pytest.mark.parametrize(
    "join",
    [
        lambda net, a, b: numpy.array([a, b]).sum(0),
        lambda net, a, b: a + b + np.sum(numpy.array([a, b]), axis=0),
        lambda net, a, b: a + b + numpy.tanh(numpy.asarray(a)),
        lambda net, a, b: a + b + net.squash(numpy.asarray(a)),
        lambda net, a, b: a + b + to_gpu(numpy.asarray(a) ** 2),
        lambda net, a, b: a + b * numpy.array([a.sum(), b.sum(), a.max()]),
        lambda net, a, b: a + b + numpy.asarray(a).astype(float),
        lambda net, a, b: b + (1 - 2 * numpy.asarray(a)),
    ],
)
def test_values_that_come_back_are_reported_once(join, run, caplog, rng):
    run(Towers(join), normal(rng, 4, 3))

    assert ["went through plain NumPy" in message for message in caplog.messages] == [True]


@everyRoute
@pytest.mark.parametrize(
    "join",
    [
        lambda net, a, b: (print(a, numpy.array([a, b]), file=io.StringIO()), a + b * NOISE)[1],
        lambda net, a, b: (numpy.save(io.BytesIO(), net.squash(a)), a + b * NOISE)[1],
        lambda net, a, b: a * NOISE + b if numpy.asarray(a).max() > 0 else a - b * NOISE,
        lambda net, a, b: a + b * (numpy.asarray(a) > 0).astype(numpy.float32),
        lambda net, a, b: a + b + numpy.zeros_like(numpy.asarray(a)),
        lambda net, a, b: a + b * numpy.full_like(numpy.asarray(a), 0.1),
        lambda net, a, b: a + b * ((values := numpy.asarray(a)) > 0).astype(values.dtype),
        lambda net, a, b: a + b * numpy.sign(numpy.asarray(a)) + numpy.round(3 * numpy.asarray(b)),
        lambda net, a, b: a + b[numpy.asarray(a)[:, 0].argsort()],
        lambda net, a, b: a.get() * b + a.tolist(),
        lambda net, a, b: np.array([a, b]).sum(0),
        lambda net, a, b: [numpy.asarray(a), numpy.asarray(sums := np.cumsum(a[None], 0)), sums[0] + b][-1],
        lambda net, a, b: [numpy.asarray(a), numpy.asarray(peaks := a[None].max(axis=0)), peaks + b][-1],
    ],
)
def test_plain_reads_and_deliberate_constants_are_no_mistake(join, run, caplog, rng):
    run(Towers(join), normal(rng, 4, 3))

    assert not caplog.messages


def test_nothing_is_said_where_no_gradient_is_wanted(caplog, rng):
    net, x = Towers(lambda net, a, b: numpy.array([a, b]).sum(0)), normal(rng, 4, 3)
    net.predict(x)
    net.evalMode()
    net(x)

    assert not caplog.messages
