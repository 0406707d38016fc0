"""Trains an LSTM to predict the next character of a text file, and lets it write some text of its own."""

import argparse
from pathlib import Path

import numpy as np

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.modules import RNN, Embedder, Linear, SwapAxes, Transpose
from puzzle.optimizers import Adam, ClipGradNorm

STEPS = 64  # The net learns from pieces of so many characters.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--write", type=int, default=400, help="how many characters to write")
args = parser.parse_args()

try:
    text = args.file.read_text(encoding=args.encoding)
except (OSError, UnicodeError, LookupError) as error:
    parser.error(f"cannot read {args.file} with --encoding {args.encoding}: {error}")
if len(text) <= 10 * STEPS:
    parser.error(f"{args.file} has {len(text)} characters, but over {10 * STEPS} are needed")

alphabet = sorted(set(text))
codeOf = {char: code for code, char in enumerate(alphabet)}
codes = np.array([codeOf[char] for char in text], np.int32)
pieces = np.lib.stride_tricks.sliding_window_view(codes, STEPS + 1)[::STEPS]
train, held = np.split(pieces, [len(pieces) * 9 // 10])

puzzle.seed(0)
net = Sequential()
net.extend([Embedder(len(alphabet), None, 32), SwapAxes(0, 1)])  # An RNN takes (steps, batch, features).
net.extend([RNN(32, args.hidden, mode="lstm", getSequences=True), Linear(args.hidden, len(alphabet))])
net.append(Transpose((1, 2, 0)))  # The cost takes (batch, classes, steps).

optimizer = Adam(0.01)
optimizer.setupOn(net)
optimizer.addHook(ClipGradNorm(1.0))
trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=16)
print(trainer.fit(train[:, :-1], train[:, 1:], args.epochs, (held[:, :-1], held[:, 1:]), patience=3, keepBest=True))

rng, written = np.random.default_rng(0), list(codes[:STEPS])
for _ in range(args.write):
    scores = net(np.array([written[-STEPS:]])).get()[0, :, -1]
    written.append(np.argmax(scores + 0.5 * rng.gumbel(size=len(alphabet))))  # A draw at a temperature of 0.5.
print("".join(alphabet[code] for code in written))
