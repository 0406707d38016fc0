"""A U-Net finds handwritten digits in noisy pictures of 33x33, and labels each pixel with the digit it is part of."""

import argparse
from typing import Any

import numpy as np

import puzzle
from puzzle.containers import Model, Sequential
from puzzle.cost import CrossEntropy, Dice
from puzzle.modules import Activation, BatchNorm2D, Concat, Conv2D, MaxPool2D, Resize, relu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--maps", type=int, default=16, help="of the first level; each further one has twice as many")
args = parser.parse_args()


def scenes(digits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two digits to a picture, enlarged to 16x16. In the masks, 0 is the background and d + 1 the ink of digit d."""
    pictures, masks = np.zeros((2, len(digits) // 2, 33, 33))
    for index, digit in enumerate(Resize(16, mode="linear").predict(digits)[:, 0]):
        top, left = np.random.randint(18), index % 2 * 17
        place = index // 2, slice(top, top + 16), slice(left, left + 16)
        pictures[place], masks[place] = digit, (labels[index] + 1) * (digit > 0.4)
    return (pictures + np.random.normal(0, 0.1, pictures.shape))[:, None], masks.astype(int)


def block(inmaps: int, outmaps: int) -> Sequential:
    return Sequential([Conv2D(inmaps, outmaps, 3, pad="same"), BatchNorm2D(outmaps), Activation(relu)])


class UNet(Model):
    def __init__(self, maps: int, classes: int) -> None:
        super().__init__()
        self.down = [block(1, maps), block(maps, 2 * maps)]
        self.bottom = Sequential([block(2 * maps, 4 * maps), block(4 * maps, 4 * maps)])
        self.up = [block(6 * maps, 2 * maps), block(3 * maps, maps)]
        self.pool, self.resize, self.join = MaxPool2D(ceil=True), Resize(mode="linear"), Concat(1)
        self.head = Conv2D(maps, classes, 1)

    def forward(self, x: Any) -> Any:
        skips = []
        for level in self.down:  # The maps go from 33 to 17 to 9.
            skips.append(level(x))
            x = self.pool(skips[-1])
        x = self.bottom(x)
        for level, skip in zip(self.up, reversed(skips), strict=True):
            x = level(self.join([self.resize([x, skip]), skip]))  # Doubling would give 18, where the skip has 17.
        return self.head(x)


puzzle.seed(0)
digits, labels = puzzle.datasets.loadDigits()
(pictures, masks), held = scenes(digits[:1500], labels[:1500]), scenes(digits[1501:], labels[1501:])
net, optimizer = UNet(args.maps, 11), puzzle.optimizers.Adam(1e-2)
optimizer.setupOn(net)
trainer = puzzle.handlers.Trainer(net, CrossEntropy() + Dice(), optimizer, batchsize=16)
print(trainer.fit(pictures, masks, args.epochs, held, metrics=["iou"], schedule="cosine"))
