"""A classifier's scores on labelled data."""

from typing import Any

import numpy as np

from puzzle.core.console import say
from puzzle.core.row_labels import warnOfOtherOrder
from puzzle.datasets.splits import classesOf
from puzzle.errors import DatasetError
from puzzle.handlers import Calculator
from puzzle.modules import Module
from puzzle.statistics import Confusion, confusion


def validate(
    net: Module, valData: Any, valLabels: Any, dim: int = 0, batchsize: int = 128, log: bool = False
) -> tuple[float, float, float]:
    """Return the precision and the recall, each a mean over the classes that have one, and the accuracy.

    The net's highest score is its answer. `dim` is the number of classes, or 0 to go by the labels and the
    answers. `log` prints the confusion matrix.
    """
    found = confusionOf(Calculator(net, batchsize=batchsize), valData, valLabels, dim, log)
    return float(np.nanmean(found.precision)), float(np.nanmean(found.recall)), found.accuracy


def confusionOf(calculator: Calculator, data: Any, labels: Any, dim: int, log: bool) -> Confusion:
    classes = classesOf("validate", labels, dim)
    warnOfOtherOrder("validate", data, labels)
    scores = calculator.calcFromHost(data)
    if not isinstance(scores, np.ndarray):
        raise DatasetError("validate: expected the net to give one array of scores, got several")
    if sum(side > 1 for side in scores.shape[1:]) != 1:  # (N, C, 1, 1) will do.
        raise DatasetError(
            f"validate: expected the net to give scores (N, C) for two or more classes, got {scores.shape}"
        )
    scores = scores.reshape(len(scores), -1)
    if len(scores) != len(classes):
        raise DatasetError(f"validate: expected a label for each of {len(scores)} samples, got {len(classes)}")
    if np.isnan(scores).any():
        raise DatasetError(f"validate: the net gives NaN for sample {np.isnan(scores).any(axis=1).argmax()}")
    found = confusion(classesOf("validate", classes, dim or scores.shape[1]), scores.argmax(axis=1), dim or None)
    if log:
        say(found)
    return found
