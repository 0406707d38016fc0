"""Trains a two-layer convolutional net on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

On Debian, `apt install dataset-fashion-mnist` puts the data in the default folder.
"""

import argparse
import time

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import CrossEntropy
from puzzle.datasets import MnistLoader
from puzzle.handlers import Trainer, Validator
from puzzle.modules import Activation, Conv2D, Dropout, Flatten, Linear, MaxPool2D, relu
from puzzle.optimizers import Adam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--mixed-precision", choices=["bfloat16", "float16"], default=False)
args = parser.parse_args()

data, labels = MnistLoader().load(args.folder)
split = data.attrs["trainSize"]
train, test = (data[:split], labels[:split]), (data[split:], labels[split:])

puzzle.seed(0)
net = Sequential()
net.extend([Conv2D(1, 32, 5, pad=2), Activation(relu), MaxPool2D()])
net.extend([Conv2D(32, 64, 5, pad=2), Activation(relu), MaxPool2D()])
net.extend([Flatten(), Linear(3136, 1024), Activation(relu), Dropout(0.4), Linear(1024, 10)])

cost, optimizer = CrossEntropy(), Adam()
optimizer.setupOn(net)
trainer = Trainer(net, cost, optimizer, batchsize=128, mixedPrecision=args.mixed_precision)
validator = Validator(net, cost)

for epoch in range(1, args.epochs + 1):
    start = time.perf_counter()
    trainer.train(*train)
    seconds, accuracy = time.perf_counter() - start, 1 - validator.validate(*test)
    print(f"epoch {epoch}: loss {cost.getMeanError():.4f}, test accuracy {accuracy:.2%}, {seconds:.1f} s")
