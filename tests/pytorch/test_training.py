"""Whole training steps beside PyTorch's."""

import numpy as np
import pytest

from puzzle import optimizers as o
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.modules import Activation, AvgPool2D, BatchNorm2D, Conv2D, Flatten, Linear, MaxPool2D, relu
from tests.helpers import assertClose, chain, normal
from tests.pytorch.oracle import assertNear, leaf, torch

PAIRS = {
    "SGD": (lambda: o.SGD(0.01), lambda p: torch.optim.SGD(p, 0.01)),
    "MomentumSGD": (lambda: o.MomentumSGD(0.01), lambda p: torch.optim.SGD(p, 0.01, 0.9)),
    "NesterovSGD": (lambda: o.NesterovSGD(0.01), lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True)),
    "Adam": (lambda: o.Adam(0.01, epsilon=1e-12), lambda p: torch.optim.Adam(p, 0.01, eps=1e-12)),
    "AdamW": (lambda: o.AdamW(0.01, weightDecay=0.5), lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.5)),
    "AdaGrad": (lambda: o.AdaGrad(0.1), lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-8)),
    "AdaDelta": (lambda: o.AdaDelta(0.8, 1e-3), lambda p: torch.optim.Adadelta(p, rho=0.8, eps=1e-3)),
    "RMSProp": (lambda: o.RMSProp(0.1), lambda p: torch.optim.RMSprop(p, 0.1, 0.9, 1e-5)),
    "RMSPropGraves": (
        lambda: o.RMSPropGraves(0.01, epsilon=1e-12),
        lambda p: torch.optim.RMSprop(p, 0.01, 0.95, 1e-12, momentum=0.9, centered=True),
    ),
}


def assertSameSteps(optimizer, makePeer, rng, useGlobalState=False, beforeStep=None, makeSchedule=None):
    net = Linear(5, 7)
    parameters = [leaf(var.data) for var in net.getVarTable()]
    optimizer.setupOn(net, useGlobalState)
    peer = makePeer(parameters)
    schedule = makeSchedule and makeSchedule(peer)
    for _ in range(12):
        for var, parameter in zip(net.getVarTable(), parameters, strict=True):
            var.grad.set(normal(rng, *var.grad.shape))
            parameter.grad = -leaf(var.grad).detach()
        if beforeStep:
            beforeStep(parameters)
        optimizer.update()
        peer.step()
        if schedule:
            schedule.step()
    for var, parameter in zip(net.getVarTable(), parameters, strict=True):
        assertNear(var.data, parameter)


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize("kind", PAIRS)
def test_each_rule(kind, useGlobalState, rng):
    assertSameSteps(PAIRS[kind][0](), PAIRS[kind][1], rng, useGlobalState)


def test_clipping_comes_before_weight_decay(rng):
    optimizer = o.MomentumSGD(0.1)
    optimizer.addHook(o.WeightDecay(0.3))
    optimizer.addHook(o.ClipGradNorm(6.3))  # About half of the steps exceed it.

    def clip(parameters):
        torch.nn.utils.clip_grad_norm_(parameters, 6.3)

    assertSameSteps(optimizer, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.3), rng, beforeStep=clip)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (o.StepDecay(5, 0.3), lambda opt: torch.optim.lr_scheduler.StepLR(opt, 5, 0.3)),
        (o.CosineDecay(12, 0.2), lambda opt: torch.optim.lr_scheduler.CosineAnnealingLR(opt, 12, 0.002)),
        (o.WarmUp(4), lambda opt: torch.optim.lr_scheduler.LinearLR(opt, 0.25, total_iters=3)),
    ],
)
def test_schedules(schedule, peer, rng):
    optimizer = PAIRS["AdamW"][0]()
    optimizer.schedule = schedule

    assertSameSteps(optimizer, PAIRS["AdamW"][1], rng, makeSchedule=peer)


@pytest.mark.parametrize("kind", ["SGD", "MomentumSGD", "NesterovSGD", "Adam"])
def test_a_trainer_follows_pytorch_step_for_step(kind, rng):
    nn = torch.nn
    pairs = [
        (Conv2D(3, 16, 5, pad=2), nn.Conv2d(3, 16, 5, padding=2)),
        (MaxPool2D(), nn.MaxPool2d(2)),
        (Activation(relu), nn.ReLU()),
        (Conv2D(16, 24, 3, pad=1, useBias=False), nn.Conv2d(16, 24, 3, padding=1, bias=False)),
        (BatchNorm2D(24), nn.BatchNorm2d(24)),
        (Activation("elu"), nn.ELU()),
        (Conv2D(24, 8, 2, 2, 1, 2, groups=4), nn.Conv2d(24, 8, 2, 2, 1, 2, groups=4)),
        (AvgPool2D(3, 2, 1), nn.AvgPool2d(3, 2, 1)),
        (Flatten(), nn.Flatten()),
        (Linear(32, 5, transpose=True), nn.Linear(32, 5)),
    ]
    ours, theirs = chain(*(pair[0] for pair in pairs)), nn.Sequential(*(pair[1] for pair in pairs))
    twins = list(zip(ours.getVarTable(), theirs.parameters(), strict=True))
    for var, parameter in twins:
        parameter.data = torch.from_numpy(var.data.get().reshape(parameter.shape))

    optimizer, peer = PAIRS[kind][0](), PAIRS[kind][1](theirs.parameters())
    optimizer.setupOn(ours)

    trainer = Trainer(ours, CrossEntropy(), optimizer)
    for _ in range(5):
        x, labels = normal(rng, 7, 3, 16, 16), rng.integers(5, size=7)
        trainer.train(x, labels)
        peer.zero_grad()
        loss = nn.functional.cross_entropy(theirs(torch.from_numpy(x)), torch.from_numpy(labels))
        loss.backward()
        peer.step()
        assert trainer.cost.getError() == pytest.approx(loss.item(), rel=1e-4)
    for var, parameter in twins:
        assertClose(np.ravel(var.data), parameter.detach().numpy().ravel(), 2e-3)
