"""Draws new handwritten digits on request, with a generator that learns to fool a critic."""

import argparse
from typing import Any

import numpy as np

import puzzle
import puzzle.autodiff.numpy as anp
from puzzle.containers import Model, Sequential
from puzzle.modules import Activation, Linear, Module, leakyRelu, sigmoid

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--picture", help="a .png for ten of each digit; needs the extra images")
args = parser.parse_args()


class Conditioned(Model):
    def __init__(self, insize: int, outsize: int) -> None:
        super().__init__()
        self.first, self.second, self.last = Linear(insize + 10, 128), Linear(128, 128), Linear(128, outsize)
        self.bend = Activation(leakyRelu, args=(0.2,))

    def forward(self, x: Any, digit: Any) -> Any:
        return self.last(self.bend(self.second(self.bend(self.first(anp.concatenate([x, digit], axis=1))))))


class Forgery(Model):
    def __init__(self, generator: Module, critic: Module) -> None:
        super().__init__()
        self.generator, self.critic = generator, critic

    def forward(self, noise: Any, digit: Any) -> Any:
        return self.critic([self.generator([noise, digit]), digit])


def trainerOf(net: Module, learner: Module) -> puzzle.handlers.Trainer:
    (optimizer := puzzle.optimizers.Adam(2e-3, beta1=0.5)).setupOn(learner)
    return puzzle.handlers.Trainer(net, puzzle.cost.BCE(), optimizer)


puzzle.seed(0)
images, labels = puzzle.datasets.loadDigits()
pixels, codes, wanted = images.reshape(-1, 64), 4 * np.eye(10), np.repeat(np.arange(10), 10)
generator, critic = Sequential([Conditioned(16, 64), Activation(sigmoid)]), Conditioned(64, 1)
judging, forging = trainerOf(critic, critic), trainerOf(Forgery(generator, critic), generator)
for rows in np.random.randint(len(pixels), size=(args.steps, 64)):
    noise, digits = np.random.randn(64, 16), codes[labels[rows]]
    both = np.concatenate([pixels[rows], generator.predict([noise, digits])])
    judging.train([both, np.tile(digits, (2, 1))], np.repeat([1, 0], 64))  # Real ones should score 1, and fakes 0.
    forging.train([noise, digits], np.ones(64, int))  # Only the generator learns, towards fakes that score 1.

drawn = generator.predict([np.random.randn(100, 16), codes[wanted]])
nearest = labels[((drawn[:, None] - pixels) ** 2).sum(axis=2).argmin(axis=1)]
print(f"For {np.mean(nearest == wanted):.0%} of the new digits, the nearest real one is of the kind asked for")
if args.picture:
    puzzle.visual.drawImages(drawn.reshape(-1, 1, 8, 8), args.picture, cols=10)
