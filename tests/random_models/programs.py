"""Random forward passes, each run by a Model and by its twin in PyTorch."""

from dataclasses import dataclass, field

import numpy as np

import puzzle.autodiff.numpy as anp
from puzzle import Variable
from puzzle import modules as m
from puzzle.containers import Model, Sequential
from tests.pytorch.oracle import functional, torch

WIDTH, SIDE, CLASSES = 4, 3, 3

# Each maps two values, a getter of a learned gain and a library of functions to a new value.
ARITHMETIC = {
    "sum": lambda a, b, gain, xp: a + b,
    "mean": lambda a, b, gain, xp: (a + b + a) / 3,
    "gate": lambda a, b, gain, xp: a * xp.tanh(b),
    "blend": lambda a, b, gain, xp: gain() * a + (1 - gain()) * b,
    "centre": lambda a, b, gain, xp: a - b.mean(axis=1, keepdims=True),
    "splice": lambda a, b, gain, xp: xp.concatenate([a[:, 1:], b[:, :1]], axis=1),
}
KINDS = ["layer"] * 3 + ["residual", "stack", "by step", "by data", "repeat", "inner", "inner", *ARITHMETIC]


@dataclass
class Clock:
    step: int = 0
    taken: list = field(default_factory=list)  # The branches, which both sides must agree on.


def drawProgram(rng):
    """Lines of (kind, two earlier values, two numbers that choose layers and steps). The values start as two."""
    return [
        (str(rng.choice(KINDS)), count - 1, int(rng.integers(count)), *map(int, rng.integers(12, size=2)))
        for count in range(2, rng.integers(5, 10))
    ]


def runProgram(block, values, call, gain, xp, clock):
    """`call` runs a layer, which is one of puzzle's on both sides."""
    for kind, first, second, i, j in block.program:
        a, b = values[first], values[second]
        one, other = block.layers[i % len(block.layers)], block.layers[j % len(block.layers)]
        if kind == "residual":
            a = call(block.parts["relu"], call(block.parts["norm"], call(one, a)) + b)
        elif kind == "stack":
            a = call(block.parts["stack"], a)
        elif kind == "by step":
            a = call(one, a) if clock.step < j else call(other, b) * (1 + clock.step / 20)
        elif kind == "by data":
            clock.taken.append(bool(b[0].sum() > b[1].sum() + 0.01))  # Rounding must not settle a tie of centred rows.
            a = call(one, a) if clock.taken[-1] else a - call(other, b)
        elif kind == "repeat":
            for _ in range((clock.step // 4 + j) % 3):
                a = xp.tanh(call(one, a))
        elif kind == "inner" and block.inner is not None:
            left, right = call(block.inner, [a, b])
            a = left - right / 2
        else:
            a = ARITHMETIC[kind](a, b, gain, xp) if kind in ARITHMETIC else call(one, a)
        values.append(a)
    return values[-1], values[len(values) // 2]


class Block(Model):
    """It shares a layer with its stack, and another with the Block inside it."""

    def __init__(self, rng, hasMaps, clock, depth, borrowed=()):
        super().__init__()
        self.program, self.clock = drawProgram(rng), clock
        self.layers = [weighted(hasMaps), weighted(hasMaps), *borrowed]
        self.parts = {
            "norm": m.BatchNorm2D(WIDTH) if hasMaps else m.BatchNorm(WIDTH),
            "relu": m.Activation(m.relu),
            "stack": Sequential([weighted(hasMaps), m.Activation(m.relu), self.layers[0]]),
        }
        self.inner = Block(rng, hasMaps, clock, depth - 1, self.layers[1:2]) if depth else None
        self.setVar("gain", Variable(rng.uniform(size=(WIDTH, 1, 1) if hasMaps else WIDTH).astype(np.float32)))

    def forward(self, a, b):
        return runProgram(self, [a, b], lambda layer, x: layer(x), lambda: self.gain, anp, self.clock)


def weighted(hasMaps):
    return m.Conv2D(WIDTH, WIDTH, 3, pad=1) if hasMaps else m.Linear(WIDTH, WIDTH)


def drawNet(rng, hasMaps):
    block = Block(rng, hasMaps, Clock(), depth=rng.integers(3))
    return Sequential([block, m.Add(), m.Flatten(), m.Linear(WIDTH * (SIDE**2 if hasMaps else 1), CLASSES)])


class Twin:
    """It reads the net's structure, but has weights of its own, in float64."""

    def __init__(self, net):
        self.clock = Clock()
        self.weights = {
            var: torch.tensor(var.data.get(), dtype=torch.float64, requires_grad=True) for var in net.getVarTable()
        }

    def __call__(self, module, x):
        own = {name: self.weights[var] for name, var in module.vars.items()}
        match module:
            case Block():
                return runProgram(module, list(x), self, lambda: own["gain"], torch, self.clock)
            case Sequential():
                for child in module:
                    x = self(child, x)
                return x
            case m.Linear():
                return x @ own["W"] + own["b"]
            case m.Conv2D():
                return functional.conv2d(x, own["W"], own["b"].ravel(), padding=1)
            case m.BatchNorm() | m.BatchNorm2D():
                scale, bias = own["scale"].ravel(), own["bias"].ravel()
                return functional.batch_norm(x, None, None, scale, bias, training=True, eps=module.epsilon)
        return {m.Activation: torch.relu, m.Add: sum, m.Flatten: lambda x: x.flatten(1)}[type(module)](x)
