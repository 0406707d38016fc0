"""What an estimator does unless it is told otherwise: the net for a table, its scaling, and the length of training."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.containers import Sequential
from puzzle.core.foreign import isSparse
from puzzle.modules import Dropout, Gelu, Linear, Standardize

LARGEST_SINGLE = 1e30  # With room for sums, and for samples beyond those of training.
FINEST_SINGLE = 1e-4  # A deviation of this share of the mean keeps three digits in float32.


def perceptron(features: int, hidden: Sequence[int], outputs: int, dropout: float) -> Sequential:
    net, sizes = Sequential(), [features, *hidden]
    for insize, outsize in itertools.pairwise(sizes):
        net.append(Linear(insize, outsize)).append(Gelu())
        if dropout:
            net.append(Dropout(dropout))
    return net.append(Linear(sizes[-1], outputs))


def scalerFor(data: Any) -> Standardize:
    """Sparse features are only brought within 1, since dividing by its deviation would blow up a rare one."""
    if not isSparse(data):
        return Standardize.fromData(data, fillNaN=True)
    largest = np.nan_to_num(abs(data).max(axis=0).toarray().ravel())
    return Standardize(data.shape[1], std=np.where(largest > 0, largest, 1), fillNaN=True)


def inverseOf(scaler: Standardize, calctype: type[np.floating]) -> Linear:
    layer = Linear(scaler.size, scaler.size)
    layer.calcMode(calctype)
    layer.W, layer.b = np.diag(scaler.std.get()), scaler.mean.get()
    return layer.freeze()


def needsDouble(scaler: Standardize) -> bool:
    """Whether float32 would lose what it scales, such as the times of one afternoon in seconds since 1970."""
    mean, std = abs(scaler.mean.get()), scaler.std.get()
    isLost = (std < FINEST_SINGLE * mean) | (mean + std > LARGEST_SINGLE) | (std < 1 / LARGEST_SINGLE)
    return bool(isLost.any())


def batchsizeFor(samples: int) -> int:
    """Equal batches, so that no step goes by a handful of samples."""
    wanted = min(max(3 * math.sqrt(samples), 64), 512)
    return math.ceil(samples / math.ceil(samples / wanted))


def epochsFor(samples: int, batchsize: int) -> int:
    steps = max(8 * math.sqrt(samples), 200)
    return max(math.ceil(steps / math.ceil(samples / batchsize)), 5)


def ratesFor(samples: int, isOwnNet: bool) -> tuple[float, float]:
    """The learning rate and the weight decay. A user's net may be deep, or trained already, so it gets gentle ones."""
    return (0.003, 0.01) if isOwnNet else (0.02, 20 / math.sqrt(samples))
