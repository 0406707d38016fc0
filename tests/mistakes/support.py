import numpy as np

from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.modules import Linear
from puzzle.optimizers import SGD

ONE, ZERO = np.ones((1, 1)), np.zeros((1, 1))


def trainerOf(net, rate=0.1, cost=None, **options):
    optimizer = SGD(rate)
    optimizer.setupOn(net)
    return Trainer(net, cost or MSE(), optimizer, **options)


def stepByHand(net, x=ONE, target=ZERO):
    net.zeroGradParams()
    net.backward(MSE()(net(x), target)[1])
    net.updateParams(0.1)


def weighing(*weights):
    layer = Linear(len(weights), 1, useBias=False)
    layer.W.set(np.array(weights)[:, None])
    return layer


def column(*values):
    return np.array(values, np.float32)[:, None]


def toldOnce(caplog, *words):
    """There has been exactly one warning since the last call, and it has these words."""
    (message,) = caplog.messages
    caplog.clear()
    return all(word in message for word in words)
