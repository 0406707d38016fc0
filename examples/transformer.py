"""Trains a small transformer encoder (Vaswani et al., 2017) to sort eight digits."""

import argparse

import numpy as np

import puzzle
from puzzle.containers import Graph, Node
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer
from puzzle.modules import Add, Embedder, Gelu, LayerNorm, Linear, MultiHeadAttention, SwapAxes
from puzzle.optimizers import AdamW

LENGTH, WIDTH, HEADS, BLOCKS = 8, 32, 4, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()


def block(x: Node) -> Node:
    """Attention, and then a perceptron. Each reads a normalised copy of x, and adds its result to x."""
    x = Add().node(x, MultiHeadAttention(WIDTH, HEADS).node(LayerNorm(WIDTH).node(x)))
    hidden = Gelu().node(Linear(WIDTH, 4 * WIDTH).node(LayerNorm(WIDTH).node(x)))
    return Add().node(x, Linear(4 * WIDTH, WIDTH).node(hidden))


def samples(count: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The inputs are digits and their positions, since attention knows no order."""
    digits = np.random.randint(10, size=(count, LENGTH))
    return [digits, np.tile(np.arange(LENGTH), (count, 1))], np.sort(digits)


puzzle.seed(0)
inputs = [Embedder(10, LENGTH, WIDTH).node(), Embedder(LENGTH, LENGTH, WIDTH).node()]
states = Add().node(*inputs)
for _ in range(BLOCKS):
    states = block(states)
scores = Linear(WIDTH, 10).node(LayerNorm(WIDTH).node(states))
net = Graph(inputs, SwapAxes(1, 2).node(scores))  # The cost takes (batch, classes, positions).

optimizer = AdamW(5e-3)
optimizer.setupOn(net)
trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=32)
print(trainer.fit(*samples(4000), epochs=args.epochs, validation=samples(500), schedule="cosine"))

questions = samples(5)[0]
for question, answer in zip(questions[0], net(questions).get().argmax(axis=1), strict=True):
    print(question, "->", answer)
