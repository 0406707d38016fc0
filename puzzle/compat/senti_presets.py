"""`Models.Nets.Presets.SentiNet`: the recipe by which PuzzleLib trains its classifier of sentences."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.compat.habits import CrossEntropy, Trainer, Validator
from puzzle.compat.loaders import getDim
from puzzle.containers import Sequential
from puzzle.core.arguments import wholeNumber
from puzzle.core.console import say
from puzzle.datasets import replicateData, splitData
from puzzle.errors import HandlerError
from puzzle.models import buildSentiNet
from puzzle.optimizers import AdaDelta

BATCH_SIZE = 64


def train(
    net: Sequential,
    trainData: Any,
    trainLabels: Any,
    valData: Any,
    valLabels: Any,
    dim: int = 0,
    epochs: int = 50,
    epochsBeforeSaving: int = 0,
    saving: bool = True,
    printing: bool = True,
    macroBatchSize: int = 30000,
    optimizeNet: bool = True,
) -> tuple[Sequential | None, float]:
    """The net with its best epoch's weights, or None without `saving`; and that epoch's accuracy in validation."""
    if wholeNumber("train", "epochs", epochs, error=HandlerError) <= epochsBeforeSaving:
        raise HandlerError(f"train: with epochsBeforeSaving={epochsBeforeSaving}, none of {epochs} epochs would count")
    (optimizer := AdaDelta()).setupOn(net)
    cost = CrossEntropy(maxlabels=dim or None)
    trainer, validator = Trainer(net, cost, optimizer, batchsize=BATCH_SIZE), Validator(net, cost)
    if optimizeNet:
        net.optimizeForShape((BATCH_SIZE, *np.shape(trainData[0])))

    lowest, best = math.inf, None
    for epoch in range(epochs):
        trainer.trainFromHost(trainData, trainLabels, macroBatchSize)
        loss, error = cost.getMeanError(), validator.validateFromHost(valData, valLabels, macroBatchSize)
        if printing:
            say(f"Epoch {epoch + 1} of {epochs}: training error {loss:.6f}, validation accuracy {1 - error:.6f}")
        if epoch >= epochsBeforeSaving and error <= lowest:
            lowest, best = error, net.save(withBlueprint=False) if saving else None
    if saving:
        net.load(best)
    return net if saving else None, 1 - lowest


def buildTrainValidate(
    data: Any,
    labels: Any,
    vocabulary: int | Mapping[str, int] | None = None,
    w2v: Any = None,
    wscale: float = 0.25,
    embsize: int = 300,
    padding: int = 4,
    dim: int = 2,
    sentlength: int = 100,
    epochs: int = 5,
    epochsBeforeSaving: int = 0,
    branches: Sequence[int] = (3, 4, 5),
    saving: bool = True,
    printing: bool = True,
) -> tuple[Any, ...]:
    """The accuracy, the net or None, and then the data and the labels for training and for validation.

    Without a `vocabulary`, there is a row for every word number up to the data's largest.
    """
    data, labels, width = np.asarray(data), np.asarray(labels), sentlength + 2 * padding
    if data.shape[1:] != (width,):
        raise HandlerError(f"buildTrainValidate: expected rows of sentlength + 2 * padding = {width}, got {data.shape}")
    dim = dim or getDim(labels)
    trainData, valData, trainLabels, valLabels = splitData(data, labels, dim, validation=0.1)
    trainData, trainLabels = replicateData(trainData, trainLabels, dim)

    words = int(data.max()) + 1 if vocabulary is None else vocabulary
    net = buildSentiNet(words, branches, w2v, width, embsize, wscale, dim)
    net.setAttr("sentlength", sentlength)
    net.setAttr("padding", padding)
    parts = trainData, trainLabels, valData, valLabels
    trained, accuracy = train(net, *parts, dim, epochs, epochsBeforeSaving, saving, printing)
    return accuracy, trained, trainData, valData, trainLabels, valLabels
