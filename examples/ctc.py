"""Reads handwritten numbers of one to four digits. With CTC (Graves et al., 2006), no label says where a digit is."""

import argparse
import itertools

import numpy as np

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import CTC
from puzzle.handlers import Trainer
from puzzle.modules import RNN, Activation, BatchNorm1D, Conv1D, Linear, Transpose, relu
from puzzle.optimizers import Adam

BLANK, MOST_DIGITS, WIDTH = 10, 4, 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()


def numbers(images: np.ndarray, digits: np.ndarray, count: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Lines (N, 8, WIDTH) with uneven gaps, and their target: labels padded to (N, MOST_DIGITS), and their counts."""
    lines = np.zeros((count, 8, WIDTH), np.float32)
    chosen = np.random.randint(len(images), size=(count, MOST_DIGITS))
    lengths = np.random.randint(1, MOST_DIGITS + 1, count)
    for line, indices, length in zip(lines, chosen, lengths, strict=True):
        for index, end in zip(indices, np.random.randint(8, 13, length).cumsum(), strict=False):
            line[:, end - 8 : end] = images[index, 0]
    return lines, [digits[chosen], lengths]


def decode(scores: np.ndarray) -> list[list[int]]:
    """Take each step's best class, merge repeats, and drop the blanks. The scores are (steps, N, classes)."""
    return [[key for key, _ in itertools.groupby(path) if key != BLANK] for path in scores.argmax(axis=2).T.tolist()]


def exact(scores: np.ndarray, target: list[np.ndarray]) -> float:
    """The share of numbers that have every digit right."""
    truths = [labels[:length].tolist() for labels, length in zip(*target, strict=True)]
    return sum(read == truth for read, truth in zip(decode(scores), truths, strict=True)) / len(truths)


puzzle.seed(0)
images, digits = puzzle.datasets.loadDigits()
train, held = numbers(images[:1500], digits[:1500], 3000), numbers(images[1500:], digits[1500:], 500)

net = Sequential()
net.extend([Conv1D(8, 64, 8, stride=2, pad=3), BatchNorm1D(64), Activation(relu)])  # Each row of pixels is a map.
net.append(Transpose((2, 0, 1)))  # An RNN and CTC take (steps, batch, features).
net.extend([RNN(64, 32, mode="gru", direction="bi", getSequences=True), Linear(64, BLANK + 1)])

optimizer = Adam(0.01)
optimizer.setupOn(net)
trainer = Trainer(net, CTC(BLANK), optimizer, batchsize=32)
print(trainer.fit(*train, epochs=args.epochs, validation=held, metrics=[exact], schedule="cosine"))

lines, (labels, lengths) = held
for read, truth, length in zip(decode(net(lines[:5]).get()), labels, lengths, strict=False):
    print(truth[:length].tolist(), "was read as", read)
