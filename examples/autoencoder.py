"""Squeezes handwritten digits of 64 pixels into a few numbers, and draws them again with transposed convolutions."""

import argparse

import numpy as np

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.modules import Activation, Conv2D, Deconv2D, Flatten, Linear, Reshape, relu, sigmoid
from puzzle.optimizers import Adam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--code", type=int, default=8, help="how many numbers describe a digit")
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--picture", help="a .png for some digits above their copies; needs the extra images")
args = parser.parse_args()

images, _ = puzzle.datasets.loadDigits()
train, held = images[:1500], images[1500:]

puzzle.seed(0)
encoder, decoder = Sequential("encoder"), Sequential("decoder")
encoder.extend([Conv2D(1, 16, 4, stride=2, pad=1), Activation(relu)])  # 8x8 to 4x4
encoder.extend([Conv2D(16, 32, 4, stride=2, pad=1), Activation(relu), Flatten(), Linear(128, args.code)])
decoder.extend([Linear(args.code, 128), Activation(relu), Reshape((0, 32, 2, 2))])
decoder.extend([Deconv2D(32, 16, 4, stride=2, pad=1), Activation(relu)])  # 2x2 to 4x4
decoder.extend([Deconv2D(16, 1, 4, stride=2, pad=1), Activation(sigmoid)])
net = Sequential().append(encoder).append(decoder)

optimizer = Adam(5e-3)
optimizer.setupOn(net)
print(Trainer(net, MSE(), optimizer, batchsize=32).fit(train, train, args.epochs, (held, held), schedule="cosine"))

copies = decoder(encoder(held)).get()
print(f"The copies keep {1 - np.mean((copies - held) ** 2) / held.var(axis=0).mean():.1%} of the variance")
if args.picture:
    puzzle.visual.drawImages(np.concatenate([held[:12], copies[:12]]), args.picture, cols=12)
