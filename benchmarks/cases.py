"""What is timed: each net with its batch, its optimizer and the ratio to PyTorch that it must reach."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import nets, odd_nets
from benchmarks.nets import smallConv
from puzzle.containers import Sequential
from puzzle.models import loadVGG
from puzzle.optimizers import SGD, Adam, MomentumSGD, NesterovSGD, Optimizer


@dataclass(frozen=True)
class Case:
    build: Callable[[], Sequential]
    batchShape: tuple[int, ...]
    optimizer: type[Optimizer]
    mustReach: float | None = None
    batches: int = 1  # In each timed call of `train`. They are taken in order.


MAIN = {
    "vgg16": Case(lambda: loadVGG(None, "16"), (16, 3, 224, 224), SGD, 2.7),
    "resnet18": Case(nets.resNet18, (16, 3, 224, 224), MomentumSGD, 1.7),
    "small-conv": Case(smallConv, (128, 3, 28, 28), NesterovSGD, 1.8),
    "fashion": Case(nets.fashion, (128, 1, 28, 28), Adam, 1.3),
    "mlp": Case(nets.mlp, (128, 784), Adam, 2.2),
    "tabular": Case(nets.tabular, (32, 32), Adam, 3.0),
    "tabular-epoch": Case(nets.tabular, (32, 32), Adam, 3.0, batches=20),
    "lstm": Case(nets.lstm, (64, 50, 128), Adam, 1.1),
    "mobilenet": Case(nets.mobileNet, (32, 3, 128, 128), MomentumSGD, 1.1),
    "transformer": Case(nets.transformer, (16, 128, 256), Adam, 1.0),
}
ODD = {
    "odd-plain": Case(odd_nets.plain, (19, 3, 51, 59), MomentumSGD),
    "odd-leaky": Case(odd_nets.leaky, (23, 1, 67, 45), Adam),
    "odd-alex": Case(odd_nets.alex, (21, 3, 157, 157), MomentumSGD),
    "odd-bottleneck": Case(odd_nets.bottlenecks, (13, 3, 131, 131), NesterovSGD),
    "odd-grouped": Case(odd_nets.grouped, (17, 3, 75, 75), MomentumSGD),
    "odd-inception": Case(odd_nets.inception, (11, 3, 117, 139), Adam),
    "odd-inverted": Case(odd_nets.inverted, (15, 3, 105, 105), MomentumSGD),
    "odd-dilated": Case(odd_nets.dilated, (7, 5, 73, 89), SGD),
}
ODD_MUST_REACH = 1.3  # As their geometric mean.
VGG_MUST_REACH_WITH_AVX2 = 2.0

CASES = MAIN | ODD
GROUPS = {"main": MAIN, "odd": ODD}
