"""Times ResNet-18 and the transformer, written as Models, against their Sequential forms."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.nets import chain, normed
from benchmarks.report import milliseconds, printTable
from puzzle import modules as m
from puzzle.containers import Model
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.modules.tracing import dryRun

MOST_RATIO = 1.05


class ResBlock(Model):
    def __init__(self, inmaps: int, maps: int) -> None:
        super().__init__()
        stride = maps // inmaps
        self.conv1, self.norm1 = normed(inmaps, maps, 3, stride, then=None)
        self.conv2, self.norm2 = normed(maps, maps, 3, then=None)
        self.shortcut = None if stride == 1 else chain(*normed(inmaps, maps, 1, stride, then=None))
        self.relu = m.Activation(m.relu)

    def forward(self, x: Any) -> Any:
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        return self.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet18(Model):
    def __init__(self) -> None:
        super().__init__()
        widths = (64, 64, 128, 128, 256, 256, 512, 512)
        self.stem = [*normed(3, 64, 7, 2), m.MaxPool2D(3, 2, 1)]
        self.blocks = [ResBlock(inmaps, maps) for inmaps, maps in zip((64, *widths), widths, strict=False)]
        self.pool, self.head = m.GlobalAvgPool(), m.Linear(512, 1000)

    def forward(self, x: Any) -> Any:
        for layer in (*self.stem, *self.blocks):
            x = layer(x)
        return self.head(self.pool(x))


class EncoderLayer(Model):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norm1 = m.MultiHeadAttention(256, 4), m.LayerNorm(256)
        self.widen, self.relu, self.narrow = m.Linear(256, 1024), m.Activation(m.relu), m.Linear(1024, 256)
        self.norm2 = m.LayerNorm(256)

    def forward(self, x: Any) -> Any:
        x = self.norm1(self.attention(x) + x)
        return self.norm2(self.narrow(self.relu(self.widen(x))) + x)


class Transformer(Model):
    def __init__(self, tokens: int = 128) -> None:
        super().__init__()
        self.layers = [EncoderLayer() for _ in range(4)]
        self.total, self.scale = m.Sum(1, useWeights=False), m.MulAddConst(1 / tokens)
        self.head = m.Linear(256, 10)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return self.head(self.scale(self.total(x)))


MODELS: dict[str, Callable[[], Model]] = {"resnet18": ResNet18, "transformer": Transformer}


def stepsOf(net: m.Module, shape: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """The ops of its plan and their wiring, with the values numbered as they appear."""
    numbers: dict[int, int] = {}
    return [
        (step.op, *(numbers.setdefault(slot, len(numbers)) for slot in (*step.operands, *step.results)))
        for step in dryRun(net, shape)[1].plan()
    ]


def compare(name: str, rounds: int) -> dict[str, str]:
    """The two take turns, and swap places in each round, so that a busy machine slows both alike."""
    case, trainers = CASES[name], []
    for build in (case.build, MODELS[name]):
        puzzle.seed(0)
        net, optimizer = build(), case.optimizer()
        optimizer.setupOn(net)
        trainers.append(Trainer(net, CrossEntropy(), optimizer, batchsize=case.batchShape[0]))
    data = to_gpu(np.random.standard_normal(case.batchShape).astype(np.float32))
    labels = to_gpu(np.random.randint(10, size=len(data)))

    def timed(trainer: Trainer) -> float:
        start = time.perf_counter()
        trainer.train(data, labels, random=False)
        trainer.cost.getError()  # Waits for a GPU.
        return 1e3 * (time.perf_counter() - start)

    times: list[list[float]] = [[], []]
    for turn in range(2 + rounds):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(timed(trainers[side]))
    sequential, model = (each[2:] for each in times)
    first, second = (stepsOf(trainer.module, case.batchShape) for trainer in trainers)
    loss, otherLoss = (trainer.cost.getError() for trainer in trainers)
    return {
        "Net": name,
        "Sequential, ms": milliseconds(statistics.median(sequential)),
        "Model, ms": milliseconds(statistics.median(model)),
        "Ratio": f"{statistics.median(np.divide(model, sequential)):.3f}",
        "Same plan": "yes" if first == second else "no",
        "Same loss": "yes" if np.isclose(loss, otherLoss, rtol=1e-3) else "no",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="timed steps of each form, after two that are not")
    rounds = max(1, parser.parse_args().rounds)
    rows = [compare(name, rounds) for name in MODELS]
    printTable(f"A training step: medians of {rounds} rounds, and of the ratios within each", rows)
    if any(float(row["Ratio"]) > MOST_RATIO or "no" in row.values() for row in rows):
        sys.exit(f"A Model must have the plan and the loss of its Sequential, in at most {MOST_RATIO} of its time")


if __name__ == "__main__":
    main()
