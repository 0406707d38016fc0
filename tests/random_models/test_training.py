"""Random Models, whose layers are shared and whose branches change in mid-run, train as their twins do in PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import puzzle
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.optimizers import MomentumSGD
from tests.pytorch.oracle import functional, torch
from tests.random_models.programs import CLASSES, SIDE, WIDTH, Twin, drawNet

QUICK, ALL = 4, 240
STEPS, RATE = 14, 0.02
WAYS = ("trainer", "trainer", "by hand", "trainer", "unfused")


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)])
def test_a_random_model_trains_as_its_twin(seed):
    puzzle.seed(seed)
    rng, way = np.random.default_rng(seed), WAYS[seed % len(WAYS)]
    hasMaps, (dtype, tolerance) = seed % 2, (np.float32, 5e-4) if seed % 3 == 1 else (np.float64, 1e-8)
    net, optimizer, cost = drawNet(rng, hasMaps), MomentumSGD(RATE, 0.8), CrossEntropy()
    net.calcMode(dtype)
    optimizer.setupOn(net)
    trainer, twin, block = Trainer(net, cost, optimizer, fuse=way != "unfused"), Twin(net), net[0]
    peer, editedAt = torch.optim.SGD(twin.weights.values(), RATE, 0.8), rng.integers(STEPS)

    for step in range(STEPS):
        block.clock.step = twin.clock.step = step
        if step == editedAt:
            block.layers.reverse()
            block.layers.append(block.parts["stack"][0])
        size = 5 if step % 6 == 5 else 8
        data, labels = list(rng.normal(size=(2, size, WIDTH, *[SIDE] * 2 * hasMaps))), rng.integers(CLASSES, size=size)
        if way == "by hand":
            net.backward(cost(net(data), labels)[1], momentum=0)
            optimizer.update()
        else:
            trainer.train(data, labels, random=False)

        for weight in twin.weights.values():  # A layer that is passed over has a gradient of zero, and so coasts.
            weight.grad = torch.zeros_like(weight)
        loss = functional.cross_entropy(twin(net, list(map(torch.tensor, data))), torch.tensor(labels))
        loss.backward()
        peer.step()
        assert cost.getError() == pytest.approx(loss.item(), rel=max(tolerance, 1e-6))

    assert block.clock.taken == twin.clock.taken
    for var, weight in twin.weights.items():
        assert_allclose(var.data.get(), weight.detach().numpy(), rtol=tolerance, atol=tolerance)
