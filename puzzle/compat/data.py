"""The ways of `PuzzleLib.Datasets` that its programs rely on, as thin layers over `puzzle.datasets`."""

from typing import Any

from puzzle import datasets
from puzzle.compat import habits, visual
from puzzle.datasets.validation import confusionOf
from puzzle.modules import Module


class MnistLoader(datasets.MnistLoader):
    """The test set comes first."""

    _testFirst = True


class Cifar10Loader(datasets.Cifar10Loader):
    """The batches come in the archive's order, so the test set may be anywhere."""

    _archiveOrder = True


def validate(
    net: Module, valData: Any, valLabels: Any, dim: int = 0, batchsize: int = 128, log: bool = False
) -> tuple[float, float, float]:
    """A class that has no precision or no recall counts 1.0 in their means."""
    found = confusionOf(habits.Calculator(net, batchsize=batchsize), valData, valLabels, dim, log)
    counts = found.counts.tolist()
    return visual.precision(counts, log=False)[0], visual.recall(counts, log=False)[0], found.accuracy
