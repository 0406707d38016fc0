"""PyTorch as an independent implementation."""

import numpy as np
import pytest

from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.modules import Activation, AvgPool2D, BatchNorm2D, Conv2D, Flatten, Linear, MaxPool2D, relu
from puzzle.optimizers import SGD, Adam, MomentumSGD, NesterovSGD
from tests.helpers import assertClose, chain, normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [SGD, MomentumSGD, NesterovSGD, Adam])
def test_training_follows_pytorch_step_for_step(kind, rng):
    torch = pytest.importorskip("torch")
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

    optimizer = Adam(0.01, epsilon=1e-12) if kind is Adam else kind(0.01)
    optimizer.setupOn(ours)
    if kind is Adam:
        peer = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-12)
    else:
        peer = torch.optim.SGD(theirs.parameters(), 0.01, 0 if kind is SGD else 0.9, nesterov=kind is NesterovSGD)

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
