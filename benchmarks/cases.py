"""What is timed: each net with its batch, its optimizer and the ratio to PyTorch that it must reach."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import kinds, nets, odd_nets, written
from benchmarks.nets import smallConv
from puzzle.containers import Sequential
from puzzle.models import loadVGG
from puzzle.optimizers import SGD, Adam, MomentumSGD, NesterovSGD, Optimizer


@dataclass(frozen=True)
class Case:
    build: Callable[[], Sequential]
    batchShape: tuple[int, ...]
    optimizer: Callable[[], Optimizer]
    mustReach: float | None = None
    batches: int = 1  # In each timed call of `train`. They are taken in order.
    words: int = 0  # If there are any, the data are their indices.
    classAxis: int | None = 1  # Of the output. Without one, the cost is the mean squared error.
    isShuffled: bool = True  # A lone batch is, unless the order of its samples has a meaning.

    def randomData(self, count: int) -> np.ndarray:
        shape = count, *self.batchShape[1:]
        if self.words:
            return np.random.randint(self.words, size=shape, dtype=np.int32)
        return np.random.standard_normal(shape).astype(np.float32)


MAIN = {
    "vgg16": Case(lambda: loadVGG(None, "16"), (16, 3, 224, 224), SGD, 3.5),
    "resnet18": Case(nets.resNet18, (16, 3, 224, 224), MomentumSGD, 2.2),
    "small-conv": Case(smallConv, (128, 3, 28, 28), NesterovSGD, 1.8),
    "fashion": Case(nets.fashion, (128, 1, 28, 28), Adam, 1.3),
    "mlp": Case(nets.mlp, (128, 784), Adam, 2.2),
    "tabular": Case(nets.tabular, (32, 32), Adam, 3.0),
    "lstm": Case(nets.lstm, (64, 50, 128), Adam, 1.3),
    "mobilenet": Case(nets.mobileNet, (32, 3, 128, 128), MomentumSGD, 1.5),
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
KINDS = {
    "unet": Case(kinds.uNet, (4, 3, 128, 128), Adam, 1.3),
    "unet-bilinear": Case(lambda: kinds.uNet(bilinear=True), (4, 3, 128, 128), Adam, 1.3),
    # At the usual rate its many batch norms magnify rounding, until the two sides' losses part.
    "resnet50": Case(kinds.resNet50, (8, 3, 224, 224), lambda: MomentumSGD(2e-5), 1.3),
    "convnext": Case(kinds.convNeXt, (8, 3, 224, 224), Adam, 1.3),
    "efficientnet": Case(kinds.efficientNet, (8, 3, 224, 224), Adam, 1.3),
    "diffusion": Case(kinds.diffusion, (16, 3, 32, 32), Adam, 1.3, classAxis=None),
    "gan-decoder": Case(kinds.ganDecoder, (64, 100, 1, 1), Adam, 1.3, classAxis=None),
    "audio": Case(kinds.audio, (32, 1, 16000), Adam, 1.3),
    "volumes": Case(kinds.volumes, (4, 1, 48, 48, 48), Adam, 1.3),
    "bert": Case(kinds.bert, (8, 128), Adam, 1.3, words=30522),
    "gpt": Case(kinds.gpt, (1, 2048), Adam, 1.3, words=32000, classAxis=-1),
    "tagger": Case(kinds.tagger, (32, 40), Adam, 1.3, words=20000, classAxis=-1),
    "recommender": Case(kinds.recommender, (1024, 16), Adam, 1.3, words=500_000),
    "tabular-epoch": Case(nets.tabular, (32, 32), Adam, 3.0, batches=20),
}
WRITTEN = {
    "own-attention": Case(written.attention, (16, 128, 192), Adam, 1.0),
    "own-gates": Case(written.gated, (16, 128, 256), Adam, 1.0),
    "own-cell": Case(written.cell, (64, 30, 64), Adam, 1.0),
    "wavenet": Case(written.waveNet, (4, 1, 4000), Adam, 1.0, classAxis=None),
    "pointnet": Case(written.pointNet, (16, 3, 1024), Adam, 1.0),
    "siren": Case(written.siren, (4096, 2), Adam, 1.0, classAxis=None),
    "graph": Case(written.graph, (2708, 256), Adam, 1.0, isShuffled=False),
    "shufflenet": Case(written.shuffleNet, (16, 3, 56, 56), Adam, 1.0),
    "cbam": Case(written.weighing, (16, 3, 32, 32), Adam, 1.0),
    "superres": Case(written.superResolution, (8, 3, 48, 48), Adam, 1.0, classAxis=None),
}
MEANS_MUST_REACH = {"odd": 1.3, "kinds": 2.0}  # The geometric means of these groups.
VGG_MUST_REACH_WITH_AVX2 = 2.0
MUST_REACH_IN_BFLOAT16 = dict.fromkeys(("resnet18", "mlp", "lstm", "bert"), 1.2)  # On a CPU, with both sides in it.

CASES = MAIN | ODD | KINDS | WRITTEN
GROUPS = {"main": MAIN, "odd": ODD, "kinds": KINDS, "written": WRITTEN}
