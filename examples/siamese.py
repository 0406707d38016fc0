"""Learns whether two handwritten digits are the same, with one tower of layers that sees both."""

import argparse
from typing import Any

import numpy as np

import puzzle
from puzzle.containers import Model, Sequential
from puzzle.cost import Contrastive
from puzzle.handlers import Trainer
from puzzle.modules import Activation, Conv2D, Flatten, Linear, MaxPool2D, relu
from puzzle.optimizers import Adam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pairs", type=int, default=10000, help="how many to train on")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()


class Siamese(Model):
    def __init__(self) -> None:
        super().__init__()
        self.tower = Sequential([Conv2D(1, 32, 3, pad=1), Activation(relu), MaxPool2D(), Flatten()])
        self.tower.extend([Linear(512, 64), Activation(relu), Linear(64, 16)])

    def forward(self, first: Any, second: Any) -> Any:
        return [self.tower(first), self.tower(second)]


def pairs(images: np.ndarray, digits: np.ndarray, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """About half of them show one digit twice. Those have the label 1."""
    first, second = np.random.randint(len(images), size=(2, count))
    second[::2] = [np.random.choice(np.flatnonzero(digits == digit)) for digit in digits[first[::2]]]
    return [images[first], images[second]], digits[first] == digits[second]


puzzle.seed(0)
images, digits = puzzle.datasets.loadDigits()
train, held = (images[:1500], digits[:1500]), (images[1500:], digits[1500:])

net, optimizer = Siamese(), Adam(3e-3)
optimizer.setupOn(net)
trainer = Trainer(net, Contrastive(margin=1), optimizer, batchsize=64)
print(trainer.fit(*pairs(*train, args.pairs), args.epochs, pairs(*held, 2000), schedule="cosine"))

# The tower alone now names a new digit, given one known picture of each.
known = net.tower.predict(images[[np.argmax(digits == digit) for digit in range(10)]])
distances = np.linalg.norm(net.tower.predict(held[0])[:, None] - known, axis=2)
accuracy = np.mean(distances.argmin(axis=1) == held[1])
print(f"The nearest of ten known pictures names {accuracy:.1%} of the new digits")
