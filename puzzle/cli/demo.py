"""`puzzle demo`"""

import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from puzzle.containers import Sequential
from puzzle.core.console import Outlet, say
from puzzle.cost import CrossEntropy
from puzzle.datasets import DatasetError, loadDigits
from puzzle.datasets.mnist import findFiles, readSplits, scaled
from puzzle.handlers import Trainer, Validator
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.modules import Activation, Conv2D, Dropout, Flatten, Linear, MaxPool2D, relu
from puzzle.optimizers import Adam
from puzzle.seeding import seed

BATCH_SIZE = 32
LEARN_RATE = 3e-3
MOST_EPOCHS, SAMPLES_TO_SEE = 20, 120_000

Samples = tuple[np.ndarray, np.ndarray]


def runDemo(data: Path | None, epochs: int | None) -> None:
    start = time.perf_counter()
    seed(0)
    (images, labels), heldOut = _splitDigits() if data is None else _readFolder(data)
    height, width = images.shape[2:]
    epochs = epochs or min(MOST_EPOCHS, math.ceil(SAMPLES_TO_SEE / len(images)))

    net = _buildNet(height, width, classes=int(max(labels.max(), heldOut[1].max())) + 1)
    cost, optimizer = CrossEntropy(), Adam(LEARN_RATE)
    optimizer.setupOn(net)
    say(f"Training {net.numOfParams():,} parameters on {len(images):,} images of {height}x{width}; epochs: {epochs}")

    steps = epochs * math.ceil(len(images) / BATCH_SIZE)
    tunedPathIsOn()  # A first compile says so, which would break into the bar.
    outlet: Any = Outlet(sys.stderr)
    with tqdm(total=steps, unit="batch", mininterval=0.25, file=outlet, dynamic_ncols=outlet.isatty()) as bar:

        def onBatchFinish(_: Trainer) -> None:
            optimizer.learnRate = LEARN_RATE * (1 - optimizer.t / steps)
            bar.set_postfix_str(f"loss {cost.getMeanError():.4f}", refresh=False)
            bar.update()

        trainer = Trainer(net, cost, optimizer, onBatchFinish, BATCH_SIZE)
        for _ in range(epochs):
            trainer.train(images, labels)

    accuracy = 1 - Validator(net, cost).validate(*heldOut)
    say(f"Held-out accuracy: {accuracy:.2%} on {len(heldOut[1]):,} images, in {time.perf_counter() - start:.1f} s")


def _buildNet(height: int, width: int, classes: int) -> Sequential:
    if min(height, width) < 4:
        raise DatasetError(f"the demo needs images of at least 4x4, got {height}x{width}")
    net = Sequential("demo")
    net.extend([Conv2D(1, 32, 3, pad=1), Activation(relu), MaxPool2D()])
    net.extend([Conv2D(32, 64, 3, pad=1), Activation(relu), MaxPool2D()])
    net.extend([Flatten(), Linear(64 * (height // 4) * (width // 4), 128), Activation(relu), Dropout(0.25)])
    return net.append(Linear(128, classes))


def _splitDigits() -> tuple[Samples, Samples]:
    """A random fifth is held out."""
    images, labels = loadDigits()
    heldOut, train = np.split(np.random.permutation(len(images)), [len(images) // 5])
    return (images[train], labels[train]), (images[heldOut], labels[heldOut])


def _readFolder(folder: Path) -> tuple[Samples, Samples]:
    train, test = readSplits(findFiles(folder.expanduser()))
    return (scaled(train.images), train.labels), (scaled(test.images), test.labels)
